"""How many GPUs this process may use. It needs neither torch nor the CUDA bindings."""

import ctypes


def num_gpus() -> int:
    """The driver's count, which honours CUDA_VISIBLE_DEVICES, or 0 without a driver. No context is made."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return 0
    return count.value
