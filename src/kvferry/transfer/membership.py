"""How the ranks of one instance learn each other's addresses, so that any of them can introduce the rest."""

import logging
import time
from collections.abc import Callable

from msgspec import structs

from kvferry.backends.messages import Message
from kvferry.cache.layout import CacheLayout
from kvferry.errors import BusyError, KVFerryError, PeerIncompatibleError, ProtocolError
from kvferry.planning.matching import check_identity, require_equal
from kvferry.transfer.address import Address
from kvferry.transfer.channel import Channel, Handler
from kvferry.transfer.identity import Identity, rank_info
from kvferry.transfer.messages import Join, Roster
from kvferry.transfer.network import Network

log = logging.getLogger("kvferry")

_FIRST_RETRY_S, _LAST_RETRY_S = 0.1, 5.0


class Membership:
    """A rank that has died stays on the roster until it is replaced, so that receivers find out by dialling it."""

    def __init__(
        self,
        identity: Identity,
        network: Network,
        leader: Address | None,
        changed: Callable[[Roster], None],
        refused: Callable[[KVFerryError], None],
    ) -> None:
        self._identity, self._network, self._leader = identity, network, leader
        self._changed, self._refused = changed, refused
        self.roster = Roster(0, {identity.info.rank: identity.info.name})
        self._members: dict[int, Channel] = {}
        self._channel: Channel | None = None
        self._retry_s, self._retry_at = _FIRST_RETRY_S, 0.0

    def tick(self, now: float) -> None:
        if self._leader and not self._channel and now >= self._retry_at:
            self._channel = self._network.dial(self._leader, self)
            profile = structs.replace(self._identity.profile, layout=CacheLayout(()))
            self._channel.tell(Join(self._leader.incarnation, profile))

    def admit(self, channel: Channel, join: Join) -> Handler:
        local, member = self._identity.info, rank_info(join.profile)
        try:
            if local.rank or not member.rank:
                raise ValueError(f"leader must be the address of rank 0, but {local.name} is rank {local.rank}")
            require_equal("topology within one instance", local, local.topology, member, member.topology)
            check_identity(local, member)
        except ValueError as error:
            raise PeerIncompatibleError(str(error)) from error
        if (known := self._members.get(member.rank)) and not known.closed and known.name != member.name:
            raise BusyError(f"rank {member.rank} is already held by {known.name}")
        channel.name, self._members[member.rank] = member.name, channel
        channel.pace(join.profile.heartbeat_s)
        addresses = self.roster.addresses | {member.rank: member.name}
        self._adopt(Roster(self.roster.version + 1, addresses, self._identity.profile.heartbeat_s))
        for other in self._members.values():
            other.tell(self.roster)
        return _Member()

    def handle(self, message: Message) -> None:
        if not isinstance(message, Roster) or not self._channel:
            raise ProtocolError(f"the leader sent {type(message).__name__}")
        self._channel.pace(message.heartbeat_s)
        self._retry_s = _FIRST_RETRY_S
        self._adopt(message)

    def lost(self, error: KVFerryError) -> None:
        self._channel = None
        if isinstance(error, PeerIncompatibleError):
            log.error("the leader refused rank %d: %s", self._identity.info.rank, error)
            self._leader = None
            self._refused(error)
        elif self._leader:
            news = self._retry_s == _FIRST_RETRY_S and (isinstance(error, BusyError) or not self.roster.version)
            log.log(logging.WARNING if news else logging.DEBUG, "not joined to the leader, will retry: %s", error)
            self._retry_at = time.monotonic() + self._retry_s
            self._retry_s = min(2 * self._retry_s, _LAST_RETRY_S)

    def close(self) -> None:
        self._leader = None

    def _adopt(self, roster: Roster) -> None:
        self.roster = roster
        self._changed(roster)


class _Member:
    def handle(self, message: Message) -> None:
        raise ProtocolError(f"a rank that has joined sent {type(message).__name__}")

    def lost(self, error: KVFerryError) -> None:
        log.debug("a rank has left: %s", error)
