"""Runs a plan: a compiled loop on the host, or one kernel launch on a GPU."""
