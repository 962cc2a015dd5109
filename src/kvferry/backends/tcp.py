"""Any two machines: chunks follow each other on one socket a link, with no framing of their own.

Native threads move a host pool's long runs in place, and pack its short ones in pieces that stay in the cache. GPU
pools pass through a ring of pinned memory.
"""

import socket

from kvferry.backends.backend import Backend, Inlet, Outlet
from kvferry.backends.context import Context
from kvferry.copy.copier import Cancel, Copy
from kvferry.copy.crew import Crew, Task
from kvferry.errors import ProtocolError
from kvferry.reactor import Done

_MAX_CHUNKS = 64  # with no slot to fill, small requests need not wait for each other's round trips


class TcpBackend(Backend):
    name = "tcp"

    def inlet(self, route: str) -> Inlet:
        return _TcpInlet(self.context)

    def outlet(self, route: str, greeting: bytes) -> Outlet:
        return _TcpOutlet(self.context)


class _Pipe:
    def __init__(self, context: Context, task: Task, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._connection = connection
        self.crew = Crew(context.reactor, task, socket=connection.fileno())

    def close(self) -> None:
        self.crew.close()
        self._connection.close()


class _TcpInlet(Inlet):
    staged, transport, max_chunks = True, "tcp", _MAX_CHUNKS

    def __init__(self, context: Context) -> None:
        self._context = context
        self._pipe: _Pipe
        self.ring = None if context.table.device is None else context.ring("receive")

    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        connection = self._context.doorway.enter(peer, reply)
        with self._context.reactor:
            self._pipe = _Pipe(self._context, Task.RECEIVE, connection)

    def read(self, copy: Copy, tag: int, done: Done) -> Cancel:
        return self._pipe.crew.start(copy._replace(src=0), done)

    def discard(self, nbytes: int) -> None:
        self._pipe.crew.drain(nbytes)

    def close(self) -> None:
        if hasattr(self, "_pipe"):
            self._pipe.close()


class _TcpOutlet(Outlet):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._pipe: _Pipe | None = None
        ring = None if context.table.device is None else context.ring("send")
        super().__init__(context.doorway.expect(self._adopt), ring)
        if not ring:
            self.max_chunks = _MAX_CHUNKS

    def _adopt(self, connection: socket.socket) -> None:
        self._pipe = _Pipe(self._context, Task.SEND, connection)

    def post(self, copy: Copy, tag: int, done: Done) -> Cancel:
        if not self._pipe:
            raise ProtocolError("the receiver asked for bytes before it made its data connection")
        return self._pipe.crew.start(copy, done)

    def close(self) -> None:
        self._context.doorway.revoke(self.reply)
        if self._pipe:
            self._pipe.close()
