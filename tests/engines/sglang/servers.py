"""Real SGLang servers and their router, for the tests and the benchmark."""

import ctypes
import fcntl
import json
import os
import shutil
import socket
import struct
import tomllib
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from kvferry.engines.rooms import new_room, request_fields
from tests.engines.vllm.network import CLONE_NEWNET, set_namespace
from tests.engines.vllm.servers import ENVIRONMENT, Service, each, free_port, wait_for

SGLANG = os.environ.get("KVFERRY_SGLANG") or shutil.which("sglang")
NO_SGLANG = "needs SGLang: put `sglang` on PATH, or its path in KVFERRY_SGLANG"
MARKS = [pytest.mark.sglang, pytest.mark.timeout(1500), pytest.mark.skipif(not SGLANG, reason=NO_SGLANG)]
_ADMIN_KEY = "of-the-tests"  # without one, SGLang takes no update of its weights
_PLUGINS = "sglang.srt.plugins"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


@dataclass(frozen=True)
class Setup:
    """How a server is started, whatever its model and role. `dataclasses.replace` makes a variant."""

    flags: str
    environment: dict[str, str] = field(default_factory=dict)
    plugins: tuple[Path, ...] = (Path(__file__).parent / "plugins/spoiler.py",)
    """Files with a `register` function."""


CPU = Setup(
    "--device=cpu --attention-backend=torch_native --dtype=float32 --max-total-tokens=4096 --context-length=2304"
    " --max-running-requests=8 --mem-fraction-static=0.9 --sleep-on-idle"
    " --disaggregation-decode-retraction-backup=cpu_tensor",
    {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0|0|0|0|0|0",  # else it allows one rank a NUMA node
        "TORCHDYNAMO_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
    },
)
GPU = Setup(
    "--attention-backend=triton --max-total-tokens=16384 --context-length=4096 --max-running-requests=8"
    " --mem-fraction-static=0.9 --sleep-on-idle --cuda-graph-max-bs-decode=4 --cuda-graph-backend-prefill=disabled"
    " --disaggregation-decode-retraction-backup=cpu_tensor"
)


@contextmanager
def loopback_only():
    """Moves this thread, with the sockets, threads and processes that it then makes, to a network of its own.

    SGLang tries out its ports on every interface, and its router asks the Hub for a tokenizer.
    """
    with open("/proc/thread-self/ns/net") as home:
        if ctypes.CDLL(None).unshare(CLONE_NEWNET):
            pytest.skip("needs root, for a network namespace")
        try:
            with socket.socket() as handle:
                fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            yield
        finally:
            set_namespace(home)


def environment(folder, setup=CPU):
    """That of a server, in which this checkout counts as installed, with the entry point of its pyproject.toml."""
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    points = project["entry-points"][_PLUGINS] | {path.stem: f"{path.stem}:register" for path in setup.plugins}
    site = Path(folder) / "site"
    info = site / "kvferry_tests-0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Name: kvferry-tests\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[{_PLUGINS}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()))
    for path in setup.plugins:
        shutil.copy(path, site)
    paths = {"PYTHONPATH": f"{ENVIRONMENT['PYTHONPATH']}:{site}"}
    paths["SGLANG_CACHE_DIR"] = os.environ.get("SGLANG_CACHE_DIR") or str(Path(folder) / "cache")
    return {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"} | paths | setup.environment


def generation(prompt, max_tokens=6, **fields):
    sampling = {"max_new_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    key = "text" if isinstance(prompt, str) else "input_ids"
    return {key: prompt, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 2} | fields


class Generator(Service):
    def generate(self, prompt, **options):
        status, text = self.call("/generate", generation(prompt, **options))
        if status != 200:
            raise RuntimeError(f"HTTP {status}: {text}")
        return json.loads(text)


class Server(Generator):
    """One `sglang serve`. `role` is "prefill", "decode" or None. Its own flags override those of its setup."""

    headers = Service.headers | {"Authorization": f"Bearer {_ADMIN_KEY}"}

    def __init__(self, log, model, role, flags="", setup=CPU, *, transfer="kvferry", like=None, **settings):
        """`transfer` is SGLang's backend, and `settings` are kvferry's. It takes over the ports of `like`."""
        port, self.bootstrap_port = (like.port, like.bootstrap_port) if like else (free_port(), free_port())
        command = [SGLANG, "serve", f"--model-path={model}", "--served-model-name=m", "--host=127.0.0.1"]
        command += [f"--port={port}", f"--nccl-port={free_port()}", *setup.flags.split(), *flags.split()]
        command.append(f"--admin-api-key={_ADMIN_KEY}")
        if role:
            command += [f"--disaggregation-mode={role}", f"--disaggregation-transfer-backend={transfer}"]
            command += [f"--disaggregation-bootstrap-port={self.bootstrap_port}"]
        self._can_flush = role != "decode" or "--pp-size" not in flags  # there, SGLang 1.0.1's stages deadlock over it
        own = {"KVFERRY_SGLANG_CONFIG": json.dumps(settings)}
        super().__init__(command, port, log, environment(Path(log).with_suffix(""), setup) | own)

    def room(self, number=None):
        """The fields by which a request meets this prefill server."""
        return request_fields("127.0.0.1", self.bootstrap_port, number or new_room())

    def load(self, name):
        """One of the schedulers' counts, summed over the DP groups."""
        return sum(load[name] for load in json.loads(self.call("/v1/loads")[1])["loads"])

    def wait_for_every_page(self, timeout_s=30):
        """SGLang flushes its cache only when no request is left in any queue, and stops if a page is then missing."""
        if self._can_flush:
            wait_for(lambda: self.call("/flush_cache")[0] == 200, timeout_s, "every request to end")
        counts = "num_waiting_reqs", "num_running_reqs", "num_used_tokens"
        wait_for(lambda: not any(map(self.load, counts)), timeout_s, "every page to come back")


class Router(Generator):
    def __init__(self, log, prefill, decode):
        port = free_port()
        command = [str(Path(SGLANG).with_name("python")), "-m", "sglang_router.launch_router", "--pd-disaggregation"]
        command += ["--prefill", f"http://127.0.0.1:{prefill.port}", str(prefill.bootstrap_port)]
        command += ["--decode", f"http://127.0.0.1:{decode.port}", "--host=127.0.0.1", f"--port={port}"]
        command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
        # On a busy machine its probes time out. A retry would hide a failure.
        super().__init__(
            [*command, "--disable-health-check", "--disable-retries", "--disable-circuit-breaker"], port, log
        )

    def healthy(self):
        return super().healthy() and self.call("/readiness")[0] == 200


def wait_until_up(*services):
    wait_for(lambda: all([service.healthy() for service in services]), 900, "the servers to start")  # noqa: C419


def started(stack, service):
    stack.callback(service.stop)
    return service


def hand_over(prefill, decode, body, decode_body=None):
    """Without a router: the status and the text of prefill's answer, and those of decode's."""
    return each(lambda call: call[0].call("/generate", call[1]), [(prefill, body), (decode, decode_body or body)])
