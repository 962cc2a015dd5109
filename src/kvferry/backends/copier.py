"""Copies that a backend starts itself. The core runs them."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kvferry.cores import num_cores
from kvferry.native import _native, events
from kvferry.native.faults import to_error
from kvferry.planning.plan import TransferPlan, to_native
from kvferry.reactor import Done, Reactor

Cancel = Callable[[], bool]
"""A function that tries to stop a read, a push or a copy. It may be called only before that work's `done`.

It returns True if the work touches no memory any more, and `done` will not be called. It returns False if the work
cannot be stopped, and `done` will be called when it ends.
"""

COPIER = 0
"""The copier's number among the core's movers."""


class Copy(NamedTuple):
    """A range of a plan's bytes to copy, where either side may be a dense buffer such as a staging slot.

    Attributes:
        plan: The plan.
        begin: The first byte, in the plan's own order.
        end: The byte after the last.
        src: The address of a dense buffer to read in place of the plan's sources, or 0.
        dst: The address of a dense buffer to write in place of the plan's destinations, or 0.
    """

    plan: TransferPlan
    begin: int
    end: int
    src: int = 0
    dst: int = 0

    @property
    def nbytes(self) -> int:
        """The size of the range."""
        return self.end - self.begin


def default_threads() -> int:
    """A few cores fill the memory bus; more would only be taken from the engine."""
    return min(4, num_cores())


class Copier:
    """Runs copies in the background, for the memory of one page table. Call `start` only on the reactor.

    Attributes:
        device: The table's CUDA ordinal, or None for host memory.
    """

    def __init__(self, core: _native.Core, queue: events.Events, reactor: Reactor, device: int | None) -> None:
        self.core, self.reactor, self.device = core, reactor, device
        self._events = queue
        self._running: dict[int, Done] = {}
        queue.subscribe(events.CopyEnded, self._ended)

    def start(self, copy: Copy, done: Done, mover: int = COPIER) -> Cancel:
        """Start a copy, and return a function that tries to stop it.

        Args:
            copy: What to copy.
            done: Called once the bytes are visible to every thread and stream, and never from within this call.
            mover: Only for the built-in backends.
        """
        number = self.core.start_copy(mover, to_native(copy.plan), copy.begin, copy.end, copy.src, copy.dst)
        self._running[number] = done
        return partial(self._cancel, number)

    def reach(self, address: int, nbytes: int) -> Callable[[], None]:
        """Let copies use `nbytes` of host memory at `address` as a dense buffer. Return the function that undoes it."""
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
