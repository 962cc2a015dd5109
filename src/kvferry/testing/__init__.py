"""Assertions for the tests of an engine adapter or a planner."""

from kvferry.testing.cache_description import assert_cache_description
from kvferry.testing.planner_parity import assert_planner_parity

__all__ = ["assert_cache_description", "assert_planner_parity"]
