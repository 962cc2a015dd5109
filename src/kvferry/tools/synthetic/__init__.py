"""Ranks with no model, which fill, move and verify a cache."""
