"""The ports that are known not to answer, and their retries."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kvferry.errors import PeerLostError
from kvferry.reactor import Reactor
from kvferry.transfer.control.address import HostPort
from kvferry.transfer.control.causes import UnansweredError

log = logging.getLogger("kvferry")

_MAX_MET, _MAX_STRANGERS = 256, 64  # apart, so that sources from clients cannot crowd out a peer
_UNUSED_S = 60.0
_PAUSE_S = 0.25

Retry = Callable[[HostPort, bool, Callable[[object], None]], object]
"""Looks a port up, as a source or not, and calls back with an address or an error."""


@dataclass(slots=True)
class Outage:
    cause: UnansweredError
    is_source: bool
    was_met: bool
    began: float = field(default_factory=time.monotonic)
    asked_at: float = field(default_factory=time.monotonic)

    def error(self) -> PeerLostError:
        age_s = time.monotonic() - self.began
        return PeerLostError(f"{self.cause} (known to be unreachable for {age_s:.1f} s, and retried in the background)")


class Unreachable:
    """An entry leaves only between its retries, so the table's size bounds their threads and sockets too."""

    def __init__(self, reactor: Reactor, retry: Retry) -> None:
        self._reactor, self._retry = reactor, retry
        self._retried: dict[HostPort, Outage] = {}
        self._answered: set[HostPort] = set()  # to another dial, while a retry was under way

    def get(self, port: HostPort) -> Outage | None:
        outage = None if port in self._answered else self._retried.get(port)
        if outage:
            outage.asked_at = time.monotonic()
        return outage

    def add(self, port: HostPort, outage: Outage) -> None:
        """A full table takes nothing, and requests to that port then wait for their own dials."""
        if port in self._answered:
            self._answered.remove(port)
            self._retried[port] = outage
        num_alike = sum(each.was_met == outage.was_met for each in self._retried.values())
        if port not in self._retried and num_alike < (_MAX_MET if outage.was_met else _MAX_STRANGERS):
            self._retried[port] = outage
            self._reactor.call_later(_PAUSE_S, partial(self._try, port))

    def answered(self, port: HostPort) -> None:
        if port in self._retried and port not in self._answered:
            self._answered.add(port)
            log.info("%s answers again, after %.1f s", port, time.monotonic() - self._retried[port].began)

    def _try(self, port: HostPort) -> None:
        outage = self._retried[port]
        if port in self._answered or time.monotonic() - outage.asked_at > _UNUSED_S:
            self._remove(port)
        else:
            self._retry(port, outage.is_source, partial(self._tried, port))

    def _tried(self, port: HostPort, outcome: object) -> None:
        if isinstance(outcome, UnansweredError):
            self._retried[port].cause = outcome
            self._reactor.call_later(_PAUSE_S, partial(self._try, port))
        else:  # a refusal too: it is instant, and the port may open at any moment
            self._remove(port)

    def _remove(self, port: HostPort) -> None:
        del self._retried[port]
        self._answered.discard(port)
