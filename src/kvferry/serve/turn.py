"""A prompt and its answer as bytes, such that a conversation's next turn begins with those of the last.

The front end may have neither the tokenizer nor the chat template, so this is what clients send and get, not what the
model reads. It only steers requests: a worker checks the tokens of whatever it reuses.
"""

import hashlib
import struct
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec

from kvferry.serve import api

BYTES_PER_TOKEN = 4
"""Exact for token ids, and an estimate for text."""

_ID_HEADERS = ("x-session-id", "x-correlation-id", "x-session-affinity", "x-multi-turn-session-id")
_SCOPE_FIELDS = (
    "cache_salt", "extra_key", "lora_path", "chat_template", "chat_template_kwargs", "documents", "reasoning_effort",
    "truncate_prompt_tokens", "prompt_embeds",
)  # fmt: skip
"""Two requests that differ in one of these may share no cache, however alike their prompts are."""
_REASONING_FIELDS = ("reasoning", "reasoning_content")
_DIGEST_BYTES = 8
_ROLE_BYTES = 5 * BYTES_PER_TOKEN
"""About what a chat template puts around a message."""
_MEDIA_BYTES = 1024 * BYTES_PER_TOKEN
"""What an image, a video or a sound counts as."""
_MAX_PIECES = 1 << 14
"""Messages, parts and calls of one chat. Three bytes of a request can stand for `_MEDIA_BYTES`."""


class _ConversationParams(msgspec.Struct):
    conversation_id: str | None = None


class _ConversationField(msgspec.Struct):
    conversation_params: _ConversationParams = msgspec.field(default_factory=_ConversationParams)


class Turn:
    """Of a request with several choices, it follows the first. `prompt` is None for a chat."""

    def __init__(self, body: Mapping[str, Any], prompt: api.Prompt | None) -> None:
        self.is_chat = prompt is None
        self.conversation: bytes | None = None
        """A digest of the id that the client gave."""
        self.ticket: str | None = None
        """For what decode keeps of this turn."""
        self.has_begun = False
        """Whether the worker of this attempt has begun to answer, and so has the prompt's cache."""
        self._body, self._prompt = body, prompt
        self._answer = bytearray()
        self._has_reasoned = False

    @cached_property
    def prompt(self) -> bytes:
        scope = _digest([type(self._prompt).__name__, *map(self._body.get, _SCOPE_FIELDS)])
        if isinstance(self._prompt, list):
            return scope + _token_bytes(self._prompt)
        if self._prompt is not None:
            return scope + _text_bytes(self._prompt)
        pieces = list(islice(_chat_pieces(self._body), _MAX_PIECES))
        if len(pieces) == _MAX_PIECES:
            return _digest(self._body)  # which no other prompt continues
        return b"".join([scope, *pieces])

    @property
    def answer(self) -> bytes:
        """Empty after reasoning, which most templates drop: the cache behind it is then of no use to the next turn."""
        if self._has_reasoned or not self.has_begun:
            return b""
        if self._body.get("echo") and isinstance(self._prompt, str):
            return bytes(self._answer).removeprefix(_text_bytes(self._prompt))
        return bytes(self._answer)

    def add(self, body: Mapping[str, Any]) -> None:
        """Take in the whole answer, or its next chunk, as the client gets it."""
        for choice in body.get("choices") or ():
            if choice.get("index"):
                continue
            if isinstance(self._prompt, list):
                self._answer += _token_bytes(choice.get("token_ids") or [])
            elif message := choice.get("message") or choice.get("delta"):
                self._has_reasoned = self._has_reasoned or bool(_reasoning(message))
                self._answer += b"".join(_said(message))
            else:
                self._answer += _text_bytes(choice.get("text"))


def pop_conversation(body: dict[str, Any], headers: Mapping[str, str]) -> bytes | None:
    """A digest of the conversation's id, from where TensorRT-LLM takes it. The workers do not get that field."""
    given = api.convert(body, _ConversationField).conversation_params.conversation_id
    body.pop("conversation_params", None)
    id = next(filter(None, (given, *map(headers.get, _ID_HEADERS))), None)
    return _digest(ascii(id)) if id else None


def tokens_in(num_bytes: int) -> int:
    """In that much of the start of a prompt."""
    return max(0, num_bytes - _DIGEST_BYTES) // BYTES_PER_TOKEN


def mappings(value: object) -> Iterator[dict[str, Any]]:
    """A request is not checked here: its worker refuses one of the wrong shape, in the engine's own words."""
    for item in value if isinstance(value, list) else ():
        yield item if isinstance(item, dict) else {"text": item}


def _chat_pieces(body: Mapping[str, Any]) -> Iterator[bytes]:
    """They end with the answer's role, as a template's do. So "Hi there" is no next turn of "Hi"."""
    yield _text_bytes(body.get("tools"))
    for message in mappings(body.get("messages")):
        yield _role_bytes(message.get("role")) + _reasoning(message)
        yield from _said(message)
    if not body.get("continue_final_message"):
        yield _role_bytes("assistant")


def _said(message: Mapping[str, Any]) -> Iterator[bytes]:
    """The same for a whole message as for its chunks in a row, and for text whether or not it is in parts."""
    content = message.get("content")
    if not isinstance(content, list):
        yield _text_bytes(content)
    for part in mappings(content):
        text = part.get("text")
        yield _digest(part).ljust(_MEDIA_BYTES) if text is None else _text_bytes(text)
    for call in mappings(message.get("tool_calls")):
        if isinstance(function := call.get("function"), dict):
            yield _text_bytes(function.get("name")) + _text_bytes(function.get("arguments"))


def _reasoning(message: Mapping[str, Any]) -> bytes:
    return _text_bytes(next(filter(None, map(message.get, _REASONING_FIELDS)), None))


def _role_bytes(role: object) -> bytes:
    return b"\xff" + _text_bytes(role).ljust(_ROLE_BYTES - 1)  # no UTF-8 has that first byte


def _text_bytes(value: object) -> bytes:
    if isinstance(value, str):
        return value.encode()
    return b"" if value is None else msgspec.json.encode(value)


def _token_bytes(ids: list[int]) -> bytes:
    return struct.pack(f"<{len(ids)}I", *ids)


def _digest(value: object) -> bytes:
    return hashlib.blake2b(msgspec.json.encode(value, order="sorted"), digest_size=_DIGEST_BYTES).digest()
