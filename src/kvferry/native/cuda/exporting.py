"""The sender's half of sharing GPU memory: finds the allocations behind a range, and exports each as it allows."""

import ctypes
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from kvferry.errors import BackendError
from kvferry.native.cuda import advice
from kvferry.native.cuda.allocation import HANDLE_BYTES, Allocation
from kvferry.native.cuda.driver import Device, call, cu
from kvferry.native.cuda.virtual import DESCRIPTOR, FABRIC

_ATTRIBUTES = [
    getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    for name in ("IS_LEGACY_CUDA_IPC_CAPABLE", "IS_MANAGED", "ALLOWED_HANDLE_TYPES", "MEMPOOL_HANDLE")
]


class Importer(NamedTuple):
    """Which kinds of handle the other process can take."""

    legacy: bool  # it is on this machine
    descriptors: bool  # and in this network namespace
    fabric: bool


def export(gpu: Device, regions: Iterable[tuple[int, int]], importer: Importer) -> list[Allocation]:
    """The allocations that hold `regions`, which are (address, size) in address order.

    Raises:
        BackendError: The importer cannot map all of them. The text gives the cause, and the cure if there is one.
    """
    allocations = []
    end = 0
    with gpu:
        for address, size in regions:
            while end < address + size:
                status, base, nbytes = cu.cuMemGetAddressRange(max(address, end))
                if status:
                    raise BackendError(f"part of the sender's pool has no GPU memory behind it ({status.name})")
                allocations.append(_export_one(int(base), nbytes, importer))
                end = int(base) + nbytes
    return allocations


@contextmanager
def descriptor(gpu: Device, allocation: Allocation) -> Iterator[int]:
    """The file descriptor of an allocation that has no `handle`."""
    with gpu:
        fd = int(_shareable_handle(allocation, DESCRIPTOR))
    try:
        yield fd
    finally:
        os.close(fd)


def mapping_id(address: int) -> int:
    """Changes when the memory at `address` is unmapped, and when other memory is mapped there. It needs no context."""
    return int(call(cu.cuPointerGetAttributes, 1, [cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID], address)[0])


def _export_one(address: int, nbytes: int, importer: Importer) -> Allocation:
    is_plain, is_managed, handle_types, memory_pool = call(
        cu.cuPointerGetAttributes, len(_ATTRIBUTES), _ATTRIBUTES, address
    )
    if is_managed:
        raise BackendError("the sender's pool is managed memory, which CUDA cannot share: take it from cudaMalloc")
    if is_plain and importer.legacy:
        return Allocation("plain", address, nbytes, _to_bytes(call(cu.cuIpcGetMemHandle, address)))
    allocation = Allocation("pooled" if int(memory_pool) else "virtual", address, nbytes, None, int(memory_pool))
    if handle_types & FABRIC and importer.fabric:
        allocation.handle = _to_bytes(_shareable_handle(allocation, FABRIC))
    elif not (handle_types & DESCRIPTOR and importer.descriptors):
        raise BackendError(_why_not(allocation, handle_types, importer))
    elif allocation.kind == "pooled":
        os.close(int(_shareable_handle(allocation, DESCRIPTOR)))  # a pointer can be exported only after its pool
    if allocation.kind == "pooled":
        allocation.pointer = _to_bytes(call(cu.cuMemPoolExportPointer, address))
    return allocation


def _shareable_handle(allocation: Allocation, handle_type: Any) -> Any:
    if allocation.kind == "pooled":
        return call(cu.cuMemPoolExportToShareableHandle, cu.CUmemoryPool(allocation.memory_pool), handle_type, 0)
    handle = call(cu.cuMemRetainAllocationHandle, allocation.address)
    try:
        return call(cu.cuMemExportToShareableHandle, handle, handle_type, 0)
    finally:
        cu.cuMemRelease(handle)


def _why_not(allocation: Allocation, handle_types: int, importer: Importer) -> str:
    if not importer.legacy:
        return f"the sender's pool has no fabric handles, which another machine needs: {advice.for_fabric_handles()}"
    if handle_types & DESCRIPTOR:
        return "the sender's pool is shared by file descriptor, which needs both sides in one network namespace"
    if handle_types & FABRIC:
        return "the sender's pool has only fabric handles: give the receiver its IMEX channel"
    if allocation.kind == "pooled":
        return f"the sender's pool is from cudaMallocAsync, and was not made exportable: {advice.for_memory_pool()}"
    return f"the sender's pool is from cuMemCreate, and was not made exportable: {advice.for_virtual_memory()}"


def _to_bytes(struct: Any) -> bytes:
    return ctypes.string_at(struct.getPtr(), HANDLE_BYTES)
