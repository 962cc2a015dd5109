"""Synthetic ranks that move and verify a cache, and the commands that are built on them."""
