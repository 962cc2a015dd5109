"""The receiver's end of a link on which NIXL reads."""

from collections import defaultdict
from functools import partial
from typing import Annotated

import msgspec

from kvferry.backends import fabric
from kvferry.backends.context import Context
from kvferry.backends.copier import Cancel, Copy
from kvferry.backends.native_ends import NativeInlet
from kvferry.backends.nixl.agents import Agents
from kvferry.backends.nixl.tcp_fallback import Awaited
from kvferry.backends.ucx.log import explained
from kvferry.cache.layout import join_spans
from kvferry.cache.page_table import PageTable
from kvferry.errors import BackendError
from kvferry.reactor import Done

_CHUNKS_A_BATCH = 4

Number = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]


class Greeting(msgspec.Struct, array_like=True):
    plugin: str
    on_gpu: bool
    direct: bool


class ProbeReply(msgspec.Struct, array_like=True):
    metadata: bytes
    named: bool
    device: Number | None
    probe: Number


class Reply(msgspec.Struct, array_like=True):
    metadata: bytes
    ranges: list[tuple[Number, Number]]


def pool_ranges(table: PageTable) -> list[tuple[int, int]]:
    """Buffers that touch are registered as one, unless they lie in two CUDA allocations."""
    if table.device is None:
        return table.layout.regions
    from kvferry.native.cuda import driver, memory

    gpu, allocations = driver.device(table.device), defaultdict(list)
    for address, size in sorted(table.layout.spans()):
        allocations[memory.allocation(gpu, address)[0]].append((address, size))
    return [region for spans in allocations.values() for region in join_spans(spans)]


class NixlReader(NativeInlet, fabric.FabricInlet):
    def __init__(self, context: Context, agents: Agents, awaited: Awaited, route: str) -> None:
        super().__init__(context)
        self._agents, self._awaited, self.staged = agents, awaited, route != "pool"
        self._peer: str | None = None
        self._probing = self._closed = False
        on_gpu = context.table.device is not None and route != "host"
        self.greeting = msgspec.msgpack.encode(Greeting(context.config.nixl_plugin, on_gpu, context.config.direct))

    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        context, sender = self.context, msgspec.msgpack.decode(reply, type=ProbeReply)
        on_gpu, loopback = sender.device is not None, fabric.is_loopback(peer[0])
        if context.config.nixl_plugin != "UCX":
            self.await_answer(self._agents.trials.of(peer[0], sender.metadata))
        agent = self._agent = self._agents.get("read", loopback).take()
        scratch = context.ring("probe", on_gpu)
        agent.register([(scratch.address, scratch.nbytes)], scratch.device)
        self._peer = agent.connect(sender.metadata)
        self._device = scratch.device
        self._spec = self._peer, self._device, sender.device, _CHUNKS_A_BATCH * context.chunk_bytes
        self.mover = context._core.add_nixl_reader(agent.spec, self._spec, [])
        with explained():
            self.probe(sender.probe, scratch)
        transport = agent.transport(self._peer, on_gpu)
        if self.staged and not on_gpu and fabric.is_slow(transport):
            if sender.named or context.config.backend == "nixl":
                self._awaited.add(peer, loopback, transport.partition(" (")[0])
            else:  # backend tcp does better
                self._awaited.discard(peer)
            raise BackendError(f"UCX can read from the sender only by {transport}")
        self.accept(transport, on_gpu, peer)

    def complete(self, reply: bytes) -> None:
        context, sender = self.context, msgspec.msgpack.decode(reply, type=Reply)
        self._agent.update(sender.metadata)
        if self.staged:
            self.ring = context.ring("receive", self._device is not None)
        else:
            self.transport += ", direct"
        ours = [(self.ring.address, self.ring.nbytes)] if self.ring else pool_ranges(context.table)
        self._agent.register(ours, self._device)
        self.windows = sorted(((address, nbytes), address) for address, nbytes in sender.ranges)
        borders = [address for address, _ in (*ours, *sender.ranges)]
        context._core.close_mover(self.mover)
        self.mover = context._core.add_nixl_reader(self._agent.spec, self._spec, borders)

    def read(self, copy: Copy, tag: int, done: Done) -> Cancel:
        """Only the probe comes through Python."""

        def ended(error: Exception | None) -> None:
            self._probing = False
            self._disconnect_if_idle()
            done(error)

        cancel = super().read(copy, tag, ended)
        self._probing = True
        return cancel

    def close(self) -> None:
        super().close()
        self._closed = True
        self._disconnect_if_idle()

    def _disconnect_if_idle(self) -> None:
        if self._closed and not self._probing and self._peer:
            self.context.reactor.clean_up(partial(self._agent.disconnect, self._peer))
            self._peer = None
