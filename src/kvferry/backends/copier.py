"""Copies that a backend starts itself. The core runs them."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kvferry.native import _native, events
from kvferry.native.faults import to_error
from kvferry.planning.plan import TransferPlan, to_native
from kvferry.reactor import Done, Reactor

Cancel = Callable[[], bool]
"""Stops some work. True: it touches no memory any more, and its `done` will not be called.
False: it cannot be stopped, and `done` will be called when it ends. Call it only before `done` was."""

COPIER = 0
"""The copier's number among the core's movers."""


class Copy(NamedTuple):
    """Bytes [begin, end) of a plan. A `src` or `dst` other than 0 replaces that side with a dense buffer."""

    plan: TransferPlan
    begin: int
    end: int
    src: int = 0
    dst: int = 0

    @property
    def nbytes(self) -> int:
        return self.end - self.begin


def default_threads() -> int:
    """A few cores fill the memory bus; more would only be taken from the engine."""
    return min(4, len(os.sched_getaffinity(0)))


class Copier:
    """Runs copies in the background, for the memory of one page table. Calls come with the reactor's lock held.

    `device` is the CUDA ordinal, or None for the host.
    """

    def __init__(self, core: _native.Core, queue: events.Events, reactor: Reactor, device: int | None) -> None:
        self.core, self.reactor, self.device = core, reactor, device
        self._running: dict[int, Done] = {}
        queue.subscribe(events.CopyEnded, self._ended)

    def start(self, copy: Copy, done: Done, mover: int = COPIER) -> Cancel:
        """`done` runs later, never from within this call, once the bytes are visible to everybody."""
        number = self.core.start_copy(mover, to_native(copy.plan), copy.begin, copy.end, copy.src, copy.dst)
        self._running[number] = done
        return partial(self._cancel, number)

    def reach(self, address: int, nbytes: int) -> Callable[[], None]:
        """Make host memory usable as a dense side, until the returned function is called."""
        if self.device is None:
            return lambda: None
        from kvferry.native.cuda import driver, memory

        return memory.pin(driver.device(self.device), address, nbytes)

    def close(self) -> None:
        self._running.clear()

    def _cancel(self, number: int) -> bool:
        if not self.core.cancel_copy(number):
            return False
        self._running.pop(number, None)
        while self.core.is_copying(number):
            time.sleep(0.0001)
        return True

    def _ended(self, event: events.CopyEnded) -> None:
        if done := self._running.pop(event.copy, None):
            done(to_error(event.fault) if event.fault else None)
