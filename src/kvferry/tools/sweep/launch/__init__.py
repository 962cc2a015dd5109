"""Starts the ranks, on this host or under Slurm, and runs the cells on them."""
