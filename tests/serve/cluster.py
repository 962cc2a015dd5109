"""The whole running service, over stand-in workers that also answer for their KV path."""

import asyncio
import json
from collections import Counter
from contextlib import AsyncExitStack
from functools import partial

import aiohttp
from aiohttp import web

from kvferry.deployment.load import load_deployment
from kvferry.serve import kv_watch, worker_client
from kvferry.serve.drain import Drain
from kvferry.serve.http import bind, json_response, serving
from kvferry.serve.launcher import run_service
from kvferry.serve.options import Options
from kvferry.serve.planned import Planned
from tests.serve.stand_ins import StandIn, until

KEY = "a test key"
NO_ROUTE = {"/v1/kv_path": (404, b"")}


class Watched(StandIn):
    """It reaches every KV port but those in `blocked`. Each has two ranks.

    `canned` gives a path, such as that of a route that the worker is to lack, a status and a body of its own.
    """

    def __init__(self, role, canned=()):
        super().__init__()
        self.role, self.drain, self.blocked, self.stalled_s, self.headers = role, Drain(5), {}, 0, []
        self.canned, self.calls, self.questions = dict(canned), Counter(), []
        routes = [*self.routes, web.post("/v1/kv_path", self.kv_path)]
        self.routes = [web.route(route.method, route.path, partial(self.handle, route.handler)) for route in routes]

    async def handle(self, handler, request):
        self.calls[request.path] += 1
        if request.path not in self.canned:
            return await handler(request)
        status, body = self.canned[request.path]
        return web.Response(status=status, body=body % self.calls[request.path] if b"%d" in body else body)

    async def until_called(self, path, times=3):
        before = self.calls[path]
        await until(lambda: self.calls[path] >= before + times)

    async def complete(self, request):
        self.headers.append(request.headers)
        return await super().complete(request)

    async def kv_path(self, request):
        self.questions.append(await request.json())
        peers = self.questions[-1]["peers"] + self.questions[-1]["further_ranks"]
        unreachable = {peer: reason for peer, reason in self.blocked.items() if peer in peers}
        return json_response({"addresses": self.ranks, "unreachable": unreachable, "stalled_s": self.stalled_s})


class Cluster:
    def __init__(self, stack, key):
        self.stack, self.key, self.drain = stack, key, Drain(5)

    async def start_worker(self, role, kind=Watched, **options):
        worker, listener = kind(role, **options), bind("127.0.0.1", 0)
        port = listener.getsockname()[1]
        worker.url, worker.ranks = f"127.0.0.1:{port}", [f"rank0:{port}", f"rank1:{port}"]
        await self.stack.enter_async_context(serving(worker.routes, listener, self.key, worker.drain))
        return worker

    async def add_worker(self, role, **options):
        worker = await self.start_worker(role, **options)
        assert (await self.call("POST", "/workers", {"role": role, "url": worker.url}))[0] == 201
        return worker

    async def start(self, options, workers):
        listener = bind("127.0.0.1", 0)
        listener.listen()
        headers = {"Authorization": f"Bearer {self.key}"}
        self.address = listener.getsockname()
        self.session = aiohttp.ClientSession(f"http://127.0.0.1:{self.address[1]}", headers=headers)
        planned = [Planned(worker.role, worker.url) for worker in workers]
        self.service = asyncio.create_task(run_service(options, planned, listener, 256, self.drain))
        self.stack.push_async_callback(asyncio.wait, [self.service])
        self.stack.callback(self.service.cancel)
        await self.stack.enter_async_context(self.session)
        await self.until_healthy(*workers)
        while (await self.call("GET", "/health"))[0] != 200:
            await asyncio.sleep(0.01)

    async def call(self, method, path, body=None, **options):
        async with self.session.request(method, path, json=body, **options) as response:
            self.headers = response.headers
            return response.status, await response.text()

    async def post(self, **fields):
        status, text = await self.call("POST", "/v1/completions", {"prompt": "hello"} | fields)
        return status if status == 200 else (status, json.loads(text)["error"]["message"])

    async def problems(self):
        info = json.loads((await self.call("GET", "/cluster_info"))[1])
        return {worker["url"]: worker["problem"] for worker in info["context_servers"] + info["generation_servers"]}

    async def until_healthy(self, *workers):
        """Those, and no others."""
        while {url for url, problem in (await self.problems()).items() if not problem} != {w.url for w in workers}:
            await asyncio.sleep(0.01)


def operator(llama, monkeypatch):
    """Runs `scenario(cluster, *workers)` with two context and two generation workers."""
    monkeypatch.setattr(worker_client, "PROBE_INTERVAL_S", 0.02)
    monkeypatch.setattr(kv_watch, "INTERVAL_S", 0.02)
    monkeypatch.setattr(kv_watch, "_LOOK_S", 0.005)

    async def main(scenario, key, canned, kind, path, settings):
        async with asyncio.timeout(60), AsyncExitStack() as stack:
            cluster = Cluster(stack, key)
            roles = ("context", "context", "generation", "generation")
            workers = [await cluster.start_worker(role, kind, canned=canned) for role in roles]
            options = Options(load_deployment(path), (), llama.folder, "vllm", "auto", True, key, **settings)
            await cluster.start(options, workers)
            await scenario(cluster, *workers)

    def operate(scenario, key=KEY, canned=(), kind=Watched, path=None, **settings):
        asyncio.run(main(scenario, key, canned, kind, path, settings))

    return operate
