"""The receiver's half of sharing GPU memory: maps another process's allocations."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from kvferry.native.cuda import memory, virtual
from kvferry.native.cuda.allocation import HANDLE_BYTES, Allocation
from kvferry.native.cuda.driver import Device, call, cu


class Mapping:
    """Another process's memory in this one's address space, until `close`. The memory outlives that process.

    Args:
        gpu: The GPU that will read it.
        fds: A file descriptor for each allocation that has no handle, in their order. They are not closed.
    """

    def __init__(self, gpu: Device, fds: Iterator[int]) -> None:
        self._gpu, self._fds = gpu, fds
        self._memory_pools: dict[int, Any] = {}
        self._undo = ExitStack()

    def add(self, allocations: Sequence[Allocation]) -> list[tuple[int, int, int]]:
        """Map them, and return (the owner's address, size, the address here) of each contiguous range."""
        with self._gpu:
            return [(run[0].address, *self._map(run)) for run in _runs(allocations)]

    def close(self) -> None:
        """Also after `add` has raised. Nothing may be reading the memory."""
        self._undo.close()

    def _map(self, run: list[Allocation]) -> tuple[int, int]:
        """(size, address). The size is one that the driver vouches for, whatever the owner has claimed."""
        if run[0].kind == "virtual":
            parts = [(allocation.nbytes, partial(self._import_handle, allocation)) for allocation in run]
            address = virtual.map_parts(self._gpu, parts, self._undo, writable=False)
            return sum(allocation.nbytes for allocation in run), address
        address = self._open_plain(run[0]) if run[0].kind == "plain" else self._open_pooled(run[0])
        base, size = memory.allocation(self._gpu, address)
        return base + size - address, address

    def _import_handle(self, allocation: Allocation) -> Any:
        return call(cu.cuMemImportFromShareableHandle, *self._shareable_handle(allocation))

    def _open_plain(self, allocation: Allocation) -> int:
        handle = _from_bytes(cu.CUipcMemHandle(), allocation.handle)
        address = int(call(cu.cuIpcOpenMemHandle, handle, cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
        self._undo.callback(self._gpu.release, cu.cuIpcCloseMemHandle, address)
        return address

    def _open_pooled(self, allocation: Allocation) -> int:
        shareable = self._shareable_handle(allocation)
        if allocation.memory_pool not in self._memory_pools:
            imported = call(cu.cuMemPoolImportFromShareableHandle, *shareable, 0)
            self._undo.callback(self._gpu.release, cu.cuMemPoolDestroy, imported)
            call(cu.cuMemPoolSetAccess, imported, [virtual.access(self._gpu, writable=True)], 1)  # it has no read-only
            self._memory_pools[allocation.memory_pool] = imported
        pointer = _from_bytes(cu.CUmemPoolPtrExportData(), allocation.pointer)
        address = int(call(cu.cuMemPoolImportPointer, self._memory_pools[allocation.memory_pool], pointer))
        self._undo.callback(self._gpu.release, cu.cuMemFree, address)
        return address

    def _shareable_handle(self, allocation: Allocation) -> tuple[bytes | int, Any]:
        if allocation.handle:
            return allocation.handle, virtual.FABRIC
        return next(self._fds), virtual.DESCRIPTOR


def _runs(allocations: Sequence[Allocation]) -> list[list[Allocation]]:
    """Virtual allocations that touch stay together, since a buffer may span them. Any other stands alone."""
    runs: list[list[Allocation]] = []
    for allocation in allocations:
        if runs and _continues(runs[-1][-1], allocation):
            runs[-1].append(allocation)
        else:
            runs.append([allocation])
    return runs


def _continues(last: Allocation, allocation: Allocation) -> bool:
    return last.kind == allocation.kind == "virtual" and last.address + last.nbytes == allocation.address


def _from_bytes(struct: Any, data: bytes | None) -> Any:
    ctypes.memmove(struct.getPtr(), data or bytes(HANDLE_BYTES), HANDLE_BYTES)
    return struct
