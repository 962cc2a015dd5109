"""What SGLang does not refuse itself: requests that would stop it, and a seed that it would drop."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from kvferry.engines.transformers.text import Tokenizer
from kvferry.serve import api
from kvferry.serve.http import ApiError
from kvferry.serve.worker_client import WorkerClient

_GREEDY_BELOW = 1e-6
_Int32 = Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)]
_Pattern = Annotated[str, Meta(max_length=256)]


class _Bounds(msgspec.Struct):
    """SGLang puts these in tensors of 32 bits, and its scheduler stops at a probability that is not a number."""

    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    repetition_penalty: Annotated[float, Meta(ge=1e-3)] = 1.0
    logit_bias: dict[api.TokenId, Annotated[float, Meta(ge=-1e6, le=1e6)]] = {}
    top_k: _Int32 = -1
    priority: _Int32 = 0
    stop_token_ids: list[_Int32] = []
    n: api.NumSamples = 1
    input_ids: Annotated[list[api.TokenId], Meta(min_length=1)] | None = None
    stop_regex: _Pattern | Annotated[list[_Pattern], Meta(max_length=32)] = []

    def __post_init__(self) -> None:
        """SGLang answers a bad pattern with 500, which would be retried."""
        for pattern in [self.stop_regex] if isinstance(self.stop_regex, str) else self.stop_regex:
            try:
                re.compile(pattern)
            except (re.error, RecursionError, OverflowError) as error:
                raise ValueError(f"stop_regex is not a regular expression: {error}") from error


def check_body(body: dict[str, Any], prompts: Sequence[api.Prompt], tokenizer: Tokenizer | None) -> None:
    """For a client's own body, which SGLang will tokenize."""
    input_ids = api.convert(body, _Bounds).input_ids
    for prompt in [*prompts, *([input_ids] if input_ids else [])]:
        if isinstance(prompt, list):
            check_token_ids(prompt, tokenizer)
        elif tokenizer and not prompt.strip() and not tokenizer.encode(prompt[:100]):
            raise api.empty_prompt()
    if tokenizer and tokenizer.unembedded_texts:
        text = "".join(_strings(body))
        for token in tokenizer.unembedded_texts:
            if token in text:
                raise ApiError(400, f"the token {token} is outside the model's vocabulary of {tokenizer.vocab_size}")


def check_token_ids(prompt: Sequence[int], tokenizer: Tokenizer | None) -> None:
    if tokenizer is None:
        raise api.unsupported(
            "prompt", "without the model's tokenizer, the front end cannot check token ids for SGLang"
        )
    if (largest := max(prompt)) >= tokenizer.vocab_size:
        message = f"token id {largest} is outside the model's vocabulary of {tokenizer.vocab_size}"
        raise ApiError(400, message, param="prompt")


def check_seed(body: dict[str, Any], workers: Sequence[WorkerClient]) -> None:
    is_greedy = body.get("temperature", 1) < _GREEDY_BELOW or body.get("top_k") == 1
    if "seed" in body and not is_greedy and any(worker.sglang and worker.sglang.ignores_seeds for worker in workers):
        reason = "with speculative decoding, SGLang ignores it unless it has --enable-deterministic-inference"
        raise api.unsupported("seed", reason)


def _strings(value: object) -> Iterator[str]:
    """All that a chat template may print. A message's parts of text follow each other, since it may join them."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        yield "".join(part["text"] for part in value if isinstance(part, dict) and isinstance(part.get("text"), str))
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield name
            yield from _strings(item)
