"""Replaces a UCX worker, or a NIXL agent around one, that can no longer accept connections."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from kvferry.backends.ucx.listeners import Listeners

log = logging.getLogger("kvferry")


class Listening(Protocol):
    listeners: Listeners

    def close(self) -> None: ...


Worker = TypeVar("Worker", bound=Listening)


class Renewing(Generic[Worker]):
    """The worker for new links. One that was replaced serves its links until the last has ended. Thread-safe."""

    def __init__(self, make: Callable[[], Worker]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._current = make()
        self._num_links = Counter({self._current: 0})

    def take(self) -> Worker:
        """It stays open until `give`, or else until `close`. Both may block."""
        with self._lock:
            if self._current.listeners.any_lost():
                replaced, self._current = self._current, self._make()
                self._num_links[self._current] = 0
                log.warning("UCX closed its port when it could not accept a connection; new links use another")
                self._close_if_unused(replaced)
            self._num_links[self._current] += 1
            return self._current

    def give(self, worker: Worker) -> None:
        with self._lock:
            self._num_links[worker] -= 1
            self._close_if_unused(worker)

    def close(self) -> None:
        with self._lock:
            while self._num_links:
                self._num_links.popitem()[0].close()

    def _close_if_unused(self, worker: Worker) -> None:
        if worker is not self._current and not self._num_links[worker]:
            del self._num_links[worker]
            worker.close()
