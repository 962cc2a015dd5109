"""What this machine offers for moving caches, and whether each backend really moves bytes on it."""

import os
import platform
import resource
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from kvferry.backends.nixl.agent import PACKAGES
from kvferry.backends.registry import names
from kvferry.backends.ucx.environment import rdma_devices
from kvferry.config import TransceiverConfig
from kvferry.errors import BackendError, KVFerryError
from kvferry.native.cuda.packages import install_command, mismatches
from kvferry.native.gpus import driver_version, num_gpus
from kvferry.tools.bench.cases import SAME
from kvferry.tools.bench.pair import MIB, ProcessPair, Settings
from kvferry.tools.synthetic.memory import free_host_bytes

_LIBRARIES = (
    "kvferry numpy torch cuda-bindings nvidia-cuda-nvrtc nvidia-cuda-nvrtc-cu12 "
    "nixl-cu12 nixl-cu13 ucxx-cu12 ucxx-cu13 ucxx libucx-cu12 libucx-cu13"
)
_MODULES = {"nixl": PACKAGES, "ucx": ("ucxx",)}
_TRANSFER_TIMEOUT_S = 20.0
_PROCESS_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class BackendCheck:
    backend: str
    memory: Literal["host", "gpu"]
    status: Literal["ok", "absent", "failed"]
    detail: str
    """The transport if the status is `ok`, and otherwise the reason."""
    bytes_verified: int = 0


def libraries() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _LIBRARIES.split():
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def gpus() -> dict[str, str]:
    """The driver's version, an entry for each package that does not suit it, and `cuda:N` for each GPU.

    Where no GPU can be listed, an entry `none` has the reason.
    """
    driver = driver_version()
    if not driver:
        return {"none": "there is no CUDA driver"}
    found = {"driver": f"CUDA {driver[0]}.{driver[1]}"} | mismatches()
    try:
        return found | _devices()
    except (BackendError, RuntimeError) as error:
        return found | {"none": str(error)}


def _devices() -> dict[str, str]:
    from kvferry.native.cuda.driver import call, cu

    call(cu.cuInit, 0)
    devices = [call(cu.cuDeviceGet, ordinal) for ordinal in range(num_gpus())]
    found = {}
    for ordinal, device in enumerate(devices):
        name = call(cu.cuDeviceGetName, 128, device).partition(b"\0")[0].decode()
        peers = [n for n, other in enumerate(devices) if n != ordinal and call(cu.cuDeviceCanAccessPeer, device, other)]
        access = ", ".join(f"cuda:{n}" for n in peers) or "no other GPU"
        found[f"cuda:{ordinal}"] = f"{name}, {_format_size(call(cu.cuDeviceTotalMem, device))}, peer access to {access}"
    return found


def rdma() -> dict[str, str]:
    ports = {
        f"{device.name}:{port.name}": ", ".join(_read_value(port / name) for name in ("link_layer", "state", "rate"))
        for device in rdma_devices()
        for port in sorted(device.glob("ports/*"))
    }
    return ports or {"none": "between machines, every backend would use TCP"}


def limits() -> dict[str, str]:
    locked, files = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE))
    shared = _format_size(shutil.disk_usage("/dev/shm").free) if os.path.isdir("/dev/shm") else "absent"
    return {
        "free memory": f"{_format_size(free_host_bytes())} (bounds kvferry.allocate and the rings)",
        "/dev/shm": f"{shared} (only UCX uses it)",
        "locked memory": f"{'unlimited' if locked < 0 else _format_size(locked)} (RDMA locks the rings; ulimit -l)",
        "open files": f"{files} (ulimit -n)",
        "ptrace scope": f"{_read_value(Path('/proc/sys/kernel/yama/ptrace_scope'))} (above 1, UCX cannot use cma)",
    }


def check_backends() -> Iterator[BackendCheck]:
    """Moves a request between two new processes by each backend: in host memory, and from the first GPU to the last."""
    for backend in names():
        if backend != "cuda_ipc":
            yield _check(backend, "host", "cpu", "cpu")
    if num_gpus() == 0:
        yield BackendCheck("cuda_ipc", "gpu", "absent", "there is no GPU")
        return
    for backend in names():
        yield _check(backend, "gpu", "cuda:0", f"cuda:{num_gpus() - 1}")


def _check(backend: str, memory: Literal["host", "gpu"], sender_device: str, receiver_device: str) -> BackendCheck:
    if advice := _what_to_install(backend, on_gpu=memory == "gpu"):
        return BackendCheck(backend, memory, "absent", advice)
    config = TransceiverConfig(backend=backend, timeout_s=_TRANSFER_TIMEOUT_S)
    pair = ProcessPair(Settings(sender_device, config), _PROCESS_TIMEOUT_S)
    processes = [worker.process for worker in pair.workers]
    try:
        with closing(pair):
            pair.open(SAME, SAME.request(16 * MIB), receiver_device)
            pair.transfer()
            pair.verify()
        for process in processes:
            if process and process.returncode:
                raise KVFerryError(f"the bytes arrived, but a process exited with status {process.returncode}")
    except KVFerryError as error:
        return BackendCheck(backend, memory, "failed", str(error))
    return BackendCheck(backend, memory, "ok", pair.outcome.transport, pair.outcome.nbytes)


def _what_to_install(backend: str, on_gpu: bool) -> str | None:
    if backend in _MODULES and not any(map(find_spec, _MODULES[backend])):
        return install_command(backend)
    if on_gpu and "cuda-bindings" not in libraries():
        return install_command("cuda")
    if on_gpu and not find_spec("torch"):
        return "this check needs torch: pip install torch"
    return None


def _read_value(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return "not set"


def _format_size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"
