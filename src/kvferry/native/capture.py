"""Keeps a thread's CUDA calls from breaking a graph capture on another thread, and from failing because of one."""

import ctypes
import os

RELAXED = 2


def exchange_capture_mode(mode: int) -> int:
    """Set this thread's mode, and return the one it had. Does nothing in a process that has not loaded CUDA."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return mode
    exchanged = ctypes.c_int(mode)
    driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(exchanged))
    return exchanged.value
