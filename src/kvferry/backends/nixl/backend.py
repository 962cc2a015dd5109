"""The `nixl` backend: its routes, and the sender's end of those on which the receiver reads."""

import logging
from functools import partial

import msgspec

from kvferry.backends import fabric
from kvferry.backends.backend import Backend, Inlet, Outlet
from kvferry.backends.context import Context
from kvferry.backends.native_ends import PulledOutlet
from kvferry.backends.nixl.agents import Agents
from kvferry.backends.nixl.reader import Greeting, NixlReader, ProbeReply, Reply, pool_ranges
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
        self._awaited = Awaited()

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
        if route != "pool":
            if config.direct and not peer.direct:
                log.warning("a receiver has not set direct, so its reads are staged")
        elif not config.direct:
            raise BackendError("the sender has not set direct")
        elif peer.on_gpu != (context.table.device is not None):
            raise BackendError("direct needs both pools on GPUs, or both on the host")
        return _ReadOutlet(context, self._agents, route != "pool", context.table.device if peer.on_gpu else None)

    def close(self) -> None:
        self._agents.close()


class _ReadOutlet(PulledOutlet, fabric.FabricOutlet):
    def __init__(self, context: Context, agents: Agents, staged: bool, device: int | None) -> None:
        self._context, self._staged, self._device = context, staged, device
        self._agents = agents.get("send", agents.loopback)
        self._agent = self._agents.take()
        try:
            probe = context.ring("probe", device is not None)
            self._register([(probe.address, probe.nbytes)])
            reply = ProbeReply(self._agent.metadata(), context.config.backend == "nixl", device, probe.address)
        except Exception:
            self._agents.give(self._agent)
            raise
        super().__init__(msgspec.msgpack.encode(reply))

    def complete(self) -> None:
        if self._staged:
            self.ring = self._context.ring("send", self._device is not None)
        ranges = [(self.ring.address, self.ring.nbytes)] if self.ring else pool_ranges(self._context.table)
        self._register(ranges)
        self.reply = msgspec.msgpack.encode(Reply(self._agent.metadata(), ranges))

    def close(self) -> None:
        self._context.reactor.clean_up(partial(self._agents.give, self._agent))

    def _register(self, ranges: list[tuple[int, int]]) -> None:
        """An agent dials itself as it starts. If a firewall has dropped that, it can never register memory again."""
        try:
            self._agent.register(ranges, self._device)
        except BackendError:
            self._agents.retire(self._agent, "NIXL could not register memory; new links use another agent")
            raise
