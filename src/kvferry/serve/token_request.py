"""Requests that the front end tokenizes and detokenizes: for transformers workers, and between two engines."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from kvferry.engines.rooms import SampledToken
from kvferry.engines.transformers.text import Detokenizer, Tokenizer
from kvferry.serve import api, sglang_api, sglang_guards
from kvferry.serve.metrics import RequestTimer
from kvferry.serve.response import ResponseBuilder
from kvferry.serve.turn import Turn
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_events import Choice, WorkerError, WorkerEvent
from kvferry.serve.worker_request import Events, WorkerRequest, post

_MAX_INLINE_CHARACTERS = 10_000
"""Longer prompts are tokenized in a thread, so that they do not hold up other requests' streams."""

_decode_event = msgspec.json.Decoder(WorkerEvent).decode


@dataclass(kw_only=True)
class TokenRequest(WorkerRequest):
    """One sample of one prompt. Its `body` is in vLLM's dialect of /v1/completions, and has token ids."""

    request: api.OpenAIRequest
    tokenizer: Tokenizer
    prompt: api.Prompt
    """As the client gave it, for `echo`."""
    _prompt_logprobs: Choice | None = None

    def check_worker(self, worker: WorkerClient) -> None:
        if _needs_transformers(self.request) and not worker.runs_transformers:
            raise WorkerError(f"the {worker} cannot score a prompt for the front end")

    def prefill(self, worker: WorkerClient, params: dict[str, Any], may_end: bool, engine: int | None = None) -> Events:
        changes = {"max_tokens": 1, "ignore_eos": self.body["ignore_eos"] or not may_end}
        changes |= {"stream": not worker.runs_vllm, "kv_transfer_params": params}
        return _post(worker, self.body | changes, engine)

    def decode(self, worker: WorkerClient, params: dict[str, Any]) -> Events:
        return _post(worker, self.body | {"stream": True} | ({"kv_transfer_params": params} if params else {}))

    def on_prefill(self, event: WorkerEvent) -> None:
        self._prompt_logprobs = event.prompt_logprobs

    def ends_at(self, first_token: WorkerEvent) -> bool:
        token, finish_reason = next(self._steps(first_token))
        if finish_reason or token is None or not self.request.stop_strings:
            return bool(finish_reason)
        trial = self._detokenizer()
        trial.push(token.id, None)
        return trial.stopped

    async def read(
        self, events: AsyncIterator[WorkerEvent], timer: RequestTimer
    ) -> AsyncGenerator[dict[str, Any], None]:
        response = ResponseBuilder(self.request, self.num_tokens, self.tokenizer.token_text)
        detokenizer = self._detokenizer()
        must_echo = self.request.echo
        pieces = []
        async for event in events:
            steps = list(self._steps(event))
            if must_echo and steps:
                self._echo(response, event.prompt_logprobs or self._prompt_logprobs)
                must_echo = False
            timer.advance(self.first_index, response.num_completion_tokens + sum(bool(token) for token, _ in steps))
            for token, finish_reason in steps:
                if token is not None:
                    response.add(token)
                piece = detokenizer.push(None if token is None else token.id, finish_reason)
                reason = "stop" if detokenizer.stopped else finish_reason
                if not self.request.stream:
                    pieces.append(piece)
                elif piece or reason:
                    yield response.chunk(piece, reason)
                if reason:
                    yield response.usage_chunk() if self.request.stream else response.whole("".join(pieces), reason)
                    return
        raise WorkerError("a worker ended the request early")

    def _detokenizer(self) -> Detokenizer:
        return Detokenizer(self.tokenizer, self.body["prompt"], self.request.stop_strings)

    def _steps(self, event: WorkerEvent) -> Iterator[tuple[SampledToken | None, str | None]]:
        """Tokens and finish reasons. The token is None where a worker gives the reason after its last token."""
        for choice in event.choices:
            if choice.finish_reason not in (None, "stop", "length"):
                raise WorkerError(f"a worker ended the request with {choice.finish_reason!r}")
            for count, token in enumerate(choice.tokens(self.request.num_top_logprobs), 1):
                yield token, choice.finish_reason if count == len(choice.token_ids) else None
            if choice.finish_reason and not choice.token_ids:
                yield None, choice.finish_reason

    def _echo(self, response: ResponseBuilder, scored: Choice | None) -> None:
        text = self.prompt if isinstance(self.prompt, str) else self.tokenizer.decode(self.prompt)
        tokens = []
        if self.request.num_top_logprobs is not None:
            if scored is None:
                raise WorkerError("a worker left out the log-probabilities of the prompt")
            tokens = [SampledToken(self.body["prompt"][0]), *scored.tokens(self.request.num_top_logprobs)]
        response.echo(text, tokens)


async def split(
    body: dict[str, Any], is_chat: bool, limit: int, workers: Sequence[WorkerClient], tokenizer: Tokenizer
) -> list[TokenRequest]:
    """A request for each sample of each prompt. Raises a 400 for whatever these workers cannot do."""
    request: api.OpenAIRequest
    if is_chat:
        request = chat = api.parse(body, api.ChatRequest)
        prompts: list[api.Prompt] = [tokenizer.render([message.for_template() for message in chat.messages])]
    else:
        request = completion = api.parse(body, api.CompletionRequest)
        prompts = api.split_prompts(completion.prompt, request.n)
    if _needs_transformers(request) and not all(worker.runs_transformers for worker in workers):
        raise api.unsupported("echo", "with logprobs or a max_tokens of 0, it needs workers of one engine")

    def tokenize() -> list[list[int]]:
        return [_tokenize(tokenizer, prompt, limit, special=not is_chat) for prompt in prompts]

    is_long = sum(len(prompt) for prompt in prompts if isinstance(prompt, str)) > _MAX_INLINE_CHARACTERS
    tokenized = await asyncio.to_thread(tokenize) if is_long else tokenize()
    fields = request.sampling()
    if request.num_top_logprobs is not None:
        fields["logprobs"] = request.num_top_logprobs
        if request.echo:
            fields["prompt_logprobs"] = request.num_top_logprobs
    sglang_guards.check_seed(fields, workers)
    parts: list[TokenRequest] = []
    for prompt, tokens in zip(prompts, tokenized, strict=True):
        max_tokens = max(1, limit - len(tokens)) if request.max_tokens is None else request.max_tokens
        api.check_length(len(tokens), max_tokens, limit)
        if any(worker.sglang for worker in workers):
            sglang_guards.check_token_ids(tokens, tokenizer)
        for sample in range(request.n):
            seed = {} if request.seed is None else {"seed": api.seed_of_sample(request.seed, sample)}
            part = TokenRequest(
                body=fields | seed | {"prompt": tokens, "max_tokens": max_tokens},
                num_tokens=len(tokens),
                turn=Turn(body, None if is_chat else prompt),
                first_index=len(parts),
                is_first_sample=not sample,
                request=request,
                tokenizer=tokenizer,
                prompt=prompt,
            )
            parts.append(part)
    return parts


def _needs_transformers(request: api.OpenAIRequest) -> bool:
    return request.echo and (request.num_top_logprobs is not None or request.max_tokens == 0)


def _tokenize(tokenizer: Tokenizer, prompt: api.Prompt, limit: int, special: bool) -> list[int]:
    if isinstance(prompt, str):
        if len(prompt) > limit * tokenizer.max_token_length:
            raise api.too_long(f"the prompt has {len(prompt)} characters", limit)
        prompt = tokenizer.encode(prompt, special)
    if not prompt:
        raise api.empty_prompt()
    return prompt


def _post(worker: WorkerClient, body: dict[str, Any], engine: int | None = None) -> Events:
    if worker.sglang:
        return post(worker, "/generate", sglang_api.request(body), sglang_api.EventReader())
    body = body | {"model": worker.model.id, "return_token_ids": True, "return_tokens_as_token_ids": True}
    return post(worker, "/v1/completions", body, _decode_event, engine)
