"""Requests that an engine reads and answers itself, where all workers run vLLM or all run SGLang.

A hand-off is for one prompt, and in SGLang for one sample. So a request is split into those, and nothing else of it is
changed but what the hand-off and the metrics need.
"""

import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from kvferry.engines.transformers.text import Tokenizer
from kvferry.serve import api, sglang_guards
from kvferry.serve.early_token import EarlyToken
from kvferry.serve.http import ApiError
from kvferry.serve.metrics import RequestTimer
from kvferry.serve.turn import Turn
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_events import Choice, WorkerError, WorkerEvent
from kvferry.serve.worker_request import Events, WorkerRequest, post

_CHARACTERS_PER_TOKEN = 4
_SGLANG_PER_PROMPT = ("lora_path", "rid", "extra_key", "cache_salt")
"""Fields that may be a list, with a value for each prompt."""


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _Fields(msgspec.Struct):
    """Those that are read or changed here. If only a vLLM decode refused their types, the offer would be left open."""

    prompt: api.Prompts | None = None
    max_tokens: api.Count | None = None
    min_tokens: api.Count = 0
    n: Annotated[int, msgspec.Meta(ge=1, le=1 << 30)] = 1
    seed: api.Seed | None = None
    echo: bool = False
    use_beam_search: bool = False
    logprobs: bool | int | None = None
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)


@dataclass(kw_only=True)
class RelayedRequest(WorkerRequest):
    is_chat: bool
    for_sglang: bool
    _prefilled: tuple[float, dict[str, Any]] | None = None
    """When prefill answered, and what."""

    def check_worker(self, worker: WorkerClient) -> None:
        if not (worker.sglang if self.for_sglang else worker.runs_vllm):
            raise WorkerError(f"the {worker} has joined with another engine than the request was made for")

    def prefill(self, worker: WorkerClient, params: dict[str, Any], may_end: bool, engine: int | None = None) -> Events:
        """vLLM offers a cache whatever its token is. SGLang's decode keeps that token, so `min_tokens` holds for it."""
        body = self.body | {"max_tokens": 1, "n": 1, "stream": False}
        if body.get("min_tokens"):
            body["min_tokens"] = 1
        return self._post(worker, body, params, engine)

    def decode(self, worker: WorkerClient, params: dict[str, Any]) -> Events:
        return self._post(worker, dict(self.body), params)

    def on_prefill(self, event: WorkerEvent) -> None:
        self._prefilled = time.perf_counter(), event.relayed

    async def read(
        self, events: AsyncIterator[WorkerEvent], timer: RequestTimer
    ) -> AsyncGenerator[dict[str, Any], None]:
        self._prefilled = None
        held: list[dict[str, Any]] = []
        has_begun = has_usage = False
        async for event in events:
            body = event.relayed
            choices = body.get("choices") or []
            if self.needs_prefills_answer and self._prefilled and choices and not (held or has_begun):
                _prepend_prompt_logprobs(choices[0], self._prefilled[1]["choices"][0])
            if self._prefilled and not self.for_sglang:
                _take_prompt_details(body, self._prefilled[1])
            if not self.body.get("stream"):
                self._time_whole(body, timer)
                yield body
                return
            if choices:
                self._time_chunk(body, timer)
            has_usage = has_usage or bool(not choices and body.get("usage"))
            held.append(body)
            # A chat opens with its role even if it then fails. While that is held, the request can be retried.
            has_begun = has_begun or has_usage or any(map(_has_content, choices))
            while has_begun and held:
                yield held.pop(0)
        if not has_usage:
            raise WorkerError("a worker ended the request early")

    def _post(
        self, worker: WorkerClient, body: dict[str, Any], params: dict[str, Any], engine: int | None = None
    ) -> Events:
        body["model"] = worker.model.id
        options = body.pop("stream_options", {})
        if body.get("stream"):  # the metrics need the counts, whether or not the client does
            body["stream_options"] = options | {"include_usage": True, "continuous_usage_stats": True}
        if self.is_chat and "max_tokens" in body:
            body["max_completion_tokens"] = body.pop("max_tokens")
        if params:
            body |= params if self.for_sglang else {"kv_transfer_params": params}
        return post(worker, "/v1/chat/completions" if self.is_chat else "/v1/completions", body, _read_event, engine)

    def _time_chunk(self, chunk: dict[str, Any], timer: RequestTimer) -> None:
        wants_usage = self.body.get("stream_options", {}).get("continuous_usage_stats")
        if usage := chunk.get("usage") if wants_usage else chunk.pop("usage", None):
            timer.advance(self.first_index + chunk["choices"][0].get("index", 0), usage.get("completion_tokens") or 0)

    def _time_whole(self, body: dict[str, Any], timer: RequestTimer) -> None:
        """The first token is known to exist when prefill answers. One worker alone does not say when it had it."""
        num_tokens = ((body.get("usage") or {}).get("completion_tokens") or 0) / self.body.get("n", 1)
        if self._prefilled:
            timer.advance(self.first_index, 1, at=self._prefilled[0])
        if self._prefilled or num_tokens <= 1:
            timer.advance(self.first_index, num_tokens)


def split_for_vllm(body: dict[str, Any], is_chat: bool) -> list[RelayedRequest]:
    """A request for each prompt. Of its samples, one loads the cache and the others find it in the prefix cache."""
    fields = api.convert(body, _Fields)
    scores_prompt = "prompt_logprobs" in body or (fields.echo and (is_chat or fields.logprobs is not None))
    prompts = [] if is_chat or "prompt_embeds" in body else _prompts(fields, 1)
    bodies = [body | {"prompt": prompt} for prompt in prompts] or [body]
    return [
        RelayedRequest(
            body=own,
            num_tokens=_estimate_tokens(own),
            turn=Turn(own, None if is_chat else own["prompt"] if prompts else ""),
            first_index=number * fields.n,
            is_first_sample=True,
            can_load_cache=not (scores_prompt or fields.use_beam_search),
            has_one_prompt=_num_embedded_prompts(body) <= 1,
            early_token=EarlyToken.of(own, is_chat),
            is_chat=is_chat,
            for_sglang=False,
        )
        for number, own in enumerate(bodies)
    ]


def split_for_sglang(
    body: dict[str, Any], is_chat: bool, limit: int, workers: Sequence[WorkerClient], tokenizer: Tokenizer | None
) -> list[RelayedRequest]:
    """A request for each sample of each prompt, since each needs a room."""
    fields = api.convert(body, _Fields)
    prompts = [] if is_chat else _prompts(fields, fields.n)
    sglang_guards.check_body(body, prompts, tokenizer)
    sglang_guards.check_seed(body, workers)
    _check_lengths(prompts, fields, limit)
    if body.get("top_k") == 0:  # the other engines' way to say -1
        body = body | {"top_k": -1}
    bodies = [body | {"prompt": prompt} for prompt in prompts] or [body]
    parts: list[RelayedRequest] = []
    for number, of_prompt in enumerate(bodies):
        num_tokens = _estimate_tokens(of_prompt)
        for sample in range(fields.n):
            own: dict[str, Any] = of_prompt | _values_of_prompt(body, number, len(bodies)) | {"n": 1}
            if fields.seed is not None:
                own["seed"] = api.seed_of_sample(fields.seed, sample)
            if isinstance(own.get("rid"), str) and len(bodies) * fields.n > 1:
                own["rid"] += f"_{len(parts):04}"  # SGLang aborts by prefix, so all have one length
            part = RelayedRequest(
                body=own,
                num_tokens=num_tokens,
                turn=Turn(own, None if is_chat else own["prompt"]),
                first_index=len(parts),
                is_first_sample=not sample,
                needs_prefills_answer=not is_chat and fields.echo and bool(fields.logprobs),
                is_chat=is_chat,
                for_sglang=True,
            )
            parts.append(part)
    return parts


def _prompts(fields: _Fields, num_samples: int) -> list[api.Prompt]:
    if fields.prompt is None:
        raise ApiError(400, "the request has no prompt", param="prompt")
    return api.split_prompts(fields.prompt, num_samples)


def _num_embedded_prompts(body: dict[str, Any]) -> int:
    """Of a request with `prompt_embeds`, which is not split. vLLM takes a `prompt` beside them as one more."""
    embeds = body.get("prompt_embeds")
    if not embeds:
        return 0
    return (len(embeds) if isinstance(embeds, list) else 1) + bool(body.get("prompt"))


def _check_lengths(prompts: Sequence[api.Prompt], fields: _Fields, limit: int) -> None:
    """What only decode refuses leaves an SGLang prefill waiting. Only the engine knows how long a text is."""
    if (fields.max_tokens or 0) >= limit:
        raise api.too_long(f"max_tokens is {fields.max_tokens}", limit)
    for prompt in prompts:
        if isinstance(prompt, list):
            api.check_length(len(prompt), fields.max_tokens or 0, limit)


def _values_of_prompt(body: dict[str, Any], number: int, num_prompts: int) -> dict[str, Any]:
    lists = {name: body[name] for name in _SGLANG_PER_PROMPT if isinstance(body.get(name), list)}
    for name, values in lists.items():
        if len(values) != num_prompts:
            raise ApiError(400, f"{name} has {len(values)} values for {num_prompts} prompt(s)", param=name)
    return {name: values[number] for name, values in lists.items()}


def _estimate_tokens(body: dict[str, Any]) -> int:
    prompt = body.get("prompt")
    if isinstance(prompt, list):
        return len(prompt)
    return math.ceil(_text_length(prompt or body.get("messages")) / _CHARACTERS_PER_TOKEN)


def _text_length(value: object) -> int:
    if isinstance(value, dict):
        return _text_length(value.get("content") or value.get("text"))
    if isinstance(value, list):
        return sum(map(_text_length, value))
    return len(value) if isinstance(value, str) else 0


def _read_event(data: bytes) -> WorkerEvent:
    body = msgspec.json.decode(data, type=dict[str, Any])
    body.pop("ec_transfer_params", None)
    params, error = body.pop("kv_transfer_params", None), body.get("error")
    return WorkerEvent(
        choices=[Choice(finish_reason=choice.get("finish_reason")) for choice in body.get("choices") or ()],
        kv_transfer_params=params,
        error={"message": error} if isinstance(error, str) else error,
        relayed=body,
    )


def _has_content(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    return bool(choice.get("text") or choice.get("finish_reason") or any(delta[key] for key in delta.keys() - {"role"}))


def _take_prompt_details(body: dict[str, Any], prefills_body: dict[str, Any]) -> None:
    """A vLLM decode counts none of the prompt's cache as created, and after a stream all of it as cached."""
    own, prefills = ((each.get("usage") or {}).get("prompt_tokens_details") for each in (body, prefills_body))
    if own and prefills:
        own.update(prefills)


def _prepend_prompt_logprobs(choice: dict[str, Any], prefills_choice: dict[str, Any]) -> None:
    """SGLang's decode has computed none. Prefill's end with those of its one token, which decode has too."""
    own = choice.get("logprobs") or {}
    choice["logprobs"] = {name: values[:-1] + own.get(name, []) for name, values in prefills_choice["logprobs"].items()}
