"""Tokenizing, and detokenizing as tokens are generated."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import transformers

from kvferry.engines.transformers.model import loading
from kvferry.engines.transformers.settings import ModelSource
from kvferry.errors import UsageError

_CONTEXT_TOKENS = 4
_MAX_HELD_TOKENS = 16
_MAX_CACHED_TEXTS = 1 << 16


class Tokenizer:
    def __init__(self, source: ModelSource) -> None:
        with loading(source) as options:
            config = transformers.AutoConfig.from_pretrained(source.name, **options)  # its errors are the clearer ones
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source.name, **options)
        vocabulary = self._tokenizer.get_vocab()
        if len(vocabulary) <= len(self._tokenizer.all_special_ids):
            raise UsageError(f"the model {source.name!r} has no tokenizer files")
        text_config = getattr(config, "text_config", None) or config
        self.vocab_size: int = getattr(text_config, "vocab_size", None) or len(self._tokenizer)
        self.unembedded_texts = [text for text, token in vocabulary.items() if token >= self.vocab_size]
        """Of the tokens that the tokenizer has, and the model lacks."""
        self.max_token_length = max(map(len, vocabulary))
        self.can_chat = bool(self._tokenizer.chat_template)
        self._letter = self.encode("a", special=False)
        self._letter_text = str(self._tokenizer.decode(self._letter, clean_up_tokenization_spaces=False))
        self.token_text = lru_cache(_MAX_CACHED_TEXTS)(self._token_text)

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The text of a conversation, ready for the assistant's turn. Encode it with `special=False`."""
        if not self.can_chat:
            raise UsageError("this model has no chat template: use /v1/completions")
        try:
            return str(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        except Exception as error:  # a template is a program, and may raise anything
            raise UsageError(f"the model's chat template refuses these messages: {error}") from error

    def encode(self, text: str, special: bool = True) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special, verbose=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _token_text(self, token: int) -> str:
        """Of one token, even a special one. It follows a letter, since a text's first token may lose its space."""
        text = str(self._tokenizer.decode([*self._letter, token], clean_up_tokenization_spaces=False))
        return text.removeprefix(self._letter_text)


class Detokenizer:
    """Turns tokens into text as they come. It holds back half a character, and what may become a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop_strings: Sequence[str] = ()) -> None:
        self._decode = tokenizer.decode
        self._stop_strings = stop_strings
        self._context = self._tail(prompt)
        self._held_tokens: list[int] = []
        self._held_text = ""
        self.stopped = False

    def push(self, token: int | None, finish_reason: str | None) -> str:
        """The text that is now certain. A token that ends the answer with "stop" has no text."""
        if token is not None and finish_reason != "stop":
            self._held_tokens.append(token)
        tokens = self._context + self._held_tokens
        new_text = self._decode(tokens)[len(self._decode(self._context)) :]
        if finish_reason or not new_text.endswith("\ufffd") or len(self._held_tokens) >= _MAX_HELD_TOKENS:
            self._held_text += new_text
            self._held_tokens = []
            self._context = self._tail(tokens)

        text = self._held_text
        stop_positions = [text.index(stop) for stop in self._stop_strings if stop in text]
        if stop_positions:
            self.stopped = True
            return text[: min(stop_positions)]
        end = len(text) if finish_reason else self._partial_stop_position(text)
        self._held_text = text[end:]
        return text[:end]

    def _partial_stop_position(self, text: str) -> int:
        """Where the longest end of `text` begins that more text could turn into a stop string."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                return start
        return len(text)

    def _tail(self, tokens: Sequence[int]) -> list[int]:
        """The last few tokens, on which the next one's text can depend, starting at a whole character if they can."""
        last = list(tokens[-_CONTEXT_TOKENS:])
        for start in range(len(last)):
            if not self._decode(last[start:]).startswith("\ufffd"):
                return last[start:]
        return last
