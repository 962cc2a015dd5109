"""An operator's day, under steady load: real vLLM workers and a front end, each in a network namespace of its own."""

import itertools
import json
import os
import secrets
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
import transformers

from kvferry import TransceiverConfig
from kvferry.cli.commands.generate import DEFAULT_MODEL
from tests.engines.transformers import tiny
from tests.engines.vllm.network import make_nodes
from tests.engines.vllm.servers import CPU, ENVIRONMENT, NO_VLLM, VLLM
from tests.serve.prometheus import needs_prometheus, scraping
from tests.serve.prompts import varied_prompts
from tests.serve.service import COMMAND, eventually, fetch, metric, running, serve, write
from tests.serve.test_vllm import CONFIG, EAGER, ENGINE

pytestmark = [pytest.mark.vllm, pytest.mark.skipif(not VLLM, reason=NO_VLLM), pytest.mark.timeout(1800)]

KEY = "a test key"
KV_PORT = 5600
DRAIN_TIMEOUT_S = 120
NUM_TOKENS = 12
ROLES = ("context", "context", "generation", "generation")


class Worker:
    """`kvferry serve --role` on a node, with a key file of its own."""

    def __init__(self, fleet, role, node, port):
        self.role, self.node, self.url = role, node, f"{node.address}:{port}"
        self.key_file = fleet.folder / f"keys-{node.address}"
        self.log = fleet.folder / f"{role}-{self.url}.log"
        flags = ["--role", role, "--host", node.address, "--port", str(port), "--kv-port", str(KV_PORT)]
        command = [*COMMAND, "-c", fleet.config, *flags, "--drain-timeout", str(DRAIN_TIMEOUT_S), *ENGINE]
        own = {"KVFERRY_KEY_FILE": str(self.key_file), "KVFERRY_NAME": f"{role}-{node.address}"}
        environment = fleet.environment | node.environment | own
        with node.entered(), self.log.open("a") as log:
            self.process = fleet.stack.enter_context(running(command, env=environment, stdout=log, stderr=log))

    def metric(self, name):
        page = fetch(f"http://{self.url}/metrics")[1]
        assert name.partition("{")[0] in page
        return metric(page, name)

    def holds_blocks(self):
        return self.metric("kvferry_offers") or self.metric("vllm:kv_cache_usage_perc")

    def terminate(self):
        """A worker that held a block for nobody would wait for its offer's timeout."""
        self.process.terminate()
        assert self.process.wait(45) == 0

    def firewall(self, rules):
        subprocess.run(["ip", "netns", "exec", self.node.namespace, "nft", rules], check=True)


class Fleet:
    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder
        self.front, *nodes = make_nodes(stack, 1 + len(ROLES))
        stack.enter_context(self.front.entered())
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("KVFERRY_KEY")}
        path = {"PATH": f"{Path(VLLM).parent}:{os.environ['PATH']}", "KVFERRY_API_KEY": KEY}
        self.environment = inherited | ENVIRONMENT | CPU.environment | path
        urls = [f"{node.address}:8001" for node in nodes]
        sides = {"context_servers": {"urls": urls[:2]}, "generation_servers": {"urls": urls[2:]}}
        no_reuse = {"kv_cache_config": {"enable_block_reuse": False}}  # so that every request moves its cache
        self.config = write(folder, CONFIG | EAGER | no_reuse | sides)
        self.keys = [secrets.token_hex(32)]
        for node in nodes:
            self.write_keys(folder / f"keys-{node.address}", self.keys)
        self.workers = [Worker(self, role, node, 8001) for role, node in zip(ROLES, nodes, strict=True)]
        log = stack.enter_context((folder / "front.log").open("w"))
        attach = ["-c", self.config, "--attach"]
        self.service = stack.enter_context(serve(*attach, key=KEY, start_s=900, env=self.environment, stderr=log))
        self.wait_for(*self.workers)

    @staticmethod
    def write_keys(path, keys):
        draft = path.with_suffix(".new")
        draft.write_text("".join(f"{key}\n" for key in keys))
        draft.chmod(0o440)
        draft.replace(path)

    def wait_for(self, *workers, seconds=600):
        """Until these are in the rotation, and no others. Returns how long that took."""
        began, urls = time.monotonic(), {worker.url for worker in workers}
        eventually(lambda: {worker["url"] for worker in self.service.workers() if worker["healthy"]} == urls, seconds)
        return time.monotonic() - began


class Load:
    """Clients that ask without a pause, streamed and not, and hold every answer against transformers' own."""

    free_within_s = 10

    def __init__(self, fleet, expected):
        self.outcomes, self._fleet, self._expected, self._stop = Counter(), fleet, expected, threading.Event()
        self._threads = [threading.Thread(target=self._ask, args=(stream,)) for stream in (False, True, True)]
        for thread in self._threads:
            thread.start()

    def _ask(self, stream):
        for prompt, expected in itertools.cycle(self._expected.items()):
            if self._stop.is_set():
                return
            body = {"prompt": prompt, "max_tokens": NUM_TOKENS, "temperature": 0, "stream": stream}
            try:
                _, text = fetch(f"{self._fleet.service.url}/v1/completions", body, KEY)
                events = [line.removeprefix("data: ") for line in text.splitlines() if "{" in line]
                answer = "".join(json.loads(event)["choices"][0]["text"] for event in events)
                self.outcomes["right" if answer == expected else f"wrong: {text}"] += 1
            except KeyError:
                self.outcomes[f"failed: {text}"] += 1
            except OSError as error:
                self.outcomes[f"failed: {error}"] += 1

    def go_on(self, num_requests=8):
        goal = self.outcomes.total() + num_requests
        eventually(lambda: self.outcomes.total() >= goal, 300)

    def stop(self):
        self._stop.set()
        for thread in self._threads:
            thread.join()


@pytest.fixture(scope="module")
def expected():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype="float32")
    answers = {prompt: tiny.greedy(model, tokenizer.encode(prompt), NUM_TOKENS) for prompt in varied_prompts(5)}
    return {prompt: tokenizer.decode(ids, skip_special_tokens=True) for prompt, ids in answers.items()}


@pytest.fixture(scope="module")
def fleet(expected, tmp_path_factory):
    with ExitStack() as stack:
        yield Fleet(stack, tmp_path_factory.mktemp("fleet"))


@pytest.fixture
def load(fleet, expected):
    load = Load(fleet, expected)
    try:
        load.go_on()
        yield load
        load.go_on()
    finally:
        load.stop()
    print(dict(load.outcomes))
    assert set(load.outcomes) == {"right"}
    eventually(lambda: not any(worker.holds_blocks() for worker in fleet.workers), load.free_within_s)
    assert all(worker.metric("kvferry_bytes_total") for worker in fleet.workers)


def test_every_worker_is_replaced(fleet, load):
    """One of each role gets just SIGTERM and comes back where it was. The other is removed, and its successor added."""
    for number, old in enumerate(list(fleet.workers)):
        is_announced = number % 2
        if is_announced:
            assert fetch(f"{fleet.service.url}/workers/{old.url}", key=KEY, method="DELETE")[0] == 200
        old.terminate()
        new = fleet.workers[number] = Worker(fleet, old.role, old.node, 8001 + is_announced)
        if is_announced:
            assert fetch(f"{fleet.service.url}/workers", {"role": new.role, "url": new.url}, KEY)[0] == 201
        fleet.wait_for(*fleet.workers)
        load.go_on()


def test_the_key_is_rotated_with_no_restart(fleet, load):
    old, new = fleet.keys[0], secrets.token_hex(32)
    for keys in ([old, new], [new, old], [new]):
        for worker in fleet.workers:
            fleet.write_keys(worker.key_file, keys)
            load.go_on(3)
        time.sleep(1)  # for the last worker to read its file again
    fleet.keys = [new]
    doctor = [*COMMAND[:-1], "doctor", "--peer", f"{fleet.workers[0].node.address}:{KV_PORT}"]
    statuses = [subprocess.run(doctor, env=fleet.environment | {"KVFERRY_KEY": key}).returncode for key in (old, new)]
    assert statuses == [1, 0]


@pytest.mark.parametrize(("number", "hook"), [(0, "input"), (2, "output")], ids=["context", "generation"])
def test_a_worker_whose_kv_port_is_dropped_leaves_the_rotation_and_returns(fleet, load, number, hook):
    worker = fleet.workers[number]
    load.free_within_s += TransceiverConfig.timeout_s  # for offers that no decode could reach
    worker.firewall(
        f"table inet wall {{ chain c {{ type filter hook {hook} priority 0; tcp dport {KV_PORT} drop; }}; }}"
    )
    try:
        left_s = fleet.wait_for(*(other for other in fleet.workers if other is not worker), seconds=30)
        assert fetch(f"http://{worker.url}/health")[0] == 200
        load.go_on(12)
    finally:
        worker.firewall("flush ruleset")
    print(f"it left after {left_s:.1f} s, and was back after {fleet.wait_for(*fleet.workers, seconds=30):.1f} s")


@needs_prometheus
def test_the_dashboard_and_the_alerts_find_their_data_in_vllms_metrics(fleet, load, tmp_path):
    with scraping(tmp_path, fleet.service) as prometheus:
        eventually(lambda: len(prometheus.unanswered()) == 1, 60)
        assert prometheus.unanswered()[0].startswith("sum by (error)")  # nothing fails meanwhile
        assert not prometheus.alerts()
