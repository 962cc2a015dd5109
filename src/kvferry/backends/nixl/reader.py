"""The receiver's end of a link on which NIXL reads."""

import bisect
from collections import defaultdict
from functools import partial

import msgspec
import numpy as np

from kvferry.backends import fabric
from kvferry.backends.context import Context
from kvferry.backends.messages import Number
from kvferry.backends.nixl.agents import Agents
from kvferry.backends.nixl.mail import Mailbox
from kvferry.backends.nixl.read import Read, batches
from kvferry.cache.layout import join_spans
from kvferry.cache.page_table import PageTable
from kvferry.copy.copier import Cancel, Copy
from kvferry.errors import BackendError, ProtocolError
from kvferry.reactor import Done

_CHUNKS_A_BATCH = 4


class Greeting(msgspec.Struct, array_like=True):
    plugin: str
    on_gpu: bool
    direct: bool


class Reply(msgspec.Struct, array_like=True):
    metadata: bytes
    named: bool
    device: Number | None
    probe: Number
    ranges: list[tuple[Number, Number]]


def pool_ranges(table: PageTable) -> list[tuple[int, int]]:
    """Buffers that touch are registered as one, unless they lie in two CUDA allocations."""
    if table.device is None:
        return table.layout.regions
    from kvferry.copy.cuda import driver, memory

    gpu, allocations = driver.device(table.device), defaultdict(list)
    for address, size in sorted(table.layout.spans()):
        allocations[memory.allocation(gpu, address)[0]].append((address, size))
    return [region for spans in allocations.values() for region in join_spans(spans)]


class Reader(fabric.FabricInlet):
    def __init__(self, context: Context, agents: Agents, mailbox: Mailbox, route: str) -> None:
        super().__init__(context)
        self._agents, self._mailbox, self.staged = agents, mailbox, route != "pool"
        self._peer: str | None = None
        self._reads: dict[object, Read] = {}
        self._closed = False
        config, on_gpu = self.context.config, self.context.table.device is not None and route != "host"
        self.greeting = msgspec.msgpack.encode(Greeting(config.nixl_plugin, on_gpu, config.direct))

    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        sender = msgspec.msgpack.decode(reply, type=Reply)
        on_gpu, self._ranges = sender.device is not None, sorted(sender.ranges)
        loopback = fabric.is_loopback(peer[0])
        agent = self._agent = self._agents.get("read", loopback)
        scratch = self.context.ring("probe", on_gpu)
        agent.register([(scratch.address, scratch.nbytes)], scratch.device)
        self._peer = agent.connect(sender.metadata)
        self._post = partial(agent.read, self._peer, device=scratch.device, their_device=sender.device)
        self.probe(sender.probe, scratch)
        transport = agent.transport(self._peer, on_gpu)
        if self.staged and not on_gpu and fabric.is_slow(transport):
            if sender.named or self.context.config.backend == "nixl":  # otherwise backend tcp does better
                self._mailbox.awaited[peer] = loopback, transport.partition(" (")[0]
            raise BackendError(f"UCX can read from the sender only by {transport}")
        self.accept(transport, on_gpu, peer)
        if self.staged:
            self.ring = self.context.ring("receive", on_gpu)
        else:
            self.transport += ", direct"
        mine = [(self.ring.address, self.ring.nbytes)] if self.ring else pool_ranges(self.context.table)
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
