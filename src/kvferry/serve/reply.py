"""The answer to one request, in the shapes of the OpenAI API."""

import time
import uuid
from typing import Any

from kvferry.serve.api import Chat, Request


class Reply:
    def __init__(self, request: Request, model: str, prompt_tokens: int) -> None:
        self._chat = isinstance(request, Chat)
        self._options = request.stream_options
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": ("chat.completion" + ".chunk" * request.stream) if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._role = {"role": "assistant"}
        self.prompt_tokens = prompt_tokens
        self.completion_tokens = 0

    def whole(self, text: str, finish_reason: str | None) -> dict[str, Any]:
        content = {"message": self._role | {"content": text}} if self._chat else {"text": text}
        return self._with(content, finish_reason) | self._usage()

    def chunk(self, text: str, finish_reason: str | None) -> dict[str, Any]:
        content = {"delta": self._role | {"content": text}} if self._chat else {"text": text}
        self._role = {}
        return self._with(content, finish_reason) | (self._usage() if self._options.continuous_usage_stats else {})

    def usage_chunk(self) -> dict[str, Any]:
        return self._head | {"choices": []} | self._usage()

    def _with(self, content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
        return self._head | {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}]}

    def _usage(self) -> dict[str, Any]:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return {"usage": counts | {"total_tokens": sum(counts.values())}}
