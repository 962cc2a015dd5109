"""The running service over stand-in workers: the KV path, hung steps, draining, and workers that come and go."""

import asyncio
import logging
import re
import socket
from copy import copy

import pytest

from kvferry.deployment.load import load_deployment
from kvferry.engines.kv_path import Question
from kvferry.serve import access_log, http, launcher
from kvferry.serve.drain import Drain
from kvferry.serve.http import bind
from kvferry.serve.options import Options
from kvferry.serve.planned import Planned
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_events import WorkerError
from tests.serve.cluster import KEY, NO_ROUTE
from tests.serve.stand_ins import until

TOO_DEEP = b'{"a": ' + b"[" * 100_000


def head(rest):
    return f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n".encode() + rest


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


def test_the_ranks_that_requests_name_are_told_from_the_others(operate):
    async def scenario(cluster, p1, p2, d1, d2):
        await d1.until_called("/v1/kv_path")
        ranks = {"peers": [p1.ranks[0], p2.ranks[0]], "further_ranks": [p1.ranks[1], p2.ranks[1]]}
        assert d1.questions[-1] == ranks | {"key_proof": ""}

    operate(scenario)


def test_workers_without_the_route_serve_and_are_named_once(operate, caplog):
    async def scenario(cluster, *workers):
        assert await cluster.post() == 200
        await workers[0].until_called("/v1/kv_path")
        assert caplog.text.count("give vLLM --middleware kvferry.engines.vllm.KVPathMiddleware") == len(workers)

    operate(scenario, canned=NO_ROUTE)


def test_a_context_worker_without_the_route_still_serves_when_the_others_path_breaks(operate):
    async def scenario(cluster, p1, p2, d1, d2):
        p1.canned = NO_ROUTE
        await p1.until_called("/v1/kv_path")
        d1.blocked = d2.blocked = {p2.ranks[0]: "no answer"}
        await cluster.until_healthy(p1, d1, d2)
        await asyncio.gather(*[worker.until_called("/v1/kv_path") for worker in (d1, d2)])
        assert await cluster.post() == 200

    operate(scenario)


def test_what_was_found_before_does_not_keep_out_a_worker_without_the_route(operate, caplog):
    async def scenario(cluster, p1, p2, d1, d2):
        d3 = await cluster.add_worker("generation", canned={"/v1/kv_path": (502, b"not yet")})
        d1.stalled_s = 1000
        await d3.until_called("/v1/kv_path")
        await cluster.until_healthy(p1, p2, d2)
        assert caplog.text.count(f"{d3.url} does not say whether its KV path works: /v1/kv_path answers 502") == 1
        d1.canned = d3.canned = NO_ROUTE
        await cluster.until_healthy(p1, p2, d1, d2, d3)
        assert [await cluster.post() for _ in range(3)] == [200] * 3
        assert d3.bodies

    operate(scenario)


@pytest.mark.parametrize(
    "canned",
    [
        NO_ROUTE | {"/health": (503, b'{"error": {"code": "worker_failed"}}')},
        {"/v1/models": (200, TOO_DEEP)},
        {"/v1/kv_path": (200, TOO_DEEP)},
        {"/health": (502, b"the proxy's error number %d")},
    ],
    ids=["an old worker with a frozen rank", "unreadable models", "an unreadable report", "an error that differs"],
)
def test_a_strange_worker_stays_out_and_neither_ends_the_service_nor_floods_its_log(operate, caplog, canned):
    async def scenario(cluster, *workers):
        stranger = await cluster.add_worker("generation", canned=canned)
        await stranger.until_called(next(iter(canned)), 5)
        await cluster.until_healthy(*workers)
        assert await cluster.post() == 200
        assert caplog.text.count(f"{stranger.url} is out of the rotation") == 1

    operate(scenario)


def test_a_start_that_takes_long_says_what_it_waits_for(llama, monkeypatch, capsys):
    monkeypatch.setattr(launcher, "_FIRST_REMINDER_S", 0.05)
    options = Options(load_deployment(None), (), llama.folder, "vllm", "auto", attach=True)

    async def main(address):
        planned = [Planned(role, address) for role in ("context", "generation")]
        service = asyncio.create_task(launcher.run_service(options, planned, bind("127.0.0.1", 0), 1, Drain(0)))
        reminder = f"still waiting for the context worker {address}: Cannot connect"
        await asyncio.wait_for(until(lambda: reminder in capsys.readouterr().err), 60)
        service.cancel()
        await asyncio.wait([service])

    with bind("127.0.0.1", 0) as closed:
        asyncio.run(main(f"127.0.0.1:{closed.getsockname()[1]}"))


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


def test_a_request_that_begins_to_wait_after_the_step_has_hung_ends_too(operate):
    async def scenario(cluster, p1, p2, d1, d2):
        client = WorkerClient(d1.role, d1.url, KEY)
        cluster.stack.callback(asyncio.create_task(client.watch()).cancel)
        d1.stalled_s, d1.stall_after = 1000, 0
        await client.ask_kv_path(Question())
        request = asyncio.ensure_future(anext(client.post("/v1/completions", {"prompt": "hello"})))
        await until(lambda: d1.active)
        await client.ask_kv_path(Question())
        with pytest.raises(WorkerError, match="has hung"):
            await request

    operate(scenario)


def test_a_draining_worker_keeps_its_requests_beyond_the_step_timeout_and_gets_no_more(operate):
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

    operate(scenario, step_timeout_s=0)


def test_one_that_does_not_say_why_it_is_unhealthy_loses_them_then(operate):
    async def scenario(cluster, p1, p2, d1, d2):
        d1.stall_after = 0
        request = asyncio.create_task(cluster.post())
        await until(lambda: d1.active)
        d1.canned = {"/health": (503, b"")}
        assert (await request, len(d2.bodies)) == (200, 1)

    operate(scenario, step_timeout_s=0)


def test_a_drain_waits_until_a_slow_client_has_its_answer(operate):
    async def scenario(cluster, p1, p2, d1, d2):
        d1.whole = lambda *_: {"choices": [{"text": "a" * (16 << 20)}]}
        with socket.create_connection(cluster.address) as client:
            client.sendall(head(b"Content-Length: 15\r\nConnection: close\r\n\r\n") + b'{"prompt": "a"}')
            await asyncio.to_thread(client.recv, 1)
            cluster.drain.has_begun = True
            drained = asyncio.create_task(cluster.drain.wait())
            await d1.until_called("/health")
            assert not drained.done()
            drained.add_done_callback(lambda _: cluster.service.cancel())
            with client.makefile("rb") as answer:
                assert (await asyncio.to_thread(answer.read)).endswith(b"}")

    operate(scenario)


@pytest.mark.parametrize(("timeout_s", "waits"), [(60, True), (0, False)])
def test_a_server_with_no_request_gives_notice_within_its_timeout(timeout_s, waits):
    async def main():
        drained = asyncio.create_task(Drain(timeout_s, notice_s=60).wait())
        _, pending = await asyncio.wait([drained], timeout=0.05 if waits else 30)
        assert bool(pending) == waits

    asyncio.run(main())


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


@pytest.mark.slow
def test_the_access_log_says_how_a_stream_ended(operate, caplog):
    caplog.set_level(logging.INFO, "kvferry.access")

    async def scenario(cluster, p1, p2, d1, d2):
        def stream(name):
            body = {"prompt": "hello", "stream": True}
            return cluster.session.post("/v1/completions", json=body, headers={"X-Request-Id": name})

        async def line(name):
            await until(lambda: f"id={name} " in caplog.text)
            return next(line for line in caplog.messages if f"id={name} " in line)

        d1.fail_after = d2.fail_after = 1
        async with stream("broken") as response:
            assert (await response.text()).endswith("data: [DONE]\n\n")
        assert re.search(" 200 .* error=.*out of luck", await line("broken"))
        assert "the request broken failed" in caplog.text
        d1.stall_after = d2.stall_after = 1
        async with stream("left") as response:
            response.close()
        assert " 499 " in await line("left")
        async with stream("cut"):
            cluster.service.cancel()
            assert " 503 " in await line("cut")

    operate(scenario)


def test_an_access_log_that_is_off_stays_off_at_any_level(caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "kvferry")
    for name in ("disabled", "propagate", "handlers", "level"):
        monkeypatch.setattr(access_log.log, name, copy(getattr(access_log.log, name)))
    access_log.configure(False)
    assert not access_log.log.isEnabledFor(logging.INFO)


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
        reader, writer = await asyncio.open_connection(*cluster.address)
        writer.write(head(rest))
        assert b" 400 " in await reader.readline()
        writer.close()
        await asyncio.sleep(0.05)

    operate(scenario)
    assert not [record for record in caplog.records if record.exc_info]


def test_a_body_that_stalls_gets_408(operate, monkeypatch):
    async def scenario(cluster, *_):
        monkeypatch.setattr(http, "_BODY_TIMEOUT_S", 0.05)
        reader, writer = await asyncio.open_connection(*cluster.address)
        writer.write(head(b"Content-Length: 9\r\n\r\n{"))
        assert b" 408 " in await reader.readline()
        writer.close()

    operate(scenario)
