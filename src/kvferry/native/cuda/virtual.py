"""CUDA's virtual-memory API: physical allocations that have handles, mapped side by side into a reserved range."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

from kvferry.errors import BackendError
from kvferry.native.cuda.driver import Device, call, cu

DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
FABRIC = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_FABRIC

Part = tuple[int, Callable[[], Any]]
"""The size of a physical allocation, and a function that makes or imports its handle."""


@cache
def offers_fabric(gpu: Device) -> bool:
    """Whether this process can make fabric handles. A GPU that supports them also needs an IMEX channel."""
    try:
        if not gpu.attribute("HANDLE_TYPE_FABRIC_SUPPORTED"):
            return False
        properties = _shareable(gpu)
        with gpu:
            call(cu.cuMemRelease, call(cu.cuMemCreate, _granularity(properties), properties, 0))
    except BackendError as error:
        if cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY.name in str(error):  # that is no answer, so it must not be cached
            raise
        return False
    return True


def allocate(gpu: Device, nbytes: int, undo: ExitStack) -> int:
    """The address of new memory that other machines of an NVLink domain can map. Closing `undo` frees it."""
    properties = _shareable(gpu)
    with gpu:
        size = nbytes + -nbytes % _granularity(properties)
    part = size, lambda: call(cu.cuMemCreate, size, properties, 0)
    return map_parts(gpu, [part], undo, writable=True)


def map_parts(gpu: Device, parts: Sequence[Part], undo: ExitStack, writable: bool) -> int:
    """Map the parts one after the other, and return the first one's address. Close `undo` even if it raises."""
    nbytes = sum(size for size, _ in parts)
    with gpu:
        base = address = int(call(cu.cuMemAddressReserve, nbytes, 0, 0, 0))
        undo.callback(gpu.release, cu.cuMemAddressFree, base, nbytes)
        for size, get_handle in parts:
            handle = get_handle()
            try:
                call(cu.cuMemMap, address, size, 0, handle, 0)
            finally:
                cu.cuMemRelease(handle)  # the mapping keeps the memory
            undo.callback(gpu.release, cu.cuMemUnmap, address, size)
            address += size
        call(cu.cuMemSetAccess, base, nbytes, [access(gpu, writable)], 1)
    return base


def access(gpu: Device, writable: bool) -> Any:
    """The CUmemAccessDesc that lets `gpu` read, or also write."""
    flags = cu.CUmemAccess_flags
    description = cu.CUmemAccessDesc()
    description.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    description.location.id = gpu.ordinal
    description.flags = flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if writable else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
    return description


def _shareable(gpu: Device) -> Any:
    """The CUmemAllocationProp of memory with a fabric handle, which network cards can read too where the GPU allows."""
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = gpu.ordinal
    properties.requestedHandleTypes = FABRIC
    properties.allocFlags.gpuDirectRDMACapable = gpu.attribute("GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED")
    return properties


def _granularity(properties: Any) -> int:
    minimum = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return int(call(cu.cuMemGetAllocationGranularity, properties, minimum))
