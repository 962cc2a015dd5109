"""Asks a loaded copy of UCX which transport carries an endpoint's reads. Neither NIXL nor UCXX passes that on."""

import ctypes
import math
import re
import threading
from collections.abc import Callable, Iterable
from ctypes import c_char_p, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from kvferry.backends.ucx.tables import read_tables

_LIBC = ctypes.CDLL(None)
_LIBC.open_memstream.restype = c_void_p

_log_level = threading.Lock()


class Endpoint(NamedTuple):
    worker: int
    handle: int


def mapped_files() -> list[Path]:
    """The files that the process has mapped, its libraries among them."""
    names = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    return [Path(name) for name in sorted(names) if name.startswith("/")]


def loaded(file_name: str) -> list["UcxLibrary"]:
    """The copy of UCX behind each loaded library of this name. Wheels bring their own."""
    return [UcxLibrary(str(file)) for file in mapped_files() if file.name == file_name]


class UcxLibrary:
    """UCX keeps a tree of its objects, `/ucp/context/NAME/worker/NAME/ep/ADDRESS`, that gives their handles."""

    def __init__(self, user: str) -> None:
        """`user` is the file of a loaded library that links to UCX."""
        self._ucx = ctypes.CDLL(user)
        self._set_option = ctypes.PyDLL(user).ucs_global_opts_set_value  # keeps the GIL

    def accepts(self, name: str, value: str) -> bool:
        """Whether a context can take this option. A transport's options are unknown unless its module has loaded."""
        config = c_void_p()
        if status(self._ucx.ucp_config_read(None, None, ctypes.byref(config))):
            return False
        refused = status(self._ucx.ucp_config_modify(config, name.encode(), value.encode()))
        self._ucx.ucp_config_release(config)
        return not refused

    def endpoints(self, context: str) -> set[Endpoint]:
        """Those of a context that NIXL has made, which names each worker `CONTEXT:NUMBER`."""
        found = set()
        folder = f"/ucp/context/{context}/worker"
        for number in self._list(folder).split(context)[1:]:
            worker = f"{folder}/{context}{number}"
            self._list(worker)  # makes UCX bring the folders below it up to date
            for name in self._list(f"{worker}/ep").split("0x")[1:]:
                found.add(Endpoint(self._handle(worker), int(name, 16)))
        return found

    def has_context(self, context: str) -> bool:
        return context in self._list("/ucp/context")

    def _handle(self, worker: str) -> int:
        text = ctypes.create_string_buffer(256)  # room for a ucs_string_buffer_t
        self._ucx.ucs_string_buffer_init(text)
        self._ucx.ucs_vfs_path_read_file(f"{worker}/memory_address".encode(), text)
        self._ucx.ucs_string_buffer_cstr.restype = c_char_p
        address = self._ucx.ucs_string_buffer_cstr(text)
        self._ucx.ucs_string_buffer_cleanup(text)
        return int(address, 16)

    def transport(self, endpoints: Iterable[Endpoint], operation: str, on_gpu: bool) -> str:
        """`endpoints` lead to one peer. `operation` is part of a table's title, which UCX makes on its first use."""
        about_endpoint = ""
        for worker, endpoint in endpoints:
            about_endpoint = _printed(self._ucx.ucp_ep_print_info, c_void_p(endpoint))
            about_worker = _printed(self._print_worker, c_void_p(worker))
            if transport := transport_in_tables(about_endpoint, about_worker, operation, on_gpu):
                return transport
        return transport_in_lanes(about_endpoint, on_gpu)

    def _print_worker(self, worker: c_void_p, stream: c_void_p) -> None:
        """A worker shows its tables only at log level debug, which is a setting of the whole process.

        What other threads log meanwhile is dropped. But a thread that selects a new protocol prints its table past
        the log handlers, into the log's file. That is standard output unless the log is captured, so the level is
        raised for one call, with only one wait for the GIL.
        """
        with _log_level:
            level = ctypes.create_string_buffer(64)
            self._ucx.ucs_global_opts_get_value(b"LOG_LEVEL", level, c_size_t(len(level)))
            self._ucx.ucs_log_push_handler(self._ucx.ucs_empty_function_return_zero)
            self._set_option(b"LOG_LEVEL", b"debug")
            try:
                self._ucx.ucp_worker_print_info(worker, stream)
            finally:
                self._set_option(b"LOG_LEVEL", level)
                self._ucx.ucs_log_pop_handler()

    def _list(self, folder: str) -> str:
        """The names, run together. UCX holds a lock meanwhile, so a Python callback could deadlock on the GIL."""
        return _printed(self._ucx.ucs_vfs_path_list_dir, folder.encode(), _LIBC.fputs)


def transport_in_tables(about_endpoint: str, about_worker: str, operation: str, on_gpu: bool) -> str:
    """From the worker's table for large reads on this endpoint. Empty if it shows none."""
    config = re.search(r"cfg#(\d+)", about_endpoint)
    for table in read_tables(about_worker):
        if not config or table.config != int(config[1]) or operation not in table.operation:
            continue
        into_gpu = re.search(r"into +cuda", table.operation) is not None
        protocol = table.protocol_for(math.inf)
        if protocol and into_gpu == on_gpu:
            lanes = ", ".join(protocol.lanes)
            return f"{lanes} (software emulation)" if protocol.emulated else lanes
    return ""


def transport_in_lanes(about_endpoint: str, on_gpu: bool) -> str:
    found = re.findall(r"lane\[\d+\]: *\d+:(\S+)\.\d+ (.*)", about_endpoint)
    usable = [(name, roles) for name, roles in found if not name.startswith("cma" if on_gpu else "cuda")]
    bulk = [name for name, roles in usable if "rma_bw" in roles] or [name for name, _ in usable]
    return ", ".join(dict.fromkeys(bulk))


def status(returned: int) -> int:
    """A ucs_status_t is one byte wide."""
    return ctypes.c_int8(returned).value


def _printed(function: Callable[..., object], *arguments: object) -> str:
    """What a C function writes to the stream that it takes last."""
    text, size = c_char_p(), c_size_t()
    stream = c_void_p(_LIBC.open_memstream(ctypes.byref(text), ctypes.byref(size)))
    function(*arguments, stream)
    _LIBC.fclose(stream)
    printed = (text.value or b"").decode(errors="replace")
    _LIBC.free(text)
    return printed
