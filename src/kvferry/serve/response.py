"""One choice's tokens, in the shapes of the OpenAI API."""

import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from kvferry.engines.rooms import SampledToken
from kvferry.serve.api import ChatRequest, OpenAIRequest


class ResponseBuilder:
    """Makes the whole body, or the chunks of a stream. Each has the tokens that were added since the last."""

    def __init__(self, request: OpenAIRequest, num_prompt_tokens: int, token_text: Callable[[int], str]) -> None:
        self._token_text = token_text
        self._has_logprobs = request.num_top_logprobs is not None
        self._is_chat = isinstance(request, ChatRequest)
        self._usage_in_chunks = request.stream_options.continuous_usage_stats
        if self._is_chat:
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if request.stream else "chat.completion"
        else:
            prefix = "cmpl"
            kind = "text_completion"
        self._header = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
        self._role = {"role": "assistant"}
        self.num_prompt_tokens = num_prompt_tokens
        self.num_completion_tokens = 0
        self._unsent: list[SampledToken] = []
        self._text_offset = 0
        self._echoed = ""

    def echo(self, text: str, tokens: Iterable[SampledToken]) -> None:
        """Begin with the prompt."""
        self._echoed = text
        self._unsent += tokens

    def add(self, token: SampledToken) -> None:
        self.num_completion_tokens += 1
        if self._has_logprobs:
            self._unsent.append(token)

    def whole(self, text: str, finish_reason: str) -> dict[str, Any]:
        return self._body("message", text, finish_reason) | self._usage()

    def chunk(self, text: str, finish_reason: str | None) -> dict[str, Any]:
        body = self._body("delta", text, finish_reason)
        self._role = {}  # only the first chunk names it
        return body | self._usage() if self._usage_in_chunks else body

    def usage_chunk(self) -> dict[str, Any]:
        return self._header | {"choices": []} | self._usage()

    def _body(self, chat_field: str, text: str, finish_reason: str | None) -> dict[str, Any]:
        text, self._echoed = self._echoed + text, ""
        content = {chat_field: self._role | {"content": text}} if self._is_chat else {"text": text}
        logprobs = None
        if self._has_logprobs:
            logprobs = self._chat_logprobs() if self._is_chat else self._completion_logprobs()
            self._unsent = []
        choice = {"index": 0, **content, "logprobs": logprobs, "finish_reason": finish_reason}
        return self._header | {"choices": [choice]}

    def _completion_logprobs(self) -> dict[str, Any]:
        texts = [self._token_text(token.id) for token in self._unsent]
        offsets = []
        for text in texts:
            offsets.append(self._text_offset)
            self._text_offset += len(text)
        # Of tokens with the same text, the sampled one counts, or else the likeliest.
        top_logprobs = [
            {self._token_text(id): value for id, value in [*reversed(token.top_logprobs), (token.id, token.logprob)]}
            if token.logprob is not None
            else None
            for token in self._unsent
        ]
        values = [token.logprob for token in self._unsent]
        return {"tokens": texts, "token_logprobs": values, "top_logprobs": top_logprobs, "text_offset": offsets}

    def _chat_logprobs(self) -> dict[str, Any]:
        content = []
        for token in self._unsent:
            likeliest = [self._chat_entry(id, value) for id, value in token.top_logprobs]
            content.append(self._chat_entry(token.id, token.logprob) | {"top_logprobs": likeliest})
        return {"content": content}

    def _chat_entry(self, id: int, logprob: float | None) -> dict[str, Any]:
        text = self._token_text(id)
        is_part_of_a_character = "\ufffd" in text
        return {"token": text, "logprob": logprob, "bytes": None if is_part_of_a_character else list(text.encode())}

    def _usage(self) -> dict[str, Any]:
        counts = {"prompt_tokens": self.num_prompt_tokens, "completion_tokens": self.num_completion_tokens}
        return {"usage": counts | {"total_tokens": sum(counts.values())}}
