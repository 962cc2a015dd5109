"""Takes one attempt at a request through a context worker and a generation worker."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from kvferry.serve.metrics import FrontEndMetrics
from kvferry.serve.router import Router
from kvferry.serve.worker_client import WorkerClient, WorkerError, WorkerEvent


class _WorkerCall:
    """A request to one worker, which is sent by the first read. Closing `stack` aborts it."""

    def __init__(self, stack: AsyncExitStack, worker: WorkerClient, body: dict[str, Any]) -> None:
        self.worker = worker
        self._events = worker.complete(body)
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
class Dispatcher:
    context: Router
    generation: Router
    generation_first: bool
    metrics: FrontEndMetrics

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
    ) -> AsyncGenerator[tuple[int, str | None], None]:
        """Yield each token, and with the last the finish reason. Closing the generator aborts both workers' requests.

        `body` has the prompt and the sampling. `is_stop` says whether a first token would complete a stop string.
        A context worker keeps its blocks while its connection is open, so that stays open until decode has the cache.
        """
        body = body | {"stream": True}
        async with AsyncExitStack() as decode_stack, AsyncExitStack() as prefill_stack:

            def choose(stack: AsyncExitStack, router: Router) -> WorkerClient:
                return stack.enter_context(router.choose(len(body["prompt"]), tried))

            def start_decode(router: Router, offer: WorkerEvent | None = None) -> _WorkerCall:
                params = {"kv_transfer_params": offer.kv_transfer_params} if offer and offer.kv_transfer_params else {}
                return _WorkerCall(decode_stack, choose(decode_stack, router), body | params)

            if not self.context.workers:
                decode = start_decode(self.generation)
            elif body["max_tokens"] == 1:
                decode = start_decode(self.context)
            else:
                worker = choose(prefill_stack, self.context)
                keeps_first_token = self._keeps_first_token(worker)
                offer_first = keeps_first_token and self.generation_first
                prefill = _WorkerCall(
                    prefill_stack, worker, _prefill_body(body, worker, keeps_first_token, offer_first)
                )
                if offer_first:
                    decode = start_decode(self.generation, await prefill.next_event())
                    await _wait_for_prefill(prefill, decode)
                event = await prefill.next_event()
                if keeps_first_token:
                    first = event.choices[0]
                    if first.finish_reason or is_stop(first.token_ids[0]):
                        yield first.token_ids[0], first.finish_reason
                        return
                if not offer_first:
                    offer = await prefill.next_event() if worker.runs_transformers else event  # vLLM answers once
                    decode = start_decode(self.generation, offer)

            event = await decode.next_event()
            await prefill_stack.aclose()
            if event.received:
                backend, nbytes = event.received
                self.metrics.bytes_moved.labels(backend).inc(nbytes)
            while True:
                for token, finish_reason in _tokens_of(event, decode.worker):
                    yield token, finish_reason
                event = await decode.next_event()

    def _keeps_first_token(self, context_worker: WorkerClient) -> bool:
        """Whether prefill's token is the answer's first. With vLLM on either side, decode draws it again."""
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


def _tokens_of(event: WorkerEvent, worker: WorkerClient) -> Iterator[tuple[int, str | None]]:
    for choice in event.choices:
        if choice.finish_reason not in (None, "stop", "length"):
            raise WorkerError(f"the {worker} ended the request with {choice.finish_reason!r}")
        for count, token in enumerate(choice.token_ids, 1):
            is_last = count == len(choice.token_ids)
            yield token, choice.finish_reason if is_last else None
