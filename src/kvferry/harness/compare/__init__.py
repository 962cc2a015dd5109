"""`kvferry bench --compare`: other libraries move the same fragments between the same pools."""

from kvferry.harness.compare.races import compare

__all__ = ["compare"]
