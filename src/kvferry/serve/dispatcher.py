"""Takes one attempt at a request through a context worker and a generation worker."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from kvferry.engines import rooms
from kvferry.engines.rooms import SampledToken
from kvferry.engines.ticket import TicketIssuer
from kvferry.host_port import join_host_port, split_host_port
from kvferry.serve import mixed_engines
from kvferry.serve.metrics import FrontEndMetrics
from kvferry.serve.router import Router
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_events import HandoffEnded, WorkerError, WorkerEvent
from kvferry.serve.worker_request import complete

_Step = tuple[SampledToken | None, str | None]
"""A token and a finish reason. The token is None where a worker gives the reason after its last token."""


class _WorkerCall:
    """A request to one worker, which is sent by the first read. Closing `stack` aborts it."""

    def __init__(self, stack: AsyncExitStack, worker: WorkerClient, body: dict[str, Any]) -> None:
        self.worker = worker
        self._events = complete(worker, body)
        self._prefetched: asyncio.Task[WorkerEvent] | None = None
        stack.push_async_callback(self._close)

    async def next_event(self) -> WorkerEvent:
        event = self._prefetched or self._read()
        self._prefetched = None
        return await event

    def prefetch(self) -> asyncio.Task[WorkerEvent]:
        """Start reading the event that `next_event` will return."""
        self._prefetched = asyncio.create_task(self._read())
        return self._prefetched

    async def _read(self) -> WorkerEvent:
        event = await anext(self._events, None)
        if event is None:
            raise WorkerError(f"the {self.worker} ended the request early")
        return event

    async def _close(self) -> None:
        if self._prefetched:
            self._prefetched.cancel()
            await asyncio.gather(self._prefetched, return_exceptions=True)
        await self._events.aclose()


@dataclass(frozen=True)
class _Attempt:
    """Closing a stack aborts that side's request, and takes it off its worker's load."""

    body: dict[str, Any]
    tried: set[WorkerClient]
    prefill_stack: AsyncExitStack
    decode_stack: AsyncExitStack

    def choose(self, stack: AsyncExitStack, router: Router) -> WorkerClient:
        return stack.enter_context(router.choose(len(self.body["prompt"]), self.tried))

    def start_decode(self, worker: WorkerClient, params: dict[str, Any] | None = None) -> _WorkerCall:
        return _WorkerCall(self.decode_stack, worker, self.body | ({"kv_transfer_params": params} if params else {}))


@dataclass(frozen=True)
class Dispatcher:
    context: Router
    generation: Router
    generation_first: bool
    metrics: FrontEndMetrics
    tickets: Callable[[], TicketIssuer]
    """Called only where SGLang prefills for another engine, since it needs the key."""
    mixing_obstacle: str | None = None
    """What in the model's cache cannot cross between SGLang and another engine."""

    @property
    def workers(self) -> list[WorkerClient]:
        return [*self.context.workers, *self.generation.workers]

    def max_model_len(self) -> int:
        """The longest sequence that every healthy generation worker takes. Raises if a section has no healthy one."""
        if self.context.workers:
            self.context.healthy_workers()
        return min(worker.model.max_model_len for worker in self.generation.healthy_workers())

    async def generate(
        self, body: dict[str, Any], is_stop: Callable[[int], bool], tried: set[WorkerClient]
    ) -> AsyncGenerator[_Step, None]:
        """Yield each token, and with the last the finish reason. Closing the generator aborts both workers' requests.

        `body` has the prompt and the sampling. `is_stop` says whether a first token would complete a stop string.
        A context worker keeps its blocks while its connection is open, so that stays open until decode has the cache.
        """
        body = body | {"stream": True}
        async with AsyncExitStack() as decode_stack, AsyncExitStack() as prefill_stack:
            attempt = _Attempt(body, tried, prefill_stack, decode_stack)
            if not self.context.workers:
                decode = attempt.start_decode(attempt.choose(decode_stack, self.generation))
            elif body["max_tokens"] == 1:
                decode = attempt.start_decode(attempt.choose(decode_stack, self.context))
            else:
                worker = attempt.choose(prefill_stack, self.context)
                mixed_engines.check_request([worker, *self.generation.healthy_workers()], body, self.mixing_obstacle)
                if worker.sglang:
                    decode = await self._by_room(attempt, worker, worker.sglang.disaggregation_bootstrap_port)
                else:
                    outcome = await self._by_offer(attempt, worker, is_stop)
                    if not isinstance(outcome, _WorkerCall):
                        yield outcome
                        return
                    decode = outcome

            event = await decode.next_event()
            await prefill_stack.aclose()
            if event.received:
                backend, nbytes = event.received
                self.metrics.bytes_moved.labels(backend).inc(nbytes)
            while True:
                for token, finish_reason in _tokens_of(event, decode.worker, body):
                    yield token, finish_reason
                event = await decode.next_event()

    async def _by_room(self, attempt: _Attempt, worker: WorkerClient, port: int) -> _WorkerCall:
        """An SGLang prefill computes only once decode has asked, and answers last. So both are given a room at once."""
        host, _ = split_host_port(worker.address)
        room, prompt = rooms.new_room(), attempt.body["prompt"]
        params = rooms.request_fields(host, port, room)
        receiver = attempt.choose(attempt.decode_stack, self.generation)
        if not receiver.sglang:
            source = join_host_port(host, port)
            params |= self.tickets().issue(rooms.transfer_id(room), source, len(prompt), rooms.prompt_tag(prompt))
        prefill_body = attempt.body | {"max_tokens": 1, "kv_transfer_params": params}
        prefill = _WorkerCall(attempt.prefill_stack, worker, prefill_body)
        decode = attempt.start_decode(receiver, params)
        await _wait_for_decode(prefill, decode)
        return decode

    async def _by_offer(
        self, attempt: _Attempt, worker: WorkerClient, is_stop: Callable[[int], bool]
    ) -> _WorkerCall | _Step:
        """Any other prefill names its offer itself. Returns decode's call, or the first token if that is the last."""
        keeps_first_token = self._keeps_first_token(worker)
        offer_first = keeps_first_token and self.generation_first
        prefill_body = _prefill_body(attempt.body, worker, keeps_first_token, offer_first)
        prefill = _WorkerCall(attempt.prefill_stack, worker, prefill_body)
        if offer_first:
            decode = self._redeem(attempt, await prefill.next_event())
            await _wait_for_prefill(prefill, decode)
        event = await prefill.next_event()
        if keeps_first_token:
            token, finish_reason = next(_tokens_of(event, worker, attempt.body))
            if finish_reason or (token is not None and is_stop(token.id)):
                return token, finish_reason
        if offer_first:
            return decode
        return self._redeem(attempt, await prefill.next_event() if worker.runs_transformers else event)

    def _redeem(self, attempt: _Attempt, offer: WorkerEvent) -> _WorkerCall:
        receiver = attempt.choose(attempt.decode_stack, self.generation)
        if receiver.sglang:
            mixed_engines.check_offer(offer.kv_transfer_params)
        return attempt.start_decode(receiver, offer.kv_transfer_params)

    def _keeps_first_token(self, context_worker: WorkerClient) -> bool:
        """Whether prefill may end the answer at its first token. Otherwise decode draws or judges that again."""
        if not context_worker.runs_transformers:
            return False
        return all(worker.runs_transformers for worker in self.generation.healthy_workers())


async def _wait_for_prefill(prefill: _WorkerCall, decode: _WorkerCall) -> None:
    """Start both, and raise decode's error if it fails first, since prefill would wait for it in vain."""
    decoded = decode.prefetch()
    prefilled = prefill.prefetch()
    await asyncio.wait([decoded, prefilled], return_when=asyncio.FIRST_COMPLETED)
    if not prefilled.done():
        decoded.result()


async def _wait_for_decode(prefill: _WorkerCall, decode: _WorkerCall) -> None:
    """Start both, and raise prefill's error if it fails first, since decode would wait for it in vain.

    A vLLM decode that ends the hand-off, or finds it ended, computes the prompt itself. So then it has the last word.
    """
    decoded = decode.prefetch()
    prefilled = prefill.prefetch()
    await asyncio.wait([decoded, prefilled], return_when=asyncio.FIRST_COMPLETED)
    if decoded.done():
        return
    try:
        prefilled.result()
    except HandoffEnded:
        if not decode.worker.runs_vllm:
            raise


def _prefill_body(
    body: dict[str, Any], worker: WorkerClient, keeps_first_token: bool, offer_first: bool
) -> dict[str, Any]:
    params = {"do_remote_decode": True, "do_remote_prefill": False}
    if offer_first:
        params["generation_first"] = True
    return body | {
        "max_tokens": 1,
        "ignore_eos": body["ignore_eos"] or not keeps_first_token,
        "stream": worker.runs_transformers,
        "kv_transfer_params": params,
    }


def _tokens_of(event: WorkerEvent, worker: WorkerClient, body: dict[str, Any]) -> Iterator[_Step]:
    for choice in event.choices:
        if choice.finish_reason not in (None, "stop", "length"):
            raise WorkerError(f"the {worker} ended the request with {choice.finish_reason!r}")
        for count, token in enumerate(choice.tokens(body.get("logprobs")), 1):
            is_last = count == len(choice.token_ids)
            yield token, choice.finish_reason if is_last else None
        if choice.finish_reason and not choice.token_ids:
            yield None, choice.finish_reason
