"""Takes one attempt at a request through a context worker and a generation worker."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from kvferry.engines import rooms
from kvferry.engines.ticket import TURN_FIELD, TicketIssuer
from kvferry.host_port import join_host_port, split_host_port
from kvferry.serve import mixed_engines
from kvferry.serve.attempt import Attempt, WorkerCall
from kvferry.serve.http import ApiError
from kvferry.serve.metrics import FrontEndMetrics
from kvferry.serve.open_tickets import OpenTickets
from kvferry.serve.router import Router
from kvferry.serve.turn import Turn
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_events import HandoffEnded, WorkerEvent, WorkerLeft
from kvferry.serve.worker_request import WorkerRequest, decline

log = logging.getLogger(__name__)
_Params = dict[str, Any] | None

_DECLINE_S = 1.0
"""How long a request that has ended early waits for its offer, and then for that to be declined."""


@dataclass
class _UnusedOffer:
    params: _Params

    async def find(self) -> _Params:
        return self.params


@dataclass(frozen=True)
class Dispatcher:
    context: Router
    generation: Router
    generation_first: bool
    metrics: FrontEndMetrics
    tickets: Callable[[], TicketIssuer]
    """It needs the key, so it is called only where vLLM is to stream, or SGLang prefills for another engine."""
    mixing_obstacle: str | None = None
    """What in the model's cache cannot cross between SGLang and another engine."""

    @property
    def workers(self) -> list[WorkerClient]:
        return [*self.context.workers, *self.generation.workers]

    @cached_property
    def _open_tickets(self) -> OpenTickets:
        return OpenTickets(self.tickets)

    def max_model_len(self) -> int:
        """The longest sequence that every healthy generation worker takes. Raises if a section has no healthy one."""
        if self.context.workers:
            self.context.healthy_workers()
        return min(worker.model.max_model_len for worker in self.generation.healthy_workers())

    async def generate(self, request: WorkerRequest, tried: set[WorkerClient]) -> AsyncGenerator[WorkerEvent, None]:
        """Yield the events of the worker that answers. Closing the generator aborts both workers' requests.

        A context worker keeps its blocks while its connection is open, so that stays open until decode has the cache.
        """
        is_retry, early = bool(tried), request.early_token
        if early:
            early.restart()
        request.turn.has_begun, request.turn.ticket = False, None
        async with AsyncExitStack() as decode_stack, AsyncExitStack() as prefill_stack:
            attempt = Attempt(request, tried, prefill_stack, decode_stack)
            if self.context.workers and request.max_tokens in (0, 1):
                decode = attempt.start_decode(attempt.choose(decode_stack, self.context))
            elif not (self.context.workers and request.can_load_cache):
                decode = attempt.start_decode(attempt.choose(decode_stack, self.generation))
            elif self.generation.prefills_locally(request.turn, tried):
                decode = self._stay_on_decode(attempt)
            else:
                worker = attempt.choose(prefill_stack, self.context)
                workers = [worker, *self.generation.healthy_workers()]
                mixed_engines.check_request(workers, request.body, self.mixing_obstacle)
                self._pass_turn_ticket(attempt, worker)
                if worker.sglang:
                    decode = await self._by_room(attempt, worker, worker.sglang.disaggregation_bootstrap_port)
                elif self._can_stream(request, worker, is_retry):
                    decode, first_events = await self._by_open_ticket(attempt, worker)
                    for event in first_events:
                        yield event
                else:
                    outcome = await self._by_offer(attempt, worker)
                    if isinstance(outcome, WorkerEvent):
                        yield outcome
                        return
                    decode = outcome

            event = await decode.next_event()
            await prefill_stack.aclose()
            if event.received:
                backend, nbytes = event.received
                self.metrics.bytes_moved.labels(backend).inc(nbytes)
            request.turn.has_begun = True
            self._keep_turn_ticket(request.turn, decode.worker, event)
            if not early or early.trim(event):
                yield event
            async for event in decode.events:
                self._keep_turn_ticket(request.turn, decode.worker, event)
                if not early or early.trim(event):
                    yield event

    def _stay_on_decode(self, attempt: Attempt) -> WorkerCall:
        """A vLLM decode keeps a turn only if the request has `kv_transfer_params`."""
        worker = attempt.choose(attempt.decode_stack, self.generation)
        self.metrics.local_prefills.inc()
        return attempt.start_decode(worker, {"do_remote_prefill": False} if worker.runs_vllm else None)

    def _keep_turn_ticket(self, turn: Turn, worker: WorkerClient, event: WorkerEvent) -> None:
        if event.kv_transfer_params and isinstance(ticket := event.kv_transfer_params.get(TURN_FIELD), str):
            turn.ticket, worker.offers_turns = ticket, True
            self.metrics.turn_tickets.labels("offered").inc()

    def _pass_turn_ticket(self, attempt: Attempt, worker: WorkerClient) -> None:
        if worker.runs_vllm and (ticket := self.generation.conversations.take_ticket(attempt.request.turn, worker)):
            attempt.turn_params[TURN_FIELD] = ticket
            self.metrics.turn_tickets.labels("passed").inc()

    def _can_stream(self, request: WorkerRequest, source: WorkerClient, is_retry: bool) -> bool:
        """Whether to use an open ticket. transformers workers stream without one."""
        if not self.generation_first or self._keeps_first_token(source):
            return False
        return self._open_tickets.can_stream(request, source, self.generation.healthy_workers(), is_retry)

    async def _by_open_ticket(self, attempt: Attempt, worker: WorkerClient) -> tuple[WorkerCall, list[WorkerEvent]]:
        """Both sides get the request at once. Returns decode's call, and prefill's token if that may go ahead of it."""
        receiver = attempt.choose(attempt.decode_stack, self.generation, worker)
        early = attempt.request.early_token
        if early and not early.suits(worker, receiver):
            early = None
        with self._open_tickets.issue(worker) as ticket:
            # Aborting decode releases prefill only if the request has reached decode's engine.
            unused = _UnusedOffer(ticket.for_decode)
            await attempt.prefill_stack.enter_async_context(self._declining(worker, unused.find))
            fields = early.prefill_fields if early else None
            prefill = attempt.start_prefill(
                worker, ticket.for_prefill, may_end=False, engine=ticket.engine, fields=fields
            )
            decode = attempt.start_decode(receiver, ticket.for_decode)
            prefilled, decoded = prefill.prefetch(), decode.prefetch()
            await asyncio.wait([prefilled, decoded], return_when=asyncio.FIRST_COMPLETED)
        if decoded.done():
            return decode, []
        try:
            answer = await prefill.next_event()
        except ApiError as error:
            unused.params = None
            if early:
                early.check_refusal(worker, error)
            raise
        attempt.request.on_prefill(answer)
        if (answer.kv_transfer_params or {}).get("do_remote_prefill"):
            log.warning("the %s has not taken an open ticket, so the cache moves only now. Its log says why", worker)
            unused.params = answer.kv_transfer_params
            await attempt.decode_stack.aclose()
            return self._redeem(attempt, worker, answer), []
        return decode, early.take(worker, answer) if early else []

    async def _by_room(self, attempt: Attempt, worker: WorkerClient, port: int) -> WorkerCall:
        """An SGLang prefill computes only once decode has asked, and answers last. So both are given a room at once."""
        host, _ = split_host_port(worker.address)
        room = rooms.new_room()
        params = rooms.request_fields(host, port, room)
        receiver = attempt.choose(attempt.decode_stack, self.generation, worker)
        if not receiver.sglang:
            source, prompt = join_host_port(host, port), attempt.request.body["prompt"]
            params |= self.tickets().issue(rooms.transfer_id(room), source, len(prompt), rooms.prompt_tag(prompt))
        prefill = attempt.start_prefill(worker, params)
        decode = attempt.start_decode(receiver, params)
        await _wait_for_decode(attempt, prefill, decode)
        return decode

    async def _by_offer(self, attempt: Attempt, worker: WorkerClient) -> WorkerCall | WorkerEvent:
        """Any other prefill names its offer itself. Returns decode's call, or the first token if that is the last."""
        keeps_first_token = self._keeps_first_token(worker)
        offer_first = keeps_first_token and self.generation_first
        params = {"do_remote_decode": True, "do_remote_prefill": False}
        if offer_first:
            params["generation_first"] = True
        prefill = attempt.start_prefill(worker, params, may_end=keeps_first_token)
        if worker.runs_vllm:
            offered = prefill.prefetch()
            await attempt.prefill_stack.enter_async_context(self._declining(worker, partial(_offer_in, offered)))
            await asyncio.wait([offered])  # which, unlike awaiting it, does not pass a cancellation on
        if offer_first:
            decode = self._redeem(attempt, worker, await prefill.next_event())
            await _wait_for_prefill(prefill, decode)
        event = await prefill.next_event()
        if keeps_first_token and attempt.request.ends_at(event):
            return event
        attempt.request.on_prefill(event)
        if offer_first:
            return decode
        offer = await prefill.next_event() if worker.runs_transformers else event
        for _ in range(len(self.generation.workers) - 1):
            decode = self._redeem(attempt, worker, offer)
            try:
                await decode.prefetch()
                return decode
            except WorkerLeft:  # the offer is unused, and a vLLM prefill would keep its blocks until it timed out
                await attempt.decode_stack.aclose()
        return self._redeem(attempt, worker, offer)

    @asynccontextmanager
    async def _declining(
        self, source: WorkerClient, find_offer: Callable[[], Awaitable[_Params]]
    ) -> AsyncIterator[None]:
        """If the block fails, free what a vLLM prefill offers, which only a decode can."""
        try:
            yield
        except (ApiError, asyncio.CancelledError, GeneratorExit):
            with suppress(ApiError, TimeoutError):
                params = await find_offer()
                for worker in self.generation.healthy_workers():
                    if params and worker.runs_vllm and source not in worker.cut_off_from:
                        await asyncio.wait_for(decline(worker, params), _DECLINE_S)
                        break
            raise

    def _redeem(self, attempt: Attempt, source: WorkerClient, offer: WorkerEvent) -> WorkerCall:
        receiver = attempt.choose(attempt.decode_stack, self.generation, source)
        if receiver.sglang:
            mixed_engines.check_offer(offer.kv_transfer_params)
        return attempt.start_decode(receiver, offer.kv_transfer_params)

    def _keeps_first_token(self, context_worker: WorkerClient) -> bool:
        """Whether prefill may end the answer at its first token. Otherwise decode draws or judges that again."""
        if not context_worker.runs_transformers:
            return False
        return all(worker.runs_transformers for worker in self.generation.healthy_workers())


async def _offer_in(answer: asyncio.Task[WorkerEvent]) -> _Params:
    """Aborting prefill is not enough: if that comes in its last step, it makes an offer whose ticket nobody gets."""
    return (await asyncio.wait_for(answer, _DECLINE_S)).kv_transfer_params


async def _wait_for_prefill(prefill: WorkerCall, decode: WorkerCall) -> None:
    """Start both, and raise decode's error if it fails first, since prefill would wait for it in vain."""
    decoded = decode.prefetch()
    prefilled = prefill.prefetch()
    await asyncio.wait([decoded, prefilled], return_when=asyncio.FIRST_COMPLETED)
    if not prefilled.done():
        decoded.result()


async def _wait_for_decode(attempt: Attempt, prefill: WorkerCall, decode: WorkerCall) -> None:
    """Start both, and raise prefill's error if it fails first, since decode would wait for it in vain.

    A vLLM decode that ends the hand-off, or finds it ended, computes the prompt itself. So then it has the last word.
    """
    decoded = decode.prefetch()
    prefilled = prefill.prefetch()
    await asyncio.wait([decoded, prefilled], return_when=asyncio.FIRST_COMPLETED)
    if decoded.done() and (decoded.exception() or not attempt.request.needs_prefills_answer):
        return
    try:
        attempt.request.on_prefill(await prefill.next_event())
    except HandoffEnded:
        if not decode.worker.runs_vllm:
            raise
    await attempt.prefill_stack.aclose()
