"""Sends prefill's first token to the client while the cache is still on its way.

A vLLM decode samples that token again. So it is sent only where decode will find the same, which is then checked.
"""

import logging
from collections.abc import Iterator
from typing import Any, Self

import msgspec

from kvferry.engines.ticket import FIRST_TOKEN_FIELD
from kvferry.serve.http import ApiError
from kvferry.serve.turn import mappings
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_events import WorkerError, WorkerEvent, WorkerLeft

log = logging.getLogger(__name__)

_LEAST_MARGIN = 1.0
"""By how many nats the token must lead. The two sides compute it in batches of other shapes, and round differently."""
_HARMLESS_FIELDS = {
    "model", "prompt", "messages", "max_tokens", "min_tokens", "ignore_eos", "stop", "stop_token_ids", "stream",
    "stream_options", "temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty", "user",
    "priority", "cache_salt", "add_special_tokens", "skip_special_tokens", "truncate_prompt_tokens",
    "add_generation_prompt", "chat_template_kwargs",
}  # fmt: skip
"""None lifts another token over the likeliest, or adds to a chunk. These two penalties count only earlier output."""
_HARMLESS_VALUES = {"n": 1, "echo": False, "repetition_penalty": 1}


class _Scored(msgspec.Struct):
    logprob: float
    top_logprobs: list["_Scored"] = []


class _Logprobs(msgspec.Struct):
    """A chat has `content`, and a completion the other two."""

    content: list[_Scored] = []
    token_logprobs: list[float] = []
    top_logprobs: list[dict[str, float]] = []


class EarlyToken:
    """That of one request, through all its attempts."""

    def __init__(self, is_chat: bool, stop_strings: list[str]) -> None:
        self.is_all_so_far = False
        """Whether the client has this token and nothing else, so that another decode could still go on from it."""
        self._is_chat = is_chat
        self._stop_strings = stop_strings
        self._source: WorkerClient | None = None
        """The prefill whose token has been sent."""
        self._text = ""
        self._unconfirmed = ""
        """The end of `_text` that this attempt's decode has not yet repeated."""

    @classmethod
    def of(cls, body: dict[str, Any], is_chat: bool) -> Self | None:
        """None unless the request is streamed and greedy, and all its fields are known to be harmless."""
        if not body.get("stream") or body.get("temperature") != 0 or not all(map(_is_inline, _media_urls(body))):
            return None
        if any(body[name] != _HARMLESS_VALUES.get(name) for name in body.keys() - _HARMLESS_FIELDS):
            return None
        stop = body.get("stop", [])
        stop_strings = stop if isinstance(stop, list) else [stop]
        return cls(is_chat, stop_strings) if all(isinstance(text, str) for text in stop_strings) else None

    def suits(self, source: WorkerClient, receiver: WorkerClient) -> bool:
        """A parser of reasoning or of tool calls may hold a chat's first text back, or stream it under another name."""
        has_plain_text = not self._is_chat or (source.report.plain_chat and receiver.report.plain_chat)
        return has_plain_text and source.gives_early_tokens

    @property
    def prefill_fields(self) -> dict[str, Any]:
        """By id, since a completion lists the likeliest tokens by name, and two may have one text."""
        fields = {"logprobs": True, "top_logprobs": 2} if self._is_chat else {"logprobs": 2}
        return fields | {"return_tokens_as_token_ids": True}

    def check_refusal(self, source: WorkerClient, error: ApiError) -> None:
        """Raise WorkerLeft if prefill has refused `prefill_fields`, which are no fault of the client's."""
        # Other refusals may quote the whole request, with those fields.
        if error.status < 500 and str(error).startswith("Requested sample logprobs"):
            _distrust(source, f"it refuses to score them: {error}")
            raise WorkerLeft(f"the {source} gives no log-probabilities") from error

    def take(self, source: WorkerClient, answer: WorkerEvent) -> list[WorkerEvent]:
        """The events with which decode would send prefill's token. Empty if that is not safe."""
        if not (answer.kv_transfer_params or {}).get(FIRST_TOKEN_FIELD):
            return []
        choice = answer.relayed["choices"][0]
        text = (choice["message"].get("content") if self._is_chat else choice.get("text")) or ""
        if choice["finish_reason"] != "length" or not self._is_final(text) or _margin(choice) < _LEAST_MARGIN:
            return []
        self._source, self._text, self._unconfirmed, self.is_all_so_far = source, text, text, True
        return [WorkerEvent(relayed=chunk) for chunk in self._chunks(answer.relayed)]

    def restart(self) -> None:
        """Another decode begins the answer."""
        self._unconfirmed = self._text

    def trim(self, event: WorkerEvent) -> bool:
        """Take what the client already has out of an event of decode. False if that leaves nothing to send."""
        if self._source and self._unconfirmed and event.choices:
            choice = event.relayed["choices"][0]
            holder, name = (choice["delta"], "content") if self._is_chat else (choice, "text")
            text, expected = holder.get(name) or "", self._unconfirmed
            holder.pop("role", None)
            holder[name], self._unconfirmed = text[len(expected) :], expected[len(text) :]
            has_ended = bool(choice.get("finish_reason"))
            if text[: len(expected)] != expected[: len(text)] or (has_ended and self._unconfirmed):
                _distrust(self._source, "a generation worker has sampled another")
                raise WorkerError("decode's answer does not begin with prefill's first token, which has been sent")
            if not (holder[name] or has_ended):
                return False
        self.is_all_so_far = False
        return True

    def _is_final(self, text: str) -> bool:
        """Whether later tokens leave it as it is: they could complete a character, or a stop string."""
        ends = [text[start:] for start in range(len(text))]
        may_stop = any(stop.startswith(end) or end.startswith(stop) for stop in self._stop_strings for end in ends)
        return bool(text) and "\ufffd" not in text and not may_stop

    def _chunks(self, answer: dict[str, Any]) -> Iterator[dict[str, Any]]:
        header = {name: answer[name] for name in ("id", "object", "created", "model") if name in answer}
        contents: dict[int, dict[str, Any]] = {1: {"text": self._text, "stop_reason": None}}
        if self._is_chat:
            header["object"] = "chat.completion.chunk"
            role = answer["choices"][0]["message"]["role"]
            contents = {0: {"delta": {"role": role, "content": ""}}, 1: {"delta": {"content": self._text}}}
        num_prompt_tokens = answer["usage"]["prompt_tokens"]
        for num_tokens, content in contents.items():
            counts = {"prompt_tokens": num_prompt_tokens, "completion_tokens": num_tokens}
            choice = {"index": 0, **content, "logprobs": None, "finish_reason": None}
            yield header | {"choices": [choice], "usage": counts | {"total_tokens": sum(counts.values())}}


def _media_urls(body: dict[str, Any]) -> Iterator[object]:
    for message in mappings(body.get("messages")):
        for part in mappings(message.get("content")):
            for name in ("image_url", "video_url", "audio_url"):
                if media := part.get(name):
                    yield media.get("url") if isinstance(media, dict) else media


def _is_inline(url: object) -> bool:
    """Each side fetches any other URL for itself, and may get another picture."""
    return isinstance(url, str) and url.startswith("data:")


def _margin(choice: dict[str, Any]) -> float:
    """The sampled token's lead over every other. It has none if a setting of the server chose a less likely one."""
    try:
        logprobs = msgspec.convert(choice.get("logprobs"), _Logprobs)
        if logprobs.content:
            sampled, likeliest = logprobs.content[0].logprob, [top.logprob for top in logprobs.content[0].top_logprobs]
        else:
            sampled, likeliest = logprobs.token_logprobs[0], list(logprobs.top_logprobs[0].values())
        likeliest.remove(sampled)
        return sampled - max(likeliest)
    except (msgspec.ValidationError, IndexError, ValueError):
        return 0.0


def _distrust(source: WorkerClient, reason: str) -> None:
    if source.gives_early_tokens:
        log.warning("the first tokens of the %s are no longer sent early, since %s", source, reason)
    source.gives_early_tokens = False
