"""The requests of the OpenAI API that the front end accepts. A field that it cannot honour is refused by name."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from kvferry.serve.http import ApiError

Count = Annotated[int, Meta(ge=1, le=1 << 30)]
TokenId = Annotated[int, Meta(ge=0, le=1 << 30)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(min_length=1, max_length=256)]

_ONLY: dict[str, list[object]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "logprobs": [False],
    "top_logprobs": [0],
    "store": [False],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "repetition_penalty": [1],
    "min_p": [0],
    "min_tokens": [0],
}
"""Fields that are accepted only with a value that asks for nothing."""

_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls")
"""Fields that cannot change an answer here."""

_TRANSFER_FIELDS = ("kv_transfer_params", "disaggregated_params")


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingFields(msgspec.Struct, kw_only=True):
    """What a client gives the front end, and the front end a worker."""

    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=1 << 30)] = 0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    ignore_eos: bool = False

    def sampling(self) -> dict[str, Any]:
        return {name: value for name in SamplingFields.__struct_fields__ if (value := getattr(self, name)) is not None}


class Request(SamplingFields, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    max_tokens: Count | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class Completion(Request, kw_only=True):
    prompt: str | list[TokenId]
    max_tokens: Count | None = 16


class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None

    def plain(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        named = {"name": self.name} if self.name else {}
        return {"role": "system" if self.role == "developer" else self.role, "content": content} | named


class Chat(Request, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=4096)]


T = TypeVar("T")


def convert(body: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(body, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise ApiError(400, str(error)[:300].replace("`$.", "`")) from error


def parse(body: dict[str, Any], kind: type[T]) -> T:
    body = {name: value for name, value in body.items() if value is not None and name not in _LABELS}
    for name in _TRANSFER_FIELDS:
        if name in body:
            raise ApiError(400, f"{name} is not accepted from a client: the front end arranges transfers", param=name)
    for name, only in _ONLY.items():
        if (value := body.pop(name, only[0])) not in only or (only[0] is False and value is not False):
            raise ApiError(400, f"{name} is not supported", "unsupported_parameter", name)
    if isinstance(streaming := body.get("stream_options"), dict):
        body["stream_options"] = {name: value for name, value in streaming.items() if value not in (None, False)}
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    if isinstance(prompt := body.get("prompt"), list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ApiError(400, "a request takes one prompt: send each on its own", "unsupported_parameter", "prompt")
        body["prompt"] = prompt[0]
    return convert(body, kind)
