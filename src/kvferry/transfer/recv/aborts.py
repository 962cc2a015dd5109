"""Requests that failed here before all the ranks of their sending instance had been met."""

from collections.abc import Iterable

from kvferry.native import _native, events
from kvferry.reactor import Reactor
from kvferry.transfer.recv.peer import SenderConnection


class Aborts:
    """Each is kept for `timeout_s`, so that a rank which starts late or thaws still hears why."""

    def __init__(self, core: _native.Core, reactor: Reactor, timeout_s: float) -> None:
        self._core, self._reactor, self._timeout_s = core, reactor, timeout_s
        self._pending: dict[str, tuple[events.NeedAborts, set[str]]] = {}  # by id, with the addresses that were told

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, need: events.NeedAborts, senders: Iterable[SenderConnection]) -> None:
        told = set(need.told)
        self._pending.pop(need.id, None)  # a reused id moves to the end
        self._pending[need.id] = need, told
        self._reactor.call_later(self._timeout_s, lambda: self._expire(need))
        for sender in senders:
            self._tell(sender, need, told)

    def tell(self, sender: SenderConnection) -> None:
        """All that this rank has yet to hear."""
        for need, told in self._pending.values():
            self._tell(sender, need, told)

    def untold(self, addresses: Iterable[str]) -> list[str]:
        """Those that have yet to hear of the newest."""
        if not self._pending:
            return []
        _, told = next(reversed(self._pending.values()))
        return [address for address in addresses if address not in told]

    def unheard(self) -> list[str]:
        """The ids of which no rank has heard."""
        return [need.id for need, told in self._pending.values() if not told]

    def _expire(self, need: events.NeedAborts) -> None:
        if need.id in self._pending and self._pending[need.id][0] is need:
            del self._pending[need.id]

    def _tell(self, sender: SenderConnection, need: events.NeedAborts, told: set[str]) -> None:
        if sender.welcomed and sender.name not in told:
            told.add(sender.name)
            self._core.send_abort(sender.connection.number, (need.id, need.fault))
