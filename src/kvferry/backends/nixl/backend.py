"""The `nixl` backend: its routes, and the sender's end of those on which the receiver reads."""

import logging

import msgspec

from kvferry.backends import fabric
from kvferry.backends.backend import Backend, Inlet, Outlet
from kvferry.backends.context import Context
from kvferry.backends.native_ends import MAX_CHUNKS
from kvferry.backends.nixl.agents import Agents
from kvferry.backends.nixl.reader import Greeting, NixlReader, Reply, pool_ranges
from kvferry.backends.nixl.tcp_fallback import Awaited, MailInlet, MailOutlet
from kvferry.errors import BackendError

log = logging.getLogger("kvferry")


class NixlBackend(Backend):
    name = "nixl"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        staged = (*fabric.routes(context), "mail")
        self.routes = ("pool", *staged) if context.config.direct else staged
        self._agents = Agents(context)
        self._awaited: Awaited = {}

    def inlet(self, route: str) -> Inlet:
        if route == "mail":
            return MailInlet(self.context, self._agents, self._awaited)
        return NixlReader(self.context, self._agents, self._awaited, route)

    def outlet(self, route: str, greeting: bytes) -> Outlet:
        if route == "mail":
            return MailOutlet(self.context, self._agents, greeting)
        context, config, peer = self.context, self.context.config, msgspec.msgpack.decode(greeting, type=Greeting)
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
        ranges = [(ring.address, ring.nbytes)] if ring else pool_ranges(context.table)
        agent, probe = self._agents.get("send", self._agents.loopback), context.ring("probe", device is not None)
        agent.register([*ranges, (probe.address, probe.nbytes)], device)
        reply = Reply(agent.metadata(), config.backend == "nixl", device, probe.address, ranges)
        outlet = Outlet(msgspec.msgpack.encode(reply), ring)
        outlet.max_chunks = MAX_CHUNKS
        return outlet

    def close(self) -> None:
        self._agents.close()
