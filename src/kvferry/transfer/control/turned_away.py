"""The log of callers that were turned away."""

import logging
import time

from kvferry.errors import KVFerryError, PeerLostError

log = logging.getLogger("kvferry")

_QUIET_S = 60.0
_MAX_WARNINGS = 32  # in that time


class TurnedAway:
    """A caller that only hangs up or stays silent is a probe of the port. Any other may well call again each second."""

    def __init__(self) -> None:
        self._warned_at: dict[tuple[str, type], float] = {}

    def report(self, host: str, name: str, error: KVFerryError) -> None:
        now, cause = time.monotonic(), (host, type(error))
        self._warned_at = {each: at for each, at in self._warned_at.items() if now - at < _QUIET_S}
        if isinstance(error, PeerLostError) or cause in self._warned_at or len(self._warned_at) >= _MAX_WARNINGS:
            log.debug("turned away %s: %s", name, error)
        else:
            self._warned_at[cause] = now
            log.warning("turned away %s: %s (said once a minute for each host)", name, error)
