"""`kvferry bench --compare`: other libraries move the same fragments between the same pools."""

from kvferry.tools.bench.compare.races import compare

__all__ = ["compare"]
