"""Takes one attempt at a request through a context worker and a generation worker."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from kvferry.serve.link import Event, Link, WorkerError
from kvferry.serve.metrics import Metrics
from kvferry.serve.router import Router


class _Leg:
    """A request on one worker, which counts towards its load until `stack` closes, and is aborted then."""

    def __init__(self, stack: AsyncExitStack, link: Link, body: dict[str, Any]) -> None:
        self.link = link
        self._events = link.events(body)
        self._ahead: asyncio.Task[Event] | None = None
        stack.push_async_callback(self._close)

    async def next(self) -> Event:
        ahead, self._ahead = self._ahead, None
        return await (ahead or self._read())

    def read_ahead(self) -> asyncio.Task[Event]:
        self._ahead = asyncio.create_task(self._read())
        return self._ahead

    async def _read(self) -> Event:
        if (event := await anext(self._events, None)) is None:
            raise WorkerError(f"the {self.link} ended the request early")
        return event

    async def _close(self) -> None:
        if self._ahead:
            self._ahead.cancel()
            await asyncio.gather(self._ahead, return_exceptions=True)
        await self._events.aclose()


@dataclass(frozen=True)
class Dispatcher:
    context: Router
    generation: Router
    generation_first: bool
    metrics: Metrics

    @property
    def links(self) -> list[Link]:
        return [*self.context.links, *self.generation.links]

    def max_model_len(self) -> int:
        """The longest sequence that every healthy generation worker takes. Raises if a section has no worker."""
        if self.context.links:
            self.context.healthy()
        return min(link.card.max_model_len for link in self.generation.healthy())

    async def tokens(
        self, body: dict[str, Any], stops_at: Callable[[int], bool], tried: set[Link]
    ) -> AsyncGenerator[tuple[int, str | None], None]:
        """Each token's id, and with the last the finish reason.

        `body` has the prompt and the sampling. `stops_at` says whether a first token would complete a stop string.
        The connection to the context worker is the lease on its blocks, so it stays open until decode has the cache.
        """
        body = body | {"stream": True}
        async with AsyncExitStack() as decoding, AsyncExitStack() as prefilling:

            def choose(stack: AsyncExitStack, router: Router) -> Link:
                return stack.enter_context(router.choose(len(body["prompt"]), tried))

            def decode(offer: Event) -> _Leg:
                handed = {"kv_transfer_params": offer.kv_transfer_params} if offer.kv_transfer_params else {}
                return _Leg(decoding, choose(decoding, self.generation), body | handed)

            if not self.context.links:
                leg = decode(Event())
            elif body["max_tokens"] == 1:
                leg = _Leg(decoding, choose(decoding, self.context), body)
            else:
                link = choose(prefilling, self.context)
                # vLLM draws the first token again, so prefill's counts only between two transformers workers.
                decisive = link.embedded and all(each.embedded for each in self.generation.healthy())
                early = decisive and self.generation_first
                prefill = _Leg(prefilling, link, _prefill_body(body, link, decisive, early))
                event = await prefill.next()
                if early:
                    leg = decode(event)
                    racing = [leg.read_ahead(), prefill.read_ahead()]
                    await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
                    if not racing[1].done():
                        racing[0].result()  # a decode that failed would leave prefill waiting for it
                    event = await prefill.next()
                if decisive and ((first := event.choices[0]).finish_reason or stops_at(first.token_ids[0])):
                    yield first.token_ids[0], first.finish_reason
                    return
                if not early:
                    leg = decode(await prefill.next() if link.embedded else event)

            event = await leg.next()
            await prefilling.aclose()
            if event.received:
                self.metrics.bytes_moved.labels(event.received[0]).inc(event.received[1])
            while True:
                for choice in event.choices:
                    if choice.finish_reason not in (None, "stop", "length"):
                        raise WorkerError(f"the {leg.link} ended the request with {choice.finish_reason!r}")
                    for count, id in enumerate(choice.token_ids, 1):
                        yield id, choice.finish_reason if count == len(choice.token_ids) else None
                event = await leg.next()


def _prefill_body(body: dict[str, Any], link: Link, decisive: bool, early: bool) -> dict[str, Any]:
    params = {"do_remote_decode": True, "do_remote_prefill": False} | ({"generation_first": True} if early else {})
    ignore_eos = body["ignore_eos"] or not decisive
    return body | {"max_tokens": 1, "ignore_eos": ignore_eos, "stream": link.embedded, "kv_transfer_params": params}
