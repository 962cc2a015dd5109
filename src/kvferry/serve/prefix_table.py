"""The turns that one worker has served, in which a prompt finds its longest prefix."""

import bisect
from collections import OrderedDict
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from kvferry.serve.turn import BYTES_PER_TOKEN

MAX_BYTES = 32 << 20
"""Of one table, with its tickets."""
_ENTRY_OVERHEAD = 256

_text_of = attrgetter("text")


@dataclass(eq=False, slots=True)
class Entry:
    """A conversation's last turn. Lengths are in bytes."""

    text: bytes
    """The prompt and the answer."""
    prompt_length: int
    opening_length: int
    """That of the conversation's first prompt. Other conversations may share as much, but no more."""
    ticket: str | None = None

    @property
    def nbytes(self) -> int:
        return len(self.text) + len(self.ticket or "") + _ENTRY_OVERHEAD


@dataclass(frozen=True)
class Match:
    entry: Entry
    length: int
    """Of what the prompt shares with the entry."""
    is_next_turn: bool
    """The prompt holds the entry's whole prompt, and goes on. It may have changed the answer."""

    @property
    def is_same_conversation(self) -> bool:
        """Also true for an edited history."""
        return self.is_next_turn or self.length > self.entry.opening_length


class PrefixTable:
    """It drops its oldest entries beyond `max_entries`, `MAX_BYTES`, or the `max_tokens` that the worker's cache has.

    Entries are kept in the order of their texts, where a text shares the most with one of its two neighbours.
    """

    def __init__(self, max_entries: int, max_tokens: int | None = None) -> None:
        self.nbytes = 0
        self._max_entries, self._max_tokens = max_entries, max_tokens
        self._sorted: list[Entry] = []
        self._by_age: OrderedDict[Entry, None] = OrderedDict()
        self._distinct_bytes = 0
        """A prefix of several entries counts once, as it does in the worker's cache."""

    def __len__(self) -> int:
        return len(self._sorted)

    def matches(self, prompt: bytes) -> list[Match]:
        """A few, among them the longest."""
        position = bisect.bisect_right(self._sorted, prompt, key=_text_of)
        found = [_match(entry, prompt) for entry in self._around(position)]
        # The previous turn may lie behind the later turns of a conversation that began alike.
        shared = prompt[: max((match.length for match in found), default=0)]
        earlier = bisect.bisect_right(self._sorted, shared, key=_text_of)
        if 0 < earlier < position:
            found.append(_match(self._sorted[earlier - 1], prompt))
        return found

    def add(self, entry: Entry) -> None:
        if entry.nbytes > MAX_BYTES:
            return
        position = bisect.bisect_right(self._sorted, entry.text, key=_text_of)
        self._distinct_bytes += self._own_bytes(entry, position)
        self._sorted.insert(position, entry)
        self._by_age[entry] = None
        self.nbytes += entry.nbytes
        while self._is_overfull():
            self.remove(next(iter(self._by_age)))

    def remove(self, entry: Entry) -> None:
        position = self._sorted.index(entry, bisect.bisect_left(self._sorted, entry.text, key=_text_of))
        del self._sorted[position], self._by_age[entry]
        self._distinct_bytes -= self._own_bytes(entry, position)
        self.nbytes -= entry.nbytes

    def take_ticket(self, entry: Entry) -> str | None:
        ticket, entry.ticket = entry.ticket, None
        self.nbytes -= len(ticket or "")
        return ticket

    def _is_overfull(self) -> bool:
        if self.nbytes > MAX_BYTES or len(self) > self._max_entries:
            return True
        # Tokens are estimated, and the worker has just held the newest entry.
        return len(self) > 1 and self._distinct_bytes / BYTES_PER_TOKEN > (self._max_tokens or MAX_BYTES)

    def _around(self, position: int) -> list[Entry]:
        return self._sorted[max(0, position - 1) : position + 1]

    def _own_bytes(self, entry: Entry, position: int) -> int:
        """Those that no other entry shares, while it is not in the table."""
        shared = (_shared_length(entry.text, other.text) for other in self._around(position))
        return len(entry.text) - max(shared, default=0)


def _match(entry: Entry, prompt: bytes) -> Match:
    length = _shared_length(entry.text, prompt)
    return Match(entry, length, is_next_turn=length >= entry.prompt_length and len(prompt) > entry.prompt_length)


def _shared_length(one: bytes, other: bytes) -> int:
    length = min(len(one), len(other))
    differs = np.frombuffer(one, np.uint8, length) != np.frombuffer(other, np.uint8, length)
    return int(differs.argmax()) if differs.any() else length
