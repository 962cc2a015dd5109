"""GPU memory that crosses processes."""

import ctypes
from collections.abc import Callable
from functools import partial

from kvferry.errors import BackendError
from kvferry.native.cuda.driver import Device, call, cu, uuid

_HANDLE_BYTES = 64


def allocate(gpu: Device, nbytes: int) -> int:
    with gpu:
        return int(call(cu.cuMemAlloc, nbytes))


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


def export(gpu: Device, base: int) -> bytes:
    with gpu:
        handle = call(cu.cuIpcGetMemHandle, base)
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)


def attach(gpu: Device, exported: bytes) -> int:
    handle = cu.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), exported.ljust(_HANDLE_BYTES), _HANDLE_BYTES)
    with gpu:
        return int(call(cu.cuIpcOpenMemHandle, handle, cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))


def find(gpu_uuid: str) -> int | None:
    """The ordinal under which this process sees a GPU."""
    return next((ordinal for ordinal in range(call(cu.cuDeviceGetCount)) if uuid(ordinal) == gpu_uuid), None)


def can_access(gpu: Device, other: int) -> bool:
    return other == gpu.ordinal or bool(call(cu.cuDeviceCanAccessPeer, gpu.handle, call(cu.cuDeviceGet, other)))


def enable_access(gpu: Device, other: Device) -> None:
    """Within one process; `attach` does this itself."""
    with other:
        context = call(cu.cuCtxGetCurrent)
    with gpu:
        if other is not gpu and cu.cuCtxEnablePeerAccess(context, 0)[0] not in _ACCESSIBLE:
            call(cu.cuCtxEnablePeerAccess, context, 0)


_ACCESSIBLE = (cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
