"""`kvferry serve` in a child process, and a little client for it."""

import contextlib
import json
import re
import select
import subprocess
import sys
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

COMMAND = [sys.executable, "-m", "kvferry", "serve"]
CONFIGS = Path(__file__).resolve().parents[3] / "shared/data/trtllm-configs"
needs_configs = pytest.mark.skipif(not CONFIGS.is_dir(), reason="needs ../shared/data/trtllm-configs")


def fetch(url, body=None, key=None, method=None):
    """The status and the text of the answer."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, data, headers, method=method), timeout=200) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def metric(text, name):
    """The sum of the samples whose name and labels start with `name`."""
    return sum(float(line.rpartition(" ")[2]) for line in text.splitlines() if line.startswith(name))


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not so after {seconds} s"
        time.sleep(0.05)


def write(folder, config):
    path = folder / "serve.yaml"
    path.write_text(yaml.safe_dump(config))
    return str(path)


@dataclass
class Service:
    process: subprocess.Popen | None
    url: str
    key: str | None

    def get(self, path):
        return fetch(self.url + path, key=self.key)[1]

    def complete(self, prompt, max_tokens, **fields):
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0} | fields
        status, text = fetch(f"{self.url}/v1/completions", body, self.key)
        assert status == 200, text
        return json.loads(text)["choices"][0]["text"]

    def workers(self, *roles):
        info = json.loads(self.get("/cluster_info"))
        return [worker for role in roles or ("context", "generation") for worker in info[f"{role}_servers"]]

    def first_rank_pid(self, role):
        """The process of the rank of that role's first worker, which has one rank."""
        pid = self.workers(role)[0]["pid"]
        return int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[-1])

    def worker_metric(self, name, *roles):
        pages = [fetch(f"http://{worker['url']}/metrics", key=self.key)[1] for worker in self.workers(*roles)]
        assert all(name.partition("{")[0] in page for page in pages)
        return sum(metric(page, name) for page in pages)

    def moved(self):
        return metric(self.get("/metrics"), "kvferry_serve_moved_bytes_total")

    def idle(self):
        gauges = ("kvferry_worker_blocks_held", "kvferry_worker_requests", "kvferry_in_flight")
        return not any(map(self.worker_metric, gauges))


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


@contextlib.contextmanager
def serve(*arguments, key=None, start_s=200, **options):
    command = [*COMMAND, "--port", "0", *(["--api-key", key] if key else []), *arguments]
    with running(command, stdout=subprocess.PIPE, **options) as process:
        assert select.select([process.stdout], [], [], start_s)[0], "the service did not start in time"
        line = process.stdout.readline()
        found = re.search(r"at (http://\S+)/v1", line)
        assert found, f"the service did not start: {line!r}"
        yield Service(process, found[1], key)
