"""Replaces a UCX worker, or a NIXL agent around one, that a shortage of descriptors may have damaged.

UCX closes a listener for good when an `accept` fails. It also remembers a device or a protocol as unusable if it could
not open a socket to ask about it, and nothing shows that from outside.
"""

import logging
import os
import resource
import threading
from collections import Counter
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from kvferry.backends.ucx.listeners import Listeners

log = logging.getLogger("kvferry")

_LINK_DESCRIPTORS = 32  # more than UCX opens for a worker and its first link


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
        self._met_shortage = False

    def take(self) -> Worker:
        """It stays open until `give`, or else until `close`. Both may block."""
        with self._lock:
            is_short = _lacks_descriptors()
            if self._current.listeners.any_lost():
                self._replace("UCX closed its port when it could not accept a connection; new links use another")
            elif self._met_shortage and not is_short:
                self._replace("descriptors were short as UCX made a link; new links use another worker")
            self._met_shortage = is_short
            self._num_links[self._current] += 1
            return self._current

    def give(self, worker: Worker) -> None:
        with self._lock:
            self._num_links[worker] -= 1
            self._close_if_unused(worker)

    def retire(self, worker: Worker, reason: str) -> None:
        """New links get another than `worker`, which has been taken and must still be given back."""
        with self._lock:
            if worker is self._current:
                self._replace(reason)

    def close(self) -> None:
        with self._lock:
            while self._num_links:
                self._num_links.popitem()[0].close()

    def _replace(self, reason: str) -> None:
        replaced, self._current = self._current, self._make()
        self._num_links[self._current] = 0
        log.warning("%s", reason)
        self._close_if_unused(replaced)

    def _close_if_unused(self, worker: Worker) -> None:
        if worker is not self._current and not self._num_links[worker]:
            del self._num_links[worker]
            worker.close()


def _lacks_descriptors() -> bool:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        return len(os.listdir("/proc/self/fd")) + _LINK_DESCRIPTORS > limit
    except OSError:
        return True
