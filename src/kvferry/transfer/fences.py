"""Orders a copy after the caller's own work, without blocking the caller or kvferry's streams."""

import itertools
import sys
from collections.abc import Callable
from typing import Any

from kvferry.cache.page_table import PageTable
from kvferry.errors import UsageError
from kvferry.native import _native, events
from kvferry.native.capture import RELAXED, exchange_capture_mode
from kvferry.native.faults import to_fault
from kvferry.reactor import Reactor

After = tuple[tuple[int, int] | None, int]
"""The struct of csrc/core.h: a CUDA stream's GPU and handle, or else the number of an event that is watched here."""


class Fences:
    """The core follows CUDA streams by itself. A caller's own event is polled on the reactor."""

    def __init__(self, table: PageTable, reactor: Reactor, queue: events.Events) -> None:
        self._device, self._has_memory, self._reactor = table.device, bool(table.layout.groups), reactor
        self._current_stream: Callable[[int], int] = self._find_current_stream
        self._numbers = itertools.count(1)
        self._announced: dict[int, tuple[_native.Handle, Callable[[], bool]]] = {}  # until the core asks for them
        queue.subscribe(events.WatchFence, self._watch)

    def after(self, stream: Any, transfer: _native.Handle) -> After | None:
        """`stream` is a CUDA stream, or an event: anything else with `query()`. None means that nothing is queued."""
        device = self._device
        if stream is None:
            return None if device is None else ((device, self._current_stream(device)), 0)
        if not self._has_memory:
            return None
        if hasattr(stream, "cuda_stream") and hasattr(stream, "device_index"):  # torch's
            return (stream.device_index, stream.cuda_stream), 0
        if hasattr(stream, "record_event"):
            stream = stream.record_event()
        if hasattr(stream, "query") and not hasattr(stream, "__cuda_stream__"):
            return None if stream.query() else self._announce(transfer, stream.query)
        if device is None:
            raise UsageError(f"for host memory, stream must be a torch stream or an event with query(), not {stream!r}")
        return (device, _handle(stream)), 0

    def forget(self, after: After | None) -> None:
        """For a call that the core did not take, or whose transfer is abandoned."""
        if after:
            self._announced.pop(after[1], None)

    def _announce(self, transfer: _native.Handle, query: Callable[[], bool]) -> After:
        number = next(self._numbers)
        self._announced[number] = transfer, query
        return None, number

    def _watch(self, event: events.WatchFence) -> None:
        if not (announced := self._announced.pop(event.fence, None)):
            return
        transfer, query = announced
        exchange_capture_mode(RELAXED)  # the event may be CUDA's

        def passed(error: Exception | None) -> None:
            transfer._pass_fence(event.fence, to_fault(error) if error else None)

        self._reactor.watch(lambda: bool(transfer._state()) or query(), passed)

    def _find_current_stream(self, device: int) -> int:
        """Once torch uses CUDA it always will, so its own function then takes this one's place."""
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            if quick := getattr(torch._C, "_cuda_getCurrentRawStream", None):  # the same, without making an object
                self._current_stream = quick
            return int(torch.cuda.current_stream(device).cuda_stream)
        cupy = sys.modules.get("cupy")
        return int(cupy.cuda.get_current_stream(device).ptr) if cupy else 0


def _handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(handle := getattr(stream, "ptr", stream), "__int__"):
        return int(handle)
    raise UsageError(f"stream must be a CUDA stream, its handle, or an event with query(), not {stream!r}")
