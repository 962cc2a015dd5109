"""One copy through NIXL, posted a batch at a time, so that no call takes long and a cancel has little to wait for."""

from collections import deque
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from kvferry.backends.nixl.agent import Agent
from kvferry.cache.blocks import Int64s
from kvferry.errors import BackendError, PeerLostError
from kvferry.planning.plan import TransferPlan
from kvferry.reactor import Done, Reactor

_BATCH_PIECES = 512
_BATCHES_IN_FLIGHT = 2


def batches(plan: TransferPlan, batch_bytes: int, borders: Int64s) -> list[Int64s]:
    """Rows of (source, destination, size). Neighbours are merged, except where a registered range begins."""
    source, destination, size = plan.fragments()
    batch = (np.cumsum(size) - size) // batch_bytes
    begins = np.ones(len(size), bool)
    begins[1:] = (np.diff(source) != size[:-1]) | (np.diff(destination) != size[:-1]) | (np.diff(batch) != 0)
    first = np.flatnonzero(begins | np.isin(source, borders) | np.isin(destination, borders))
    rows = np.column_stack([source[first], destination[first], np.add.reduceat(size, first)])
    cuts = np.union1d(np.flatnonzero(np.diff(batch[first])) + 1, np.arange(0, len(rows), _BATCH_PIECES))
    return [rows[begin:end] for begin, end in pairwise([*cuts, len(rows)])]


class Read:
    """NIXL cannot take a batch back, so after a failure or a cancel `done` waits for those that were posted."""

    def __init__(
        self, reactor: Reactor, agent: Agent, post: Callable[[Int64s], int], waiting: list[Int64s], done: Done
    ) -> None:
        self._reactor, self._agent, self._post, self._done = reactor, agent, post, done
        self._waiting = deque(waiting)
        self._posted: deque[int] = deque()
        self._error: Exception | None = None
        reactor.watch(self._advance, self._advanced)

    def cancel(self) -> bool:
        self.stop(BackendError("the read was cancelled"))
        if not self._posted:
            self._reactor.unwatch(self._advance)
        return not self._posted

    def stop(self, error: Exception) -> None:
        self._error = self._error or error
        self._waiting.clear()

    def _advance(self) -> bool:
        if self._waiting and len(self._posted) < _BATCHES_IN_FLIGHT:
            self._posted.append(self._post(self._waiting.popleft()))
        if not self._posted:
            return True
        oldest = self._posted.popleft()
        if not (ended := self._agent.ended(oldest)):
            self._posted.appendleft(oldest)
        return ended

    def _advanced(self, error: Exception | None) -> None:
        if error:
            kind = PeerLostError if self._agent.is_disconnect(error) else BackendError
            self.stop(kind(f"a NIXL read from the sender failed: {error}"))
        if self._waiting or self._posted:
            self._reactor.watch(self._advance, self._advanced)
        else:
            self._done(self._error)
