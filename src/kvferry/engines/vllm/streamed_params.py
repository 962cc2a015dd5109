"""Puts a turn's `kv_transfer_params` in the last chunk of a streamed answer. vLLM gives them only in a whole one."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

import msgspec

from kvferry.engines.kv_path import Scope
from kvferry.engines.ticket import TURN_FIELD
from kvferry.engines.wrapping import wrap

_KEY = "kv_transfer_params"
_EVENT_START, _EVENT_END = b"data: ", b"\n\n"
_unsent: ContextVar[list[dict[str, Any]]] = ContextVar("unsent")  # of the HTTP request that a task works for


class StreamedParams:
    """An ASGI app around vLLM's. It does nothing until it is told to `watch`."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._is_watching = False

    def watch(self, engine_client: Any) -> None:
        wrap(engine_client, "generate", _generate)
        self._is_watching = True

    async def __call__(self, scope: Scope, receive: Any, send: Any) -> None:
        if not self._is_watching or scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        unsent: list[dict[str, Any]] = []
        _unsent.set(unsent)

        async def send_with_params(message: Scope) -> None:
            if unsent and _ends_a_choice(body := message.get("body", b"")):
                chunk = msgspec.json.decode(body.removeprefix(_EVENT_START)) | {_KEY: unsent.pop()}
                message = {**message, "body": _EVENT_START + msgspec.json.encode(chunk) + _EVENT_END}
            await send(message)

        await self._app(scope, receive, send_with_params)


async def _generate(generate: Callable[..., AsyncGenerator[Any]], *args: Any, **kwargs: Any) -> AsyncGenerator[Any]:
    async with aclosing(generate(*args, **kwargs)) as outputs:
        async for output in outputs:
            if TURN_FIELD in (params := getattr(output, _KEY, None) or {}):
                _unsent.get([]).append(params)
            yield output


def _ends_a_choice(body: bytes) -> bool:
    is_one_event = body.startswith(_EVENT_START + b"{") and body.find(_EVENT_END) == len(body) - len(_EVENT_END)
    return is_one_event and b'"finish_reason":"' in body
