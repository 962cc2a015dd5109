"""The response to one request, in the shapes of the OpenAI API."""

import time
import uuid
from typing import Any

from kvferry.serve.api import ChatRequest, OpenAIRequest


class ResponseBuilder:
    """Makes the whole body, or the chunks of a stream. The caller keeps `num_completion_tokens` up to date."""

    def __init__(self, request: OpenAIRequest, model: str, num_prompt_tokens: int) -> None:
        self._is_chat = isinstance(request, ChatRequest)
        self._usage_in_chunks = request.stream_options.continuous_usage_stats
        if self._is_chat:
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if request.stream else "chat.completion"
        else:
            prefix = "cmpl"
            kind = "text_completion"
        self._header = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._role = {"role": "assistant"}
        self.num_prompt_tokens = num_prompt_tokens
        self.num_completion_tokens = 0

    def whole(self, text: str, finish_reason: str) -> dict[str, Any]:
        return self._body("message", text, finish_reason) | self._usage()

    def chunk(self, text: str, finish_reason: str | None) -> dict[str, Any]:
        body = self._body("delta", text, finish_reason)
        self._role = {}  # only the first chunk names it
        return body | self._usage() if self._usage_in_chunks else body

    def usage_chunk(self) -> dict[str, Any]:
        return self._header | {"choices": []} | self._usage()

    def _body(self, chat_field: str, text: str, finish_reason: str | None) -> dict[str, Any]:
        content = {chat_field: self._role | {"content": text}} if self._is_chat else {"text": text}
        return self._header | {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}]}

    def _usage(self) -> dict[str, Any]:
        counts = {"prompt_tokens": self.num_prompt_tokens, "completion_tokens": self.num_completion_tokens}
        return {"usage": counts | {"total_tokens": sum(counts.values())}}
