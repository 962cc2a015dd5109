"""Runs a transformers worker, and adds the routes by which it is watched."""

import asyncio
import os
import socket

from aiohttp import web

from kvferry.engines import kv_path
from kvferry.engines.transformers.engine import Engine
from kvferry.engines.transformers.settings import EngineSettings
from kvferry.serve import api
from kvferry.serve.drain import Drain, run_until_signalled
from kvferry.serve.http import ApiError, json_response, read_object, serving
from kvferry.serve.options import Options
from kvferry.serve.supervisor import LAUNCHED
from kvferry.serve.worker import WorkerServer
from kvferry.serve.worker_client import PROBE_INTERVAL_S
from kvferry.transfer.control.address import host_and_port
from kvferry.transfer.metrics import render

_FROZEN_AFTER_S = 10.0


class WorkerService:
    def __init__(self, engine: Engine, step_timeout_s: float) -> None:
        self._engine, self._step_timeout_s = engine, step_timeout_s

    @property
    def routes(self) -> list[web.RouteDef]:
        return [
            *WorkerServer(self._engine).routes,
            web.get("/health", self._health),
            web.get("/metrics", self._metrics),
            web.post(kv_path.ROUTE, self._kv_path),
        ]

    async def _health(self, _: web.Request) -> web.Response:
        for number, rank in enumerate(self._engine.ranks):
            if rank.silent_s > _FROZEN_AFTER_S:
                raise ApiError(503, f"rank {number} is frozen", "worker_failed")
            if rank.stalled_s > self._step_timeout_s:
                raise ApiError(503, f"rank {number} has been in one step for over --step-timeout", "worker_failed")
        return json_response({"status": "ok"})

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(text=render(await self._engine.metrics()))

    async def _kv_path(self, http: web.Request) -> web.Response:
        engine = self._engine
        question = api.convert(await read_object(http), kv_path.Question)
        config = engine.settings.transfer
        unreachable = await kv_path.find_unreachable(question, config) if config else {}
        addresses = [host_and_port(address) for address in engine.addresses]
        return json_response(kv_path.Report(addresses, unreachable, max(rank.stalled_s for rank in engine.ranks)))


def run_worker(settings: EngineSettings, listener: socket.socket, options: Options) -> None:
    """Serve until signalled. A rank that dies ends the worker."""
    engine = Engine(settings)
    is_launched = LAUNCHED in os.environ  # its front end signals it only once it sends no more
    drain = Drain(options.drain_timeout_s, notice_s=0 if is_launched else 2 * PROBE_INTERVAL_S)

    async def main() -> None:
        await engine.start()
        try:
            async with serving(WorkerService(engine, options.step_timeout_s).routes, listener, options.api_key, drain):
                ended, _ = await asyncio.wait([rank.ended for rank in engine.ranks], return_when="FIRST_COMPLETED")
                exit_error = ended.pop().result()
                raise exit_error
        finally:
            await engine.stop()

    try:
        run_until_signalled(main(), drain)
    finally:
        engine.kill()
