"""What the two copy loops have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from kvferry.planning.plan import TransferPlan
from kvferry.reactor import Done

Cancel = Callable[[], bool]
"""Stops some work. True: it touches no memory any more, and its `done` will not be called.
False: it cannot be stopped, and `done` will be called when it ends. Call it only before `done` was."""

NO_PLAN = TransferPlan()
"""For a copy whose two sides are both dense."""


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


def table(plan: TransferPlan) -> bytes:
    """The plan in the format of csrc/plan.h."""
    pieces: list[bytes] = []
    for nest, src, dst in plan.parts:
        pieces += (len(src).to_bytes(8, "little"), nest.words, src.tobytes(), dst.tobytes())
    return b"".join(pieces)


class Copier(ABC):
    """Runs copies in the background, for the memory of one page table. Calls come with the reactor's lock held."""

    device: int | None
    """The CUDA ordinal, or None for the host."""

    @abstractmethod
    def start(self, copy: Copy, done: Done) -> Cancel:
        """`done` runs later, never from within this call, once the bytes are visible to everybody."""

    @abstractmethod
    def reach(self, address: int, nbytes: int) -> Callable[[], None]:
        """Make host memory usable as a dense side, until the returned function is called."""

    @abstractmethod
    def close(self) -> None: ...
