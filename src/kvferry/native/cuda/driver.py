"""The CUDA driver, with errors raised."""

import ctypes
import logging
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from kvferry.errors import BackendError
from kvferry.native.capture import RELAXED, exchange_capture_mode
from kvferry.native.cuda.packages import install_command

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise BackendError(f"GPU memory needs the CUDA bindings: {install_command('cuda')}") from error

__all__ = ["Device", "call", "cu", "device"]

log = logging.getLogger("kvferry")


def call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """The function's result without its status."""
    status, *results = function(*arguments)
    if status:
        raise BackendError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


class Device:
    """A GPU. `with device:` gives this thread its primary context, the one that frameworks use.

    Calls inside it neither break another thread's graph capture nor fail because of it.
    """

    def __init__(self, ordinal: int) -> None:
        call(cu.cuInit, 0)
        self.ordinal, self.handle = ordinal, call(cu.cuDeviceGet, ordinal)
        self._context = call(cu.cuDevicePrimaryCtxRetain, self.handle)
        self.uuid = uuid(ordinal)
        self._thread = threading.local()

    def attribute(self, name: str) -> int:
        return int(
            call(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self.handle)
        )

    def release(self, function: Callable[..., tuple[Any, ...]], *arguments: object) -> None:
        """Free something. A failure is logged, so that the rest of a clean-up still runs."""
        try:
            with self:
                call(function, *arguments)
        except BackendError as error:
            log.warning("cleaning up on cuda:%d: %s", self.ordinal, error)

    def __enter__(self) -> None:
        call(cu.cuCtxPushCurrent, self._context)
        vars(self._thread).setdefault("capture_modes", []).append(exchange_capture_mode(RELAXED))

    def __exit__(self, *_: object) -> None:
        exchange_capture_mode(self._thread.capture_modes.pop())
        cu.cuCtxPopCurrent()


def uuid(ordinal: int) -> str:
    """Names a GPU in every process, whatever CUDA_VISIBLE_DEVICES says."""
    found = call(cu.cuDeviceGetUuid, call(cu.cuDeviceGet, ordinal))
    return ctypes.string_at(found.getPtr(), 16).hex()


@cache
def device(ordinal: int) -> Device:
    return Device(ordinal)
