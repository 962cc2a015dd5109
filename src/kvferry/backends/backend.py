"""The interface of a backend.

A link joins one receiving rank to one sending rank. The receiver makes an `Inlet`, whose `greeting` lets the sender
make an `Outlet`, whose `reply` lets the inlet `attach`. Those three steps may be slow, since they run on a thread of
their own, and an exception in them moves on to the next route. All else runs on the reactor and must not block.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from kvferry.backends.context import Context
from kvferry.backends.copier import Cancel, Copy
from kvferry.backends.ring import WINDOW, Ring
from kvferry.reactor import Done


class Inlet(ABC):
    """The base class of the receiver's end of a link. All methods but `attach` run on the reactor and must not block.

    Attributes:
        greeting: What the sender's `Backend.outlet` gets.
        transport: What carries the bytes, for `stats.transport` and the log. It may be set as late as `attach`.
        staged: Whether the sender packs chunks. If not, `read` gets whole plans whose source is the sender's pool.
        ring: If set, each chunk is read into a slot of it, and kvferry unpacks it. If not, `read` must unpack.
        max_chunks: The most chunks that the sender may have in flight.
    """

    greeting: bytes = b""
    transport: str
    staged: bool
    ring: Ring | None = None
    max_chunks: int = WINDOW

    @abstractmethod
    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        """Finish the link. It runs on a thread of its own and may block. An exception moves on to the next route.

        Args:
            reply: The `reply` of the sender's `Outlet`.
            peer: The sender's advertised host, and its port. For an address that `allowed_sources` has checked, the
                host is the IP address that was dialled.
        """

    def locate(self, address: int, nbytes: int) -> int:
        """Check a range of the sender's memory, and return the address that `read` should get for it.

        Raise an exception if the sender has not exposed the range. By default it returns `address` unchecked.

        Args:
            address: The start of the range, as the sender named it.
            nbytes: Its size.
        """
        return address

    @abstractmethod
    def read(self, copy: Copy, tag: int, done: Done) -> Cancel:
        """Start to bring one chunk, or one whole plan if the link is not staged.

        Chunks are read in the order in which they were posted.

        Args:
            copy: What to bring. With a `ring`, that is `copy.nbytes` from `copy.src` to the slot at `copy.dst`.
            tag: The chunk's number, which `Outlet.post` also gets.
            done: Call it once nothing can write to the destination any more, and never from within this call.

        Returns:
            A function that tries to stop the read. It is never called for a read into `ring`.
        """

    def discard(self, nbytes: int) -> None:  # noqa: B027 - bytes that are pulled need no discarding
        """Skip a chunk of `nbytes` that is no longer wanted, in place of `read`. Called only if there is no `ring`."""

    @abstractmethod
    def close(self) -> None:
        """Release the link, also after a failed `attach`. A running read must still call its `done` when it ends."""


class Outlet:
    """The sender's end of a link. Use it as it is if the receiver pulls, and override `post` to push.

    Args:
        reply: What the receiver's `Inlet.attach` gets. It is also an attribute, as is `ring`.
        ring: If set, kvferry packs each chunk into a slot of it. If not, `post` must pack, or the link is not staged.

    Attributes:
        max_chunks: The most chunks in flight, however small. It must not exceed the inlet's. Beyond four full ones,
            kvferry uses as many as the link carries without a queue.
    """

    max_chunks: int = WINDOW

    def __init__(self, reply: bytes, ring: Ring | None = None) -> None:
        self.reply = reply
        self.ring = ring

    def post(self, copy: Copy, tag: int, done: Done) -> Cancel | None:
        """Start to push one chunk. It runs on the reactor and must not block.

        The chunk's slot stays untouched until the receiver has read it. If the receiver stalls, the slot may be reused,
        and the chunk is then posted again later.

        Args:
            copy: What to push. With a `ring`, that is `copy.nbytes` at `copy.src`.
            tag: The chunk's number, which `Inlet.read` also gets.
            done: Call it when the push has ended, and never from within this call. An error closes the link.

        Returns:
            A function that tries to stop the push, or None if the receiver pulls the chunk.
        """
        return None

    def close(self) -> None:
        """Release the link. Its slots of the ring are reused at once."""


class Backend(ABC):
    """The base class of backends, which carry bytes between two ranks. Each Transceiver makes at most one instance.

    If the backend cannot run on this machine, the constructor should raise `BackendError` and say how to fix that.

    Args:
        context: The Transceiver's settings, rings and reactor. It is also an attribute.

    Attributes:
        name: The backend's name, in settings and in `stats.backend`.
        routes: The names of the ways in which it can link two ranks, best first.
    """

    name: ClassVar[str]
    routes: Sequence[str] = ("ring",)

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def inlet(self, route: str) -> Inlet:
        """Make the receiver's end of a link by `route`. It may block. An exception moves on to the next route."""

    @abstractmethod
    def outlet(self, route: str, greeting: bytes) -> Outlet:
        """Make the sender's end of a link. It may block. An exception moves the receiver on to its next route.

        Args:
            route: The route that the receiver is trying. It comes from the peer, so check it.
            greeting: The `greeting` of the receiver's `Inlet`. Check that too.
        """

    def close(self) -> None:  # noqa: B027 - a backend may own nothing beyond its links
        """Release what the backend owns. It is called after its links have closed and the reactor has stopped."""
