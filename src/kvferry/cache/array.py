"""Where the elements of a numpy array, a torch tensor or a DLPack object lie."""

import ctypes
import math
import sys
from typing import Any, NamedTuple

import numpy as np

from kvferry.errors import UsageError


class Array(NamedTuple):
    """The address, shape and strides of an array, whichever library made it."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int
    dtype: str
    device: int | None  # a CUDA ordinal, or None for host memory
    writable: bool
    owner: object  # keeps the memory alive


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_DL_CPU, _DL_CUDA, _DL_PINNED = 1, 2, 3
_DL_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DL_NAMES = {6: "bool", 10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 14: "float8_e8m0fnu"}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def inspect(data: Any) -> Array:
    if isinstance(data, np.ndarray):
        if data.dtype.hasobject or not data.dtype.isnative:
            raise UsageError(f"dtype {data.dtype} is not plain data in this machine's byte order")
        address, dtype = data.__array_interface__["data"][0], data.dtype
        return Array(address, data.shape, data.strides, dtype.itemsize, dtype.name, None, data.flags.writeable, data)
    torch = sys.modules.get("torch")
    if torch and isinstance(data, torch.Tensor):
        if data.device.type not in ("cpu", "cuda"):
            raise UsageError(f"it is on device {data.device}, not in host or CUDA memory")
        size = data.element_size()
        device = data.device.index if data.is_cuda else None
        strides = tuple(stride * size for stride in data.stride())
        return Array(data.data_ptr(), tuple(data.shape), strides, size, str(data.dtype), device, True, data.detach())
    if hasattr(data, "__dlpack__"):
        return _from_dlpack(data)
    raise UsageError(f"data must be a numpy array, a torch tensor or a DLPack object, not {type(data).__name__}")


def _from_dlpack(data: Any) -> Array:
    try:
        capsule = data.__dlpack__()  # never consumed, so dropping it releases the tensor
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    except (BufferError, ValueError) as error:
        raise UsageError(f"its DLPack export failed: {error}") from error
    if tensor.device_type not in (_DL_CPU, _DL_CUDA, _DL_PINNED):
        raise UsageError(f"DLPack device type {tensor.device_type} is not host or CUDA memory")
    itemsize, rest = divmod(tensor.bits * tensor.lanes, 8)
    if rest:
        raise UsageError("its elements are not whole bytes: pass a uint8 view, and name the dtype")
    shape = tuple(tensor.shape[: tensor.ndim])
    steps = tensor.strides[: tensor.ndim] if tensor.strides else [math.prod(shape[n + 1 :]) for n in range(len(shape))]
    dtype = _DL_NAMES.get(tensor.code) or f"{_DL_KINDS.get(tensor.code, f'dlpack{tensor.code}_')}{tensor.bits}"
    device = tensor.device_id if tensor.device_type == _DL_CUDA else None
    address = (tensor.data or 0) + tensor.byte_offset
    return Array(address, shape, tuple(step * itemsize for step in steps), itemsize, dtype, device, True, capsule)
