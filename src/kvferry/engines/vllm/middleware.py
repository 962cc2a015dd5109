"""kvferry's part of vLLM's API server: the route of the KV path, the drain of its requests, and turns' tickets."""

import asyncio
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kvferry.config import TransceiverConfig
from kvferry.engines.kv_path import ROUTE, KvPathMiddleware, Scope
from kvferry.engines.vllm import settings
from kvferry.engines.vllm.commands import ADDRESSES_CALL, adopt_library_log
from kvferry.engines.vllm.request_drain import RequestDrain
from kvferry.engines.vllm.streamed_params import StreamedParams
from kvferry.engines.wrapping import wrap
from kvferry.transfer.control.address import host_and_port
from kvferry.vllm_settings import read_extra_config

_ANY_CHEAP_CALL = "is_scheduler_paused"


class KVPathMiddleware(KvPathMiddleware):
    """For `vllm serve --middleware kvferry.engines.vllm.KVPathMiddleware`, with the connector or without."""

    def __init__(self, app: Any) -> None:
        self._streamed_params = StreamedParams(app)
        self._drain = RequestDrain(self._streamed_params)
        super().__init__(self._drain)
        self._addresses: list[list[str]] = []  # of each engine's ranks
        self._extra_config: dict[str, Any] | None = None
        adopt_library_log()
        logging.getLogger("uvicorn.access").addFilter(_is_worth_a_line)

    async def __call__(self, scope: Scope, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" and (engine_client := scope["app"].state.engine_client):
            self._extra_config = settings.find_extra_config(engine_client.vllm_config)
            wrap(engine_client, "shutdown", self._drain.before_shutdown)
            if read_extra_config(self._extra_config or {}).turns.bidirectional_kv_xfer:
                self._streamed_params.watch(engine_client)
            self._first_call = asyncio.create_task(self.pass_step(scope))
        await super().__call__(scope, receive, send)

    def api_keys(self, scope: Scope) -> Sequence[str]:
        return [key for key in scope["app"].state.args.api_key or [os.environ.get("VLLM_API_KEY")] if key]

    def config(self, scope: Scope) -> TransceiverConfig:
        return TransceiverConfig(**read_extra_config(self._extra_config or {}).transceiver)

    def addresses(self, scope: Scope) -> list[str]:
        return [host_and_port(address) for addresses in self._addresses for address in addresses]

    def sources(self) -> list[str]:
        return [addresses[0] for addresses in self._addresses]

    def has_plain_chat(self, scope: Scope) -> bool:
        """vLLM gives some models a reasoning parser by itself, which only its config shows."""
        state = scope["app"].state
        if state.engine_client is None or state.args.tool_call_parser:
            return False
        return not state.engine_client.vllm_config.structured_outputs_config.reasoning_parser

    async def pass_step(self, scope: Scope) -> None:
        """Each engine core answers from its own loop, and calls no worker. Ports may change in sleep mode."""
        engine_client = scope["app"].state.engine_client
        if engine_client is None or self._drain.has_reached_engine:  # which would log each call that it rejects
            return
        core_client = engine_client.engine_core
        method = _ANY_CHEAP_CALL if self._extra_config is None else ADDRESSES_CALL
        with suppress(Exception):  # vLLM logs a call that fails, and /health tells of a dead engine
            calls = [core_client._call_utility_async(method, engine=engine) for engine in core_client.core_engines]
            answers = await asyncio.gather(*calls)
            if method == ADDRESSES_CALL:
                self._addresses = answers


def _is_worth_a_line(record: logging.LogRecord) -> bool:
    match record.args:
        case (_, "POST", str(path), _, 200):
            return not path.endswith(ROUTE)
    return True
