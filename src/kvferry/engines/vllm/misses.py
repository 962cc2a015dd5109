"""Loads that find their offer gone: it timed out, or a resent call has taken or cancelled it.

That is no fault, so decode recomputes whatever vLLM's failure policy is. A worker therefore reports such a load as
ended and not as failed, but only after the scheduler has answered that it will discard the blocks.
"""

import re
from collections.abc import Iterable

from kvferry.errors import OfferTakenError, PeerCancelledError, TransferTimeoutError

_WAITED_FOR_NOTHING = re.compile(r"waiting for (a receiver|the last offer)")


class MissedOffers:
    """Lives in a worker."""

    def __init__(self) -> None:
        self._unreported: dict[str, str] = {}
        self._unreleased: set[str] = set()

    def add(self, request_id: str, error: BaseException | None) -> bool:
        """Keep a load that ended with `error`, if that is a miss. The worker reports any other failure itself."""
        timed_out = isinstance(error, TransferTimeoutError) and _WAITED_FOR_NOTHING.search(str(error))
        if not timed_out and not isinstance(error, OfferTakenError | PeerCancelledError):
            return False
        self.keep(request_id, str(error))
        return True

    def keep(self, request_id: str, reason: str) -> None:
        self._unreported[request_id] = reason
        self._unreleased.add(request_id)

    def take(self) -> dict[str, str]:
        """The reason for each new miss, for the scheduler."""
        reasons = self._unreported
        self._unreported = {}
        return reasons

    def release(self, request_ids: Iterable[str]) -> set[str]:
        """Those of the scheduler's `releases` that this worker has yet to report as ended."""
        released = self._unreleased.intersection(request_ids)
        self._unreleased -= released
        return released
