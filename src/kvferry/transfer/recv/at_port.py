"""The sending instance behind a source of the form `host:port`, whichever that is at the time."""

import time
from collections.abc import Callable

from kvferry.backends.registry import Backends
from kvferry.errors import KVFerryError, PeerLostError
from kvferry.native import events
from kvferry.native.faults import to_fault
from kvferry.transfer.control.address import HostPort
from kvferry.transfer.control.messages import Roster
from kvferry.transfer.control.network import Network
from kvferry.transfer.control.profile import Identity
from kvferry.transfer.recv.peer import SenderConnection
from kvferry.transfer.recv.routes import RemoteInstance

_BRIEF_DIAL_S = 1.0  # the failure of a dial as brief as this says nothing of a request that came after it began


class InstanceAtPort(RemoteInstance):
    """It has connections and routes of its own, so that other names of the same instance are not concerned.

    Once any of its ranks is lost the core keeps no route, and the next request asks the port again who listens there.
    `admit` is called with each answer, and may refuse it with a KVFerryError.
    """

    def __init__(
        self,
        address: HostPort,
        identity: Identity,
        backends: Backends,
        network: Network,
        on_retire: Callable[[], object],
        admit: Callable[["InstanceAtPort", SenderConnection], None],
    ) -> None:
        super().__init__(address.instance, identity, backends, network, on_retire)
        self.address, self._admit = address, admit
        self._entry: SenderConnection | None = None  # the rank that last answered at the port
        self._in_doubt = True
        self._probe: SenderConnection | None = None
        self._probe_began, self._serial_at_probe = 0.0, -1
        self._waiting: set[int | None] = set()  # DP groups, or None for all, that wait for the probe
        self._served_serial = -1  # of the newest request that was given the instance of `_entry`
        self._num_groups = 0

    def need_routes(self, need: events.NeedRoutes) -> None:
        self._last_serial = max(self._last_serial, need.serial)
        self._waiting.update(events.numbers(need.groups) or [None])
        if self._entry and not self._in_doubt:
            self._serve(self._entry)
        else:
            self._ask_port()

    def need_aborts(self, need: events.NeedAborts) -> None:
        self._aborts.add(need, self.senders.values())
        if self._in_doubt:
            self._ask_port()
        else:
            self._dial_roster()

    def on_change(self, sender: SenderConnection) -> None:
        if sender is self._probe:
            self._answered(sender)
        elif self.senders.get(sender.address) is sender:
            super().on_change(sender)

    def on_lost(self, sender: SenderConnection, error: KVFerryError) -> None:
        if sender is self._probe:
            self._unanswered(error)
        elif self.senders.get(sender.address) is sender:
            if sender.welcomed:
                self._doubt()
            if sender is self._entry:
                self._fail_served(error)
            super().on_lost(sender, error)

    def _ask_port(self) -> None:
        if not self._probe:
            self._probe_began, self._serial_at_probe = time.monotonic(), self._last_serial
            self._probe = self._dial(self.address, is_source=True)

    def _answered(self, probe: SenderConnection) -> None:
        try:
            self._admit(self, probe)
        except KVFerryError as refusal:
            probe.connection.close(refusal, idle=True)
            return
        self._probe = None
        if self._entry and self._entry.address.instance != probe.address.instance:
            self._leave_instance(PeerLostError(f"the peer has restarted: {self.address} now belongs to {probe.name}"))
        known = self.senders.get(probe.address)
        if known and known.welcomed and not known.connection.closed:
            probe.connection.close(PeerLostError("it was already connected"), idle=True)
            entry = known
        else:
            if known:
                self._replace(known)
            entry = self.senders[probe.address] = probe
        self._entry, self._in_doubt = entry, False
        super().on_change(entry)
        self._dial_roster()
        self._serve(entry)

    def _unanswered(self, error: KVFerryError) -> None:
        self._probe = None
        was_brief = time.monotonic() - self._probe_began < _BRIEF_DIAL_S
        serial = self._serial_at_probe if was_brief else self._last_serial
        self._fail_up_to(serial, error)
        if serial < self._last_serial and self._on_retire:
            self._ask_port()
        else:
            self._waiting.clear()
            self._retire_if_unreachable()

    def _serve(self, entry: SenderConnection) -> None:
        if not self._waiting:
            return
        groups, self._waiting, topology = self._waiting, set(), entry.profile.topology
        if self._num_groups not in (0, topology.dp):  # the core has asked for the groups of an earlier instance
            groups.add(None)
        self._served_serial, self._num_groups = self._last_serial, topology.dp
        self._search(topology, groups)

    def _doubt(self) -> None:
        self._in_doubt = True
        while self._kept:
            self._core.drop_route(self._name, self._kept.popitem()[0])

    def _fail_served(self, error: KVFerryError) -> None:
        """The requests that still lack a route to the instance which they were given."""
        self._searches.clear()
        self._fail_up_to(self._served_serial, error)

    def _fail_up_to(self, serial: int, error: KVFerryError) -> None:
        if self._on_retire:
            self._core.fail_entry(self._name, str(self.address), serial, to_fault(error), self._reachable())

    def _leave_instance(self, error: KVFerryError) -> None:
        """Ranks of the old instance may outlive the one that had the port."""
        self._doubt()
        self._fail_served(error)
        while self.senders:
            self.senders.popitem()[1].connection.close(error)
        self.targets.clear()
        self._roster = Roster(-1, {})

    def _replace(self, known: SenderConnection) -> None:
        """The probe has reached a rank that was being dialled, or dropped, under its own address."""
        known.connection.close(PeerLostError("it was already connected"), idle=True)
        self.targets.pop(known.connection.number, None)
        for search in self._searches.values():
            search.senders.pop(known.address, None)

    def _connections(self) -> list[SenderConnection]:
        return [*self.senders.values(), *filter(None, [self._probe])]
