"""What this machine offers for moving caches, and whether each backend really moves bytes on it."""

import os
import platform
import resource
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from kvferry.backends.nixl.agent import PACKAGES
from kvferry.backends.registry import names
from kvferry.backends.ucx.environment import rdma_devices
from kvferry.config import TransceiverConfig
from kvferry.errors import BackendError, KVFerryError
from kvferry.tools.bench.cases import LLAMA
from kvferry.tools.synthetic.memory import free_host_bytes
from kvferry.tools.synthetic.pool import Request
from kvferry.tools.synthetic.rank_host import Instance, RankHost, require_done
from kvferry.tools.synthetic.sharding import ShardingSpec
from kvferry.tools.synthetic.worker import Worker

FORMAT = 1
_LIBRARIES = "kvferry numpy torch cuda-bindings nixl-cu12 nixl-cu13 ucxx-cu12 ucxx-cu13 ucxx libucx-cu12 libucx-cu13"
_NEEDS = {"nixl": PACKAGES, "ucx": ("ucxx",)}
_REQUEST = Request(128)  # 16 MiB
_TIMEOUT_S, _PATIENCE_S = 20.0, 60.0


@dataclass(frozen=True)
class Trial:
    backend: str
    memory: Literal["host", "gpu"]
    status: Literal["ok", "absent", "failed"]
    detail: str
    """The transport, or the reason."""
    bytes_verified: int = 0


def libraries() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _LIBRARIES.split():
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found


def gpus() -> dict[str, str]:
    """`cuda:N` for each, or else `none` with the reason."""
    try:
        from kvferry.native.cuda.driver import call, cu

        call(cu.cuInit, 0)
        devices = [call(cu.cuDeviceGet, ordinal) for ordinal in range(call(cu.cuDeviceGetCount))]
    except BackendError as error:
        return {"none": str(error)}
    except RuntimeError:
        return {"none": "there is no CUDA driver"}
    major, minor = divmod(call(cu.cuDriverGetVersion) // 10, 100)
    found = {"driver": f"CUDA {major}.{minor}"}
    for ordinal, device in enumerate(devices):
        name = call(cu.cuDeviceGetName, 128, device).partition(b"\0")[0].decode()
        peers = [n for n, other in enumerate(devices) if n != ordinal and call(cu.cuDeviceCanAccessPeer, device, other)]
        access = ", ".join(f"cuda:{n}" for n in peers) or "no other GPU"
        found[f"cuda:{ordinal}"] = f"{name}, {_size(call(cu.cuDeviceTotalMem, device))}, peer access to {access}"
    return found


def rdma() -> dict[str, str]:
    ports = {
        f"{device.name}:{port.name}": ", ".join(_text(port / name) for name in ("link_layer", "state", "rate"))
        for device in rdma_devices()
        for port in sorted(device.glob("ports/*"))
    }
    return ports or {"none": "between machines, every backend would use TCP"}


def limits() -> dict[str, str]:
    locked, files = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE))
    shared = _size(shutil.disk_usage("/dev/shm").free) if os.path.isdir("/dev/shm") else "absent"
    return {
        "free memory": f"{_size(free_host_bytes())} (bounds kvferry.allocate and the rings)",
        "/dev/shm": f"{shared} (only UCX uses it)",
        "locked memory": f"{'unlimited' if locked < 0 else _size(locked)} (RDMA locks the rings; ulimit -l)",
        "open files": f"{files} (ulimit -n)",
        "ptrace scope": f"{_text(Path('/proc/sys/kernel/yama/ptrace_scope'))} (above 1, UCX cannot use cma)",
    }


def trials(gpu_count: int) -> Iterator[Trial]:
    """Each between two new processes. GPU trials go from the first GPU to the last."""
    on_host = [Trial(name, "host", "absent", "") for name in names() if name != "cuda_ipc"]
    on_gpu = [Trial(name, "gpu", "absent", "") for name in (names() if gpu_count else ["cuda_ipc"])]
    for trial in on_host + on_gpu:
        if reason := _absence(trial, gpu_count):
            yield replace(trial, detail=reason)
            continue
        devices = ("cpu", "cpu") if trial.memory == "host" else ("cuda:0", f"cuda:{gpu_count - 1}")
        try:
            with Worker("sender", timeout_s=_PATIENCE_S) as one, Worker("receiver", timeout_s=_PATIENCE_S) as other:
                trial = _move(trial, devices, one, other)
            if codes := [
                worker.process.returncode for worker in (one, other) if worker.process and worker.process.returncode
            ]:
                raise KVFerryError(f"the bytes arrived, but a process exited with status {codes[0]}")
        except KVFerryError as error:
            trial = replace(trial, status="failed", detail=str(error))
        yield trial


def _absence(trial: Trial, gpu_count: int) -> str | None:
    if trial.memory == "gpu" and not gpu_count:
        return "there is no GPU"
    if trial.backend in _NEEDS and not any(map(find_spec, _NEEDS[trial.backend])):
        return f"pip install 'kvferry[{trial.backend}]'"
    return "the trial needs torch: pip install torch" if trial.memory == "gpu" and not find_spec("torch") else None


def _move(trial: Trial, devices: tuple[str, str], sender: Worker, receiver: Worker) -> Trial:
    config = TransceiverConfig(backend=trial.backend, timeout_s=_TIMEOUT_S)
    sending = Instance(LLAMA, ShardingSpec(), _REQUEST.tokens, devices[0], config)
    opened = receiver.start(RankHost.open, replace(sending, device=devices[1], salt=1), [0])
    source = sender.call(RankHost.open, sending, [0])
    opened()
    sender.call(RankHost.fill, _REQUEST)
    sender.call(RankHost.send, "doctor", _REQUEST)
    _, (outcome,) = receiver.call(RankHost.timed_receive, "doctor", source, _REQUEST)
    require_done([outcome])
    require_done(sender.call(RankHost.finish, "doctor")[1])
    if faults := receiver.call(RankHost.faults, _REQUEST):
        raise KVFerryError(f"wrong bytes arrived: {faults[0]}")
    return replace(trial, status="ok", detail=outcome.transport or "", bytes_verified=outcome.nbytes)


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return "not set"


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"
