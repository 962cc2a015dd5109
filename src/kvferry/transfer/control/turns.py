"""Shares out something scarce, such as threads or sockets, among dials of which most may be hopeless."""

from collections.abc import Callable
from dataclasses import dataclass

from kvferry.reactor import Reactor

_MAX_WAITING = 4096
_TICK_S, _TICKS_A_TURN = 0.1, 5  # counted in ticks, so that a busy reactor shortens no turn


@dataclass(slots=True)
class _Turn:
    begin: Callable[[], None]
    crowded_out: Callable[[], None]
    num_ticks: int = 0


class Turns:
    """The newest goes first, so that no backlog stands in its way.

    With `evicts`, one that has had its turn for half a second makes room for one that waits.
    """

    def __init__(self, reactor: Reactor, limit: int, evicts: bool = True) -> None:
        self._reactor, self._limit, self._evicts = reactor, limit, evicts
        self._running: dict[object, _Turn] = {}  # both oldest first
        self._waiting: dict[object, _Turn] = {}
        self._ticking = False

    def join(self, owner: object, begin: Callable[[], None], crowded_out: Callable[[], None]) -> None:
        """The owner must `leave` when it is done, and when it is crowded out."""
        self._waiting[owner] = _Turn(begin, crowded_out)
        self._serve()
        if len(self._waiting) > _MAX_WAITING:
            next(iter(self._waiting.values())).crowded_out()

    def leave(self, owner: object) -> None:
        self._waiting.pop(owner, None)
        if self._running.pop(owner, None) and self._waiting:
            self._reactor.soon(self._serve)

    def _serve(self) -> None:
        while self._waiting and self._make_room():
            owner, turn = self._waiting.popitem()
            self._running[owner] = turn
            turn.begin()
        if self._evicts and self._running and not self._ticking:
            self._ticking = True
            self._reactor.call_later(_TICK_S, self._tick)

    def _make_room(self) -> bool:
        if len(self._running) >= self._limit:
            oldest = next(iter(self._running.values()))
            if oldest.num_ticks >= _TICKS_A_TURN:
                oldest.crowded_out()
        return len(self._running) < self._limit

    def _tick(self) -> None:
        self._ticking = False
        for turn in self._running.values():
            turn.num_ticks += 1
        self._serve()
