"""One machine's GPUs: the receiver's kernel reads the sender's pool.

A pool that CUDA cannot export is staged through a ring on the sender's GPU, and GPUs without peer access through one
in host memory.
"""

import os
import secrets
import weakref
from functools import partial

import msgspec

from kvferry.backends.backend import Backend, Inlet, Outlet
from kvferry.backends.context import Context
from kvferry.backends.mapped import MappedInlet, machine
from kvferry.backends.shm import ShmBackend
from kvferry.errors import BackendError

# A process cannot open its own handles. It uses the addresses as they are, and holds on to their owner.
_owners: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()
_PROCESS = secrets.token_hex(8)


class _Export(msgspec.Struct, array_like=True):
    gpu: str
    owner: str
    allocations: list[tuple[int, bytes]]


class CudaIpcBackend(Backend):
    name = "cuda_ipc"
    routes = ("pool", "ring", "host")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if context.table.device is None and context.table.layout.groups:
            raise BackendError("cuda_ipc needs the cache in GPU memory, and this one is on the host: use shm or auto")

    def inlet(self, route: str) -> Inlet:
        return ShmBackend(self.context).inlet("ring") if route == "host" else _CudaInlet(self.context, route == "ring")

    def outlet(self, route: str, greeting: bytes) -> Outlet:
        if route == "host":
            return ShmBackend(self.context).outlet("ring", greeting)
        if greeting != machine():
            raise BackendError("the peer is on another machine")
        from kvferry.native.cuda import driver, memory

        gpu = driver.device(self.context.table.device)
        ring = self.context.ring("send", on_gpu=True) if route == "ring" else None
        spans = [(ring.address, ring.nbytes)] if ring else self.context.table.layout.spans()
        try:
            bases = {memory.allocation(gpu, address)[0] for address, _ in spans}
            allocations = [(base, memory.export(gpu, base)) for base in sorted(bases)]
        except BackendError as error:
            raise BackendError(f"CUDA cannot export the sender's memory (expandable segments?): {error}") from error
        owner = ring or self.context.table
        name = f"{_PROCESS}-{os.getpid()}-{id(owner)}"
        _owners[name] = owner
        return Outlet(msgspec.msgpack.encode(_Export(gpu.uuid, name, allocations)), ring)


class _CudaInlet(MappedInlet):
    def __init__(self, context: Context, staged: bool) -> None:
        super().__init__(context, staged, "CUDA IPC, staged" if staged else "CUDA IPC")
        self.greeting = machine()

    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        from kvferry.native.cuda import driver, memory

        export = msgspec.msgpack.decode(reply, type=_Export)
        gpu, theirs = driver.device(self.context.table.device), memory.find(export.gpu)
        if theirs is not None and not memory.can_access(gpu, theirs):
            raise BackendError(f"cuda:{gpu.ordinal} has no peer access to cuda:{theirs}")
        if (owner := _owners.get(export.owner)) and theirs is not None:
            self.on_close(lambda: owner)
            memory.enable_access(gpu, driver.device(theirs))
        for remote, handle in export.allocations:
            local = remote if owner else memory.attach(gpu, handle)
            if not owner:
                self.on_close(partial(gpu.release, driver.cu.cuIpcCloseMemHandle, local))
            base, size = memory.allocation(gpu, local)
            self.add(remote, base + size - local, local)
