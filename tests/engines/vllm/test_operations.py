"""Real servers as an operator meets them: probes, metrics, traces, the log, a new key, and SIGTERM.

The tests of the pair run in order, and the last ones stop it.
"""

import json
import os
import re
import secrets
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvferry.engines.kv_path import ROUTE
from kvferry.engines.rooms import prompt_tag
from kvferry.engines.ticket import TicketIssuer
from kvferry.keys import REREAD_AFTER_S, Keys
from tests.engines.vllm.deployments import FLAGS, MARKS, PLUGIN_PATH, TIMEOUT_S, TinyModel, python_with, random_prompt
from tests.engines.vllm.servers import CPU, completion, ferry, running, several, wait_for

pytestmark = MARKS

OPERATED = f"{FLAGS} --middleware=kvferry.engines.vllm.KVPathMiddleware --worker-extension-cls=hanging.Worker"
DRAINED = f"--shutdown-timeout={TIMEOUT_S}"
IN_ENGINE_CORE = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # or vLLM's CPU build turns the uni executor into mp


class Collector(BaseHTTPRequestHandler):
    """Keeps what OTLP posts. Protobuf has ids and names as plain bytes."""

    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


@contextmanager
def collecting():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def setup_in(folder, **variables):
    variables |= {"PYTHONPATH": PLUGIN_PATH, "HANG_FILE": str(folder / "hang"), "KVFERRY_KEY": ""}
    variables |= {"KVFERRY_KEY_FILE": str(folder / "keys"), "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
    return replace(CPU, environment=CPU.environment | variables | {"OTEL_BSP_SCHEDULE_DELAY": "200"})


def write_keys(folder, *keys):
    (folder / "draft").write_text("\n".join(keys))
    (folder / "draft").chmod(0o440)
    (folder / "draft").replace(folder / "keys")


def has_otlp():
    try:
        return bool(python_with("opentelemetry.exporter.otlp.proto.http, opentelemetry.sdk", "OpenTelemetry"))
    except pytest.skip.Exception:
        return False


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operations")
    write_keys(folder, secrets.token_hex(32))
    return SimpleNamespace(folder=folder, model=TinyModel(folder))


@pytest.fixture(scope="module")
def pair(site):
    """Prefill has two ranks, in MultiConnector. Decode has two engines, and two API servers."""
    with collecting() as collector:
        traced = f"--otlp-traces-endpoint=http://127.0.0.1:{collector.server_port}/v1/traces" if has_otlp() else ""
        flags = f"{OPERATED} {DRAINED} {traced}"
        servers = {
            "prefill": (
                several(ferry("kv_producer", timeout_s=TIMEOUT_S, slow_s=1)),
                f"{flags} --tensor-parallel-size=2",
                setup_in(site.folder, KVFERRY_NAME="prefill", VLLM_SERVER_DEV_MODE="1"),
            ),
            "decode": (
                ferry("kv_consumer", name="decode"),
                f"{flags} --data-parallel-size=2 --api-server-count=2",
                setup_in(site.folder),
            ),
        }
        with running(site.folder, site.model.path, **servers) as (prefill, decode):
            yield SimpleNamespace(prefill=prefill, decode=decode, collector=traced and collector, **vars(site))


def kv_path(server, peers=()):
    status, text = server.call(ROUTE, {"peers": list(peers)})
    assert status == 200, text
    return SimpleNamespace(**json.loads(text))


def samples(server, name, **labels):
    families = text_string_to_metric_families(server.call("/metrics")[1])
    found = [sample for family in families for sample in family.samples if sample.name == name]
    return [sample for sample in found if labels.items() <= sample.labels.items()]


def values(server, name, **labels):
    return [sample.value for sample in samples(server, name, **labels)]


def hand_off(pair, seed):
    prompt = random_prompt(seed)
    loads = pair.decode.metric("kvferry_transfers_total", outcome="done")
    pair.model.check(prompt, pair.decode.complete(prompt, pair.prefill.prefill(prompt)))
    wait_for(lambda: pair.decode.metric("kvferry_transfers_total", outcome="done") == loads + 1, 30, "the load's count")


@contextmanager
def headers(servers, **more):
    for server in servers:
        server.headers = dict(server.headers) | more
    try:
        yield
    finally:
        for server in servers:
            del server.headers


@contextmanager
def hung_request(site, server, prompt, params=None):
    """Yields the future answer once the route shows the engine stuck in the request's forward pass."""
    with ThreadPoolExecutor() as pool:
        (site.folder / "hang").touch()
        try:
            answer = pool.submit(server.complete, prompt, params)
            wait_for(lambda: kv_path(server).stalled_s > 3, 60, "the hang to show")
            assert server.call("/health")[0] == 200
            yield answer
        finally:
            (site.folder / "hang").unlink()


def wait_for_drain(server):
    def is_draining():
        with suppress(ConnectionError):  # from one of several API servers, which has no request and exits
            return server.call("/health")[0] == 503

    wait_for(is_draining, 30, "the drain to begin")


def test_a_fresh_server_has_its_addresses_and_its_metrics(pair):
    for server, peer in ((pair.prefill, pair.decode), (pair.decode, pair.prefill)):
        logged = re.findall(r"is at kvferry://([^/]+)/", server.log.read_text())
        assert len(logged) == 2
        wait_for(lambda s=server, known=logged: sorted(kv_path(s).addresses) == sorted(known), 30, "the addresses")
        assert kv_path(peer, logged).unreachable == {}
        wait_for(lambda s=server: values(s, "kvferry_offers") == [0, 0], 30, "the first snapshots")
        assert f"POST {ROUTE}" not in server.log.read_text()
        assert server.call("/metrics")[1].count("# HELP kvferry_offers Sends") == 1
    names = {
        (sample.labels["name"], sample.labels["engine"], sample.labels["rank"])
        for server in (pair.prefill, pair.decode)
        for sample in samples(server, "kvferry_offers")
    }
    assert names == {("prefill/0", "0", "0"), ("prefill/1", "0", "1"), ("decode", "0", "0"), ("decode/1", "1", "0")}


def test_the_metrics_follow_an_offer_on_an_idle_engine_and_the_log_says_that_it_was_slow(pair):
    prompt = random_prompt("metrics")
    params = pair.prefill.prefill(prompt, request_id="tardy")
    wait_for(lambda: min(values(pair.prefill, "kvferry_oldest_offer_seconds")) > 2, 30, "the offer to age")
    assert values(pair.prefill, "kvferry_offers") == [1, 1]
    pair.model.check(prompt, pair.decode.complete(prompt, params))
    wait_for(lambda: values(pair.prefill, "kvferry_offers") == [0, 0], 30, "the offer to end")
    assert values(pair.prefill, "kvferry_oldest_offer_seconds") == [0, 0]
    wait_for(lambda: sum(values(pair.decode, "kvferry_transfer_seconds_count")) == 1, 30, "the load to show")
    for _ in range(10):  # from either API server
        received = sum(values(pair.decode, "kvferry_bytes_total", kind="receive"))
        assert received == pair.decode.metric("kvferry_received_bytes_total") > 0
    slow = re.findall(r"WARNING \S+ \S+ \[reporting.py:\d+\] send .* slow .*cmpl-tardy-0", pair.prefill.log.read_text())
    assert len(slow) == 2
    assert not re.search(r"KV Transfer metrics: *$", pair.prefill.log.read_text(), re.MULTILINE)


def test_spans_join_the_requests_trace(pair):
    if not pair.collector:
        pytest.skip("needs opentelemetry-sdk and opentelemetry-exporter-otlp in vLLM's environment")
    trace, parent = secrets.token_bytes(16), secrets.token_bytes(8)
    with headers((pair.prefill, pair.decode), traceparent=f"00-{trace.hex()}-{parent.hex()}-01"):
        hand_off(pair, "trace")
    span = re.escape(trace) + rb".{10,14}" + re.escape(parent) + rb"\x2a.(llm_request|kvferry\.send|kvferry\.receive)"

    def names():
        return sorted(name.decode() for body in pair.collector.bodies for name in re.findall(span, body, re.DOTALL))

    wait_for(lambda: len(names()) >= 5, 60, "the spans")
    assert names() == ["kvferry.receive", "kvferry.send", "kvferry.send", "llm_request", "llm_request"]


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_a_hung_forward_pass_shows(pair, side):
    server, prompt = getattr(pair, side), random_prompt("hang")
    with hung_request(pair, server, prompt) as answer:
        assert not answer.done()
    pair.model.check(prompt, answer.result())
    wait_for(lambda: kv_path(server).stalled_s < 1, 30, "the hang to pass")


def test_the_addresses_follow_a_sleep(pair):
    def unreachable():
        addresses = kv_path(pair.prefill).addresses
        assert len(addresses) == 2
        return kv_path(pair.decode, addresses).unreachable

    for path in ("/sleep", "/collective_rpc"):
        assert pair.prefill.call(path, {"method": "let_go_of_cache"})[0] == 200
    assert len(unreachable()) == 2
    assert pair.prefill.call("/wake_up", {})[0] == 200
    wait_for(lambda: not unreachable(), 30, "the new addresses")
    hand_off(pair, "awake")


def test_the_key_changes_under_running_servers(pair):
    old, new = (pair.folder / "keys").read_text(), secrets.token_hex(32)
    prompt = random_prompt("old ticket")
    for keys in ((old, new), (new, old), (new,)):
        params = pair.prefill.prefill(prompt)
        write_keys(pair.folder, *keys)
        time.sleep(REREAD_AFTER_S + 0.1)
        pair.model.check(prompt, pair.decode.complete(prompt, params))
        pair.prefill.wait_for_every_block()
    hand_off(pair, "new key")
    assert kv_path(pair.decode, kv_path(pair.prefill).addresses).unreachable == {}

    params = pair.prefill.prefill(prompt)
    write_keys(pair.folder, old)
    time.sleep(REREAD_AFTER_S + 0.1)
    assert pair.decode.call("/v1/completions", completion(prompt, params))[0] == 500
    write_keys(pair.folder, new)
    time.sleep(REREAD_AFTER_S + 0.1)
    pair.model.check(prompt, pair.decode.complete(prompt, params))


def test_prefill_keeps_its_offers_after_sigterm_and_exits_once_they_are_taken(pair):
    prompts = [random_prompt(f"drain {n}") for n in range(2)]
    tickets = [pair.prefill.prefill(prompt) for prompt in prompts]
    os.kill(pair.prefill.process.pid, signal.SIGTERM)
    wait_for_drain(pair.prefill)
    status, text = pair.prefill.call("/v1/completions", completion(prompts[0]))
    assert (status, json.loads(text)["error"]["code"]) == (503, "draining")
    for num_left, prompt, params in zip((2, 1), prompts, tickets, strict=True):
        time.sleep(3)
        wait_for(lambda n=num_left: values(pair.prefill, "kvferry_offers") == [n, n], 30, "the offers that are left")
        assert kv_path(pair.prefill).stalled_s < 1
        pair.model.check(prompt, pair.decode.complete(prompt, params))
    assert pair.decode.metric("kvferry_recomputes_total") == 0
    wait_for(pair.prefill._exited, 60, "prefill to exit")
    assert not re.search("rejecting utility|force killing", pair.prefill.log.read_text())


def test_a_failed_load_is_logged_once_with_the_requests_id(pair):
    prompt = random_prompt("lost")
    tickets = TicketIssuer(Keys((pair.folder / "keys").read_text()), 60)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        params = tickets.issue("1", f"127.0.0.1:{refusing.getsockname()[1]}", len(prompt), prompt_tag(prompt))
        assert pair.decode.call("/v1/completions", completion(prompt, params, request_id="lost"))[0] == 500
    ours = re.findall(r"\[(?:reporting|worker|loads)\.py:\d+\].*cmpl-lost-0.*", pair.decode.log.read_text())
    assert len(ours) == 1, ours
    assert "refused" in ours[0]


@pytest.fixture(scope="module")
def signalled(pair):
    """A prefill with two offers and no middleware, whose whole process group has had SIGTERM, its worker too."""
    prompts = [random_prompt(f"group {n}") for n in range(2)]
    arguments = (ferry("kv_producer", timeout_s=TIMEOUT_S), f"{FLAGS} {DRAINED}", setup_in(pair.folder))
    with running(pair.folder, pair.model.path, signalled=arguments) as [prefill]:
        offers = [(prompt, prefill.prefill(prompt)) for prompt in prompts]
        wait_for(lambda: values(prefill, "kvferry_offers") == [2], 30, "the offers")
        prefill.signal(signal.SIGTERM)
        yield SimpleNamespace(prefill=prefill, offers=offers)


def test_a_worker_that_gets_sigterm_itself_keeps_its_offers(pair, signalled):
    time.sleep(10)  # longer than vLLM waits for a worker that it has told to stop
    prompt, params = signalled.offers[0]
    pair.model.check(prompt, pair.decode.complete(prompt, params))
    assert pair.decode.metric("kvferry_recomputes_total") == 0


def test_decode_loads_and_answers_after_sigterm(pair, signalled):
    (prompt, params), ahead = signalled.offers[1], random_prompt("ahead")
    with ThreadPoolExecutor() as pool, headers([pair.decode], **{"X-data-parallel-rank": "0"}):
        with hung_request(pair, pair.decode, ahead) as running_answer:
            queued_answer = pool.submit(pair.decode.complete, prompt, params, request_id="last")
            time.sleep(3)  # for an API server to take it
            os.kill(pair.decode.process.pid, signal.SIGTERM)
            wait_for_drain(pair.decode)
            assert not signalled.prefill._exited()
        pair.model.check(ahead, running_answer.result())
        pair.model.check(prompt, queued_answer.result())
    wait_for(lambda: pair.decode._exited() and signalled.prefill._exited(), 60, "both to exit")
    assert not re.search("failed.*cmpl-last|cmpl-last.* computes", pair.decode.log.read_text())


def test_a_server_with_no_connector_has_the_route_behind_its_api_key(site):
    arguments = (None, OPERATED, setup_in(site.folder, VLLM_API_KEY="secret", **IN_ENGINE_CORE))
    with running(site.folder, site.model.path, alone=arguments) as [server]:
        assert "(Worker" not in server.log.read_text()  # so this hang is one under the uni executor
        assert server.call(ROUTE, {"peers": []})[0] == 401
        with headers([server], Authorization="Bearer secret"):
            assert kv_path(server).addresses == []
            with hung_request(site, server, random_prompt("alone")) as answer:
                assert not answer.done()
            site.model.check(random_prompt("alone"), answer.result())
