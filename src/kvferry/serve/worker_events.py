"""What a worker answers, in vLLM's dialect of /v1/completions."""

from collections.abc import Iterator
from typing import Any

import msgspec

from kvferry.engines.rooms import SampledToken
from kvferry.serve.http import ApiError

LEAST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON lacks."""

_ID_PREFIX = "token_id:"


class WorkerError(ApiError):
    """A worker died or failed, so another may succeed."""

    def __init__(self, message: str) -> None:
        super().__init__(503, message, "worker_failed")


class WorkerLeft(WorkerError):
    """The worker did not take the request, and is now out of the rotation. That is no attempt at the request."""


class HandoffEnded(WorkerError):
    """An SGLang worker gave a request up after its hand-off had begun, so the other side learns of it too."""


class Logprobs(msgspec.Struct):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]


class Choice(msgspec.Struct):
    token_ids: list[int] = []
    finish_reason: str | None = None
    logprobs: Logprobs | None = None

    @classmethod
    def of(cls, tokens: list[SampledToken], finish_reason: str | None) -> "Choice":
        scored = [token for token in tokens if token.logprob is not None]
        logprobs = Logprobs(
            [_finite(token.logprob) for token in scored],
            [{f"{_ID_PREFIX}{id}": _finite(value) for id, value in token.top_logprobs} for token in scored],
        )
        return cls([token.id for token in tokens], finish_reason, logprobs if scored else None)

    def tokens(self, num_top: int | None) -> Iterator[SampledToken]:
        """`num_top` is the request's `logprobs`. vLLM adds the sampled token to the likeliest."""
        if num_top is None:
            yield from map(SampledToken, self.token_ids)
            return
        logprobs = self.logprobs or Logprobs([], [])
        if not len(self.token_ids) == len(logprobs.token_logprobs) == len(logprobs.top_logprobs):
            raise WorkerError("a worker left out the log-probabilities of some tokens")
        for id, logprob, named in zip(self.token_ids, logprobs.token_logprobs, logprobs.top_logprobs, strict=True):
            likeliest = sorted(named, key=named.__getitem__, reverse=True)[:num_top]
            yield SampledToken(id, logprob, [(int(name.removeprefix(_ID_PREFIX)), named[name]) for name in likeliest])


class WorkerEvent(msgspec.Struct):
    """One event of a worker's stream, or its whole answer if that is not streamed."""

    choices: list[Choice] = []
    kv_transfer_params: dict[str, Any] | None = None
    received: tuple[str, int] | None = None
    """From a transformers worker that has its cache: the backend, and the bytes moved."""
    prompt_logprobs: Choice | None = None
    """From a transformers worker, with its first token: the prompt's tokens but the first."""
    error: dict[str, Any] | None = None
    relayed: dict[str, Any] = {}
    """The engine's own words, if they are to reach the client."""


def _finite(logprob: float | None) -> float:
    return LEAST_LOGPROB if logprob is None else max(logprob, LEAST_LOGPROB)
