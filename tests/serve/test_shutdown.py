"""A real service's processes: a hung forward pass, fixed KV ports, and SIGTERM."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from tests.engines.vllm.servers import free_port
from tests.serve.service import eventually, fetch, serve, write

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("service")


@pytest.fixture(scope="module")
def kv_port():
    """The first of three in a row."""
    while True:
        first = free_port()
        with suppress(OSError), socket.create_server(("127.0.0.1", first + 1)):
            socket.create_server(("127.0.0.1", first + 2)).close()
            return first


@pytest.fixture(scope="module")
def service(llama, folder, kv_port):
    path = write(folder, {"context_servers": {"num_instances": 2}, "generation_servers": {}})
    paths = [str(Path(__file__).parent / "plugins/hang"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": ":".join(paths), "KVFERRY_TEST_HANG": str(folder / "hang")}
    flags = ["--model", llama.folder, "--kv-port", str(kv_port), "--step-timeout", "3"]
    with (folder / "log").open("w") as log, serve("-c", path, *flags, env=environment, stderr=log) as service:
        yield service


def complete_across_sigterm(service, send_signal):
    """Decode's rank is stopped meanwhile, so that the request is in flight when the signal comes."""
    rank = service.first_rank_pid("generation")
    with ThreadPoolExecutor(1) as pool:
        os.kill(rank, signal.SIGSTOP)
        try:
            answer = pool.submit(service.complete, "Drain", 6)
            eventually(lambda: service.workers("generation")[0]["requests"])
            url = send_signal(service)
            eventually(lambda: "draining" in fetch(f"{url}/health")[1])
        finally:
            os.kill(rank, signal.SIGCONT)
        return answer.result()


def test_the_kv_ports_count_up_from_the_fixed_one(service, kv_port):
    reports = [fetch(f"http://{worker['url']}/v1/kv_path", {})[1] for worker in service.workers()]
    for port, report in enumerate(reports, kv_port):
        assert f'"addresses":["127.0.0.1:{port}"]' in report
        socket.create_connection(("127.0.0.1", port)).close()


def test_a_hung_worker_loses_its_request_to_another_and_is_started_again(service, folder, llama):
    before = {worker["pid"] for worker in service.workers()}
    (folder / "hang").touch()
    assert service.complete("Hung", 6) == llama.text("Hung", 6)
    eventually(lambda: len({worker["pid"] for worker in service.workers() if worker["healthy"]} - before) == 1, 200)
    assert "has been in one step for" in (folder / "log").read_text()


def test_sigterm_lets_a_worker_finish_its_request(service, folder, llama):
    def signal_prefill(service):
        (worker,) = (worker for worker in service.workers("context") if worker["requests"])
        os.kill(worker["pid"], signal.SIGTERM)
        return f"http://{worker['url']}"

    retries = service.get("/metrics").partition("\nkvferry_serve_retries_total")[2].split()[0]
    assert complete_across_sigterm(service, signal_prefill) == llama.text("Drain", 6)
    assert f"kvferry_serve_retries_total {retries}\n" in service.get("/metrics")
    eventually(lambda: "ended with status 0" in (folder / "log").read_text())


def test_sigterm_lets_the_front_end_finish_its_request(service, folder, llama):
    """The last test of this module."""

    def signal_front_end(service):
        service.process.terminate()
        return service.url

    assert complete_across_sigterm(service, signal_front_end) == llama.text("Drain", 6)
    assert service.process.wait(30) == 0
    log = (folder / "log").read_text()
    assert log.count("POST /v1/completions 200") == 3
    assert "Traceback" not in log
