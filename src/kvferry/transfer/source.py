"""A sending instance, as the receiver sees it: finds the ranks of a DP group and makes them ready to read from."""

import logging
import time
from dataclasses import dataclass, field, replace

from kvferry.cache.topology import Topology
from kvferry.errors import KVFerryError, PeerIncompatibleError, ProtocolError
from kvferry.planning.rank_info import RankInfo
from kvferry.planning.selection import Selection, select
from kvferry.transfer.address import Address, parse
from kvferry.transfer.local import Local
from kvferry.transfer.messages import Roster
from kvferry.transfer.peer import Peer
from kvferry.transfer.receiver import Incoming, Receiver, Route

log = logging.getLogger("kvferry")

_REJOIN_S = 0.2  # a rank that cannot be dialled may have just restarted: give the leader this long to say so


@dataclass(eq=False, kw_only=True)
class ReadyRoute(Route):
    selection: Selection
    sources: dict[Peer, RankInfo]  # the targets, at the addresses that plans must use
    originals: dict[Peer, RankInfo]  # the same at their own addresses


@dataclass(eq=False)
class _Search:
    inc: Incoming
    entry: Peer
    hint: int | None
    began: float
    peers: dict[Address, Peer] = field(default_factory=dict)  # each is dialled at most once for a search
    told: set[Address] = field(default_factory=set)  # of the farewell


class Source:
    """A route or a refusal is kept until one of its ranks is lost. Any other failure is tried afresh."""

    def __init__(self, local: Local, receiver: Receiver) -> None:
        self._local, self._receiver = local, receiver
        self.peers: dict[Address, Peer] = {}
        self._roster = Roster(-1, {})
        self._routes: dict[int, Route] = {}
        self._selections: dict[tuple[Peer, ...], Selection] = {}
        self._searches: list[_Search] = []

    @property
    def idle(self) -> bool:
        return not self.peers and not self._searches

    def find(self, inc: Incoming, address: Address, hint: int | None) -> None:
        """Give the state machine a route to the hinted DP group, or to each one."""
        search = _Search(inc, self._peer(address), hint, time.monotonic())
        if not self._pursue(search):
            self._searches.append(search)

    def tick(self, now: float) -> None:
        """The search of a transfer that has ended goes on for a while, so that its senders hear why."""
        self._pursue_all()
        oldest = now - self._local.config.timeout_s
        self._searches = [search for search in self._searches if not search.inc.ended or search.began > oldest]
        for peer in self.peers.values():
            peer.tick()

    def _peer(self, address: Address) -> Peer:
        if address not in self.peers:
            self.peers[address] = Peer(self._local, self._receiver, address, self._changed)
        return self.peers[address]

    def _changed(self, peer: Peer) -> None:
        if peer.error and self.peers.get(peer.address) is peer:
            del self.peers[peer.address]
            self._routes = {group: route for group, route in self._routes.items() if peer not in route.senders}
            self._selections = {peers: chosen for peers, chosen in self._selections.items() if peer not in peers}
        elif peer.roster.version > self._roster.version or not self._roster.version:
            self._roster = peer.roster
            current = set(peer.roster.addresses.values())
            self._routes = {
                g: route for g, route in self._routes.items() if all(s.name in current for s in route.senders)
            }
        self._pursue_all()

    def _pursue_all(self) -> None:
        if not self._local.network.closed:
            self._searches = [search for search in self._searches if not self._pursue(search)]

    def _pursue(self, search: _Search) -> bool:
        """True once the search is over."""
        inc, entry, now = search.inc, search.entry, time.monotonic()
        if inc.ended:
            return self._take_leave(search)
        if entry.error:
            reachable = [peer for peer in self.peers.values() if peer.welcomed]
            self._receiver.routed(inc, Route(-1, 1, reachable, entry.error), now)
            return True
        if not entry.welcomed:
            return False
        topology = entry.profile.topology
        if search.hint is not None and search.hint >= topology.dp:
            log.warning(
                "request %r: source_dp_rank %d is not one of %d DP groups", inc.key[1], search.hint, topology.dp
            )
            search.hint = None
        over = True
        for group in range(topology.dp) if search.hint is None else (search.hint,):
            if group not in inc.routed and not inc.route and not inc.ended:
                if route := self._routes.get(group) or self._build(search, topology, group, now):
                    self._receiver.routed(inc, route, now)
                else:
                    over = False
        return self._take_leave(search) if inc.ended else over

    def _take_leave(self, search: _Search) -> bool:
        """Tell each rank as soon as it is known, whatever its DP group: a frozen or missing one delays no other."""
        inc, entry = search.inc, search.entry
        if not inc.farewell or inc.route:
            return True
        told = search.told
        told.update(parse(sender.name) for sender in inc.legs)
        known = self.peers if entry.error else (entry.address, *map(parse, self._roster.addresses.values()))
        for address in known:
            if address not in told:
                told.add(address)
                self._peer(address).tell(inc.farewell)
        return bool(entry.error) or (entry.welcomed and len(self._roster.addresses) >= entry.profile.topology.size)

    def _build(self, search: _Search, topology: Topology, group: int, now: float) -> Route | None:
        ranks, peers = topology.dp_group(group), []
        try:
            for address in (parse(self._roster.addresses[rank]) for rank in ranks if rank in self._roster.addresses):
                peers.append(search.peers.get(address) or search.peers.setdefault(address, self._peer(address)))
            for peer in peers:
                if peer.error and now - peer.lost_at > _REJOIN_S:
                    raise peer.error
            if len(peers) < len(ranks) or not all(peer.welcomed and not peer.error for peer in peers):
                return None
            if [(peer.profile.topology, peer.profile.rank) for peer in peers] != [(topology, rank) for rank in ranks]:
                raise ProtocolError("the sender's roster contradicts its ranks")
            route = self._link(tuple(peers), group, topology.dp)
        except KVFerryError as error:
            return Route(group, topology.dp, [peer for peer in peers if not peer.error], error)
        if route:
            self._routes[group] = route
        return route

    def _link(self, peers: tuple[Peer, ...], group: int, groups: int) -> Route | None:
        try:
            selection = self._select(peers)
        except PeerIncompatibleError as error:
            return Route(group, groups, peers, error)
        infos = tuple(peer.info for peer in peers)
        targets = [peer for peer in peers if peer.info.rank in selection.targets]
        for peer in targets:
            if peer.link_error:
                raise peer.link_error
            peer.open_link()
        sources = {peer: replace(peer.info, layout=peer.link.layout, group=infos) for peer in targets if peer.link}
        if len(sources) < len(targets):
            return None
        originals = {peer: replace(peer.info, group=infos) for peer in targets}
        return ReadyRoute(group, groups, peers, selection=selection, sources=sources, originals=originals)

    def _select(self, peers: tuple[Peer, ...]) -> Selection:
        if peers not in self._selections:
            for peer in peers:
                if peer.refusal:
                    raise peer.refusal
            planners, infos = self._local.identity.planners, tuple(peer.info for peer in peers)
            selection = self._selections[peers] = select(planners, infos, [peer.accepted for peer in peers])
            name, ranks = selection.planner.planner_id, sorted(selection.targets)
            log.info("planner %s reads from ranks %s of the instance of %s", name, ranks, peers[0].name)
        return self._selections[peers]
