"""The OpenAI-compatible routes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

from aiohttp import web

from kvferry.engines.transformers.text import TextStream, Tokenizer
from kvferry.serve import api
from kvferry.serve.dispatcher import Dispatcher
from kvferry.serve.http import ApiError, EventStream, json_response, read_object
from kvferry.serve.link import Link, WorkerError
from kvferry.serve.reply import Reply
from kvferry.transfer.metrics import render

log = logging.getLogger(__name__)
_INLINE_CHARACTERS = 10_000
"""Longer prompts are tokenized in a thread, so that they do not hold up other requests' streams."""


class FrontEnd:
    def __init__(
        self, model: str, tokenizer: Tokenizer, dispatcher: Dispatcher, max_retries: int, max_requests: int
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._dispatcher = dispatcher
        self._metrics = dispatcher.metrics
        self._max_retries = max_retries
        self._max_requests = max_requests
        self._requests = 0
        self._created = int(time.time())
        self.started = False

    @property
    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self._complete),
            web.post("/v1/chat/completions", self._complete),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{model:.+}", self._models),
            web.get("/health", self._health),
            web.get("/metrics", self._prometheus),
            web.get("/cluster_info", self._cluster_info),
        ]

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        self._requests += 1
        outcome = "disconnected"
        try:
            if self._requests > self._max_requests:
                raise ApiError(429, f"the server is at its limit of {self._max_requests} requests", "overloaded")
            fields = await read_object(http)
            request = api.parse(fields, api.Chat) if "chat" in http.path else api.parse(fields, api.Completion)
            self._check_model(request.model)
            body = await self._body(request)
            reply = Reply(request, self._model, len(body["prompt"]))
            if not request.stream:
                whole = await self._generate(request, body, reply, None)
                outcome = "answered"
                return json_response(reply.whole(*whole))

            async def produce() -> None:
                nonlocal outcome
                try:
                    await self._generate(request, body, reply, stream.send)
                except ApiError:
                    outcome = "failed"
                    raise
                outcome = "answered"
                if request.stream_options.include_usage:
                    await stream.send(reply.usage_chunk())

            stream = EventStream(http)
            return await stream.run(produce())
        except Exception as error:
            refusal = ApiError.of(error)
            outcome = "refused" if refusal.status < 500 else "failed"
            return refusal.response()
        finally:
            self._requests -= 1
            self._metrics.requests.labels(outcome).inc()

    async def _body(self, request: api.Chat | api.Completion) -> dict[str, Any]:
        """What the workers are asked."""
        limit = self._max_model_len()
        chat = isinstance(request, api.Chat)
        if isinstance(request, api.Chat):
            prompt: str | list[int] = self._tokenizer.render([message.plain() for message in request.messages])
        else:
            prompt = request.prompt
        if isinstance(prompt, str):
            if len(prompt) > limit * self._tokenizer.longest_token:
                raise _too_long(f"the prompt has {len(prompt)} characters", limit)
            if len(prompt) > _INLINE_CHARACTERS:
                prompt = await asyncio.to_thread(self._tokenizer.encode, prompt, not chat)
            else:
                prompt = self._tokenizer.encode(prompt, not chat)
        if not prompt:
            raise ApiError(400, "the prompt is empty", param="prompt")
        max_tokens = request.max_tokens or max(1, limit - len(prompt))
        if len(prompt) + max_tokens > limit:
            raise _too_long(f"the prompt has {len(prompt)} tokens, and max_tokens is {max_tokens}", limit)
        return request.sampling() | {"prompt": prompt, "max_tokens": max_tokens}

    async def _generate(
        self, request: api.Request, body: dict[str, Any], reply: Reply, send: Callable[[object], Awaitable[None]] | None
    ) -> tuple[str, str | None]:
        """Sends the chunks; or, with no `send`, gives the whole text and the finish reason."""
        began, retries, sent = time.perf_counter(), self._max_retries, False
        tried: set[Link] = set()

        def stops_at(token: int) -> bool:
            if not request.stops:
                return False
            (alone := TextStream(self._tokenizer, body["prompt"], request.stops)).push(token, None)
            return alone.stopped

        while True:
            text, pieces = TextStream(self._tokenizer, body["prompt"], request.stops), []
            reply.completion_tokens = 0
            try:
                async with aclosing(self._dispatcher.tokens(body, stops_at, tried)) as tokens:
                    async for token, reason in tokens:
                        if not reply.completion_tokens:
                            self._metrics.first_token.observe(time.perf_counter() - began)
                        reply.completion_tokens += 1
                        piece = text.push(token, reason)
                        reason = "stop" if text.stopped else reason
                        if send is None:
                            pieces.append(piece)
                        elif piece or reason:
                            sent = True
                            await send(reply.chunk(piece, reason))
                        if reason:
                            self._metrics.tokens.labels("prompt").inc(reply.prompt_tokens)
                            self._metrics.tokens.labels("completion").inc(reply.completion_tokens)
                            return "".join(pieces), reason
            except WorkerError as error:
                if sent or not retries:
                    log.warning("a request failed: %s", error)
                    raise
                log.info("retrying a request: %s", error)
                retries -= 1
                self._metrics.retries.inc()

    def _max_model_len(self) -> int:
        if not self.started:
            raise ApiError(503, "the workers are still starting", "no_worker")
        return self._dispatcher.max_model_len()

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._model):
            raise ApiError(404, f"this server has only the model {self._model!r}", "model_not_found", "model")

    async def _models(self, http: web.Request) -> web.Response:
        self._check_model(name := http.match_info.get("model"))
        card = {"id": self._model, "object": "model", "created": self._created, "owned_by": "kvferry"}
        return json_response(card if name else {"object": "list", "data": [card]})

    async def _health(self, _: web.Request) -> web.Response:
        self._max_model_len()
        return json_response({"status": "ok"})

    async def _prometheus(self, _: web.Request) -> web.Response:
        return web.Response(text=render(self._metrics.collect(self._dispatcher.links)))

    async def _cluster_info(self, _: web.Request) -> web.Response:
        dispatcher = self._dispatcher
        sections = {
            name: [
                {"url": link.address, "healthy": link.healthy, "requests": link.requests, "pid": link.pid}
                for link in router.links
            ]
            for name, router in (("context_servers", dispatcher.context), ("generation_servers", dispatcher.generation))
        }
        return json_response({"model": self._model} | sections)


def _too_long(what: str, limit: int) -> ApiError:
    return ApiError(400, f"{what}; the maximum context length is {limit} tokens", "context_length_exceeded")
