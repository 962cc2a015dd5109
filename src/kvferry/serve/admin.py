"""The front end's routes for operators."""

from collections.abc import Callable
from typing import Any

from aiohttp import web

from kvferry.serve.dispatcher import Dispatcher
from kvferry.serve.http import json_response
from kvferry.serve.worker_client import WorkerClient
from kvferry.transfer.metrics import render


class Admin:
    def __init__(self, model: str, dispatcher: Dispatcher, check_ready: Callable[[], object]) -> None:
        self._model, self._dispatcher, self._check_ready = model, dispatcher, check_ready

    @property
    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/metrics", self._prometheus),
            web.get("/cluster_info", self._cluster_info),
        ]

    async def _health(self, _: web.Request) -> web.Response:
        self._check_ready()
        return json_response({"status": "ok"})

    async def _prometheus(self, _: web.Request) -> web.Response:
        return web.Response(text=render(self._dispatcher.metrics.collect(self._dispatcher.workers)))

    async def _cluster_info(self, _: web.Request) -> web.Response:
        context = [_describe(worker) for worker in self._dispatcher.context.workers]
        generation = [_describe(worker) for worker in self._dispatcher.generation.workers]
        return json_response({"model": self._model, "context_servers": context, "generation_servers": generation})


def _describe(worker: WorkerClient) -> dict[str, Any]:
    return {"url": worker.address, "healthy": worker.healthy, "requests": worker.num_requests, "pid": worker.pid}
