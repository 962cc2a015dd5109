"""Host memory that another process on the same machine can map."""

import fcntl
import mmap
import os
import weakref
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvferry.errors import UsageError


class Segment(NamedTuple):
    address: int
    size: int
    fd: int


_segments: dict[int, Segment] = {}  # by descriptor


def allocate(nbytes: int) -> NDArray[np.uint8]:
    """A zeroed array that a receiver on this machine can read with one copy. It lives as long as any view of it."""
    machine = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    if not isinstance(nbytes, int | np.integer) or not 0 <= nbytes <= machine:
        raise UsageError(f"cannot allocate {nbytes!r} bytes on a machine with {machine}")
    return shared_array(int(nbytes), populate=True)


def shared_array(nbytes: int, populate: bool) -> NDArray[np.uint8]:
    """With `populate`, page faults are paid here and not by the first transfer."""
    size = max(nbytes, 1)
    fd = os.memfd_create("kvferry", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)  # no SIGBUS in a reader
        mapping = mmap.mmap(fd, size, mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0))
    except BaseException:
        os.close(fd)
        raise
    array = np.frombuffer(mapping, np.uint8)
    _segments[fd] = Segment(array.ctypes.data, size, fd)
    weakref.finalize(array, _release, fd).atexit = False
    return array[:nbytes]


def find_segment(address: int, size: int) -> Segment | None:
    for segment in list(_segments.values()):
        if segment.address <= address and address + size <= segment.address + segment.size:
            return segment
    return None


def _release(fd: int) -> None:
    del _segments[fd]
    os.close(fd)
