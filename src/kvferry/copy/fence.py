"""Orders a copy after the caller's own work, without blocking the caller or kvferry's streams."""

from collections.abc import Callable
from functools import cache
from typing import Any

from kvferry.cache.page_table import PageTable
from kvferry.errors import UsageError

Fence = Callable[[], bool]
"""True once the work that it stands for has finished."""


def fence(stream: Any, table: PageTable) -> Fence | None:
    """`stream` is a CUDA stream, or an event: anything else with `query()`. None means that nothing is queued."""
    device = table.device
    if device is None and (stream is None or not table.layout.groups):
        return None
    if hasattr(stream, "record_event"):
        stream = stream.record_event()
    if hasattr(stream, "query") and not hasattr(stream, "__cuda_stream__"):
        query: Fence = stream.query
        return None if query() else lambda: query()  # each transfer needs a function of its own to watch
    if device is None:
        raise UsageError(f"for host memory, stream must be a torch stream or an event with query(), not {stream!r}")
    return _cuda_fence()(stream, device)


@cache
def _cuda_fence() -> Callable[[Any, int], Fence | None]:
    from kvferry.copy.cuda import stream

    return stream.fence
