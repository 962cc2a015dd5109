"""Real vLLM servers on loopback, for the tests and the benchmark."""

import http.client
import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

import kvferry

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM = os.environ.get("KVFERRY_VLLM") or shutil.which("vllm")
NO_VLLM = "needs vLLM: put `vllm` on PATH, or its path in KVFERRY_VLLM"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "UCX_MODULES": "^ib",
    "PYTHONPATH": str(Path(kvferry.__file__).parent.parent),
}


@dataclass(frozen=True)
class Setup:
    """How a server is started, whatever its model and connector. `dataclasses.replace` makes a variant."""

    flags: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    vllm: str | None = VLLM


CPU = Setup(
    "--enforce-eager --max-model-len=2304 --max-num-seqs=8 --gpu-memory-utilization=0.05"
    f" --kv-cache-memory-bytes={512 << 20}",
    {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"},
)


# Below the ports that the kernel gives to connections, one of which could take ours while a server starts.
_UNUSED_PORTS = random.SystemRandom().sample(range(10000, 32000), 2000)


def free_port():
    while True:
        port = _UNUSED_PORTS.pop()
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def ferry(role="kv_both", policy="fail", **extra):
    return {
        "kv_connector": "KVFerryConnector",
        "kv_connector_module_path": "kvferry.engines.vllm",
        "kv_role": role,
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": extra,
    }


def several(*connectors):
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": connectors},
    }


def each(function, items, threads=8):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def wait_for(condition, timeout_s, what):
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what}")
        time.sleep(0.2)


class Service:
    """An HTTP server in a process group of its own."""

    headers = MappingProxyType({"Content-Type": "application/json"})

    def __init__(self, command, port, log, environment=None):
        self.port, self.log = port, Path(log)
        side_channel = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        environment = os.environ | ENVIRONMENT | side_channel | (environment or {})
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        with self.log.open("w") as out:
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=out, stderr=out, process_group=0
            )

    def signal(self, number):
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def stop(self):
        """Asked first, since only a server that shuts down removes its shared-memory files."""
        self.signal(signal.SIGTERM)
        with suppress(TimeoutError):
            wait_for(self._exited, 15, "the server to stop")
        self.kill()

    def _exited(self):
        """Does not reap the process, so its group's id stays ours."""
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return self.process.returncode is not None or os.waitid(os.P_PID, self.process.pid, flags)

    def healthy(self):
        if self._exited():
            errors = "\n".join(re.findall(r".*Error: .*", self.log.read_text()))
            raise RuntimeError(f"the server exited. From {self.log}:\n{errors}")
        try:
            return self.call("/health")[0] == 200
        except OSError:
            return False

    def begin(self, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=400)
        data = None if body is None else json.dumps(body)
        connection.request("POST" if data else "GET", path, data, self.headers)
        return connection

    def call(self, path, body=None):
        connection = self.begin(path, body)
        try:
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def complete(self, prompt, params=None, **options):
        status, text = self.call("/v1/completions", completion(prompt, params, **options))
        if status != 200:
            raise RuntimeError(f"HTTP {status}: {text}")
        return json.loads(text)

    def metric(self, name, **labels):
        """The sum of the samples of `vllm:name` that have these labels."""
        samples = re.findall(rf"^vllm:{name}\{{(.*)\}} (\S+)$", self.call("/metrics")[1], re.MULTILINE)
        return sum(float(value) for found, value in samples if all(f'{k}="{v}"' in found for k, v in labels.items()))

    def external_hits(self):
        return self.metric("external_prefix_cache_hits_total")

    def wait_for_every_block(self, timeout_s=30):
        wait_for(lambda: self.metric("kv_cache_usage_perc") == 0, timeout_s, "every block to come back")


def completion(prompt, params=None, **options):
    body = {"model": "m", "prompt": prompt, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
    return body | options | ({"kv_transfer_params": params} if params else {})


class Server(Service):
    """One `vllm serve`. Its own flags override those of its setup. A connector of None serves alone."""

    def __init__(self, log, model, connector, flags="", setup=CPU):
        port = free_port()
        command = [setup.vllm, "serve", str(model), "--served-model-name=m", "--host=127.0.0.1", f"--port={port}"]
        if connector:
            command.append(f"--kv-transfer-config={json.dumps(connector)}")
        super().__init__([*command, *setup.flags.split(), *flags.split()], port, log, setup.environment)

    def prefill(self, prompt, **options):
        """The answer's kv_transfer_params, asked for as proxies for NixlConnector do."""
        params = {"do_remote_decode": True, "do_remote_prefill": False}
        return self.complete(prompt, params, max_tokens=1, **options)["kv_transfer_params"]


@contextmanager
def running(folder, model, **servers):
    """Start servers side by side. Each keyword names one, and gives its connector, its flags and maybe its setup.

    `model` is that of all, or a dict with one for each name.
    """
    with ExitStack() as stack:
        started = []
        for name, arguments in servers.items():
            own_model = model[name] if isinstance(model, dict) else model
            started.append(Server(Path(folder) / f"{name}.log", own_model, *arguments))
            stack.callback(started[-1].stop)
        wait_for(lambda: all([server.healthy() for server in started]), 600, "the servers to start")  # noqa: C419
        yield started
