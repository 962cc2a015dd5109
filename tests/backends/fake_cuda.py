"""The CUDA driver's memory calls, played with files and mmap, so that the core's host copies read what was mapped.

Each physical allocation is a file. A handle of any kind is its name, and a descriptor is that file, opened.
"""

import ctypes
import itertools
import mmap
import os
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from kvferry.cache.memory import _LIBC

PAGE = mmap.PAGESIZE
NONE, DESCRIPTOR, FABRIC = 0, 1, 8
OK = cu.CUresult.CUDA_SUCCESS
_PROT_NONE, _MAP_FIXED = 0, 0x10


class Physical(NamedTuple):
    nbytes: int
    kind: str
    handle_types: int
    memory_pool: int


class FakeDriver:
    """Two GPUs. `failing` maps a function's name to how many more of its calls succeed."""

    def __init__(self, folder):
        self.folder, self.numbers = folder, itertools.count(1)
        self.physical = {}  # by handle
        self.mapped = {}  # the handle at each address
        self.reserved, self.pinned, self.memory_pools = set(), set(), set()
        self.imported_pointers = {}  # by handle
        self.writable = {}  # by the address given to cuMemSetAccess
        self.num_references = 0  # to handles
        self.imex, self.peer_access, self.failing = False, True, {}

    def install(self, monkeypatch):
        for name in dir(self):
            if name.startswith("cu"):
                monkeypatch.setattr(cu, name, self._function(name))

    def allocate(self, parts, kind="virtual", memory_pool=0):
        """An array over one allocation for each (pages, handle types) of `parts`. Types of None leave a hole."""
        nbytes = sum(pages for pages, _ in parts) * PAGE
        base = address = self.cuMemAddressReserve(nbytes, 0, 0, 0)[1]
        for pages, handle_types in parts:
            if handle_types is not None:
                self._map(address, self._create(pages * PAGE, kind, handle_types, memory_pool))
            address += pages * PAGE
        return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(base))

    def sleep_and_wake(self, address):
        self._map(address, self._create(*self.physical[self.mapped[address]]))

    def holdings(self):
        return set(self.mapped), set(self.reserved), set(self.pinned), set(self.memory_pools), self.num_references

    def _function(self, name):
        def function(*arguments):
            if self.failing.get(name) == 0:
                return cu.CUresult.CUDA_ERROR_NOT_PERMITTED, None
            if name in self.failing:
                self.failing[name] -= 1
            return getattr(self, name)(*arguments) or (OK,)

        function.__name__ = name
        return function

    def _create(self, nbytes, kind, handle_types=NONE, memory_pool=0):
        handle = next(self.numbers)
        (self.folder / str(handle)).write_bytes(bytes(nbytes))
        self.physical[handle] = Physical(nbytes, kind, handle_types, memory_pool)
        return handle

    def _map(self, address, handle):
        with open(self.folder / str(handle), "r+b") as file:
            protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
            _LIBC.mmap(address, self.physical[handle].nbytes, protection, flags, file.fileno(), 0)
        self.mapped[address] = handle

    def _map_anywhere(self, handle):
        address = self.cuMemAddressReserve(self.physical[handle].nbytes, 0, 0, 0)[1]
        self._map(address, handle)
        return OK, address

    def _export(self, number, handle_type):
        if handle_type == FABRIC:
            return OK, _holding(cu.CUmemFabricHandle(), number)
        return OK, os.open(self.folder / str(number), os.O_RDONLY | os.O_CREAT)

    def _import(self, shareable, handle_type):
        return _number(shareable) if handle_type == FABRIC else int(Path(f"/proc/self/fd/{shareable}").resolve().name)

    def _succeed(self, *_):
        return OK, 1

    cuInit = cuDevicePrimaryCtxRetain = cuCtxPushCurrent = cuCtxPopCurrent = _succeed
    cuCtxGetCurrent = cuCtxEnablePeerAccess = cuMemPoolSetAccess = _succeed

    def cuDeviceGet(self, ordinal):
        return OK, ordinal

    def cuDeviceGetCount(self):
        return OK, 2

    def cuDeviceGetUuid(self, device):
        return OK, _holding(cu.CUmemFabricHandle(), device)

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, 1

    def cuDeviceCanAccessPeer(self, device, other):
        return OK, self.peer_access

    def cuMemHostRegister(self, address, nbytes, flags):
        self.pinned.add(address)

    def cuMemHostGetDevicePointer(self, address, flags):
        return OK, address

    def cuMemHostUnregister(self, address):
        self.pinned.remove(address)

    def cuMemAlloc(self, nbytes):
        return self._map_anywhere(self._create(nbytes, "plain"))

    def cuMemFree(self, address):
        nbytes = self.physical[self.mapped[address]].nbytes
        self.cuMemUnmap(address, nbytes)
        self.cuMemAddressFree(address, nbytes)

    cuIpcCloseMemHandle = cuMemFree

    def cuIpcGetMemHandle(self, address):
        return OK, _holding(cu.CUipcMemHandle(), self.mapped[address])

    def cuIpcOpenMemHandle(self, handle, flags):
        return self._map_anywhere(_number(ctypes.string_at(handle.getPtr(), 8)))

    def cuMemGetAddressRange(self, address):
        for base in (address, *list(self.mapped)):
            if base in self.mapped and base <= address < base + self.physical[self.mapped[base]].nbytes:
                return OK, base, self.physical[self.mapped[base]].nbytes
        return cu.CUresult.CUDA_ERROR_NOT_FOUND, None, None

    def cuPointerGetAttributes(self, count, attributes, address):
        physical = self.physical[self.mapped[address]]
        known = SimpleNamespace(
            IS_LEGACY_CUDA_IPC_CAPABLE=physical.kind == "plain",
            BUFFER_ID=self.mapped[address],
            IS_MANAGED=physical.kind == "managed",
            ALLOWED_HANDLE_TYPES=physical.handle_types,
            MEMPOOL_HANDLE=cu.CUmemoryPool(physical.memory_pool),
        )
        return OK, [getattr(known, each.name.removeprefix("CU_POINTER_ATTRIBUTE_")) for each in attributes]

    def cuMemGetAllocationGranularity(self, properties, option):
        return OK, PAGE

    def cuMemCreate(self, nbytes, properties, flags):
        if properties.requestedHandleTypes & FABRIC and not self.imex:
            return cu.CUresult.CUDA_ERROR_NOT_PERMITTED, None
        self.num_references += 1
        return OK, self._create(nbytes, "virtual", int(properties.requestedHandleTypes))

    def cuMemRetainAllocationHandle(self, address):
        self.num_references += 1
        return OK, self.mapped[address]

    def cuMemRelease(self, handle):
        self.num_references -= 1

    def cuMemExportToShareableHandle(self, handle, handle_type, flags):
        if not self.physical[handle].handle_types & handle_type:
            return cu.CUresult.CUDA_ERROR_INVALID_VALUE, None
        return self._export(handle, handle_type)

    def cuMemImportFromShareableHandle(self, shareable, handle_type):
        self.num_references += 1
        return OK, self._import(shareable, handle_type)

    def cuMemAddressReserve(self, nbytes, alignment, hint, flags):
        address = _LIBC.mmap(None, nbytes, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        self.reserved.add(address)
        return OK, address

    def cuMemAddressFree(self, address, nbytes):
        self.reserved.remove(address)
        _LIBC.munmap(address, nbytes)

    def cuMemMap(self, address, nbytes, offset, handle, flags):
        if nbytes != self.physical[handle].nbytes:
            return (cu.CUresult.CUDA_ERROR_NOT_SUPPORTED,)
        self._map(address, handle)

    def cuMemUnmap(self, address, nbytes):
        del self.mapped[address]
        _LIBC.mmap(address, nbytes, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, 0)

    def cuMemSetAccess(self, address, nbytes, descriptions, count):
        self.writable[address] = descriptions[0].flags == cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE

    def cuMemPoolExportToShareableHandle(self, memory_pool, handle_type, flags):
        return self._export(int(memory_pool), handle_type)

    def cuMemPoolImportFromShareableHandle(self, shareable, handle_type, flags):
        memory_pool = cu.CUmemoryPool(self._import(shareable, handle_type))
        self.memory_pools.add(int(memory_pool))
        return OK, memory_pool

    def cuMemPoolDestroy(self, memory_pool):
        self.memory_pools.remove(int(memory_pool))

    def cuMemPoolExportPointer(self, address):
        return OK, _holding(cu.CUmemPoolPtrExportData(), self.mapped[address])

    def cuMemPoolImportPointer(self, memory_pool, pointer):
        handle = _number(ctypes.string_at(pointer.getPtr(), 8))
        if self.physical[handle].memory_pool != int(memory_pool):
            return cu.CUresult.CUDA_ERROR_INVALID_VALUE, None
        if self.mapped.get(self.imported_pointers.get(handle)) != handle:  # the driver keeps no count
            self.imported_pointers[handle] = self._map_anywhere(handle)[1]
        return OK, self.imported_pointers[handle]


def _holding(struct, number):
    ctypes.memmove(struct.getPtr(), number.to_bytes(8), 8)
    return struct


def _number(data):
    return int.from_bytes(data[:8])
