"""Ends of a link whose bytes the core moves by itself. Python only sets them up, and closes them."""

import bisect

from kvferry.backends.backend import Inlet, Outlet
from kvferry.backends.context import Context
from kvferry.backends.copier import COPIER, Cancel, Copy
from kvferry.backends.ring import Ring
from kvferry.errors import ProtocolError
from kvferry.reactor import Done

MAX_CHUNKS = 64
"""A `max_chunks` that leaves it to the link's window and to the ring how much is under way."""

Window = tuple[tuple[int, int], int]
"""(address, size) of memory that the sender shares, and the address by which it is read here."""


class NativeInlet(Inlet):
    """It is closed only once the core's last read has ended."""

    max_chunks = MAX_CHUNKS
    mover = COPIER
    """The core's number for what reads. It may be set as late as `attach`."""
    windows: list[Window] | None = None
    """Sorted. None if chunks have no address."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def locate(self, address: int, nbytes: int) -> int:
        windows = self.windows or []
        if index := bisect.bisect_right(windows, address, key=lambda window: window[0][0]):
            (remote, size), local = windows[index - 1]
            if address + nbytes <= remote + size:
                return local + address - remote
        raise ProtocolError(f"the sender named {nbytes} bytes at {address:#x}, outside the memory that it shares")

    def read(self, copy: Copy, tag: int, done: Done) -> Cancel:
        return self.context.copier.start(copy, done, self.mover)

    def close(self) -> None:
        self.context._core.close_mover(self.mover)


class PulledOutlet(Outlet):
    """The sender's end of a link on which a `NativeInlet` reads."""

    max_chunks = MAX_CHUNKS


class NativeOutlet(Outlet):
    """`mover` is the core's number for what pushes each chunk."""

    def __init__(self, context: Context, mover: int, reply: bytes, ring: Ring | None) -> None:
        super().__init__(reply, ring)
        self.context, self.mover = context, mover

    def close(self) -> None:
        self.context._core.close_mover(self.mover)
