"""The sending instances that this rank has asked for requests."""

from functools import partial

from kvferry.backends.registry import Backends
from kvferry.errors import PeerLostError
from kvferry.native import events
from kvferry.transfer.control.network import Network
from kvferry.transfer.control.profile import Identity
from kvferry.transfer.recv.routes import RemoteInstance
from kvferry.transfer.recv.target import no_plan


class RecvManager:
    def __init__(self, identity: Identity, backends: Backends, network: Network, queue: events.Events) -> None:
        self._identity, self._backends, self._network = identity, backends, network
        self.instances: dict[str, RemoteInstance] = {}
        queue.subscribe(events.NeedRoutes, lambda need: self._instance(need.instance).need_routes(need))
        queue.subscribe(events.NeedAborts, lambda need: self._instance(need.instance).need_aborts(need))
        queue.subscribe(events.NeedPlan, self._plan)

    def _instance(self, name: str) -> RemoteInstance:
        if name not in self.instances:
            retired = partial(self.instances.pop, name)
            self.instances[name] = RemoteInstance(name, self._identity, self._backends, self._network, retired)
        return self.instances[name]

    def _plan(self, need: events.NeedPlan) -> None:
        core = self._backends.context._core
        instance = self.instances.get(need.instance)
        target = instance.targets.get(need.connection) if instance else None
        lost = PeerLostError("the sender was lost while its offer was being planned")
        core.planned(need.serial, need.connection, target.plan(need) if target else no_plan(lost))
