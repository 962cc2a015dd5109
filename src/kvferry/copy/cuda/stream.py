"""Finds out when the work now queued on a CUDA stream has finished."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from kvferry.copy.cuda.driver import call, cu, device, finished
from kvferry.errors import UsageError


def fence(stream: Any, ordinal: int) -> Callable[[], bool] | None:
    """None if the stream is idle. `stream=None` is the caller's current one."""
    handle, gpu = _handle(stream, ordinal), device(ordinal)
    with gpu:
        if finished(cu.cuStreamQuery, handle):
            return None
        event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)

        def passed() -> bool:
            return finished(cu.cuEventQuery, event)

        weakref.finalize(passed, gpu.release, cu.cuEventDestroy, event).atexit = False
        call(cu.cuEventRecord, event, handle)
    return passed


def _handle(stream: Any, ordinal: int) -> int:
    if stream is None:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # the same, without making an object
            return int(quick(ordinal) if quick else torch.cuda.current_stream(ordinal).cuda_stream)
        cupy = sys.modules.get("cupy")
        return int(cupy.cuda.get_current_stream(ordinal).ptr) if cupy else 0
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(handle := getattr(stream, "ptr", stream), "__int__"):
        return int(handle)
    raise UsageError(f"stream must be a CUDA stream, its handle, or an event with query(), not {stream!r}")
