"""The sending instance behind a source of the form `host:port`, whichever that is at the time."""

import logging
import time
from collections.abc import Callable

from kvferry.backends.registry import Backends
from kvferry.errors import KVFerryError, PeerLostError
from kvferry.native import events
from kvferry.native.faults import to_fault
from kvferry.transfer.control.address import Address, HostPort
from kvferry.transfer.control.connection import Connection
from kvferry.transfer.control.messages import Roster
from kvferry.transfer.control.network import Network
from kvferry.transfer.control.profile import Identity
from kvferry.transfer.recv.peer import SenderConnection
from kvferry.transfer.recv.routes import RemoteInstance

log = logging.getLogger("kvferry")

_BRIEF_DIAL_S = 1.0  # the failure of a dial as brief as this says nothing of a request that came after it began


class InstanceAtPort(RemoteInstance):
    """The port is only asked for its rank's address, and that is dialled like one from a roster.

    It has connections and routes of its own, since the core keeps those by the source's name.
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
        admit: Callable[["InstanceAtPort", Address], None],
    ) -> None:
        super().__init__(address.instance, identity, backends, network, on_retire)
        self.address, self._admit = address, admit
        self._entry: SenderConnection | None = None  # the rank that last answered at the port
        self._in_doubt = True
        self._lookup: Connection | None = None  # a probe is first this,
        self._probe: SenderConnection | None = None  # and then the rank that it found, until its welcome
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
        if self.senders.get(sender.address) is not sender:
            return
        if sender.welcomed:
            self._doubt()
        if sender is self._entry:
            self._fail_served(error)
        if sender is self._probe:
            self._probe = None
            if sender.welcomed:  # its connection was closing when the port named it
                self._ask_port()
            else:
                self._unanswered(self._not_as_advertised(sender, error))
        super().on_lost(sender, error)

    def close_if_unused(self) -> bool:
        owes_aborts = self._aborts.untold(self._roster.addresses.values())
        if self._lookup or self._probe or owes_aborts or self._core.retire(self._name, 0):
            return False
        self._close("was not in use")
        return True

    def _ask_port(self) -> None:
        if not self._lookup and not self._probe and self._on_retire:
            self._probe_began, self._serial_at_probe = time.monotonic(), self._last_serial
            self._lookup = self._network.look_up(self.address, self._looked_up)

    def _looked_up(self, found: Address | KVFerryError) -> None:
        self._lookup = None
        if not self._on_retire:
            return
        if isinstance(found, KVFerryError):
            self._unanswered(found)
            return
        try:
            self._admit(self, found)
        except KVFerryError as refusal:
            self._unanswered(refusal)
            return
        if self._entry and self._entry.address.instance != found.instance:
            self._leave_instance(PeerLostError(f"the peer has restarted: {self.address} now belongs to {found}"))
        probe = self._probe = self._sender(found)
        if probe.welcomed and not probe.connection.closed:
            self._answered(probe)

    def _answered(self, entry: SenderConnection) -> None:
        self._probe = None
        self._entry, self._in_doubt = entry, False
        super().on_change(entry)
        self._dial_roster()
        self._serve(entry)

    def _unanswered(self, error: KVFerryError) -> None:
        was_brief = time.monotonic() - self._probe_began < _BRIEF_DIAL_S
        serial = self._serial_at_probe if was_brief else self._last_serial
        self._fail_up_to(serial, error)
        if serial < self._last_serial and self._on_retire:
            self._ask_port()
        else:
            if ids := self._aborts.unheard():
                log.warning(
                    "cannot tell %s of the requests that were given up here, %.200s: %s", self.address, ids, error
                )
            self._waiting.clear()
            self._retire_if_unreachable()

    def _not_as_advertised(self, sender: SenderConnection, error: KVFerryError) -> KVFerryError:
        return type(error)(
            f"source {self.address} answered that it is {sender.name}, but that address failed: {error}. "
            "This rank must be able to reach the sender's `advertise_host` and `advertise_port`"
        )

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
        self._entry, self._roster = None, Roster(-1, {})

    def _connections(self) -> list[Connection]:
        return [*super()._connections(), *filter(None, [self._lookup])]
