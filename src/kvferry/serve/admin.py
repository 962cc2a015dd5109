"""The front end's routes for operators."""

import logging
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from aiohttp import web

from kvferry.host_port import join_host_port, plain_host, split_host_port
from kvferry.serve import api
from kvferry.serve.fleet import Fleet
from kvferry.serve.http import ApiError, json_response, read_object
from kvferry.serve.metrics import FrontEndMetrics
from kvferry.serve.options import Options
from kvferry.serve.planned import Planned
from kvferry.serve.worker_client import WorkerClient
from kvferry.transfer.metrics import render

if TYPE_CHECKING:
    from kvferry.serve.frontend import FrontEnd

log = logging.getLogger(__name__)


class _NewWorker(msgspec.Struct, forbid_unknown_fields=True):
    role: Literal["context", "generation"]
    url: str


class Admin:
    def __init__(self, options: Options, fleet: Fleet, front_end: "FrontEnd", metrics: FrontEndMetrics) -> None:
        self._options, self._fleet, self._front_end, self._metrics = options, fleet, front_end, metrics

    @property
    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/metrics", self._prometheus),
            web.get("/cluster_info", self._cluster_info),
            web.post("/workers", self._add_worker),
            web.delete("/workers/{url:.+}", self._remove_worker),
        ]

    async def _health(self, _: web.Request) -> web.Response:
        self._front_end.max_model_len()  # raises unless each section has a healthy worker
        return json_response({"status": "ok"})

    async def _prometheus(self, _: web.Request) -> web.Response:
        return web.Response(text=render(self._metrics.collect(self._fleet.routers)))

    async def _cluster_info(self, _: web.Request) -> web.Response:
        sections = {
            f"{role}_servers": [_describe(worker) for worker in router.workers]
            for role, router in self._fleet.routers.items()
        }
        return json_response({"model": self._options.served_name} | sections)

    async def _add_worker(self, http: web.Request) -> web.Response:
        self._require_api_key()
        new = api.convert(await read_object(http), _NewWorker)
        address = _address(new.url)
        if new.role not in self._options.sections:
            raise ApiError(400, f"the configuration has no {new.role} servers", param="role")
        if known := self._find(address):
            if known.role != new.role or known.is_leaving:
                raise ApiError(409, f"the {known} is still there", "worker_exists", "url")
            return json_response(_describe(known))
        worker = self._fleet.add(Planned(new.role, address))
        log.warning("the %s was added", worker)
        return json_response(_describe(worker), 201)

    async def _remove_worker(self, http: web.Request) -> web.Response:
        self._require_api_key()
        address = _address(http.match_info["url"])
        worker = self._find(address)
        if worker is None:
            raise ApiError(404, f"there is no worker at {address}", "worker_not_found")
        if all(other is worker or other.is_leaving for other in self._fleet.routers[worker.role].workers):
            raise ApiError(409, f"the {worker} is the last of its role: add its successor first", "last_worker")
        await self._fleet.remove(worker)
        log.warning("the %s was removed", worker)
        return json_response(_describe(worker))

    def _find(self, address: str) -> WorkerClient | None:
        return next((worker for worker in self._fleet.workers if worker.address.lower() == address), None)

    def _require_api_key(self) -> None:
        """Whoever can add a worker is sent the prompts."""
        if not self._options.api_key:
            raise ApiError(403, "workers can be added and removed only on a server that has --api-key", "no_api_key")


def _address(url: str) -> str:
    host, port = split_host_port(url.strip().removeprefix("http://").rstrip("/"))
    if not port:
        raise ApiError(400, "no worker listens on port 0", param="url")
    return join_host_port(plain_host(host), port)


def _describe(worker: WorkerClient) -> dict[str, Any]:
    state = {"healthy": worker.healthy, "problem": worker.problem, "requests": worker.num_requests}
    return {"url": worker.address, **state, "pid": worker.pid}
