"""Keeps open connections in step with the keys.

Each end proves every key that it gains, so a connection outlives the key of its handshake. One whose ends have no key
in common any more is closed, in use or not: its peer could keep it in use for ever.
"""

import logging
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from kvferry.errors import AuthenticationError
from kvferry.keys import REREAD_AFTER_S, Keys
from kvferry.reactor import Reactor
from kvferry.transfer.control.connection import Connection
from kvferry.transfer.control.handshake import Handshake
from kvferry.transfer.control.messages import KeysHeld

log = logging.getLogger("kvferry")

_GRACE_CHECKS = 2  # for a peer that reads the same change a moment later


@dataclass(slots=True)
class _Watched:
    handshake: Handshake
    told: set[str]
    num_misses: int = 0


class KeyWatch:
    def __init__(self, reactor: Reactor, keys: Keys) -> None:
        self._reactor, self._keys = reactor, keys
        self._watched: WeakKeyDictionary[Connection, _Watched] = WeakKeyDictionary()
        if keys.can_change:
            reactor.call_later(REREAD_AFTER_S, self._check_all)

    def add(self, connection: Connection, handshake: Handshake) -> None:
        watched = self._watched[connection] = _Watched(handshake, {handshake.key})
        _tell(connection, watched, self._keys.all)

    def _check_all(self) -> None:
        self._reactor.call_later(REREAD_AFTER_S, self._check_all)
        keys = self._keys.all
        for connection, watched in list(self._watched.items()):
            if not connection.closed:
                _tell(connection, watched, keys)
                _check(connection, watched, keys)


def _tell(connection: Connection, watched: _Watched, keys: tuple[str, ...]) -> None:
    if not watched.told.issuperset(keys):
        watched.told = set(keys)
        connection.tell(KeysHeld(watched.handshake.prove_holding(keys)))


def _check(connection: Connection, watched: _Watched, keys: tuple[str, ...]) -> None:
    if watched.handshake.peer_holds_any(keys, connection.peer_proofs):
        watched.num_misses = 0
    elif watched.num_misses < _GRACE_CHECKS:
        watched.num_misses += 1
    else:
        log.warning("closing the connection to %s, whose keys have all been removed here", connection.name)
        connection.close(AuthenticationError("key differs: one side has removed every key that the other holds"))
