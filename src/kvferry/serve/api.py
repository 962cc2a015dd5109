"""What any request must keep to, and the fields of one that the front end tokenizes. Others are refused by name."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from kvferry.serve.http import ApiError

MAX_PARTS = 1024
"""How many requests to workers one of a client may become."""
_MAX_DEPTH = 64
_SEED_STRIDE = 0x9E3779B97F4A7C15

Count = Annotated[int, Meta(ge=0, le=1 << 30)]
NumSamples = Annotated[int, Meta(ge=1, le=128)]
Seed = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
TokenId = Annotated[int, Meta(ge=0, le=1 << 30)]
NumLogprobs = Annotated[int, Meta(ge=0, le=20)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(min_length=1, max_length=256)]
Prompt = str | list[TokenId]
Prompts = str | list[TokenId | Prompt]

_NEUTRAL_VALUES: dict[str, list[object]] = {
    "best_of": [1],
    "store": [False],
    "suffix": [],
    "tools": [],
    "tool_choice": [],
    "response_format": [{"type": "text"}],
    "repetition_penalty": [1],
    "min_p": [0],
    "min_tokens": [0],
}
"""Fields that are accepted only with a value that asks for nothing. `clean` has dropped some such values."""

_IGNORED_FIELDS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls")
"""Fields that cannot change an answer here."""

_TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params", "bootstrap_", "disagg", "routed_dp_rank")
"""How the names of a hand-off's fields begin."""


class ModelField(msgspec.Struct):
    model: str | None = None


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingFields(msgspec.Struct, kw_only=True):
    """The sampling settings, which the front end passes on from a client to the workers."""

    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=1 << 30)] = 0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: Seed | None = None
    ignore_eos: bool = False

    def sampling(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in SamplingFields.__struct_fields__}
        return {name: value for name, value in values.items() if value is not None}


class OpenAIRequest(SamplingFields, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    max_tokens: Count | None = None
    n: NumSamples = 1
    echo: bool = False
    stop: StopString | Annotated[list[StopString], Meta(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)

    def __post_init__(self) -> None:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens must be at least 1 without echo")

    @property
    def num_top_logprobs(self) -> int | None:
        """None if no log-probabilities are asked for."""
        raise NotImplementedError

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class CompletionRequest(OpenAIRequest, kw_only=True):
    prompt: Prompts
    max_tokens: Count | None = 16
    logprobs: NumLogprobs | None = None

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs


class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        named = {"name": self.name} if self.name else {}
        return {"role": role, "content": content} | named


class ChatRequest(OpenAIRequest, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=4096)]
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.echo:
            raise ValueError("echo is not supported in a chat: use /v1/completions")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


T = TypeVar("T")


def convert(body: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(body, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise ApiError(400, str(error)[:300].replace("`$.", "`")) from error


def clean(body: dict[str, Any]) -> dict[str, Any]:
    """A client's request, without the values that ask for nothing and that an engine might refuse."""
    _check_depth(body)
    body = {name: value for name, value in body.items() if value is not None}
    extras = body.get("vllm_xargs")  # vLLM reads a hand-off's fields from there too
    for name in [*body, *(extras if isinstance(extras, dict) else ())]:
        if name.startswith(_TRANSFER_FIELDS):
            name = name[:100]
            raise ApiError(400, f"{name} is not accepted from a client: the front end arranges transfers", param=name)
    if body.get("tools") == []:
        del body["tools"]
    if body.get("tool_choice") in ("none", "auto") and "tools" not in body:
        del body["tool_choice"]
    if body.get("suffix") == "":
        del body["suffix"]
    if body.get("logprobs") is False:
        del body["logprobs"]
    if body.get("top_logprobs") == 0:
        del body["top_logprobs"]
    streaming = body.get("stream_options")
    if isinstance(streaming, dict):
        body["stream_options"] = {name: value for name, value in streaming.items() if value not in (None, False)}
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    return body


def parse(body: dict[str, Any], kind: type[T]) -> T:
    """A cleaned request. Raises a 400 that names the field that is wrong or not supported."""
    body = {name: value for name, value in body.items() if name not in _IGNORED_FIELDS}
    for name, neutral in _NEUTRAL_VALUES.items():
        if name in body and body.pop(name) not in neutral:
            raise unsupported(name, "it needs workers that all run vLLM, or all SGLang")
    return convert(body, kind)


def split_prompts(prompts: Prompts, num_samples: int) -> list[Prompt]:
    """Each prompt of a request, whose every sample will be a request to a worker."""
    if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
        prompts = [prompts]  # type: ignore[list-item]
    if len(prompts) * num_samples > MAX_PARTS:
        message = f"the request has {len(prompts) * num_samples} sequences, and the limit is {MAX_PARTS}"
        raise ApiError(400, message, param="prompt")
    if [] in prompts:
        raise empty_prompt()
    try:
        return msgspec.convert(prompts, list[Prompt])
    except msgspec.ValidationError as error:
        raise ApiError(400, "prompt mixes token ids with strings or lists", param="prompt") from error


def seed_of_sample(seed: int, sample: int) -> int:
    """The first sample keeps the seed. The others get those that one SGLang server gives them."""
    return (seed + sample * _SEED_STRIDE + (1 << 63)) % (1 << 64) - (1 << 63)


def check_length(num_prompt_tokens: int, max_tokens: int, limit: int) -> None:
    if num_prompt_tokens + max_tokens > limit:
        raise too_long(f"the prompt has {num_prompt_tokens} tokens, and max_tokens is {max_tokens}", limit)


def too_long(what: str, limit: int) -> ApiError:
    return ApiError(400, f"{what}; the maximum context length is {limit} tokens", "context_length_exceeded")


def empty_prompt() -> ApiError:
    return ApiError(400, "the prompt is empty", param="prompt")


def unsupported(name: str, reason: str) -> ApiError:
    return ApiError(400, f"{name} is not supported: {reason}", "unsupported_parameter", name)


def _check_depth(body: dict[str, Any]) -> None:
    """Whatever reads the body next, here or in an engine, recurses."""
    level: list[Any] = [body]
    for _ in range(_MAX_DEPTH):
        children = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [value for values in children for value in values if type(value) in (dict, list)]
        if not level:
            return
    raise ApiError(400, f"the body is nested more than {_MAX_DEPTH} deep")
