"""One machine and network namespace: the receiver maps the sender's pool, or else its staging ring."""

import fcntl
from collections.abc import Iterable
from contextlib import closing, nullcontext

import msgspec

from kvferry.backends.backend import Backend, Inlet, Outlet
from kvferry.backends.context import Context
from kvferry.backends.descriptors import Courier, Mailbox, MailboxAddress
from kvferry.backends.mapped import ANOTHER_MACHINE, MappedInlet, machine
from kvferry.backends.native_ends import PulledOutlet
from kvferry.cache.memory import Segment, SharedMapping, find_segment
from kvferry.errors import BackendError


class _Greeting(msgspec.Struct, array_like=True):
    machine: bytes
    mailbox: MailboxAddress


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
            raise BackendError(ANOTHER_MACHINE)
        with closing(Courier(self.context, peer.mailbox)) as courier:
            if route == "pool" and self.context.table.device is not None:
                raise BackendError("the sender's pool is on a GPU")
            ring = None if route == "pool" else self.context.ring("send")
            segments = _segments([(ring.address, ring.nbytes)] if ring else self.context.table.layout.spans())
            courier.send([nullcontext(segment.fd) for segment in segments])
        return PulledOutlet(msgspec.msgpack.encode([segment.address for segment in segments]), ring)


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
        self._mailbox = Mailbox(context)
        self.on_close(self._mailbox.close)
        self.greeting = msgspec.msgpack.encode(_Greeting(machine(), self._mailbox.address))

    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        with closing(self._mailbox), closing(self._mailbox.receive()) as fds:
            for address in msgspec.msgpack.decode(reply, type=list[int]):
                self._map(address, next(fds))

    def _map(self, remote: int, fd: int) -> None:
        if not fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise BackendError("the sender's memory is not sealed against shrinking")
        copier = self.context.copier
        mapping = SharedMapping(fd, writable=copier.device is not None, populate=not self.staged)  # writable to pin it
        self.on_close(mapping.close)
        self.on_close(copier.reach(mapping.address, mapping.size))
        self.add(remote, mapping.size, mapping.address)
