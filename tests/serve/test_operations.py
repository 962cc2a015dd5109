"""The running service over stand-in workers: the KV path, hung steps, draining, and workers that come and go."""

import asyncio
import json
import logging
from contextlib import AsyncExitStack

import aiohttp
import pytest
from aiohttp import web

from kvferry.deployment.load import load_deployment
from kvferry.serve import kv_watch, worker_client
from kvferry.serve.drain import Drain
from kvferry.serve.http import bind, json_response, serving
from kvferry.serve.launcher import run_service
from kvferry.serve.options import Options
from kvferry.serve.plan import Planned
from tests.serve.stand_ins import StandIn, until

KEY = "a test key"


class Watched(StandIn):
    """It reaches every KV port but those in `blocked`. Each has two ranks."""

    def __init__(self, role, has_route=True):
        super().__init__()
        self.role, self.drain, self.blocked, self.stalled_s, self.headers = role, Drain(5), {}, 0, []
        if has_route:
            self.routes.append(web.post("/v1/kv_path", self.kv_path))

    async def complete(self, request):
        self.headers.append(request.headers)
        return await super().complete(request)

    async def kv_path(self, request):
        peers = (await request.json())["peers"]
        unreachable = {peer: reason for peer, reason in self.blocked.items() if peer in peers}
        return json_response({"addresses": self.ranks, "unreachable": unreachable, "stalled_s": self.stalled_s})


class Cluster:
    def __init__(self, stack, key):
        self.stack, self.key, self.drain = stack, key, Drain(5)

    async def start_worker(self, role, **options):
        worker, listener = Watched(role, **options), bind("127.0.0.1", 0)
        port = listener.getsockname()[1]
        worker.url, worker.ranks = f"127.0.0.1:{port}", [f"rank0:{port}", f"rank1:{port}"]
        await self.stack.enter_async_context(serving(worker.routes, listener, self.key, worker.drain))
        return worker

    async def start(self, options, workers):
        listener = bind("127.0.0.1", 0)
        listener.listen()
        headers = {"Authorization": f"Bearer {self.key}"}
        self.session = aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}", headers=headers)
        planned = [Planned(worker.role, worker.url) for worker in workers]
        service = asyncio.create_task(run_service(options, planned, listener, 256, self.drain))
        self.stack.push_async_callback(asyncio.wait, [service])
        self.stack.callback(service.cancel)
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


@pytest.fixture
def operate(llama, monkeypatch):
    """Runs `scenario(cluster, *workers)` with two context and two generation workers."""
    monkeypatch.setattr(worker_client, "PROBE_INTERVAL_S", 0.02)
    monkeypatch.setattr(kv_watch, "INTERVAL_S", 0.02)
    monkeypatch.setattr(kv_watch, "_LOOK_S", 0.005)

    async def main(scenario, key, has_route, settings):
        async with asyncio.timeout(60), AsyncExitStack() as stack:
            cluster = Cluster(stack, key)
            roles = ("context", "context", "generation", "generation")
            workers = [await cluster.start_worker(role, has_route=has_route) for role in roles]
            options = Options(load_deployment(None), (), llama.folder, "vllm", "auto", True, key, **settings)
            await cluster.start(options, workers)
            await scenario(cluster, *workers)

    return lambda scenario, key=KEY, has_route=True, **settings: asyncio.run(main(scenario, key, has_route, settings))


def test_a_context_worker_with_one_unreachable_rank_leaves_the_rotation_and_returns(operate, caplog):
    async def scenario(cluster, p1, p2, d1, d2):
        d1.blocked = d2.blocked = {p1.ranks[1]: "no answer"}
        await cluster.until_healthy(p2, d1, d2)
        assert (await cluster.problems())[p1.url] == "its KV path is broken: no answer"
        assert [await cluster.post() for _ in range(4)] == [200] * 4
        assert (len(p1.bodies), len(p2.bodies)) == (0, 4)
        d1.blocked.clear()
        await cluster.until_healthy(p1, p2, d1, d2)
        assert caplog.text.count(f"{p1.url} is out of the rotation: its KV path is broken") == 1
        assert caplog.text.count(f"{p1.url} is back in the rotation") == 1

    operate(scenario)


def test_a_generation_worker_is_paired_only_with_those_that_it_reaches(operate):
    async def scenario(cluster, p1, p2, d1, d2):
        d1.blocked = {p1.ranks[0]: "key differs", p2.ranks[0]: "key differs"}
        await cluster.until_healthy(p1, p2, d2)
        del d1.blocked[p2.ranks[0]]
        await cluster.until_healthy(p1, p2, d1, d2)
        for _ in range(6):
            before = len(p1.bodies), len(d1.bodies)
            assert await cluster.post() == 200
            assert before[0] == len(p1.bodies) or before[1] == len(d1.bodies)
        assert all(worker.bodies for worker in (p1, d1))

    operate(scenario)


def test_health_fails_when_no_cache_can_move(operate):
    async def scenario(cluster, p1, p2, d1, d2):
        d1.blocked = d2.blocked = {p1.ranks[0]: "no answer", p2.ranks[0]: "no answer"}
        await cluster.until_healthy()
        assert (await cluster.call("GET", "/health"))[0] == 503
        assert (await cluster.post())[0] == 503
        assert not p1.bodies + p2.bodies

    operate(scenario)


def test_allowed_sources_need_list_only_the_first_rank(operate):
    async def scenario(cluster, p1, p2, d1, d2):
        d1.blocked = d2.blocked = dict.fromkeys([p1.ranks[1], p2.ranks[0]], "it is not in allowed_sources")
        await cluster.until_healthy(p1, d1, d2)

    operate(scenario)


def test_workers_without_the_route_serve_and_are_named_once(operate, caplog):
    async def scenario(cluster, *workers):
        assert await cluster.post() == 200
        await asyncio.sleep(0.1)
        assert caplog.text.count("give vLLM --middleware kvferry.engines.vllm.KVPathMiddleware") == len(workers)

    operate(scenario, has_route=False)


def test_a_hung_step_moves_its_requests_to_another_worker(operate):
    async def scenario(cluster, p1, p2, d1, d2):
        d1.stall_after = 0
        request = asyncio.create_task(cluster.post())
        await until(lambda: d1.active)
        d1.stalled_s = 8
        assert await request == 200
        assert (await cluster.problems())[d1.url] == "a forward pass has hung"
        d1.stalled_s = 0
        await cluster.until_healthy(p1, p2, d1, d2)

    operate(scenario, step_timeout_s=7)


def test_a_draining_worker_keeps_its_requests_and_gets_no_more(operate):
    async def scenario(cluster, p1, p2, d1, d2):
        d1.stall_after = 1
        request = asyncio.create_task(cluster.call("POST", "/v1/completions", {"prompt": "hello", "stream": True}))
        await until(lambda: d1.active)
        d1.drain.has_begun = p2.drain.has_begun = True
        assert await asyncio.gather(*[cluster.post() for _ in range(6)]) == [200] * 6
        await cluster.until_healthy(p1, d2)
        await asyncio.sleep(0.1)
        d1.go.set()
        status, text = await request
        assert (status, len(d1.bodies), "error" in text, '"length"' in text) == (200, 1, False, True)

    operate(scenario)


def test_a_draining_front_end_finishes_what_it_has(operate):
    async def scenario(cluster, p1, p2, d1, d2):
        d1.stall_after = 0
        request = asyncio.create_task(cluster.post())
        await until(lambda: d1.active)
        cluster.drain.has_begun = True
        drained = asyncio.create_task(cluster.drain.wait())
        assert await cluster.post() == (503, "the server is draining, and takes no new request")
        assert [(await cluster.call("GET", path))[0] for path in ("/health", "/metrics")] == [503, 200]
        assert not drained.done()
        d1.go.set()
        assert await request == 200
        await asyncio.wait_for(drained, 2)

    operate(scenario)


def test_workers_are_added_and_removed_while_requests_run(operate):
    async def scenario(cluster, p1, p2, d1, d2):
        d3 = await cluster.start_worker("generation")
        new = {"role": "generation", "url": f"http://{d3.url}/"}
        assert [(await cluster.call("POST", "/workers", new))[0] for _ in range(2)] == [201, 200]
        await cluster.until_healthy(p1, p2, d1, d2, d3)
        d1.stall_after = 0
        request = asyncio.create_task(cluster.post())
        await until(lambda: d1.active)
        removal = asyncio.create_task(cluster.call("DELETE", f"/workers/{d1.url}"))
        await cluster.until_healthy(p1, p2, d2, d3)
        assert [await cluster.post() for _ in range(4)] == [200] * 4
        assert not removal.done()
        d1.go.set()
        assert (await request, (await removal)[0]) == (200, 200)
        assert [len(worker.bodies) for worker in (d1, d2, d3)] == [1, 2, 2]
        assert d1.url not in await cluster.problems()
        assert d1.url not in (await cluster.call("GET", "/metrics"))[1]

    operate(scenario)


def test_a_removal_that_times_out_moves_the_requests(operate):
    async def scenario(cluster, p1, p2, d1, d2):
        d1.stall_after = 0
        request = asyncio.create_task(cluster.post())
        await until(lambda: d1.active)
        assert (await cluster.call("DELETE", f"/workers/{d1.url}"))[0] == 200
        assert (await request, len(d2.bodies)) == (200, 1)

    operate(scenario, drain_timeout_s=0)


def test_bad_changes_of_the_fleet_are_refused(operate):
    async def scenario(cluster, p1, p2, d1, d2):
        assert (await cluster.call("DELETE", f"/workers/{p2.url}"))[0] == 200
        for method, path, body, status, message in [
            ("POST", "/workers", {"role": "prefill", "url": d1.url}, 400, "role"),
            ("POST", "/workers", {"role": "context", "url": "localhost"}, 400, "HOST:PORT"),
            ("POST", "/workers", {"role": "context", "url": "localhost:0"}, 400, "port 0"),
            ("POST", "/workers", {"role": "context", "url": "a b:1"}, 400, "nor a host name"),
            ("POST", "/workers", {"role": "context", "url": d1.url}, 409, "generation worker"),
            ("DELETE", f"/workers/{p2.url}", None, 404, "no worker"),
            ("DELETE", f"/workers/{p1.url}", None, 409, "the last of its role"),
        ]:
            got, text = await cluster.call(method, path, body)
            assert (got, message in text) == (status, True), text
        assert (await cluster.call("DELETE", f"/workers/{d1.url}", headers={"Authorization": "Bearer no"}))[0] == 401
        assert (await cluster.problems()).keys() == {p1.url, d1.url, d2.url}

    operate(scenario)


def test_without_an_api_key_the_fleet_cannot_be_changed(operate):
    async def scenario(cluster, p1, *_):
        assert (await cluster.call("DELETE", f"/workers/{p1.url}"))[0] == 403
        assert (await cluster.call("POST", "/workers", {"role": "context", "url": p1.url}))[0] == 403

    operate(scenario, key=None)


def test_a_request_id_is_echoed_logged_and_given_to_the_workers(operate, caplog):
    caplog.set_level(logging.INFO, "kvferry.access")
    traceparent = f"00-{'a' * 32}-{'b' * 16}-01"

    async def scenario(cluster, p1, _, d1, __):
        for name, stream in (("first", True), ("second", False)):
            headers = {"X-Request-Id": name, "traceparent": traceparent}
            await cluster.call("POST", "/v1/completions", {"prompt": "hello", "stream": stream}, headers=headers)
            assert cluster.headers["X-Request-Id"] == name
        assert [worker.headers[0]["X-Request-Id"] for worker in (p1, d1)] == ["first-1", "first-2"]
        assert [worker.headers[0]["traceparent"] for worker in (p1, d1)] == [traceparent] * 2
        (line,) = (line for line in caplog.messages if "id=first " in line)
        assert line.startswith("127.0.0.1 POST /v1/completions 200 ")
        assert line.endswith(f"workers={p1.url},{d1.url}")
        await cluster.call("POST", "/v1/completions", [], headers={"X-Request-Id": "a b"})
        made = cluster.headers["X-Request-Id"]
        assert len(made) == 32
        assert any(" 400 " in line and f"id={made} error=" in line for line in caplog.messages)
        assert not any("/health" in line or "/v1/kv_path" in line for line in caplog.messages)

    operate(scenario)


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: many\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"Content-Encoding: gzip\r\nContent-Length: 8\r\n\r\nnot gzip",
    ],
)
def test_what_is_not_good_http_gets_400_and_no_traceback(operate, caplog, rest):
    async def scenario(cluster, *_):
        url = cluster.session._base_url
        reader, writer = await asyncio.open_connection(url.host, url.port)
        writer.write(f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n".encode() + rest)
        assert b" 400 " in await reader.readline()
        writer.close()
        await asyncio.sleep(0.05)

    operate(scenario)
    assert not [record for record in caplog.records if record.exc_info]
