"""Entries that lapse a fixed time after they were last renewed."""

import logging
import math
from collections import OrderedDict
from typing import Generic, TypeVar

log = logging.getLogger("kvferry")
K = TypeVar("K")
V = TypeVar("V")

MAX_OUTCOMES = 1 << 20


class Expiring(Generic[K, V]):
    """All entries last equally long and a renewal moves one to the back, so the front is always the next to lapse."""

    def __init__(self, lifetime_s: float, limit: float = math.inf) -> None:
        self._lifetime_s, self._limit = lifetime_s, limit
        self._entries: OrderedDict[K, tuple[float, V]] = OrderedDict()
        self._overflowed = False

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        return entry[1] if entry else None

    def put(self, key: K, value: V, now: float) -> None:
        self._entries[key] = now + self._lifetime_s, value
        self._entries.move_to_end(key)

    def remove(self, key: K) -> None:
        self._entries.pop(key, None)

    def lapsed(self, now: float) -> list[V]:
        """Removes them. Entries over the limit lapse early."""
        values = []
        while self._entries:
            if next(iter(self._entries.values()))[0] > now:
                if len(self._entries) <= self._limit:
                    break
                if not self._overflowed:
                    log.warning("over %d requests in timeout_s: the oldest outcomes are forgotten early", self._limit)
                self._overflowed = True
            values.append(self._entries.popitem(last=False)[1][1])
        return values
