"""A transformers engine behind the part of vLLM's HTTP interface that the front end uses. It always streams."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from aiohttp import web

from kvferry.engines import rooms
from kvferry.engines.ticket import TicketError, TicketIssuer
from kvferry.engines.transformers.engine import CacheReceived, Engine, Offer, Token
from kvferry.engines.transformers.settings import Sampling
from kvferry.errors import UsageError
from kvferry.keys import Keys
from kvferry.serve import api
from kvferry.serve.http import event_stream, json_response, read_object
from kvferry.serve.worker_events import Choice


class _WorkerRequest(api.SamplingFields, kw_only=True):
    prompt: list[api.TokenId]
    max_tokens: api.Count
    logprobs: api.NumLogprobs | None = None
    prompt_logprobs: api.NumLogprobs | None = None
    kv_transfer_params: dict[str, Any] = {}  # noqa: RUF012


class WorkerServer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        config = engine.settings.transfer
        if config:
            self._tickets = TicketIssuer(Keys(config.key), config.timeout_s)

    @property
    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self._complete),
            web.get("/v1/models", self._models),
        ]

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        request = api.convert(await read_object(http), _WorkerRequest)
        async with event_stream(http) as stream, aclosing(self._start(request)) as events:
            async for event in events:
                await stream.send(self._to_json(event, request))
        return stream.response

    def _start(self, request: _WorkerRequest) -> AsyncGenerator[Token | Offer | CacheReceived, None]:
        """Check the request, and give it to the engine as the kind that its kv_transfer_params ask for."""
        engine, prompt, params = self._engine, request.prompt, request.kv_transfer_params
        sampling = Sampling(
            request.max_tokens, logprobs=request.logprobs, prompt_logprobs=request.prompt_logprobs, **request.sampling()
        )
        if not (params.get("do_remote_decode") or params.get("do_remote_prefill")):
            engine.check(prompt, sampling, uses_pool=False)
            return engine.generate(prompt, sampling)
        if engine.settings.transfer is None:
            raise UsageError("this worker's configuration has no context servers, so it takes part in no transfer")
        if params.get("do_remote_decode"):
            engine.check(prompt, sampling, uses_pool=True)
            sampling = replace(sampling, max_tokens=2)  # the front end's 1 would end it with no offer
            return engine.prefill(prompt, sampling, streaming=bool(params.get("generation_first")))
        ticket = self._tickets.redeem(params)
        offer = Offer(ticket.id, ticket.source, ticket.num_tokens, ticket.tag, ticket.dp_rank)
        try:
            ticket.check_prompt(prompt)
            engine.check(prompt, sampling, uses_pool=True)
        except (TicketError, UsageError):
            engine.decline(offer)
            raise
        return engine.decode(offer, prompt, sampling)

    def _to_json(self, event: Token | Offer | CacheReceived, request: _WorkerRequest) -> dict[str, Any]:
        if isinstance(event, Token):
            choice = Choice.of([event.sampled], event.finish_reason) if request.max_tokens else Choice([], "length")
            scored = event.prompt_logprobs
            return {"choices": [choice]} | ({} if scored is None else {"prompt_logprobs": Choice.of(scored, None)})
        if isinstance(event, Offer):
            ticket = self._tickets.issue(event.id, event.source, event.num_tokens, event.tag, dp_rank=event.dp_rank)
            return {"kv_transfer_params": ticket | rooms.offer_fields(event.id, event.source)}
        return {"received": [event.backend, event.nbytes]}

    async def _models(self, _: web.Request) -> web.Response:
        card = {
            "id": self._engine.settings.source.name,
            "owned_by": "kvferry",
            "max_model_len": self._engine.max_seq_len,
        }
        return json_response({"object": "list", "data": [card]})
