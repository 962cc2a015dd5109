"""What an operator sees of one real pair: its ports, route, metrics, log and traces, and last of all its drain."""

import json
import os
import re
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvferry.engines.kv_path import ROUTE
from tests.engines.sglang.models import TOLERANCE, difference, tiny_model
from tests.engines.sglang.servers import (
    CPU,
    MARKS,
    SGLANG,
    Server,
    environment,
    generation,
    hand_over,
    loopback_only,
    started,
    wait_until_up,
)
from tests.engines.vllm.deployments import TIMEOUT_S, random_prompt
from tests.engines.vllm.servers import wait_for

pytestmark = MARKS

PROMPT = random_prompt("operations", 100)
PREFILL_PORT, DECODE_PORT = 5600, 5700  # free, since the network is the tests' own
SGLANG_LOOKS_EVERY_S = 5
NO_OTLP = "needs opentelemetry-sdk and opentelemetry-exporter-otlp beside SGLang, or in the folder KVFERRY_OTLP"


class Collector(ThreadingHTTPServer):
    """An OTLP receiver. SGLang's interpreter, which has the messages' classes, decodes what it keeps."""

    DECODE = """
import json, sys
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
spans = [
    {"name": span.name, "trace": span.trace_id.hex(), "id": span.span_id.hex(), "parent": span.parent_span_id.hex()}
    | {pair.key: pair.value.string_value for pair in span.attributes}
    for resource in ExportTraceServiceRequest.FromString(sys.stdin.buffer.read()).resource_spans
    for scope in resource.scope_spans
    for span in scope.spans
]
print(json.dumps(spans))
"""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    def __init__(self, path):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.bodies, self._path = [], path
        self.can_run = self._python("import opentelemetry.sdk, opentelemetry.exporter.otlp").returncode == 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def spans(self, trace):
        decoded = self._python(self.DECODE, b"".join(self.bodies))  # protobuf joins messages that follow each other
        return [span for span in json.loads(decoded.stdout) if span["trace"] == trace]

    def _python(self, code, stdin=b""):
        command = [Path(SGLANG).with_name("python"), "-c", code]
        return subprocess.run(command, input=stdin, capture_output=True, env=os.environ | {"PYTHONPATH": self._path})


class Pair:
    """Prefill has two ranks."""

    def __init__(self, stack, folder):
        self._folder, self._model = folder, tiny_model(folder, "llama")
        self._otlp = os.environ.get("KVFERRY_OTLP", "")
        self.collector = stack.enter_context(Collector(self._otlp))
        stack.callback(self.collector.shutdown)
        self.prefill = started(stack, self._server("prefill", "--tp-size=2", PREFILL_PORT))
        self.decode = started(stack, self._server("decode", "", DECODE_PORT))
        wait_until_up(self.prefill, self.decode)
        self.addresses = [f"127.0.0.1:{port}" for port in (self.prefill.bootstrap_port, PREFILL_PORT + 1)]
        self.expected = self.answer()

    def _server(self, role, flags, port):
        flags += " --skip-tokenizer-init --enable-metrics"
        variables = {"KVFERRY_NAME": role}
        if self.collector.can_run:
            flags += f" --enable-trace --otlp-traces-endpoint=http://127.0.0.1:{self.collector.server_port}/v1/traces"
            variables["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] = "http/protobuf"
            variables["PYTHONPATH"] = f"{environment(self._folder / role)['PYTHONPATH']}:{self._otlp}".rstrip(":")
        setup = replace(CPU, environment=CPU.environment | variables)
        return Server(self._folder / f"{role}.log", self._model, role, flags, setup, port=port, timeout_s=TIMEOUT_S)

    def answer(self, **fields):
        _, (status, text) = hand_over(self.prefill, self.decode, generation(PROMPT, **self.prefill.room() | fields))
        assert status == 200, text
        return json.loads(text)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with loopback_only(), ExitStack() as stack:
        yield Pair(stack, tmp_path_factory.mktemp("operations"))


def families(server):
    found = text_string_to_metric_families(server.call("/metrics")[1])
    return {family.name: family for family in found if family.name.startswith("kvferry_")}


def by_name(server, sample_name, **labels):
    """A sample's sum for each rank's name."""
    sums = {}
    for family in families(server).values():
        for sample in family.samples:
            if sample.name == sample_name and labels.items() <= sample.labels.items():
                sums[sample.labels["name"]] = sums.get(sample.labels["name"], 0) + sample.value
    return sums


def wait_for_offers(pair, count):
    expected = {"prefill/0": count, "prefill/1": count}
    wait_for(lambda: by_name(pair.prefill, "kvferry_offers") == expected, 30, f"{count} offers on each rank")


def test_decode_reaches_the_ports_that_prefill_reports(pair):
    assert json.loads(pair.prefill.call(ROUTE, {"peers": []})[1])["addresses"] == pair.addresses
    closed = f"127.0.0.1:{PREFILL_PORT}"
    report = json.loads(pair.decode.call(ROUTE, {"peers": [*pair.addresses, closed]})[1])
    assert (report["addresses"], list(report["unreachable"])) == ([f"127.0.0.1:{DECODE_PORT}"], [closed])
    socket.create_connection(("127.0.0.1", DECODE_PORT)).close()


def test_the_route_leaves_nothing_in_the_log(pair):
    for _ in range(3):
        assert pair.decode.call(ROUTE, {"peers": pair.addresses})[0] == 200
    pair.decode.call("/model_info")
    log = pair.decode.log.read_text()
    assert "/model_info" in log
    assert ROUTE not in log


def test_metrics_follow_an_offer_on_every_rank(pair):
    room = pair.prefill.room()
    with ThreadPoolExecutor() as pool:
        pool.submit(pair.prefill.generate, PROMPT, **room)
        wait_for_offers(pair, 1)
        wait_for(lambda: min(by_name(pair.prefill, "kvferry_oldest_offer_seconds").values()) > 2, 30, "it to age")
        pair.decode.generate(PROMPT, **room)
    wait_for_offers(pair, 0)
    sent = sum(by_name(pair.prefill, "kvferry_bytes_total").values())
    wait_for(lambda: by_name(pair.decode, "kvferry_peer_bytes_total") == {"decode": sent}, 30, "decode's bytes")
    assert by_name(pair.decode, "kvferry_peer_bytes_total", peer="prefill/1") == {"decode": sent / 2}
    found = families(pair.decode)
    types = [found[f"kvferry_{name}"].type for name in ("offers", "transfers", "transfer_seconds")]
    assert types == ["gauge", "counter", "histogram"]
    assert all(family.documentation for family in found.values())


def test_a_failure_is_logged_once_with_sglangs_id(pair):
    def lines(server):
        return re.findall(r".* failed: .*request_id 'the-bad-one'.*", server.log.read_text())

    fields = pair.prefill.room() | {"rid": "the-bad-one"}
    answers = hand_over(pair.prefill, pair.decode, generation(PROMPT, **fields), generation(PROMPT[::-1], **fields))
    assert [status for status, _ in answers] == [500, 500]
    wait_for(lambda: by_name(pair.decode, "kvferry_transfers_total", status="failed") == {"decode": 1}, 30, "a count")
    pair.answer()
    assert len(lines(pair.decode)) == 1
    assert sorted(re.search(r"on (prefill/\d)", line)[1] for line in lines(pair.prefill)) == ["prefill/0", "prefill/1"]


def test_spans_join_sglangs_trace(pair, monkeypatch):
    if not pair.collector.can_run:
        pytest.skip(NO_OTLP)
    trace = "0123456789abcdef" * 2
    for server in (pair.prefill, pair.decode):
        monkeypatch.setattr(server, "headers", server.headers | {"traceparent": f"00-{trace}-{'1' * 16}-01"})
    pair.answer(rid="traced")

    def children_and_parents():
        spans = pair.collector.spans(trace)
        names = {span["id"]: span["name"] for span in spans}
        own = [span for span in spans if span.get("kvferry.request_id") == "traced"]
        return sorted((span["name"], names.get(span["parent"], "")) for span in own)

    expected = [("kvferry.receive", "decode Req traced"), *[("kvferry.send", "prefill Req traced")] * 2]
    wait_for(lambda: children_and_parents() == expected, 60, "the spans")


def test_sigterm_waits_for_an_unclaimed_offer_and_for_a_receive(pair):
    """Each server has one half of a different request at the signal, and gets the other halves while it drains."""
    servers, rooms = (pair.prefill, pair.decode), (pair.prefill.room(), pair.prefill.room())
    with ThreadPoolExecutor() as pool:
        offered = pool.submit(pair.prefill.generate, PROMPT, **rooms[0])
        awaited = pool.submit(pair.decode.generate, PROMPT, **rooms[1])
        wait_for_offers(pair, 1)
        wait_for(lambda: by_name(pair.decode, "kvferry_in_flight") == {"decode": 1}, 30, "the receive")
        for server in servers:
            os.kill(server.process.pid, signal.SIGTERM)
        time.sleep(2 * SGLANG_LOOKS_EVERY_S + 1)
        assert [server.call("/health") for server in servers] == [(503, "")] * 2
        assert json.loads(pair.decode.call(ROUTE, {"peers": pair.addresses})[1])["unreachable"] == {}
        with closing(pair.prefill.begin("/generate", generation(PROMPT, **rooms[1]))) as late:
            answers = [pair.decode.generate(PROMPT, **rooms[0]), awaited.result()]
            assert late.getresponse().status == 200
        offered.result()
    assert max(difference(answer, pair.expected) for answer in answers) < TOLERANCE
    for server in servers:
        wait_for(server._exited, 60, "the server to exit")
        assert server._exited().si_status == 0
        assert "Schedulers still alive" not in server.log.read_text()
