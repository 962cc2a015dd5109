"""The sending instances that this rank has asked for requests."""

from functools import partial

from kvferry.backends.registry import Backends
from kvferry.errors import BusyError, PeerIncompatibleError, PeerLostError
from kvferry.native import events
from kvferry.transfer.control.address import Address, HostPort, parse_source
from kvferry.transfer.control.causes import loopback_note
from kvferry.transfer.control.network import Network
from kvferry.transfer.control.profile import Identity
from kvferry.transfer.recv.at_port import InstanceAtPort
from kvferry.transfer.recv.probe import Probe
from kvferry.transfer.recv.routes import RemoteInstance
from kvferry.transfer.recv.target import no_plan

_MAX_ALIASES = 16  # of one instance. Each has connections of its own, and one DNS record can give a host endless names.
_ABORTS_LOOK_S = 0.02


class RecvManager:
    def __init__(self, identity: Identity, backends: Backends, network: Network, queue: events.Events) -> None:
        self._identity, self._backends, self._network = identity, backends, network
        self.instances: dict[str, RemoteInstance] = {}
        self._aliases: dict[str, tuple[str, InstanceAtPort]] = {}  # with the instance that each reaches, oldest first
        self._num_aborts = 0
        self.num_aborts_sent = 0  # or given up on. A drain waits for the rest.
        queue.subscribe(events.NeedRoutes, lambda need: self._instance(need.instance, need.entry).need_routes(need))
        queue.subscribe(events.NeedAborts, self._abort)
        queue.subscribe(events.NeedPlan, self._plan)

    def probe(self, address: Address, via: HostPort | None = None) -> Probe:
        return Probe(self._identity, self._backends, self._network, address, via)

    def _instance(self, name: str, entry: str) -> RemoteInstance:
        if name not in self.instances:
            source = parse_source(entry)
            shared = self._identity, self._backends, self._network, partial(self._retired, name)
            if isinstance(source, HostPort):
                self.instances[name] = InstanceAtPort(source, *shared, self._admit)
            else:
                self.instances[name] = RemoteInstance(name, *shared)
        return self.instances[name]

    def _abort(self, need: events.NeedAborts) -> None:
        if self._num_aborts == self.num_aborts_sent:
            self._backends.context.reactor.call_later(0, self._count_aborts)
        self._num_aborts += 1
        self._instance(need.instance, need.entry).need_aborts(need)

    def _count_aborts(self) -> None:
        if any(instance.is_sending_aborts for instance in self.instances.values()):
            self._backends.context.reactor.call_later(_ABORTS_LOOK_S, self._count_aborts)
        else:
            self.num_aborts_sent = self._num_aborts

    def _retired(self, name: str) -> None:
        del self.instances[name]
        self._aliases.pop(name, None)

    def _admit(self, at_port: InstanceAtPort, found: Address) -> None:
        """An alias is a `host:port` other than the one in the address of the rank that listens there."""
        source = at_port.address
        if found.instance == self._network.address.instance:
            raise PeerIncompatibleError(
                f"source {source} is a port of the receiving instance itself{loopback_note(source.host)}"
            )
        self._aliases.pop(source.instance, None)
        if source == (found.host.lower(), found.port):
            return
        others = [alias for instance, alias in self._aliases.values() if instance == found.instance]
        if len(others) >= _MAX_ALIASES and not any(alias.close_if_unused() for alias in others):
            raise BusyError(f"source {source}: {found} is already in use under {_MAX_ALIASES} other names")
        self._aliases[source.instance] = found.instance, at_port

    def _plan(self, need: events.NeedPlan) -> None:
        core = self._backends.context._core
        instance = self.instances.get(need.instance)
        target = instance.targets.get(need.connection) if instance else None
        lost = PeerLostError("the sender was lost while its offer was being planned")
        core.planned(need.serial, need.connection, target.plan(need) if target else no_plan(lost))
