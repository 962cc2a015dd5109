"""Signs the tickets under which vLLM workers get a request at once, so that its cache crosses during prefill."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from kvferry.engines import rooms
from kvferry.engines.ticket import TicketIssuer
from kvferry.errors import UsageError
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_request import WorkerRequest

log = logging.getLogger(__name__)
_REMINDER_S = 60.0


class OpenTicket(NamedTuple):
    for_prefill: dict[str, Any]
    for_decode: dict[str, Any]
    engine: int | None
    """The data-parallel engine that it names, if prefill has several."""


class OpenTickets:
    def __init__(self, issuer: Callable[[], TicketIssuer]) -> None:
        self._issuer = issuer
        self._loads: Counter[str] = Counter()
        """Tickets in use, by source."""
        self._num_issued: WeakKeyDictionary[WorkerClient, int] = WeakKeyDictionary()
        self._warned_at: dict[str, float] = {}

    def can_stream(
        self, request: WorkerRequest, source: WorkerClient, receivers: Sequence[WorkerClient], is_retry: bool
    ) -> bool:
        """Warns if not, once a minute for each reason."""
        reason = next(self._obstacles(request, source, receivers, is_retry), None)
        now = time.monotonic()
        if reason and now - self._warned_at.get(reason, -math.inf) >= _REMINDER_S:
            log.warning("in spite of generation_first, a cache moves only after its prefill: %s", reason)
            self._warned_at = {old: at for old, at in self._warned_at.items() if now - at < _REMINDER_S} | {reason: now}
        return reason is None

    @contextmanager
    def issue(self, worker: WorkerClient) -> Iterator[OpenTicket]:
        """For the engine with the fewest tickets in use, where this one counts until the block ends."""
        sources = worker.report.sources
        num_issued = self._num_issued.get(worker, 0)
        self._num_issued[worker] = num_issued + 1
        first = num_issued % len(sources)
        source = min(sources[first:] + sources[:first], key=self._loads.__getitem__)
        params = self._issuer().issue_open(rooms.transfer_id(rooms.new_room()), source)
        self._loads[source] += 1
        try:
            yield OpenTicket(*params, sources.index(source) if len(sources) > 1 else None)
        finally:
            self._loads -= Counter([source])

    def _obstacles(
        self, request: WorkerRequest, source: WorkerClient, receivers: Sequence[WorkerClient], is_retry: bool
    ) -> Iterator[str]:
        try:
            self._issuer()
        except UsageError as error:
            yield f"the front end has no key to sign with: {error}"
        for worker in (source, *receivers):
            if not worker.runs_vllm:
                yield f"the {worker} does not run vLLM"
            elif worker.report.knows_key is None:
                yield f"the {worker} has an older kvferry, or lacks --middleware kvferry.engines.vllm.KVPathMiddleware"
            elif not worker.report.knows_key:
                yield f"the {worker} does not hold the front end's key: give both the same KVFERRY_KEY"
        if not source.report.sources:
            yield f"the {source} names no source for an open ticket"
        if not request.has_one_prompt:
            yield "a ticket is for one prompt, and the request has several in prompt_embeds"
        if is_retry:
            yield "the request is being retried, and prefill may no longer be where the front end last saw it"
