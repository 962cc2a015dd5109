"""The requests of the OpenAI API that the front end accepts. A field that it cannot honour is refused by name."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from kvferry.serve.http import ApiError

Count = Annotated[int, Meta(ge=1, le=1 << 30)]
TokenId = Annotated[int, Meta(ge=0, le=1 << 30)]
NumLogprobs = Annotated[int, Meta(ge=0, le=20)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(min_length=1, max_length=256)]

_NEUTRAL_VALUES: dict[str, list[object]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "store": [False],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "repetition_penalty": [1],
    "min_p": [0],
    "min_tokens": [0],
}
"""Fields that are accepted only with a value that asks for nothing."""

_IGNORED_FIELDS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls")
"""Fields that cannot change an answer here."""

_TRANSFER_FIELDS = ("kv_transfer_params", "disaggregated_params")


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
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    ignore_eos: bool = False

    def sampling(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in SamplingFields.__struct_fields__}
        return {name: value for name, value in values.items() if value is not None}


class OpenAIRequest(SamplingFields, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    max_tokens: Count | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)

    @property
    def num_top_logprobs(self) -> int | None:
        """None if no log-probabilities are asked for."""
        raise NotImplementedError

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class CompletionRequest(OpenAIRequest, kw_only=True):
    prompt: str | list[TokenId]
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


def parse(body: dict[str, Any], kind: type[T]) -> T:
    """A client's request. Raises a 400 that names the field that is wrong or not supported."""
    body = {name: value for name, value in body.items() if value is not None and name not in _IGNORED_FIELDS}
    for name in _TRANSFER_FIELDS:
        if name in body:
            raise ApiError(400, f"{name} is not accepted from a client: the front end arranges transfers", param=name)
    for name, neutral in _NEUTRAL_VALUES.items():
        if name in body and body.pop(name) not in neutral:
            raise ApiError(400, f"{name} is not supported", "unsupported_parameter", name)
    if body.get("logprobs") is False:
        del body["logprobs"]
    if body.get("top_logprobs") == 0:
        del body["top_logprobs"]
    streaming = body.get("stream_options")
    if isinstance(streaming, dict):
        body["stream_options"] = {name: value for name, value in streaming.items() if value not in (None, False)}
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ApiError(400, "a request takes one prompt: send each on its own", "unsupported_parameter", "prompt")
        body["prompt"] = prompt[0]
    return convert(body, kind)
