"""Joins the answers to a request's parts into the one that its client gets."""

import asyncio
from operator import itemgetter
from typing import Any

from kvferry.serve.http import EventStream
from kvferry.serve.worker_request import WorkerRequest


class Answer:
    """With a `stream`, chunks are sent as they are added, and only the usage is left for `whole`."""

    def __init__(self, model: str, stream: EventStream | None = None) -> None:
        self._model = model
        self._stream = stream
        self._sending = asyncio.Lock()
        self._header: dict[str, Any] = {}
        self._first: dict[str, Any] = {}
        self._choices: list[dict[str, Any]] = []
        self.usage: dict[str, Any] = {}

    async def add(self, part: WorkerRequest, body: dict[str, Any]) -> None:
        if not self._header:
            self._header = {name: body[name] for name in ("id", "created") if name in body} | {"model": self._model}
        body |= self._header
        choices = body.get("choices") or []
        for choice in choices:
            choice["index"] = part.first_index + choice.get("index", 0)
        if self._stream and (choices or not body.get("usage")):
            async with self._sending:
                await self._stream.send(body)
            return
        if not part.first_index:
            self._first = body
        self._choices += choices
        usage = body.get("usage") or {}
        _add_counts(self.usage, usage if part.is_first_sample else _without_prompt(usage))

    def whole(self) -> dict[str, Any]:
        return self._first | {"choices": sorted(self._choices, key=itemgetter("index")), "usage": self.usage}


def _without_prompt(usage: dict[str, Any]) -> dict[str, Any]:
    counts = {name: value for name, value in usage.items() if not name.startswith("prompt_")}
    return counts | {"total_tokens": usage.get("completion_tokens")}


def _add_counts(total: dict[str, Any], counts: dict[str, Any]) -> None:
    for name, value in counts.items():
        if total.get(name) is None:
            total[name] = value
        elif isinstance(value, dict):
            _add_counts(total[name], value)
        elif isinstance(value, int):
            total[name] += value
