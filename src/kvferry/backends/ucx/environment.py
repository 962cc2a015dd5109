"""How UCX is set up, for `nixl` and `ucx` alike. The user's UCX_* variables win, and none is ever written."""

import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from kvferry.backends.ucx import log
from kvferry.backends.ucx.introspect import mapped_files

IDLE_POLL_MS = 100  # progress threads sleep on UCX's descriptor; this only covers wake-ups that UCX misses

_TCP_OPTIONS = {
    "TCP_CONN_NB": "y",  # else a peer behind a firewall holds the whole worker in `connect` for minutes
    "TCP_SYN_CNT": "2",  # a connection that gets no answer fails after some 7 s
}

_loading = threading.Lock()


def rdma_devices() -> list[Path]:
    return sorted(Path("/sys/class/infiniband").glob("*"))


def current(device: int | None) -> AbstractContextManager[None]:
    """Makes a GPU's context current, which UCX needs in order to recognise its memory."""
    if device is None:
        return nullcontext()
    from kvferry.native.cuda import driver

    return driver.device(device)


def context_options(loopback: bool, device: int | None, **more: str) -> dict[str, str]:
    """Defaults for one UCX context, named like the variables but without `UCX_`."""
    options = _TCP_OPTIONS | more
    if loopback:  # UCX's own ports ask for no key, so they face no further than the link does
        options["NET_DEVICES"] = "lo"
    if device is not None:  # without NVLink, UCX would otherwise emulate reads in software
        options["CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"
    return _not_set_by_user(options)


@contextmanager
def loading_ucx(**more: str) -> Iterator[None]:
    """Load UCX inside this, and make contexts after it. A copy that was loaded before is not ours, and is left alone.

    `more` are defaults for options that hold for a whole copy of UCX.
    """
    options = dict(more)
    if not rdma_devices():  # NIXL's copy of the verbs libraries can crash at exit
        options["MODULES"] = "^ib"
    with _loading:
        before = copies()
        try:
            yield
        finally:
            for file in copies() - before:
                library = ctypes.CDLL(file)
                _give_sighup_back(library)
                for name, value in _not_set_by_user(options).items():
                    library.ucs_global_opts_set_value(name.encode(), value.encode())
                log.capture(library)


def copies() -> set[str]:
    """The loaded files of libucs, which holds UCX's global options. Some wheels add a hash to its name."""
    return {str(file) for file in mapped_files() if file.name.startswith(("libucs.so", "libucs-"))}


def _give_sighup_back(library: ctypes.CDLL) -> None:
    """On loading, UCX takes SIGHUP as the signal to start debugging, and so swallows it."""
    taken = ctypes.create_string_buffer(64)
    library.ucs_global_opts_get_value(b"DEBUG_SIGNO", taken, ctypes.c_size_t(len(taken)))
    if taken.value == b"HUP" and "UCX_DEBUG_SIGNO" not in os.environ:
        library.ucs_debug_disable_signal(int(signal.SIGHUP))


def _not_set_by_user(options: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in options.items() if f"UCX_{name}" not in os.environ}
