"""The GPUs of one machine, or of one NVLink domain: the receiver's kernel reads the sender's pool.

A pool that the receiver cannot map is staged through a ring on the sender's GPU, and GPUs without peer access through
one in host memory. Trying the pool also shows whether a ring on that GPU could be read, so none is made in vain.
"""

import os
import secrets
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from kvferry.backends.backend import Backend, Inlet, Outlet
from kvferry.backends.context import Context
from kvferry.backends.descriptors import Courier, Mailbox, MailboxAddress
from kvferry.backends.mapped import ANOTHER_MACHINE, MappedInlet, machine
from kvferry.backends.native_ends import PulledOutlet
from kvferry.backends.ring import Ring
from kvferry.backends.shm import ShmBackend
from kvferry.cache.page_table import PageTable
from kvferry.errors import BackendError, UsageError
from kvferry.native.cuda.allocation import Allocation

if TYPE_CHECKING:
    from kvferry.native.cuda.driver import Device
    from kvferry.native.cuda.exporting import Importer

# A process cannot open its own legacy handles. It uses the addresses as they are, and holds on to their owner.
_owners: weakref.WeakValueDictionary[int, Ring | PageTable] = weakref.WeakValueDictionary()
_NONCE = secrets.token_hex(8)


class _Greeting(msgspec.Struct, array_like=True):
    machine: bytes
    process: str
    gpu: str
    fabric: bool
    mailbox: MailboxAddress
    unreachable: dict[str, str]  # the GPUs that the receiver has failed to read, each with the reason


class _Reply(msgspec.Struct, array_like=True):
    machine: bytes
    process: str
    gpu: str
    allocations: list[Allocation] = []
    owner: int | None = None  # a key of `_owners`, in place of the allocations
    refusal: str | None = None  # why there are neither
    probe: list[Allocation] = []  # a little memory of the kind that a ring would have, which needs no descriptor


class CudaIpcBackend(Backend):
    name = "cuda_ipc"
    routes = ("pool", "ring", "host")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if context.table.device is None and context.table.layout.groups:
            raise BackendError("cuda_ipc needs the cache in GPU memory, and this one is on the host: use shm or auto")
        self._unreachable: dict[str, str] = {}

    def inlet(self, route: str) -> Inlet:
        if route == "host":
            return ShmBackend(self.context).inlet("ring")
        return _CudaInlet(self.context, route == "ring", self._unreachable)

    def outlet(self, route: str, greeting: bytes) -> Outlet:
        if route == "host":
            return ShmBackend(self.context).outlet("ring", greeting)
        from kvferry.native.cuda import exporting, virtual

        gpu, peer = _gpu(self.context), msgspec.msgpack.decode(greeting, type=_Greeting)
        is_local, fabric = peer.machine == machine(), virtual.offers_fabric(gpu)
        if not is_local and not (fabric and peer.fabric):
            raise BackendError(ANOTHER_MACHINE)
        if route == "ring" and gpu.uuid in peer.unreachable:
            raise BackendError(peer.unreachable[gpu.uuid])
        if route == "ring" and fabric and not peer.fabric:
            raise BackendError("the sender's ring would have only a fabric handle: give the receiver its IMEX channel")
        ring = self.context.ring("send", on_gpu=True) if route == "ring" else None
        with ExitStack() as stack:
            courier = None
            with suppress(BackendError):  # other handles need none
                courier = stack.enter_context(closing(Courier(self.context, peer.mailbox)))
            importer = exporting.Importer(is_local, courier is not None, peer.fabric)
            reply = _share(gpu, ring or self.context.table, peer, importer)
            if not ring and peer.process != _process():
                probe = self.context.ring("probe", on_gpu=True)
                reply.probe = _share(gpu, probe, peer, importer).allocations
            if courier:
                courier.send([exporting.descriptor(gpu, each) for each in reply.allocations if not each.handle])
        remappable = [each.address for each in reply.allocations if each.kind == "virtual"]
        if remappable and not ring:
            return _RemappableOutlet(msgspec.msgpack.encode(reply), self.context.table, remappable[0])
        return PulledOutlet(msgspec.msgpack.encode(reply), ring)


class _RemappableOutlet(Outlet):
    """Makes `send` refuse a pool that has slept, since the receiver would read the memory that it had before."""

    def __init__(self, reply: bytes, table: PageTable, address: int) -> None:
        from kvferry.native.cuda import exporting

        super().__init__(reply)
        self._table, self._mapping_id = table, partial(exporting.mapping_id, address)
        self._exported_id = self._mapping_id()
        table._send_checks.append(self._check)

    def close(self) -> None:
        self._table._send_checks.remove(self._check)

    def _check(self) -> None:
        if self._mapping_id() != self._exported_id:
            raise UsageError(
                "the pool was unmapped, as in sleep mode, and a receiver still reads its old memory: "
                "close this Transceiver, and make a new one"
            )


class _CudaInlet(MappedInlet):
    def __init__(self, context: Context, staged: bool, unreachable: dict[str, str]) -> None:
        from kvferry.native.cuda import virtual

        super().__init__(context, staged, "CUDA IPC")
        self._gpu, self._unreachable = _gpu(context), unreachable
        fabric = virtual.offers_fabric(self._gpu)
        self._mailbox = Mailbox(context)
        self.on_close(self._mailbox.close)
        greeting = _Greeting(machine(), _process(), self._gpu.uuid, fabric, self._mailbox.address, unreachable.copy())
        self.greeting = msgspec.msgpack.encode(greeting)

    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        sender = msgspec.msgpack.decode(reply, type=_Reply)
        carrier = "CUDA IPC" if sender.machine == machine() else "multi-node NVLink"
        self.transport = f"{carrier}, staged" if self.staged else carrier
        with closing(self._mailbox), closing(self._mailbox.receive()) as fds:
            if not self.staged:
                self._check_access(sender)
            if sender.refusal:
                raise BackendError(sender.refusal)
            if sender.owner is None:
                windows = self._map(sender, sender.allocations, fds)
            else:
                windows = self._borrow(_owners[sender.owner])
        for window in windows:
            self.add(*window)

    def _check_access(self, sender: _Reply) -> None:
        """Note whether a ring on the sender's GPU could be read, and raise if its pool cannot be read either."""
        from kvferry.native.cuda import memory

        theirs = memory.find(sender.gpu)
        if theirs is not None and not memory.can_access(self._gpu, theirs):
            self._unreachable[sender.gpu] = f"cuda:{self._gpu.ordinal} has no peer access to cuda:{theirs}"
            raise BackendError(self._unreachable[sender.gpu])
        try:
            self._map(sender, sender.probe, iter(()))
        except BackendError as error:
            self._unreachable[sender.gpu] = str(error)
            if sender.machine != machine():  # on one machine, the pool may have another kind of handle than a ring
                raise
        else:
            self._unreachable.pop(sender.gpu, None)

    def _map(self, sender: _Reply, allocations: list[Allocation], fds: Iterator[int]) -> list[tuple[int, int, int]]:
        from kvferry.native.cuda import importing, memory

        mapping = importing.Mapping(self._gpu, sender.process, fds)
        self.on_close(mapping.close)
        try:
            return mapping.add(allocations)
        except BackendError as error:
            if sender.machine != machine():
                raise BackendError(f"{ANOTHER_MACHINE}, which NVLink does not reach ({error})") from error
            is_hidden = memory.find(sender.gpu) is None
            hint = ", and it does not see that GPU (CUDA_VISIBLE_DEVICES)" if is_hidden else ""
            raise BackendError(f"the receiver cannot map the sender's GPU memory ({error}){hint}") from error

    def _borrow(self, owner: Ring | PageTable) -> list[tuple[int, int, int]]:
        from kvferry.native.cuda import driver, memory

        self.on_close(lambda: owner)
        memory.enable_access(self._gpu, driver.device(owner.device))
        return [(address, size, address) for address, size in _regions(owner)]


def _share(gpu: "Device", owner: Ring | PageTable, peer: _Greeting, importer: "Importer") -> _Reply:
    """A refusal is part of the reply, so that the receiver still learns which GPU it is."""
    from kvferry.native.cuda import exporting

    reply, is_own_process = _Reply(machine(), _process(), gpu.uuid), peer.process == _process()
    if not (is_own_process and peer.gpu == gpu.uuid):
        try:
            reply.allocations = exporting.export(gpu, _regions(owner), importer)
        except BackendError as error:
            reply.refusal = str(error)
            return reply
    if is_own_process and all(each.kind == "plain" for each in reply.allocations):  # peer access covers no other kind
        _owners[id(owner)] = owner
        reply.allocations, reply.owner = [], id(owner)
    return reply


def _regions(owner: Ring | PageTable) -> list[tuple[int, int]]:
    return [(owner.address, owner.nbytes)] if isinstance(owner, Ring) else owner.layout.regions


def _gpu(context: Context) -> "Device":
    if context.table.device is None:
        raise BackendError("this rank holds no GPU memory")
    from kvferry.native.cuda import driver

    return driver.device(context.table.device)


def _process() -> str:
    """Differs in a forked child, and in a process with the same id in another container."""
    return f"{_NONCE}-{os.getpid()}"
