"""Asks a loaded copy of UCX which transport carries an endpoint's reads. Neither NIXL nor UCXX passes that on."""

import ctypes
import re
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_size_t, c_void_p
from pathlib import Path

_LISTER = ctypes.CFUNCTYPE(None, c_char_p, c_void_p)
_CONFIG = re.compile(r"cfg#\d+\b")
_READ = re.compile(r"ucp_get|rendezvous data fetch")
_LARGE = re.compile(r"\.\.inf *\|([^|]*)\|([^|]*)\|")
_LANE = re.compile(r"(?<![\w/:.-])[a-z]\w*/[\w:.-]+")

_log_level = threading.Lock()


def loaded() -> list["UcxLibrary"]:
    """Wheels bring their own copies, so a process may have several."""
    files = {Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    return [UcxLibrary(path) for path in sorted(files) if re.match(r"libucp[-.]", path.name) and path.exists()]


class UcxLibrary:
    """UCX keeps a tree of its objects, `/ucp/context/NAME/worker/NAME/ep/ADDRESS`, that gives their handles."""

    def __init__(self, path: Path) -> None:
        self._ucx = ctypes.CDLL(str(path))

    def workers(self, context: str) -> list[str]:
        folder = f"/ucp/context/{context}/worker"
        return [f"{folder}/{name}" for name in self._list(folder)]

    def endpoints(self, worker: str) -> set[int]:
        return {int(name, 16) for name in self._list(f"{worker}/ep")}

    def owns(self, endpoint: int) -> bool:
        return any(endpoint in self.endpoints(w) for name in self._list("/ucp/context") for w in self.workers(name))

    def handle(self, worker: str) -> int:
        text = ctypes.create_string_buffer(256)  # room for a ucs_string_buffer_t
        self._ucx.ucs_string_buffer_init(text)
        self._ucx.ucs_vfs_path_read_file(f"{worker}/memory_address".encode(), text)
        self._ucx.ucs_string_buffer_cstr.restype = c_char_p
        address = self._ucx.ucs_string_buffer_cstr(text)
        self._ucx.ucs_string_buffer_cleanup(text)
        return int(address, 16)

    def transport(self, worker: int, endpoint: int, on_gpu: bool) -> str:
        """Call it after a read has ended, and while nothing can close the endpoint."""
        about_endpoint = _printed(self._ucx.ucp_ep_print_info, endpoint)
        with _log_level:  # a worker shows its tables only at level debug; what other threads log meanwhile is dropped
            level = ctypes.create_string_buffer(64)
            self._ucx.ucs_global_opts_get_value(b"LOG_LEVEL", level, c_size_t(len(level)))
            self._ucx.ucs_log_push_handler(self._ucx.ucs_empty_function_return_zero)
            self._ucx.ucs_global_opts_set_value(b"LOG_LEVEL", b"debug")
            try:
                about_worker = _printed(self._ucx.ucp_worker_print_info, worker)
            finally:
                self._ucx.ucs_global_opts_set_value(b"LOG_LEVEL", level)
                self._ucx.ucs_log_pop_handler()
        return read_transport(about_endpoint, about_worker, on_gpu)

    def _list(self, folder: str) -> list[str]:
        names: list[str] = []
        self._ucx.ucs_vfs_path_list_dir(folder.encode(), _LISTER(lambda name, _: names.append(name.decode())), None)
        return names


def read_transport(about_endpoint: str, about_worker: str, on_gpu: bool) -> str:
    """From the worker's table for large reads on this endpoint; where it shows none, from the endpoint's lanes."""
    if config := _CONFIG.search(about_endpoint):
        for table in re.split(r"(?=cfg#)", about_worker):
            title = " ".join(line for line in table.splitlines() if not re.search(r"\| *\d", line))
            ours = re.match(rf"{config[0]}\b", table) and _READ.search(title)
            if ours and bool(re.search(r"into +cuda", title)) == on_gpu and (row := _LARGE.search(table)):
                lanes = ", ".join(dict.fromkeys(_LANE.findall(row[2])))
                return f"{lanes} (software emulation)" if "emulation" in row[1] else lanes
    found = re.findall(r"lane\[\d+\]: *\d+:(\S+)\.\d+ (.*)", about_endpoint)
    usable = [(name, roles) for name, roles in found if not name.startswith("cma" if on_gpu else "cuda")]
    bulk = [name for name, roles in usable if "rma_bw" in roles] or [name for name, _ in usable]
    return ", ".join(dict.fromkeys(bulk))


def _printed(function: Callable[[c_void_p, c_void_p], object], handle: int) -> str:
    libc, text, size = ctypes.CDLL(None), c_char_p(), c_size_t()
    libc.open_memstream.restype = c_void_p
    stream = c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(size)))
    function(c_void_p(handle), stream)
    libc.fclose(stream)
    printed = (text.value or b"").decode(errors="replace")
    libc.free(text)
    return printed
