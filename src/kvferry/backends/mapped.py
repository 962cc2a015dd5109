"""An inlet that has the sender's memory in its own address space."""

import bisect
import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from kvferry.backends.backend import Inlet
from kvferry.backends.context import Context
from kvferry.copy.copier import Cancel, Copy
from kvferry.errors import ProtocolError
from kvferry.reactor import Done

log = logging.getLogger("kvferry")


def machine() -> bytes:
    """The same for all processes under one running kernel."""
    return Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()


class MappedInlet(Inlet):
    def __init__(self, context: Context, staged: bool, transport: str) -> None:
        self.context, self.staged, self.transport = context, staged, transport
        self._ranges: list[tuple[int, int, int]] = []  # the sender's address, the size, the address here
        self._undo = ExitStack()

    def add(self, remote: int, nbytes: int, local: int) -> None:
        bisect.insort(self._ranges, (remote, nbytes, local))

    def on_close(self, undo: Callable[[], object]) -> None:
        self._undo.callback(undo)

    def locate(self, address: int, nbytes: int) -> int:
        if index := bisect.bisect_left(self._ranges, (address + 1,)):
            remote, size, local = self._ranges[index - 1]
            if address + nbytes <= remote + size:
                return local + address - remote
        raise ProtocolError(f"the sender named {nbytes} bytes at {address:#x}, outside the memory that it shares")

    def read(self, copy: Copy, tag: int, done: Done) -> Cancel:
        return self.context.copier.start(copy, done)

    def close(self) -> None:
        def report(error: Exception | None) -> None:
            if error:
                log.warning("cannot unmap a peer's memory: %s", error)

        self._ranges.clear()
        self.context.reactor.chore(self._undo.close, report)  # a large pool takes a while
