"""A sending process whose pool comes from the allocator that its argument names. Block n is full of n % 251."""

import ctypes
import resource
import sys
from functools import partial

import numpy as np

import kvferry as kf
from kvferry.cache.array import _DL_CUDA, _capsule_pointer, _DLTensor
from kvferry.native.cuda import driver, virtual
from kvferry.native.cuda.driver import call, cu

MIB = 1 << 20
NUM_LAYERS, NUM_BLOCKS = 3, 400
LAYER_BYTES = NUM_BLOCKS * MIB
SHAPE = (NUM_BLOCKS, 16, 1 << 16)
REQUEST = {"blocks": {"g": list(range(NUM_BLOCKS))}, "tokens": 16 * NUM_BLOCKS}
NONE = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_NONE


def open_rank(layers, **config):
    buffers = [kf.Buffer(layer, "block token dim", number, "latent") for number, layer in enumerate(layers)]
    table = kf.PageTable([kf.LayerGroup("g", buffers)])
    return kf.Transceiver(table, model="m", config=kf.TransceiverConfig(**config))


class GpuArray:
    """A layer at an address, for a process that has not imported torch."""

    def __init__(self, address):
        self.array = np.ctypeslib.as_array((ctypes.c_uint8 * LAYER_BYTES).from_address(address)).reshape(SHAPE)

    def __dlpack__(self):
        capsule = self.array.__dlpack__()
        _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")).device_type = _DL_CUDA
        return capsule


def plain():
    return int(call(cu.cuMemAlloc, LAYER_BYTES))


def from_handles(handle_type=virtual.DESCRIPTOR, handle_mb=NUM_BLOCKS + 2):
    """The layer begins and ends inside a handle, and a hole follows it."""
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.requestedHandleTypes = handle_type
    nbytes, size = LAYER_BYTES + 2 * MIB, handle_mb * MIB
    base = int(call(cu.cuMemAddressReserve, nbytes + 2 * MIB, 0, 0, 0))
    for address in range(base, base + nbytes, size):
        handle = call(cu.cuMemCreate, size, properties, 0)
        call(cu.cuMemMap, address, size, 0, handle, 0)
        call(cu.cuMemRelease, handle)
    call(cu.cuMemSetAccess, base, nbytes, [virtual.access(driver.device(0), writable=True)], 1)
    return base + MIB


def from_memory_pool(memory_pool=None):
    return int(call(cu.cuMemAllocFromPoolAsync, LAYER_BYTES, memory_pool or exportable_memory_pool(), 0))


def exportable_memory_pool():
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.handleTypes = virtual.DESCRIPTOR
    return call(cu.cuMemPoolCreate, properties)


def from_torch(kept):
    import torch

    kept.append(torch.empty(SHAPE, dtype=torch.uint8, device="cuda"))
    return kept[-1].data_ptr()


def allocators(name):
    """One for each layer."""
    if name == "mixed":
        return [plain, partial(from_handles, handle_mb=6), from_memory_pool]
    if name == "memory pool":
        return [partial(from_memory_pool, exportable_memory_pool())] * NUM_LAYERS
    allocate = {
        "one handle": from_handles,
        "many handles": partial(from_handles, handle_mb=2),
        "no handle type": partial(from_handles, NONE),
        "torch": partial(from_torch, []),
    }[name]
    return [allocate] * NUM_LAYERS


def serve(name):
    makers = allocators(name)
    addresses = [allocate() for allocate in makers]
    call(cu.cuCtxSynchronize)
    for address in addresses:
        for block in range(NUM_BLOCKS):
            call(cu.cuMemsetD8, address + block * MIB, block % 251, MIB)
    call(cu.cuCtxSynchronize)
    with open_rank(map(GpuArray, addresses)) as ferry:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))  # fewer than "many handles" has
        for request in "abcdefgh":
            ferry.send(request, **REQUEST)
        print(ferry.address, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    with driver.device(0):
        serve(sys.argv[1])
