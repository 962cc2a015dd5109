"""Between text and tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import transformers

from kvferry.engines.transformers.model import loading
from kvferry.engines.transformers.settings import Source
from kvferry.errors import UsageError

_CONTEXT_TOKENS = 4
_MAX_HELD_TOKENS = 16


class Tokenizer:
    def __init__(self, source: Source) -> None:
        with loading(source) as options:
            transformers.AutoConfig.from_pretrained(source.name, **options)  # its errors are the clearer ones
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source.name, **options)
        vocabulary = self._tokenizer.get_vocab()
        if len(vocabulary) <= len(self._tokenizer.all_special_ids):
            raise UsageError(f"the model {source.name!r} has no tokenizer files")
        self.longest_token = max(map(len, vocabulary))
        self.can_chat = bool(self._tokenizer.chat_template)

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The text of a conversation, ready for the assistant's turn. Encode it with `special=False`."""
        if not self.can_chat:
            raise UsageError("this model has no chat template: use /v1/completions")
        try:
            return str(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        except jinja2.TemplateError as error:
            raise UsageError(f"the model's chat template refuses these messages: {error}") from error

    def encode(self, text: str, special: bool = True) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special, verbose=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))


class TextStream:
    """Turns tokens into text as they come. It holds back half a character, and what may become a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str] = ()) -> None:
        self._decode = tokenizer.decode
        self._stop = stop
        self._context = self._tail(prompt)
        self._tokens: list[int] = []
        self._text = ""
        self.stopped = False

    def push(self, token: int, finish_reason: str | None) -> str:
        """The text that is now certain. A token that ends the answer with "stop" has no text."""
        if finish_reason != "stop":
            self._tokens.append(token)
        new = self._decode(self._context + self._tokens)[len(self._decode(self._context)) :]
        if finish_reason or not new.endswith("\ufffd") or len(self._tokens) >= _MAX_HELD_TOKENS:
            self._text += new
            self._context, self._tokens = self._tail(self._context + self._tokens), []

        text = self._text
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        doubtful = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop))
        certain = len(text) if finish_reason else next(doubtful, len(text))
        self._text = text[certain:]
        return text[:certain]

    def _tail(self, tokens: Sequence[int]) -> list[int]:
        """The last few, on which the next token's text can depend. Half a character would spoil the bytes after it."""
        last = list(tokens[-_CONTEXT_TOKENS:])
        tails = (last[start:] for start in range(len(last)))
        return next((tail for tail in tails if not self._decode(tail).startswith("\ufffd")), last)
