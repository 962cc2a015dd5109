"""The sending half of a Transceiver: joins callers, streams and connections to the state machine."""

import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kvferry.cache.layout import View
from kvferry.copy.fence import Fence, fence
from kvferry.errors import BackendError, KVFerryError, PeerCancelledError
from kvferry.transfer.channel import Channel
from kvferry.transfer.guest import Guest
from kvferry.transfer.local import Local
from kvferry.transfer.messages import Profile, Report, Roster, Stock
from kvferry.transfer.readiness import Readiness
from kvferry.transfer.sender import Sender
from kvferry.transfer.transfer import Transfer


@dataclass(slots=True)
class _Send:
    transfer: Transfer
    readiness: Readiness
    queued: deque[tuple[Fence | None, Stock]] = field(default_factory=deque)  # the first waits for its fence


class Sending:
    def __init__(self, local: Local) -> None:
        self._local, info = local, local.identity.info
        arbiter = info.rank == info.topology.dp_group(info.topology.dp_rank(info.rank))[0]
        self.machine = Sender(self, local.config.timeout_s, local.config.max_transfers, arbiter, info.topology.dp == 1)
        self.guests: set[Guest] = set()
        self._sends: dict[str, _Send] = {}
        self._outcast: KVFerryError | None = None

    def send(
        self,
        transfer: Transfer,
        blocks: Mapping[str, Any],
        tokens: int,
        aux: dict[str, Any] | None,
        exclude: Iterable[View],
        streaming: bool,
        stream: Any,
    ) -> None:
        local, request = self._local, transfer.id
        self.machine.check_unused(request)
        send = _Send(transfer, Readiness(local.checker, local.identity.info.layout.layers, tokens, exclude))
        stock = send.readiness.begin(blocks, aux, streaming)
        ready = fence(stream, local.context.table)
        transfer._cancel = partial(self._cancel, request)
        transfer._advance = partial(self._advance, send) if streaming else None
        self._sends[request] = send
        local.ledger.begin(transfer)
        self.machine.post(request, time.monotonic())
        if self._outcast:
            self.machine.fail(request, self._outcast, time.monotonic())
        if request in self._sends:
            self._queue(send, ready, stock)

    def greet(self, channel: Channel, profile: Profile, roster: Roster) -> Guest:
        guest = Guest(self._local, self.machine, channel, profile, self.guests.discard)
        guest.welcome(roster)
        self.guests.add(guest)
        return guest

    def introduce(self, roster: Roster) -> None:
        for guest in self.guests:
            guest.tell(roster)

    def cast_out(self, error: KVFerryError) -> None:
        """The leader has refused this rank, so no receiver will ever find it."""
        self._outcast = error
        for request in list(self._sends):
            self.machine.fail(request, error, time.monotonic())

    def close(self) -> None:
        for send in list(self._sends.values()):
            send.transfer.cancel()

    def finish(self, request: str, error: KVFerryError | None, reports: dict[int, Report]) -> None:
        send = self._sends.pop(request)
        if send.queued and (ready := send.queued[0][0]):
            self._local.reactor.unwatch(ready)
        send.transfer.aux, stats = send.readiness.aux, send.transfer.stats
        for rank, report in reports.items():
            stats.peers[rank] = report.nbytes
            stats.nbytes += report.nbytes
            stats.fragments += report.fragments
            stats.plan_s, stats.copy_s = max(stats.plan_s, report.plan_s), max(stats.copy_s, report.copy_s)
            if report.nbytes or not stats.nbytes:
                stats.backend, stats.transport, stats.planner = report.backend, report.transport, report.planner
        self._local.ledger.end(send.transfer, error)

    def _cancel(self, request: str) -> None:
        error = PeerCancelledError(
            f"request {request!r} was cancelled by sending rank {self._local.identity.info.rank}"
        )
        self.machine.fail(request, error, time.monotonic())

    def _advance(self, send: _Send, tokens: Any, layers: Any, blocks: Any, aux: Any, stream: Any) -> None:
        ready = fence(stream, self._local.context.table)
        if stock := send.readiness.advance(tokens, layers, blocks, aux):
            self._queue(send, ready, stock)

    def _queue(self, send: _Send, ready: Fence | None, stock: Stock) -> None:
        send.queued.append((ready, stock))
        if len(send.queued) == 1:
            self._publish(send)

    def _publish(self, send: _Send) -> None:
        while send.queued:
            if ready := send.queued[0][0]:
                self._local.reactor.watch(ready, partial(self._passed, send))
                return
            self.machine.publish(send.transfer.id, send.queued.popleft()[1], time.monotonic())

    def _passed(self, send: _Send, error: Exception | None) -> None:
        if error:
            self.machine.fail(send.transfer.id, BackendError(f"the sender's stream failed: {error}"), time.monotonic())
        else:
            send.queued[0] = None, send.queued[0][1]
            self._publish(send)
