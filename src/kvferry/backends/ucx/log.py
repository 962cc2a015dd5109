"""Keeps UCX's log off standard output, and hands its lines to kvferry's errors and log."""

import ctypes
import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kvferry.errors import BackendError

log = logging.getLogger("kvferry")

_COMPLAINT = re.compile(r" UCX +(?:ERROR|WARN) +(.*)")
_UNUSED_DEFAULT = re.compile(r"invalid configuration|configurations? not applied")  # ours, for an absent transport
_MAX_REASONS = 2


class _CapturedLog:
    """A file in memory, since a Python handler would make UCX's threads wait for the GIL. It lasts for good."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self._lock = library, threading.Lock()
        self._fd, self._offset = os.memfd_create("ucx-log"), 0
        library.ucs_global_opts_set_value(b"LOG_FILE", f"/proc/self/fd/{self._fd}".encode())
        library.ucs_log_cleanup()
        library.ucs_log_init()

    def take(self) -> str:
        """What was written since the last call. UCX writes on at its own offset, so what was taken becomes a hole."""
        with self._lock:
            self._library.ucs_log_flush()
            size = max(os.fstat(self._fd).st_size - self._offset, 0)
            written = os.pread(self._fd, size, self._offset)
            os.ftruncate(self._fd, 0)
            self._offset += len(written)
        return written.decode(errors="replace")


_captured: list[_CapturedLog] = []


def capture(library: ctypes.CDLL) -> None:
    """`library` is a libucs that no thread uses yet. A user who has set up its log keeps it."""
    if not any(name.startswith(("UCX_LOG_", "UCX_PROTO_INFO")) for name in os.environ):
        _captured.append(_CapturedLog(library))


def is_captured() -> bool:
    return bool(_captured)


@contextmanager
def explained(level: int = logging.DEBUG) -> Iterator[None]:
    """What UCX complains of meanwhile is added to a BackendError. Without one, it is logged at `level`."""
    _log(_complaints(), logging.DEBUG)
    try:
        yield
    except BackendError as error:
        complaints = _complaints()
        _log(complaints, logging.DEBUG)
        if complaints:
            error.args = (f"{error} (UCX: {'; '.join(complaints[:_MAX_REASONS])})",)
        raise
    _log(_complaints(), level)


def _complaints() -> list[str]:
    text = "".join(captured.take() for captured in _captured)
    return [complaint for complaint in dict.fromkeys(_COMPLAINT.findall(text)) if not _UNUSED_DEFAULT.match(complaint)]


def _log(complaints: list[str], level: int) -> None:
    for complaint in complaints:
        log.log(level, "UCX: %s", complaint)
