"""Allocating GPU memory, and letting a GPU reach host memory or another GPU's."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from kvferry.errors import BackendError
from kvferry.native.cuda import virtual
from kvferry.native.cuda.driver import Device, call, cu, uuid


def allocate(gpu: Device, nbytes: int) -> tuple[int, Callable[[], None]]:
    """The address of new memory, and the function that frees it. It has a fabric handle if the driver offers them."""
    if virtual.offers_fabric(gpu):
        with ExitStack() as undo:
            return virtual.allocate(gpu, nbytes, undo), undo.pop_all().close
    with gpu:
        address = int(call(cu.cuMemAlloc, nbytes))
    return address, partial(gpu.release, cu.cuMemFree, address)


def pin(gpu: Device, address: int, nbytes: int) -> Callable[[], None]:
    """Let kernels reach host memory by its own address, until the returned function is called."""
    with gpu:
        call(cu.cuMemHostRegister, address, nbytes, cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP)
        mapped = int(call(cu.cuMemHostGetDevicePointer, address, 0))
    unpin = partial(gpu.release, cu.cuMemHostUnregister, address)
    if mapped != address:
        unpin()
        raise BackendError("this GPU cannot address registered host memory by its host address")
    return unpin


def allocation(gpu: Device, address: int) -> tuple[int, int]:
    """(base, size) of the allocation that holds `address`. A caching allocator's tensor is a view into one."""
    with gpu:
        base, size = call(cu.cuMemGetAddressRange, address)
    return int(base), int(size)


def find(gpu_uuid: str) -> int | None:
    """The ordinal under which this process sees a GPU."""
    return next((ordinal for ordinal in range(call(cu.cuDeviceGetCount)) if uuid(ordinal) == gpu_uuid), None)


def can_access(gpu: Device, other: int) -> bool:
    return other == gpu.ordinal or bool(call(cu.cuDeviceCanAccessPeer, gpu.handle, call(cu.cuDeviceGet, other)))


def enable_access(gpu: Device, other: Device) -> None:
    """Within one process; opening a legacy handle does this itself."""
    with other:
        context = call(cu.cuCtxGetCurrent)
    with gpu:
        if other is not gpu and cu.cuCtxEnablePeerAccess(context, 0)[0] not in _ACCESSIBLE:
            call(cu.cuCtxEnablePeerAccess, context, 0)


_ACCESSIBLE = (cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
