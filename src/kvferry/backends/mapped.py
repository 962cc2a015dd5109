"""An inlet that has the sender's memory in its own address space."""

import bisect
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from kvferry.backends.context import Context
from kvferry.backends.native_ends import NativeInlet, Window

ANOTHER_MACHINE = "the peer is on another machine"
"""The one refusal that nothing could cure, so it is not logged once another backend has made the link."""


def machine() -> bytes:
    """The same for all processes under one running kernel."""
    return Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()


class MappedInlet(NativeInlet):
    """The copier reads it."""

    windows: list[Window]

    def __init__(self, context: Context, staged: bool, transport: str) -> None:
        super().__init__(context)
        self.staged, self.transport, self.windows = staged, transport, []
        self._undo = ExitStack()

    def add(self, remote: int, nbytes: int, local: int) -> None:
        bisect.insort(self.windows, ((remote, nbytes), local))

    def on_close(self, undo: Callable[[], object]) -> None:
        self._undo.callback(undo)

    def close(self) -> None:
        self.context.reactor.clean_up(self._undo.close)  # a large pool takes a while
