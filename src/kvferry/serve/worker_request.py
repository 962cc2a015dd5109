"""The part of a client's request that one hand-off serves: one prompt, with one or more of its samples."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import msgspec

from kvferry.serve.early_token import EarlyToken
from kvferry.serve.http import ApiError
from kvferry.serve.metrics import RequestTimer
from kvferry.serve.turn import Turn
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_events import HandoffEnded, WorkerError, WorkerEvent

Events = AsyncGenerator[WorkerEvent, None]
"""Closing it ends the request on the worker. It raises a 4xx for a refusal, and WorkerError for any other failure."""

_MAX_MESSAGE_LENGTH = 2000
"""An engine may quote the whole request."""


@dataclass(kw_only=True)
class WorkerRequest(ABC):
    """Makes each side's body and reads the answer. The dispatcher does the rest."""

    body: dict[str, Any]
    num_tokens: int
    """The prompt's, for the routers."""
    turn: Turn
    first_index: int
    """That of its first choice, in the client's answer."""
    is_first_sample: bool
    """A prompt counts once in the usage."""
    can_load_cache: bool = True
    needs_prefills_answer: bool = False
    has_one_prompt: bool = True
    early_token: EarlyToken | None = None
    """None if prefill's token may never go ahead of decode's answer."""

    @property
    def max_tokens(self) -> int | None:
        return self.body.get("max_tokens")

    @abstractmethod
    def check_worker(self, worker: WorkerClient) -> None:
        """Raise WorkerError if it runs an engine that this request was not made for."""

    @abstractmethod
    def prefill(self, worker: WorkerClient, params: dict[str, Any], may_end: bool, engine: int | None = None) -> Events:
        """Ask for one token, with the hand-off's `params`. Unless `may_end`, that token must not prevent the offer.

        `engine` is the data-parallel engine of vLLM that must compute it.
        """

    @abstractmethod
    def decode(self, worker: WorkerClient, params: dict[str, Any]) -> Events:
        """Ask for the answer. Without `params`, the worker computes the prompt itself."""

    @abstractmethod
    def on_prefill(self, event: WorkerEvent) -> None:
        """Prefill has sampled its token, and decode will answer."""

    def ends_at(self, first_token: WorkerEvent) -> bool:
        """Whether prefill's token is the whole answer."""
        return False

    @abstractmethod
    def read(self, events: AsyncIterator[WorkerEvent], timer: RequestTimer) -> AsyncGenerator[dict[str, Any], None]:
        """One attempt's answer, as OpenAI gives it: the whole, or chunks and then the usage. It sends nothing empty."""


async def post(
    worker: WorkerClient,
    path: str,
    body: dict[str, Any],
    read: Callable[[bytes], WorkerEvent],
    engine: int | None = None,
) -> Events:
    async with aclosing(worker.post(path, body, engine)) as answers:
        async for status, data in answers:
            if status != 200:
                raise _error(worker, _error_in(data), status)
            try:
                event = read(data)
            except msgspec.DecodeError as error:
                raise WorkerError(f"the {worker} failed: {error}") from error
            if event.error is not None:
                raise _error(worker, event.error, event.error.get("code"))
            for choice in event.choices:
                if choice.finish_reason in ("abort", "error"):
                    raise WorkerError(f"the {worker} ended the request with {choice.finish_reason!r}")
            yield event


async def decline(worker: WorkerClient, params: dict[str, Any]) -> None:
    """A vLLM decode declines the offer of a request that it rejects, as it does one for no tokens."""
    body = {"model": worker.model.id, "prompt": [0], "max_tokens": 0, "kv_transfer_params": params}
    async with aclosing(worker.post("/v1/completions", body)) as answers:
        await anext(answers)


def _error_in(data: bytes) -> dict[str, Any]:
    """SGLang's errors have no envelope, and a proxy's may not be JSON."""
    try:
        body = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError):
        return {"message": data.decode(errors="replace")}
    error = body.get("error", body)
    return error if isinstance(error, dict) else {"message": error}


def _error(worker: WorkerClient, error: dict[str, Any], status: object) -> ApiError:
    message = str(error.get("message") or error.get("detail") or f"status {status}")[:_MAX_MESSAGE_LENGTH]
    if isinstance(status, int) and 400 <= status < 500 and status != 401:  # the key that a worker refuses is ours
        is_too_long = "maximum context length" in message
        return ApiError(status, message, "context_length_exceeded" if is_too_long else None, error.get("param"))
    kind = HandoffEnded if error.get("handoff_ended") else WorkerError
    return kind(f"the {worker} failed: {message}")
