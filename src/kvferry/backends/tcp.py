"""Any two machines: chunks cross on one socket a link, or on several where that pays. csrc/net/stream.h moves them.

Native threads move a host pool's long runs in place, and pack its short ones in pieces that stay in the cache. GPU
pools pass through a ring of pinned memory. The sender replies with a ticket for each socket that the link may come to
have, and the receiver uses the further ones when the core asks for them.
"""

import logging
import socket
import threading
from functools import partial

from kvferry.backends.backend import Backend, Inlet, Outlet
from kvferry.backends.context import Context
from kvferry.backends.native_ends import MAX_CHUNKS, NativeInlet, NativeOutlet
from kvferry.errors import BusyError
from kvferry.native import events

log = logging.getLogger("kvferry")

_MAX_SOCKETS = 8  # of one link, as in csrc/net/socket_count.h
_MAX_FURTHER_SOCKETS = 128  # of one rank, beyond each link's first
_TICKET_BYTES = 32


class TcpBackend(Backend):
    name = "tcp"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.inlets: dict[int, _TcpInlet] = {}  # by mover
        self.socket_quota = threading.Semaphore(_MAX_FURTHER_SOCKETS)
        context._events.subscribe(events.NeedSockets, self._add_sockets)

    def inlet(self, route: str) -> Inlet:
        return _TcpInlet(self)

    def outlet(self, route: str, greeting: bytes) -> Outlet:
        return _TcpOutlet(self)

    def _add_sockets(self, event: events.NeedSockets) -> None:
        if inlet := self.inlets.get(event.mover):
            inlet.add_sockets(event.num_sockets)


class _Sockets:
    """The sockets of one end of a link. It owns those that it is given, and must be closed after their mover."""

    def __init__(self, backend: TcpBackend) -> None:
        self._core, self._quota = backend.context._core, backend.socket_quota
        self.attached: list[socket.socket] = []
        self.closed = False
        self._warned = False

    def attach_first(self, mover: int, connection: socket.socket) -> None:
        self.attached.append(connection)
        connection.setblocking(True)
        self._core.attach_stream(mover, connection.fileno())

    def attach_further(self, mover: int, connection: socket.socket) -> None:
        """If this rank has no room for it, the link goes on without."""
        if not self._quota.acquire(blocking=False):
            connection.close()
            self.do_without(f"this rank's links already have {_MAX_FURTHER_SOCKETS} further sockets")
            return
        try:
            connection.setblocking(True)
            self._core.attach_stream(mover, connection.fileno())
        except (BusyError, MemoryError) as error:
            self._quota.release()
            connection.close()
            self.do_without(error)
        else:
            self.attached.append(connection)

    def do_without(self, reason: object) -> None:
        if not self._warned:
            log.warning("a busy tcp link gets no further socket, and may be slower for it: %s", reason)
        self._warned = True

    def close(self) -> None:
        for _ in self.attached[1:]:
            self._quota.release()
        for connection in self.attached:
            connection.close()
        self.attached, self.closed = [], True


class _TcpInlet(NativeInlet):
    staged, transport = True, "tcp"
    _peer: tuple[str, int]  # these two once it is attached
    _tickets: list[bytes]

    def __init__(self, backend: TcpBackend) -> None:
        super().__init__(backend.context)
        self._inlets, self._sockets = backend.inlets, _Sockets(backend)
        self._num_dialled = 1

    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        self._peer = peer
        self._tickets = [reply[at : at + _TICKET_BYTES] for at in range(0, len(reply), _TICKET_BYTES)]
        self.mover = self.context._core.add_stream(False)
        self._sockets.attach_first(self.mover, self.context.doorway.enter(peer, reply[:_TICKET_BYTES]))
        if self.context.table.device is not None:
            self.ring = self.context.ring("receive")
        self._inlets[self.mover] = self

    def add_sockets(self, count: int) -> None:
        """Dial in the background, until the link has `count`."""
        log.debug("trying %d sockets to %s port %d", count, *self._peer)
        for ticket in self._tickets[self._num_dialled : count]:
            enter = partial(self.context.doorway.enter, self._peer, ticket)
            self.context.reactor.run_in_thread(enter, self._entered, join=False)
        self._num_dialled = count

    def close(self) -> None:
        self._inlets.pop(self.mover, None)
        super().close()
        self._sockets.close()

    def _entered(self, result: socket.socket | Exception) -> None:
        if isinstance(result, Exception):
            if not self._sockets.closed:
                self._sockets.do_without(f"cannot reach {self._peer[0]} port {self._peer[1]}: {result}")
        elif self._sockets.closed:
            result.close()
        else:
            self._sockets.attach_further(self.mover, result)


class _TcpOutlet(NativeOutlet):
    max_chunks = MAX_CHUNKS

    def __init__(self, backend: TcpBackend) -> None:
        context = backend.context
        ring = None if context.table.device is None else context.ring("send")
        mover = context._core.add_stream(True)
        self._sockets = _Sockets(backend)
        self._tickets = [context.doorway.expect(self._adopt) for _ in range(_MAX_SOCKETS)]
        super().__init__(context, mover, b"".join(self._tickets), ring)

    def close(self) -> None:
        for ticket in self._tickets:
            self.context.doorway.revoke(ticket)
        super().close()
        self._sockets.close()

    def _adopt(self, connection: socket.socket) -> None:
        if self._sockets.attached:
            self._sockets.attach_further(self.mover, connection)
        else:
            self._sockets.attach_first(self.mover, connection)
