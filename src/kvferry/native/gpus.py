"""What the CUDA driver says of itself and its GPUs. It needs neither torch nor the CUDA bindings."""

import ctypes


def num_gpus() -> int:
    """The driver's count, which honours CUDA_VISIBLE_DEVICES, or 0 without a driver. No context is made."""
    driver, count = _driver(), ctypes.c_int()
    if not driver or driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return 0
    return count.value


def driver_version() -> tuple[int, int] | None:
    """(major, minor) of the newest CUDA that the driver supports, or None without a driver."""
    driver, version = _driver(), ctypes.c_int()
    if not driver or driver.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return divmod(version.value // 10, 100)


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
