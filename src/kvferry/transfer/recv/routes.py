"""A sending instance, as the receiver sees it: finds the ranks of a DP group and gives the core a route to them."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kvferry.backends.registry import Backends
from kvferry.cache.topology import Topology
from kvferry.errors import KVFerryError, PeerIncompatibleError, PeerLostError, ProtocolError
from kvferry.native import events
from kvferry.native.faults import to_fault
from kvferry.planning.selection import Selection, select
from kvferry.reactor import Timer
from kvferry.transfer.control.address import Address, parse
from kvferry.transfer.control.connection import Connection
from kvferry.transfer.control.messages import Roster
from kvferry.transfer.control.network import Network
from kvferry.transfer.control.profile import Identity
from kvferry.transfer.recv.aborts import Aborts
from kvferry.transfer.recv.peer import SenderConnection
from kvferry.transfer.recv.target import Target

log = logging.getLogger("kvferry")

_REJOIN_S = 0.2  # a rank that cannot be dialled may have just restarted: give the leader this long to say so
_IDLE_TIMEOUTS = 10  # links that no request has used for this many times `timeout_s` are closed


@dataclass(eq=False)
class _Search:
    """For the route to one DP group. However many requests wait for that, there is one."""

    group: int
    topology: Topology
    ranks: list[int]
    senders: dict[Address, SenderConnection] = field(default_factory=dict)
    selections: dict[tuple[SenderConnection, ...], Selection] = field(default_factory=dict)
    deadline: float | None = None  # set once a rank is lost


class RemoteInstance:
    """The core keeps a route, or a refusal, until one of its ranks is lost. Any other failure is tried afresh."""

    def __init__(
        self, name: str, identity: Identity, backends: Backends, network: Network, on_retire: Callable[[], object]
    ) -> None:
        self._name, self._identity, self._backends, self._network = name, identity, backends, network
        self._core, self._reactor = backends.context._core, backends.context.reactor
        self._on_retire: Callable[[], object] | None = on_retire  # None once it has retired
        self.senders: dict[Address, SenderConnection] = {}
        self.targets: dict[int, Target] = {}  # by connection
        self._roster = Roster(-1, {})
        self._entries: dict[Address, set[int | None]] = {}  # DP groups, or None for all, that wait for this answer
        self._last_serial = -1  # of the newest request heard of; a later one gets a dial of its own
        self._searches: dict[int, _Search] = {}
        self._kept: dict[int, list[SenderConnection]] = {}
        timeout_s = identity.profile.timeout_s
        self._aborts = Aborts(self._core, self._reactor, timeout_s)
        self._idle_s = _IDLE_TIMEOUTS * timeout_s
        self._idle_timer: Timer | None = None  # once a rank has answered, so that a bad address leaves nothing behind

    @property
    def is_sending_aborts(self) -> bool:
        """A rank is told as soon as it is met, so only those that are being dialled have yet to be."""
        return bool(self._aborts) and len(self._connections()) > len(self._reachable())

    def need_routes(self, need: events.NeedRoutes) -> None:
        self._last_serial = max(self._last_serial, need.serial)
        entry = self._sender(parse(need.entry), is_source=True)
        groups: list[int | None] = [*events.numbers(need.groups)] or [None]
        if entry.welcomed:
            self._search(entry.profile.topology, groups)
        else:
            self._entries.setdefault(entry.address, set()).update(groups)

    def need_aborts(self, need: events.NeedAborts) -> None:
        """Each rank is told as soon as it is known, so a frozen or missing one delays no other."""
        self._sender(parse(need.entry), is_source=True)
        self._aborts.add(need, self.senders.values())
        self._dial_roster()

    def on_change(self, sender: SenderConnection) -> None:
        if not self._on_retire:
            return
        if not self._idle_timer:
            self._idle_timer = self._reactor.call_later(self._idle_s, self._check_idle)
        self._aborts.tell(sender)
        is_news = sender.roster.version > self._roster.version or not self._roster.version
        if is_news:
            self._adopt(sender.roster)
        if sender.address in self._entries:
            self._search(sender.profile.topology, self._entries.pop(sender.address))
        for search in list(self._searches.values()) if is_news else self._searches_through(sender):
            self._pursue(search)

    def on_link_failed(self, sender: SenderConnection, error: KVFerryError) -> None:
        for search in self._searches_through(sender):
            self._fail(search, error)

    def on_lost(self, sender: SenderConnection, error: KVFerryError) -> None:
        del self.senders[sender.address]
        self.targets.pop(sender.connection.number, None)
        self._kept = {group: members for group, members in self._kept.items() if sender not in members}
        self._entries.pop(sender.address, None)
        if self._on_retire:
            self._core.fail_entry(self._name, sender.name, self._last_serial, to_fault(error), self._reachable())
        for search in self._searches_through(sender):
            self._pursue(search)
        self._retire_if_unreachable()

    def _sender(self, address: Address, is_source: bool = False) -> SenderConnection:
        if address not in self.senders:
            sender = SenderConnection(self._identity, self._backends, self._network, address, is_source, self)
            self.senders[address] = sender
        return self.senders[address]

    def _connections(self) -> list[Connection]:
        return [sender.connection for sender in self.senders.values()]

    def _reachable(self) -> list[int]:
        return [sender.connection.number for sender in self.senders.values() if sender.welcomed]

    def _searches_through(self, sender: SenderConnection) -> list[_Search]:
        return [search for search in self._searches.values() if search.senders.get(sender.address) is sender]

    def _adopt(self, roster: Roster) -> None:
        self._roster = roster
        current = set(roster.addresses.values())
        for group, members in list(self._kept.items()):
            if any(member.name not in current for member in members):
                del self._kept[group]
                self._core.drop_route(self._name, group)
        self._dial_roster()

    def _dial_roster(self) -> None:
        for address in self._aborts.untold(self._roster.addresses.values()):
            self._sender(parse(address))

    def _search(self, topology: Topology, groups: Collection[int | None]) -> None:
        """A hint that is no DP group of the instance stands for all of them."""
        wanted = [group for group in groups if group is not None and group < topology.dp]
        for group in wanted if len(wanted) == len(groups) else range(topology.dp):
            if group in self._kept:
                continue
            search = self._searches.get(group)
            if not search:
                search = self._searches[group] = _Search(group, topology, topology.dp_group(group))
            elif search.deadline:  # a new request is failed only by a dial that ends after it came
                search.senders = {address: each for address, each in search.senders.items() if not each.error}
            else:
                continue
            self._pursue(search)

    def _pursue(self, search: _Search) -> None:
        if self._searches.get(search.group) is not search:
            return
        known = [parse(self._roster.addresses[rank]) for rank in search.ranks if rank in self._roster.addresses]
        search.senders = {address: search.senders.get(address) or self._sender(address) for address in known}
        senders = tuple(search.senders.values())
        if error := next((sender.error for sender in senders if sender.error), None):
            self._wait_for_rejoin(search, error)
        elif len(senders) == len(search.ranks) and all(sender.welcomed for sender in senders):
            try:
                self._complete(search, senders)
            except PeerIncompatibleError as refusal:
                self._fail(search, refusal, keep=True)
            except KVFerryError as failure:
                self._fail(search, failure)
            except Exception as failure:
                self._fail(search, KVFerryError(f"cannot plan for {senders[0].profile.title}: {failure!r}"))

    def _wait_for_rejoin(self, search: _Search, error: KVFerryError) -> None:
        if search.deadline is None:
            search.deadline = time.monotonic() + _REJOIN_S
            self._reactor.call_later(_REJOIN_S, partial(self._pursue, search))
        elif time.monotonic() >= search.deadline:
            self._fail(search, error)

    def _complete(self, search: _Search, senders: tuple[SenderConnection, ...]) -> None:
        """Opens the links that are still missing, and gives the route once none is."""
        if senders not in search.selections:
            search.selections[senders] = self._select(search, senders)
        planner, target_ranks, skipped = search.selections[senders]
        read = [sender for sender in senders if sender.info.rank in target_ranks]
        for sender in read:
            sender.open_link()
        links = {sender: sender.link for sender in read if sender.link}
        if len(links) < len(read):
            return
        infos = tuple(sender.info for sender in senders)
        targets = {each.connection.number: Target(self._identity, planner, each, links[each], infos) for each in read}
        numbers = [sender.connection.number for sender in senders]
        members = [(number, targets[number].spec() if number in targets else None) for number in numbers]
        self._give(search, (members, None, planner.planner_id, planner.by_layer, skipped), keep=True)
        self.targets |= targets

    def _select(self, search: _Search, senders: tuple[SenderConnection, ...]) -> Selection:
        places = [(sender.profile.topology, sender.profile.rank) for sender in senders]
        if places != [(search.topology, rank) for rank in search.ranks]:
            raise ProtocolError("the sender's roster contradicts its ranks")
        for sender in senders:
            if sender.refusal:
                raise sender.refusal
        infos = tuple(sender.info for sender in senders)
        selection = select(self._identity.planners, infos, [sender.accepted for sender in senders])
        name, ranks = selection.planner.planner_id, sorted(selection.targets)
        log.info("planner %s reads from ranks %s of the instance of %s", name, ranks, senders[0].profile.title)
        return selection

    def _fail(self, search: _Search, error: KVFerryError, keep: bool = False) -> None:
        members = [(sender.connection.number, None) for sender in search.senders.values() if sender.welcomed]
        self._give(search, (members, to_fault(error), "", False, []), keep)
        self._retire_if_unreachable()

    def _give(self, search: _Search, route: tuple[Any, ...], keep: bool) -> None:
        """The core refuses a route whose member it has just lost. The search then goes on when that is heard here."""
        if self._core.add_route(self._name, (search.group, search.topology.dp, *route), keep):
            del self._searches[search.group]
            if keep:
                self._kept[search.group] = list(search.senders.values())

    def _retire_if_unreachable(self) -> None:
        if self._on_retire and not self._connections() and not self._core.retire(self._name, 0):
            self._retire()

    def _check_idle(self) -> None:
        if left_s := self._core.retire(self._name, self._idle_s):
            self._idle_timer = self._reactor.call_later(left_s, self._check_idle)
            return
        self._close(f"was idle for {self._idle_s:g} s")

    def _close(self, reason: str) -> None:
        self._retire()
        for connection in self._connections():
            connection.close(PeerLostError(f"the link to {connection.name} {reason}"), idle=True)

    def _retire(self) -> None:
        """The next request to the instance gets a new object, so this one must no longer speak for it."""
        if self._idle_timer:
            self._idle_timer.cancel()
        self._searches.clear()
        self._entries.clear()
        if self._on_retire:
            self._on_retire()
        self._on_retire = None
