"""Runs backends x environment sets x request lengths, on one host or under Slurm, and reports the best."""
