"""The `nixl` backend and the two ends of its links."""

import bisect
import logging
import threading
from collections import defaultdict
from functools import cached_property, partial
from typing import Literal

import msgspec
import numpy as np

from kvferry.backends import fabric
from kvferry.backends.backend import Backend, Inlet, Outlet
from kvferry.backends.context import Context
from kvferry.backends.messages import Number
from kvferry.backends.nixl.agent import Agent
from kvferry.backends.nixl.read import Read, batches
from kvferry.copy.copier import Cancel, Copy
from kvferry.errors import BackendError, ProtocolError
from kvferry.reactor import Done

log = logging.getLogger("kvferry")

_CHUNKS_A_BATCH = 4


class _Greeting(msgspec.Struct, array_like=True):
    plugin: str
    on_gpu: bool
    direct: bool


class _Reply(msgspec.Struct, array_like=True):
    metadata: bytes
    device: Number | None
    probe: Number
    ranges: list[tuple[Number, Number]]


class NixlBackend(Backend):
    """Reading and being read have an agent each, so that no peer learns the way to the receiver's memory."""

    name = "nixl"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.routes = ("pool",) * context.config.direct + fabric.routes(context)
        self.loopback = fabric.is_loopback(context.config.host)
        self._lock = threading.Lock()
        self._agents: dict[tuple[str, bool], Agent] = {}
        self._spare: Agent | None = self._new_agent(self.loopback)  # made now, so that trouble shows at start-up
        self._spare.metadata()

    def inlet(self, route: str) -> Inlet:
        return _NixlInlet(self, route)

    def outlet(self, route: str, greeting: bytes) -> Outlet:
        context, config, peer = self.context, self.context.config, msgspec.msgpack.decode(greeting, type=_Greeting)
        if peer.plugin != config.nixl_plugin:
            raise BackendError(f"nixl_plugin is {peer.plugin!r} on the receiver, {config.nixl_plugin!r} on the sender")
        device = context.table.device if peer.on_gpu else None
        if route != "pool":
            if config.direct and not peer.direct:
                log.warning("a receiver has not set direct, so its reads are staged")
            ring = context.ring("send", device is not None)
        elif not config.direct:
            raise BackendError("the sender has not set direct")
        elif peer.on_gpu != (context.table.device is not None):
            raise BackendError("direct needs both pools on GPUs, or both on the host")
        else:
            ring = None
        ranges = [(ring.address, ring.nbytes)] if ring else self.pool_ranges
        agent, probe = self.agent("send", self.loopback), context.ring("probe", device is not None)
        agent.register([*ranges, (probe.address, probe.nbytes)], device)
        return Outlet(msgspec.msgpack.encode(_Reply(agent.metadata(), device, probe.address, ranges)), ring)

    def close(self) -> None:
        for agent in filter(None, [self._spare, *self._agents.values()]):
            agent.close()

    def agent(self, purpose: Literal["send", "receive"], loopback: bool) -> Agent:
        with self._lock:
            if (purpose, loopback) not in self._agents:
                if self._spare and loopback == self.loopback:
                    self._agents[purpose, loopback], self._spare = self._spare, None
                else:
                    self._agents[purpose, loopback] = self._new_agent(loopback)
            return self._agents[purpose, loopback]

    @cached_property
    def pool_ranges(self) -> list[tuple[int, int]]:
        """Buffers that touch are registered as one, unless they lie in two CUDA allocations."""
        table = self.context.table
        if table.device is None:
            return table.layout.regions
        from kvferry.copy.cuda import driver, memory

        gpu, ends = driver.device(table.device), defaultdict[int, dict[int, int]](dict)
        for address, size in sorted(table.layout.spans()):
            joined = ends[memory.allocation(gpu, address)[0]]
            begin, end = next(reversed(joined.items()), (0, 0))
            joined |= {begin: max(end, address + size)} if address <= end else {address: address + size}
        return [(begin, end - begin) for joined in ends.values() for begin, end in joined.items()]

    def _new_agent(self, loopback: bool) -> Agent:
        return Agent(self.context.config.nixl_plugin, loopback, self.context.table.device)


class _NixlInlet(fabric.FabricInlet):
    def __init__(self, backend: NixlBackend, route: str) -> None:
        super().__init__(backend.context)
        self._backend, self.staged = backend, route != "pool"
        self._peer: str | None = None
        self._reads: dict[object, Read] = {}
        self._closed = False
        config, on_gpu = self.context.config, self.context.table.device is not None and route != "host"
        self.greeting = msgspec.msgpack.encode(_Greeting(config.nixl_plugin, on_gpu, config.direct))

    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        sender = msgspec.msgpack.decode(reply, type=_Reply)
        on_gpu, self._ranges = sender.device is not None, sorted(sender.ranges)
        agent = self._agent = self._backend.agent("receive", fabric.is_loopback(peer[0]))
        scratch = self.context.ring("probe", on_gpu)
        agent.register([(scratch.address, scratch.nbytes)], scratch.device)
        self._peer = agent.connect(sender.metadata)
        self._post = partial(agent.read, self._peer, device=scratch.device, their_device=sender.device)
        self.probe(sender.probe, scratch)
        self.accept(agent.transport(self._peer, on_gpu), on_gpu, peer)
        if self.staged:
            self.ring = self.context.ring("receive", on_gpu)
        else:
            self.transport += ", direct"
        mine = [(self.ring.address, self.ring.nbytes)] if self.ring else self._backend.pool_ranges
        agent.register(mine, scratch.device)
        self._borders = np.array([address for address, _ in (*mine, *self._ranges)], np.int64)

    def locate(self, address: int, nbytes: int) -> int:
        index = bisect.bisect_left(self._ranges, (address + 1,))
        if not index or address + nbytes > sum(self._ranges[index - 1]):
            raise ProtocolError(f"the sender named {nbytes} bytes at {address:#x}, outside the memory that it exposes")
        return address

    def read(self, copy: Copy, tag: int, done: Done) -> Cancel:
        if copy.dst:
            pieces = [np.array([[copy.src, copy.dst, copy.nbytes]], np.int64)]
        else:
            pieces = batches(copy.plan, _CHUNKS_A_BATCH * self.context.chunk_bytes, self._borders)
        key = object()

        def ended(error: Exception | None) -> None:
            self._forget(key)
            done(error)

        def cancel() -> bool:
            if stopped := read.cancel():
                self._forget(key)
            return stopped

        read = self._reads[key] = Read(self.context.reactor, self._agent, self._post, pieces, ended)
        return cancel

    def close(self) -> None:
        self._closed = True
        for read in self._reads.values():
            read.stop(BackendError("the link is closed"))
        self._forget(None)

    def _forget(self, key: object) -> None:
        self._reads.pop(key, None)
        if self._closed and not self._reads and self._peer:
            peer, self._peer = self._peer, None
            self._agent.disconnect(peer)
