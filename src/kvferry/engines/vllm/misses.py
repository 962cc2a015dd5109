"""Loads that find their offer gone: it timed out, or a resent call has taken or cancelled it.

That is no fault, so decode recomputes whatever vLLM's failure policy is. A worker therefore reports such a load as
ended and not as failed, but only after the scheduler has answered that it will discard the blocks.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from kvferry.errors import OfferTakenError, PeerCancelledError, TransferTimeoutError

_WAITED_FOR_NOTHING = re.compile(r"waiting for (a receiver|the last offer)")


class Miss(NamedTuple):
    reason: str
    is_cancelled: bool = False
    """If the offer was a stream, prefill may make another attempt."""


def is_miss(error: BaseException | None) -> bool:
    timed_out = isinstance(error, TransferTimeoutError) and _WAITED_FOR_NOTHING.search(str(error))
    return bool(timed_out) or isinstance(error, OfferTakenError | PeerCancelledError)


class MissedOffers:
    """Lives in a worker."""

    def __init__(self) -> None:
        self._unreported: dict[str, Miss] = {}
        self._unreleased: set[str] = set()

    def add(self, request_id: str, miss: Miss) -> None:
        self._unreported[request_id] = miss
        self._unreleased.add(request_id)

    def take(self) -> dict[str, Miss]:
        """The new ones, for the scheduler."""
        misses = self._unreported
        self._unreported = {}
        return misses

    def release(self, request_ids: Iterable[str]) -> set[str]:
        """Those of the scheduler's `releases` that this worker has yet to report as ended."""
        released = self._unreleased.intersection(request_ids)
        self._unreleased -= released
        return released
