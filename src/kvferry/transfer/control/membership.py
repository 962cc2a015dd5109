"""How the ranks of one instance learn each other's addresses, so that any of them can introduce the rest."""

import logging
from collections.abc import Callable

from msgspec import structs

from kvferry.cache.layout import CacheLayout
from kvferry.errors import AuthenticationError, BusyError, KVFerryError, PeerIncompatibleError, ProtocolError
from kvferry.planning.matching import check_identity, require_equal
from kvferry.reactor import Reactor
from kvferry.transfer.control import causes
from kvferry.transfer.control.address import Address
from kvferry.transfer.control.connection import Connection, Handler
from kvferry.transfer.control.messages import Join, Message, Roster
from kvferry.transfer.control.network import Network
from kvferry.transfer.control.profile import Identity

log = logging.getLogger("kvferry")

_FIRST_RETRY_S, _LAST_RETRY_S = 0.1, 5.0
_ANNOUNCE_S = 0.02  # ranks that join within this time share one roster, which goes to all of them


class Membership(Handler):
    """A rank that has died stays on the roster until it is replaced, so that receivers find out by dialling it."""

    def __init__(
        self,
        identity: Identity,
        reactor: Reactor,
        network: Network,
        leader: Address | None,
        changed: Callable[[Roster], None],
        refused: Callable[[KVFerryError], None],
    ) -> None:
        self._identity, self._reactor, self._network, self._leader = identity, reactor, network, leader
        self._changed, self._refused = changed, refused
        self.roster = Roster(0, {identity.info.rank: identity.info.name})
        self._members: dict[int, Connection] = {}
        self._retry_s = _FIRST_RETRY_S
        self._announced_version = 0
        self._announced_lately = False

    def join(self) -> None:
        if self._leader:
            profile = structs.replace(self._identity.profile, layout=CacheLayout(()))
            self._network.dial(self._leader, self).tell(Join(self._leader.incarnation, profile))

    def admit(self, connection: Connection, join: Join) -> Handler:
        local, member = self._identity.info, join.profile.rank_info()
        try:
            if local.rank or not member.rank:
                raise ValueError(f"leader must be the address of rank 0, but {local.name} is rank {local.rank}")
            require_equal("topology within one instance", local, local.topology, member, member.topology)
            check_identity(local, member)
        except ValueError as error:
            raise PeerIncompatibleError(str(error)) from error
        known = self._members.get(member.rank)
        if known and not known.closed and self.roster.addresses[member.rank] != member.name:
            raise BusyError(f"rank {member.rank} is already held by {known.name}")
        connection.rename(join.profile.title)
        self._members[member.rank] = connection
        self.roster = Roster(self.roster.version + 1, self.roster.addresses | {member.rank: member.name})
        if known or not self._announced_lately:  # receivers must hear at once of a rank that is replaced
            self._announce()
        return _Member()

    def handle(self, message: Message) -> None:
        if not isinstance(message, Roster):
            raise ProtocolError(f"the leader sent {type(message).__name__}")
        self._retry_s = _FIRST_RETRY_S
        self.roster = message
        self._changed(message)

    def lost(self, error: KVFerryError) -> None:
        has_joined = self.roster.version > 0
        is_key_change = has_joined and isinstance(error, AuthenticationError)  # the key files may agree again
        if isinstance(error, PeerIncompatibleError) and not is_key_change:
            log.error("the leader refused rank %d: %s", self._identity.info.rank, error)
            self._refused(error)
        elif not self._network.closed:
            news = self._retry_s == _FIRST_RETRY_S and (isinstance(error, BusyError) or is_key_change or not has_joined)
            if self._leader and not has_joined:
                error = causes.with_note(error, causes.loopback_note(self._leader.host))
            log.log(logging.WARNING if news else logging.DEBUG, "not joined to the leader, will retry: %s", error)
            self._reactor.call_later(self._retry_s, self.join)
            self._retry_s = min(2 * self._retry_s, _LAST_RETRY_S)

    def _announce(self) -> None:
        self._announced_lately = self._announced_version < self.roster.version
        if not self._announced_lately:
            return
        self._announced_version = self.roster.version
        self._changed(self.roster)
        for member in self._members.values():
            member.tell(self.roster)
        self._reactor.call_later(_ANNOUNCE_S, self._announce)


class _Member(Handler):
    def lost(self, error: KVFerryError) -> None:
        log.debug("a rank has left: %s", error)
