"""The few array operations that differ between host memory (numpy) and a GPU (torch)."""

import mmap
import re
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kvferry as kf
from kvferry.errors import UsageError
from kvferry.native.cuda.packages import install_command
from kvferry.native.gpus import num_gpus

Array = Any
"""A numpy array or a torch tensor."""

NOWHERE = "nowhere"
"""A device whose pools have addresses and take no memory, for planning alone."""
_INTEGERS = {1: "uint8", 2: "int16", 4: "int32"}
_MAP_NORESERVE = 0x4000
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_device(device: str) -> str:
    """The device's name in lower case. Whether it exists shows when a rank opens it."""
    if not re.fullmatch(r"cpu|cuda(:\d{1,3})?", device.lower()):
        raise UsageError(f"the device must be cpu, cuda or cuda:N, but is {device!r}")
    return device.lower()


def num_torch_gpus() -> int:
    """The GPUs that torch can use. Without a driver, torch is not even imported."""
    if num_gpus() == 0 or find_spec("torch") is None:
        return 0
    import torch

    return int(torch.cuda.device_count())


def free_host_bytes() -> int:
    """What the machine has available, or the container's limit if that is less."""
    free = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else ""
    return min(free, int(limit)) if limit.isdecimal() else free


class HostMemory:
    def __init__(self, device: str) -> None:
        self.device = self.name = device

    def zeros(self, nbytes: int) -> Array:
        if self.device != NOWHERE:
            free = free_host_bytes()
            if nbytes > free:
                raise UsageError(f"a pool of {nbytes / 2**30:.1f} GiB does not fit in {free / 2**30:.1f} GiB of memory")
            return kf.allocate(nbytes)
        try:
            return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)
        except (OSError, OverflowError):
            raise UsageError(f"there are no addresses left for a pool of {nbytes / 2**30:.1f} GiB") from None

    def view(self, storage: Array, offset: int, shape: Sequence[int], strides: Sequence[int], item: int) -> Array:
        """Integers of `item` bytes. The offset and the strides count bytes."""
        return np.ndarray(shape, _INTEGERS[item], storage, offset, strides)

    def put(self, array: NDArray[Any]) -> Array:
        return array

    def get(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def synchronize(self) -> None:
        """Host work is never queued."""


class CudaMemory:
    def __init__(self, device: str) -> None:
        try:
            import torch
        except ImportError:
            raise UsageError(f"device {device} needs torch: install it, then {install_command('cuda')}") from None
        count = torch.cuda.device_count()
        if (torch.device(device).index or 0) >= count:
            raise UsageError(f"there is no device {device}: torch {torch.__version__} sees {count} GPUs")
        self.device, self._torch = device, torch
        self.name = str(torch.cuda.get_device_name(device))

    def zeros(self, nbytes: int) -> Array:
        try:
            return self._torch.zeros(nbytes, dtype=self._torch.uint8, device=self.device)
        except self._torch.OutOfMemoryError:
            raise UsageError(f"{self.device} has no room for a pool of {nbytes / 2**30:.1f} GiB") from None

    def view(self, storage: Array, offset: int, shape: Sequence[int], strides: Sequence[int], item: int) -> Array:
        items = storage.view(getattr(self._torch, _INTEGERS[item]))
        return items.as_strided(tuple(shape), tuple(stride // item for stride in strides), offset // item)

    def put(self, array: NDArray[Any]) -> Array:
        return self._torch.tensor(array, device=self.device)

    def get(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.cpu())

    def synchronize(self) -> None:
        self._torch.cuda.synchronize(self.device)


@cache
def memory_on(device: str) -> HostMemory | CudaMemory:
    return CudaMemory(device) if device.startswith("cuda") else HostMemory(device)
