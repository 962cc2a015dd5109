"""Host memory that another process on the same machine can map."""

import ctypes
import fcntl
import mmap
import os
import weakref
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import UsageError


class Segment(NamedTuple):
    """A mapping that `shared_array` made, and the memory file behind it."""

    address: int
    size: int
    fd: int


_segments: dict[int, Segment] = {}  # by descriptor

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class SharedMapping:
    """A mapping of a whole file, until `close` or its last reference. Unlike `mmap`, it keeps no descriptor."""

    def __init__(self, fd: int, writable: bool, populate: bool) -> None:
        self.size = os.fstat(fd).st_size
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)
        self.address: int = _LIBC.mmap(None, self.size, protection, flags, fd, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._unmap = weakref.finalize(self, _LIBC.munmap, self.address, self.size)
        self._unmap.atexit = False
        data = (self.address, not writable)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "data": data, "shape": (self.size,)}

    def close(self) -> None:
        self._unmap()


def allocate(nbytes: int) -> NDArray[np.uint8]:
    """Allocate host memory that a receiver on the same machine can read with one copy.

    Args:
        nbytes: The size in bytes.

    Returns:
        A zeroed array, to be viewed as any dtype and shape. The memory lives as long as any view of it.

    Raises:
        UsageError: `nbytes` is negative, or more than the machine has.
    """
    machine = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    if not isinstance(nbytes, int | np.integer) or not 0 <= nbytes <= machine:
        raise UsageError(f"cannot allocate {nbytes!r} bytes on a machine with {machine}")
    return shared_array(int(nbytes), populate=True)


def shared_array(nbytes: int, populate: bool) -> NDArray[np.uint8]:
    """An array in a new memory file. With `populate`, its pages are faulted in now and not by the first transfer."""
    size = max(nbytes, 1)
    fd = os.memfd_create("kvferry", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)  # no SIGBUS in a reader
        mapping = SharedMapping(fd, writable=True, populate=populate)
    except BaseException:
        os.close(fd)
        raise
    _segments[fd] = Segment(mapping.address, size, fd)
    weakref.finalize(mapping, _release, fd).atexit = False
    return np.asarray(mapping)[:nbytes]


def find_segment(address: int, size: int) -> Segment | None:
    """The segment that holds this whole range, if any."""
    for segment in list(_segments.values()):
        if segment.address <= address and address + size <= segment.address + segment.size:
            return segment
    return None


def _release(fd: int) -> None:
    del _segments[fd]
    os.close(fd)
