"""Notices when a UCX worker has lost a TCP listener. UCX closes one for good as soon as an `accept` on it fails."""

import ctypes
import os
import socket
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kvferry.backends.ucx.environment import copies
from kvferry.backends.ucx.introspect import status

_LIBC = ctypes.CDLL(None)
_READABLE_OR_FAILED = 5  # the events for which UCX watches a listener

_lock = threading.RLock()


class _Socket(NamedTuple):
    fd: int
    inode: int | None


class Listeners:
    """Those of one worker. Thread-safe."""

    def __init__(self) -> None:
        self._libraries: dict[_Socket, ctypes.CDLL] = {}
        self._lost = False

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Make the worker inside this."""
        with _lock:
            for other in _in_use:
                other.any_lost()
            before = _listening()
            yield
            opened = _listening() - before
            for library in map(ctypes.CDLL, copies()):
                self._libraries |= {each: library for each in opened if _is_watched(library, each.fd)}
            _in_use.add(self)

    def any_lost(self) -> bool:
        """It also drops the handler that UCX left behind, which would refuse the next owner of that descriptor."""
        with _lock:
            for each in list(self._libraries):
                if _inode(each.fd) != each.inode:
                    self._libraries.pop(each).ucs_async_remove_handler(each.fd, True)
                    self._lost = True
            return self._lost

    def forget(self) -> None:
        """Call it before the worker is destroyed."""
        with _lock:
            self.any_lost()
            self._libraries.clear()


_in_use: weakref.WeakSet[Listeners] = weakref.WeakSet()


def _listening() -> set[_Socket]:
    fds = map(int, os.listdir("/proc/self/fd"))
    return {_Socket(fd, _inode(fd)) for fd in fds if _listens(fd)}


def _listens(fd: int) -> bool:
    """Through libc, since a Python socket would take over a descriptor that is another's."""
    listens, size = ctypes.c_int(), ctypes.c_uint(ctypes.sizeof(ctypes.c_int))
    _LIBC.getsockopt(fd, socket.SOL_SOCKET, socket.SO_ACCEPTCONN, ctypes.byref(listens), ctypes.byref(size))
    return bool(listens.value)


def _inode(fd: int) -> int | None:
    try:
        return os.fstat(fd).st_ino
    except OSError:
        return None


def _is_watched(library: ctypes.CDLL, fd: int) -> bool:
    """Tells UCX's listeners from one that another thread opened meanwhile."""
    return not status(library.ucs_async_modify_handler(fd, _READABLE_OR_FAILED))
