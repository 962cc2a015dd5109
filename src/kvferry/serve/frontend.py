"""The OpenAI-compatible routes."""

import asyncio
import logging
import time
from contextlib import aclosing
from typing import Any

from aiohttp import web

from kvferry.engines.transformers.text import Detokenizer, Tokenizer
from kvferry.serve import api, sglang_api
from kvferry.serve.dispatcher import Dispatcher
from kvferry.serve.http import ApiError, EventStream, event_stream, json_response, read_object
from kvferry.serve.response import ResponseBuilder
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_events import WorkerError

log = logging.getLogger(__name__)
_MAX_INLINE_CHARACTERS = 10_000
"""Longer prompts are tokenized in a thread, so that they do not hold up other requests' streams."""


class FrontEnd:
    """Checks and tokenizes requests, retries them, and detokenizes the answers. It gives 503 until `started` is set."""

    def __init__(
        self, model: str, tokenizer: Tokenizer, dispatcher: Dispatcher, max_retries: int, max_requests: int
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._dispatcher = dispatcher
        self._metrics = dispatcher.metrics
        self._max_retries = max_retries
        self._max_requests = max_requests
        self._num_requests = 0
        self._created = int(time.time())
        self.started = False

    @property
    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self._complete),
            web.post("/v1/chat/completions", self._complete),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{model:.+}", self._models),
        ]

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        self._num_requests += 1
        outcome = "disconnected"
        try:
            if self._num_requests > self._max_requests:
                raise ApiError(429, f"the server is at its limit of {self._max_requests} requests", "overloaded")
            fields = await read_object(http)
            is_chat = "chat" in http.path
            request = api.parse(fields, api.ChatRequest) if is_chat else api.parse(fields, api.CompletionRequest)
            self._check_model(request.model)
            body = await self._worker_body(request)
            response = ResponseBuilder(request, self._model, len(body["prompt"]), self._tokenizer.token_text)
            if not request.stream:
                text, finish_reason = await self._generate(request, body, response, None)
                outcome = "answered"
                return json_response(response.whole(text, finish_reason))

            async with event_stream(http) as stream:
                try:
                    await self._generate(request, body, response, stream)
                except ApiError:
                    outcome = "failed"
                    raise
                outcome = "answered"
                if request.stream_options.include_usage:
                    await stream.send(response.usage_chunk())
            return stream.response
        except Exception as error:
            api_error = ApiError.of(error)
            outcome = "refused" if api_error.status < 500 else "failed"
            return api_error.response()
        finally:
            self._num_requests -= 1
            self._metrics.requests.labels(outcome).inc()

    async def _worker_body(self, request: api.ChatRequest | api.CompletionRequest) -> dict[str, Any]:
        """The request as the workers take it: token ids, sampling, `logprobs` and `max_tokens`."""
        limit = self.max_model_len()
        if isinstance(request, api.ChatRequest):
            text = self._tokenizer.render([message.for_template() for message in request.messages])
            prompt = await self._tokenize(text, limit, special=False)
        elif isinstance(request.prompt, str):
            prompt = await self._tokenize(request.prompt, limit, special=True)
        else:
            prompt = request.prompt
        if not prompt:
            raise ApiError(400, "the prompt is empty", param="prompt")
        max_tokens = request.max_tokens or max(1, limit - len(prompt))
        if len(prompt) + max_tokens > limit:
            raise _too_long(f"the prompt has {len(prompt)} tokens, and max_tokens is {max_tokens}", limit)
        logprobs = {} if request.num_top_logprobs is None else {"logprobs": request.num_top_logprobs}
        body = request.sampling() | logprobs | {"prompt": prompt, "max_tokens": max_tokens}
        if servers := [worker.sglang for worker in self._dispatcher.workers if worker.sglang]:
            sglang_api.check_request(body, servers, self._tokenizer.vocab_size)
        return body

    async def _tokenize(self, text: str, limit: int, special: bool) -> list[int]:
        if len(text) > limit * self._tokenizer.max_token_length:
            raise _too_long(f"the prompt has {len(text)} characters", limit)
        if len(text) > _MAX_INLINE_CHARACTERS:
            return await asyncio.to_thread(self._tokenizer.encode, text, special)
        return self._tokenizer.encode(text, special)

    async def _generate(
        self, request: api.OpenAIRequest, body: dict[str, Any], response: ResponseBuilder, stream: EventStream | None
    ) -> tuple[str, str]:
        """Return the text and the finish reason; or, with a `stream`, send the text there as it comes.

        A worker's failure is retried until text has been sent.
        """
        began = time.perf_counter()
        retries_left = self._max_retries
        tried: set[WorkerClient] = set()

        def is_stop(first_token: int) -> bool:
            if not request.stop_strings:
                return False
            trial = Detokenizer(self._tokenizer, body["prompt"], request.stop_strings)
            trial.push(first_token, None)
            return trial.stopped

        async def attempt() -> tuple[str, str]:
            detokenizer = Detokenizer(self._tokenizer, body["prompt"], request.stop_strings)
            pieces = []
            finish_reason = None
            response.restart()
            async with aclosing(self._dispatcher.generate(body, is_stop, tried)) as tokens:
                while not finish_reason:
                    token, finish_reason = await anext(tokens)
                    if not response.num_completion_tokens:
                        self._metrics.first_token.observe(time.perf_counter() - began)
                    if token is not None:
                        response.add(token)
                    piece = detokenizer.push(None if token is None else token.id, finish_reason)
                    if detokenizer.stopped:
                        finish_reason = "stop"
                    if stream is None:
                        pieces.append(piece)
                    elif piece or finish_reason:
                        await stream.send(response.chunk(piece, finish_reason))
                self._metrics.tokens.labels("prompt").inc(response.num_prompt_tokens)
                self._metrics.tokens.labels("completion").inc(response.num_completion_tokens)
            return "".join(pieces), finish_reason

        while True:
            try:
                return await attempt()
            except WorkerError as error:
                has_sent_text = stream is not None and stream.response.prepared
                if has_sent_text or not retries_left:
                    log.warning("a request failed: %s", error)
                    raise
                log.info("retrying a request: %s", error)
                retries_left -= 1
                self._metrics.retries.inc()

    def max_model_len(self) -> int:
        if not self.started:
            raise ApiError(503, "the workers are still starting", "no_worker")
        return self._dispatcher.max_model_len()

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._model):
            raise ApiError(404, f"this server has only the model {self._model!r}", "model_not_found", "model")

    async def _models(self, http: web.Request) -> web.Response:
        name = http.match_info.get("model")
        self._check_model(name)
        card = {"id": self._model, "object": "model", "created": self._created, "owned_by": "kvferry"}
        return json_response(card if name else {"object": "list", "data": [card]})


def _too_long(what: str, limit: int) -> ApiError:
    return ApiError(400, f"{what}; the maximum context length is {limit} tokens", "context_length_exceeded")
