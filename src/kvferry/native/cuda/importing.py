"""The receiver's half of sharing GPU memory: maps another process's allocations."""

import ctypes
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from kvferry.native.cuda import memory, virtual
from kvferry.native.cuda.allocation import HANDLE_BYTES, Allocation
from kvferry.native.cuda.driver import Device, call, cu

_imports: dict[Hashable, Any] = {}  # this process's imported memory pools, and their allocations
_num_users: Counter[Hashable] = Counter()
_imports_lock = threading.Lock()


class Mapping:
    """Another process's memory in this one's address space, until `close`. The memory outlives that process.

    Args:
        gpu: The GPU that will read it.
        exporter: Tells that process from all others.
        fds: A file descriptor for each allocation that has no handle, in their order. They are not closed.
    """

    def __init__(self, gpu: Device, exporter: str, fds: Iterator[int]) -> None:
        self._gpu, self._exporter, self._fds = gpu, exporter, fds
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
        key = self._exporter, allocation.memory_pool
        import_pool = partial(call, cu.cuMemPoolImportFromShareableHandle, *self._shareable_handle(allocation), 0)
        destroy = partial(self._gpu.release, cu.cuMemPoolDestroy)
        memory_pool = self._undo.enter_context(_imported_once(key, import_pool, destroy))
        call(cu.cuMemPoolSetAccess, memory_pool, [virtual.access(self._gpu, writable=True)], 1)  # it has no read-only
        pointer = _from_bytes(cu.CUmemPoolPtrExportData(), allocation.pointer)
        import_pointer = partial(call, cu.cuMemPoolImportPointer, memory_pool, pointer)
        free = partial(self._gpu.release, cu.cuMemFree)
        return int(self._undo.enter_context(_imported_once((key, allocation.pointer), import_pointer, free)))

    def _shareable_handle(self, allocation: Allocation) -> tuple[bytes | int, Any]:
        if allocation.handle:
            return allocation.handle, virtual.FABRIC
        return next(self._fds), virtual.DESCRIPTOR


@contextmanager
def _imported_once(key: Hashable, make: Callable[[], Any], release: Callable[[Any], None]) -> Iterator[Any]:
    """The driver does not count the imports of a pooled allocation: the first free would unmap it for all links."""
    with _imports_lock:
        if key not in _imports:
            _imports[key] = make()
        _num_users[key] += 1
    try:
        yield _imports[key]
    finally:
        with _imports_lock:
            _num_users[key] -= 1
            if not _num_users[key]:
                del _num_users[key]
                release(_imports.pop(key))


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
