"""Any two machines: chunks follow each other on one socket a link. csrc/net/stream.h moves them.

Native threads move a host pool's long runs in place, and pack its short ones in pieces that stay in the cache. GPU
pools pass through a ring of pinned memory.
"""

import socket

from kvferry.backends.backend import Backend, Inlet, Outlet
from kvferry.backends.context import Context
from kvferry.backends.native_ends import NativeInlet, NativeOutlet

_MAX_CHUNKS = 64  # with no slot to fill, small requests need not wait for each other's round trips


class TcpBackend(Backend):
    name = "tcp"

    def inlet(self, route: str) -> Inlet:
        return _TcpInlet(self.context)

    def outlet(self, route: str, greeting: bytes) -> Outlet:
        return _TcpOutlet(self.context)


class _TcpInlet(NativeInlet):
    staged, transport, max_chunks = True, "tcp", _MAX_CHUNKS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._socket: socket.socket | None = None
        self.ring = None if context.table.device is None else context.ring("receive")

    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        self._socket = self.context.doorway.enter(peer, reply)
        self._socket.setblocking(True)
        self.mover = self.context._core.add_stream(False)
        self.context._core.attach_stream(self.mover, self._socket.fileno())

    def close(self) -> None:
        super().close()
        if self._socket:
            self._socket.close()


class _TcpOutlet(NativeOutlet):
    def __init__(self, context: Context) -> None:
        self._socket: socket.socket | None = None
        ring = None if context.table.device is None else context.ring("send")
        super().__init__(context, context._core.add_stream(True), context.doorway.expect(self._adopt), ring)
        if not ring:
            self.max_chunks = _MAX_CHUNKS

    def _adopt(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.setblocking(True)
        self.context._core.attach_stream(self.mover, connection.fileno())

    def close(self) -> None:
        self.context.doorway.revoke(self.reply)
        super().close()
        if self._socket:
            self._socket.close()
