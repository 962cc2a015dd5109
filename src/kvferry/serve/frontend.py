"""The OpenAI-compatible routes."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import aclosing, nullcontext
from typing import Any

from aiohttp import web

from kvferry.engines.transformers.text import Tokenizer
from kvferry.serve import access_log, api, relayed_request, token_request
from kvferry.serve.answer import Answer
from kvferry.serve.dispatcher import Dispatcher
from kvferry.serve.http import ApiError, event_stream, json_response, read_object
from kvferry.serve.metrics import RequestTimer
from kvferry.serve.turn import pop_conversation
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_events import WorkerError, WorkerLeft
from kvferry.serve.worker_request import WorkerRequest

log = logging.getLogger(__name__)


class FrontEnd:
    """Splits a request into those that workers take, and retries each. It gives 503 until `started` is set.

    Without a `tokenizer`, the workers must all run vLLM, or all SGLang.
    """

    def __init__(
        self, model: str, tokenizer: Tokenizer | None, dispatcher: Dispatcher, max_retries: int, max_requests: int
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._dispatcher = dispatcher
        self._metrics = dispatcher.metrics
        self._max_retries = max_retries
        self._max_requests = max_requests
        self._num_requests = 0
        self._further_parts = asyncio.Semaphore(max_requests)
        """Bounds the connections of requests with several parts. A first part never waits for it."""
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
        timer = RequestTimer(self._metrics)
        try:
            if self._num_requests > self._max_requests:
                raise ApiError(429, f"the server is at its limit of {self._max_requests} requests", "overloaded")
            body = api.clean(await read_object(http))
            conversation = pop_conversation(body, http.headers)
            parts = await self._split(body, is_chat="chat" in http.path)
            for part in parts:
                part.turn.conversation = conversation
            if not body.get("stream"):
                answer = Answer(self._model)
                await self._run(parts, answer, timer)
                outcome = "answered"
                return json_response(answer.whole())

            async with event_stream(http) as stream:
                answer = Answer(self._model, stream)
                try:
                    await self._run(parts, answer, timer)
                except Exception as error:
                    outcome = "disconnected" if isinstance(error, ConnectionError) else "failed"
                    raise
                outcome = "answered"
                if body.get("stream_options", {}).get("include_usage"):
                    await stream.send(answer.whole())
            return stream.response
        except Exception as error:
            api_error = ApiError.of(error)
            outcome = "refused" if api_error.status < 500 else "failed"
            return api_error.response()
        finally:
            self._num_requests -= 1
            self._metrics.requests.labels(outcome).inc()

    async def _split(self, body: dict[str, Any], is_chat: bool) -> Sequence[WorkerRequest]:
        self._check_model(api.convert(body, api.ModelField).model)
        limit = self.max_model_len()
        workers = [worker for worker in self._dispatcher.workers if worker.healthy]
        if all(worker.runs_vllm and worker.reads_text for worker in workers):
            return relayed_request.split_for_vllm(body, is_chat)
        if all(worker.sglang and worker.reads_text for worker in workers):
            return relayed_request.split_for_sglang(body, is_chat, limit, workers, self._tokenizer)
        if self._tokenizer is None:
            message = (
                "the front end cannot load this model's tokenizer, so the workers must all run vLLM, or all SGLang"
            )
            raise ApiError(501, message, "unsupported_model")
        return await token_request.split(body, is_chat, limit, workers, self._tokenizer)

    async def _run(self, parts: Sequence[WorkerRequest], answer: Answer, timer: RequestTimer) -> None:
        """Run the parts side by side. The first that fails aborts the others."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for part in parts:
                    tasks.create_task(self._run_part(part, answer, timer))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        timer.finish()
        for kind in ("prompt", "completion"):
            self._metrics.tokens.labels(kind).inc(answer.usage.get(f"{kind}_tokens") or 0)

    async def _run_part(self, part: WorkerRequest, answer: Answer, timer: RequestTimer) -> None:
        """A worker's failure is retried until some of decode's answer to this part has been sent."""
        retries_left, departures_left = self._max_retries, len(self._dispatcher.workers)
        tried: set[WorkerClient] = set()
        has_sent = False
        async with self._further_parts if part.first_index else nullcontext():
            while True:
                try:
                    async with (
                        aclosing(self._dispatcher.generate(part, tried)) as events,
                        aclosing(part.read(events, timer)) as bodies,
                    ):
                        async for body in bodies:
                            has_sent = not (part.early_token and part.early_token.is_all_so_far)
                            part.turn.add(body)
                            await answer.add(part, body)
                    return
                except WorkerError as error:
                    is_free = isinstance(error, WorkerLeft) and departures_left > 0
                    if has_sent or not (is_free or retries_left):
                        log.warning("the request %s failed: %s", access_log.request_id(), error)
                        raise
                    log.info("retrying the request %s: %s", access_log.request_id(), error)
                    if is_free:
                        departures_left -= 1
                    else:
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
