"""The interface of a backend.

A link joins one receiving rank to one sending rank. The receiver makes an `Inlet`, whose `greeting` lets the sender
make an `Outlet`, whose `reply` lets the inlet `attach`. Those three steps may be slow: they run on a thread of their
own. Any exception in them moves on to the next route. All else runs under the reactor's lock and must not block.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from kvferry.backends.context import Context
from kvferry.backends.copier import Cancel, Copy
from kvferry.backends.ring import WINDOW, Ring
from kvferry.reactor import Done


class Inlet(ABC):
    """The receiver's end of a link."""

    greeting: bytes = b""
    transport: str
    """What carries the bytes, for `stats.transport` and the log. It may be set as late as `attach`."""
    staged: bool
    """Whether the sender packs chunks. If not, `read` gets whole plans whose source is the sender's pool."""
    ring: Ring | None = None
    """If set, each chunk is read into a slot of it and unpacked from there. If not, `read` also unpacks."""
    max_chunks: int = WINDOW
    """The most chunks that the sender may have under way."""

    @abstractmethod
    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        """`peer` is the sender's host and port."""

    def locate(self, address: int, nbytes: int) -> int:
        """The address by which `read` will be given this range of the sender's memory. Raise if it is not exposed."""
        return address

    @abstractmethod
    def read(self, copy: Copy, tag: int, done: Done) -> Cancel:
        """Chunks are read in the order in which they were posted. A read into `ring` is never cancelled."""

    def discard(self, nbytes: int) -> None:  # noqa: B027 - bytes that are pulled need no discarding
        """Stands in for `read` of a chunk that is no longer wanted. Only called where there is no `ring`."""

    @abstractmethod
    def close(self) -> None:
        """A read that is still running calls its `done` once it has ended, however late."""


class Outlet:
    """The sender's end of a link. As it stands, it is right for any receiver that pulls."""

    max_chunks: int = WINDOW
    """The most chunks under way, if they are small. It must not exceed the inlet's."""

    def __init__(self, reply: bytes, ring: Ring | None = None) -> None:
        self.reply = reply
        self.ring = ring
        """If set, each chunk is packed into a slot of it. If not, `post` also packs, or the link is not staged."""

    def post(self, copy: Copy, tag: int, done: Done) -> Cancel | None:
        """Push a chunk; None if the receiver pulls it.

        Its slot stays untouched until the receiver has read it, or has stalled; the chunk is then posted again later.
        """
        return None

    def close(self) -> None:
        """Let go of the peer. The ring's slots are reused at once."""


class Backend(ABC):
    """One a Transceiver. The constructor raises BackendError, with the fix, where the backend cannot run."""

    name: ClassVar[str]
    routes: Sequence[str] = ("ring",)
    """The ways in which it can link two ranks, best first."""

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def inlet(self, route: str) -> Inlet: ...

    @abstractmethod
    def outlet(self, route: str, greeting: bytes) -> Outlet:
        """`route` and `greeting` come from the peer."""

    def close(self) -> None:  # noqa: B027 - a backend may own nothing beyond its links
        """Called after its links were closed and the reactor has stopped."""
