"""One machine: the receiver maps the sender's pool, or else its staging ring.

Descriptors travel over an abstract Unix socket, so the two need only share a network namespace, and nothing is left
behind by a process that dies.
"""

import fcntl
import os
import secrets
import socket
from collections.abc import Iterable

import msgspec

from kvferry.backends.backend import Backend, Inlet, Outlet
from kvferry.backends.context import Context
from kvferry.backends.mapped import MappedInlet, machine
from kvferry.cache.memory import Segment, SharedMapping, find_segment
from kvferry.errors import BackendError

_FDS_A_MESSAGE = 253  # the kernel's limit


class _Greeting(msgspec.Struct, array_like=True):
    machine: bytes
    mailbox: bytes
    token: bytes


class ShmBackend(Backend):
    name = "shm"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.routes = ("pool", "ring") if context.table.device is None else ("ring",)

    def inlet(self, route: str) -> Inlet:
        return _ShmInlet(self.context, staged=route != "pool")

    def outlet(self, route: str, greeting: bytes) -> Outlet:
        peer = msgspec.msgpack.decode(greeting, type=_Greeting)
        if peer.machine != machine():
            raise BackendError("the peer is on another machine")
        if route == "pool" and self.context.table.device is not None:
            raise BackendError("the sender's pool is on a GPU")
        ring = None if route == "pool" else self.context.ring("send")
        segments = _segments([(ring.address, ring.nbytes)] if ring else self.context.table.layout.spans())
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as courier:
            courier.setblocking(False)
            try:
                courier.connect(_address(peer.mailbox))
            except OSError as error:
                raise BackendError(f"the peer is in another network namespace ({error})") from error
            for first in range(0, len(segments), _FDS_A_MESSAGE):
                socket.send_fds(courier, [peer.token], [s.fd for s in segments[first : first + _FDS_A_MESSAGE]])
        return Outlet(msgspec.msgpack.encode([segment.address for segment in segments]), ring)


def _address(mailbox: bytes) -> bytes:
    return b"\0kvferry-" + mailbox.hex().encode()


def _segments(spans: Iterable[tuple[int, int]]) -> list[Segment]:
    found: dict[Segment, None] = {}
    for span in spans:
        if not (segment := find_segment(*span)):
            raise BackendError("the sender's pool does not come from kvferry.allocate")
        found[segment] = None
    return list(found)


class _ShmInlet(MappedInlet):
    def __init__(self, context: Context, staged: bool) -> None:
        super().__init__(context, staged, "shared memory, staged" if staged else "shared memory")
        self._token, name = secrets.token_bytes(16), secrets.token_bytes(16)
        self._mailbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.on_close(self._mailbox.close)
        self._mailbox.bind(_address(name))
        self._mailbox.setblocking(False)
        self.greeting = msgspec.msgpack.encode(_Greeting(machine(), name, self._token))

    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        addresses = msgspec.msgpack.decode(reply, type=list[int])
        with self._mailbox:
            while addresses:
                token, fds, flags, _ = socket.recv_fds(self._mailbox, len(self._token), _FDS_A_MESSAGE)
                try:
                    if flags & socket.MSG_CTRUNC:
                        raise BackendError("this process is out of descriptors: raise `ulimit -n`")
                    if secrets.compare_digest(token, self._token):
                        for fd in fds:
                            self._map(addresses.pop(0), fd)
                finally:
                    for fd in fds:
                        os.close(fd)

    def _map(self, remote: int, fd: int) -> None:
        if not fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise BackendError("the sender's memory is not sealed against shrinking")
        copier = self.context.copier
        mapping = SharedMapping(fd, writable=copier.device is not None, populate=not self.staged)  # writable to pin it
        self.on_close(mapping.close)
        self.on_close(copier.reach(mapping.address, mapping.size))
        self.add(remote, mapping.size, mapping.address)
