"""When the workers report their Transceivers' metrics. They can do so only in a step."""

import time
from collections.abc import Callable

INTERVAL_S = 1.0


class SnapshotTimer:
    """Lives in the scheduler. vLLM steps while it has a request or an offer, so only the last change needs care."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.is_stale = True
        """Whether something has happened since the last snapshot. An idle engine takes one more step for that."""
        self._clock = clock
        self._last = clock()

    def is_due(self, *, is_idle: bool) -> bool:
        """Call once a step, which takes the snapshot if it is."""
        now = self._clock()
        if now - self._last < INTERVAL_S and not (is_idle and self.is_stale):
            return False
        self._last, self.is_stale = now, False
        return True
