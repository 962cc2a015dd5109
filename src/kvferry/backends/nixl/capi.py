"""NIXL's C API through ctypes. Calls release the GIL."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from kvferry.backends.ucx.introspect import mapped_files
from kvferry.errors import BackendError

SUCCESS, NOT_FOUND = 0, -6
DRAM, VRAM = 0, 1
SYNC_STRICT, SYNC_READERS_WRITER = 1, 2

_FILE_NAME = "libnixl_capi.so"
_FIX = "pip install --upgrade 'kvferry[nixl]'"
_ERRORS = {-1: "invalid parameter", -2: "backend error", -3: "invalid state", -4: "exception", NOT_FOUND: "not found"}

_SET_MIN_LOG_LEVEL = re.compile(rb"_ZN4absl\w*14SetMinLogLevelE\w+")  # Abseil's version is part of the name
_FATAL = 3

_LIBC = ctypes.CDLL(None)
_LIBC.free.argtypes, _LIBC.free.restype = [c_void_p], None


class AgentConfig(ctypes.Structure):
    _fields_ = (
        ("progress_thread", c_bool),
        ("listen_thread", c_bool),
        ("listen_port", c_int),
        ("thread_sync", c_int),
        ("num_workers", c_uint),
        ("progress_delay_us", c_uint64),
        ("listen_delay_us", c_uint64),
        ("telemetry", c_bool),
    )


_HANDLE, _OUT, _SIZE_OUT = c_void_p, POINTER(c_void_p), POINTER(c_size_t)
_ARGUMENTS: dict[str, list[Any]] = {
    "create_configured_agent": [c_char_p, POINTER(AgentConfig), _OUT],
    "destroy_agent": [_HANDLE],
    "get_available_plugins": [_HANDLE, _OUT],
    "string_list_size": [_HANDLE, _SIZE_OUT],
    "string_list_get": [_HANDLE, c_size_t, _OUT],
    "destroy_string_list": [_HANDLE],
    "get_plugin_params": [_HANDLE, c_char_p, _OUT, _OUT],
    "destroy_mem_list": [_HANDLE],
    "create_params": [_OUT],
    "params_add": [_HANDLE, c_char_p, c_char_p],
    "destroy_params": [_HANDLE],
    "create_backend": [_HANDLE, c_char_p, _HANDLE, _OUT],
    "destroy_backend": [_HANDLE],
    "create_reg_dlist": [c_int, _OUT],
    "reg_dlist_add_desc": [_HANDLE, c_size_t, c_size_t, c_uint64, c_char_p, c_size_t],
    "destroy_reg_dlist": [_HANDLE],
    "register_mem": [_HANDLE, _HANDLE, _HANDLE],
    "get_local_md": [_HANDLE, _OUT, _SIZE_OUT],
    "load_remote_md": [_HANDLE, c_char_p, c_size_t, _OUT],
    "agent_make_connection": [_HANDLE, c_char_p, _HANDLE],
    "check_remote_md": [_HANDLE, c_char_p, _HANDLE],
    "invalidate_remote_md": [_HANDLE, c_char_p],
}


class NixlError(BackendError):
    """A call failed. The status says little: NIXL writes the reason to its own log."""

    def __init__(self, function: str, status: int) -> None:
        super().__init__(f"{function}: {_ERRORS.get(status, f'status {status}')}")
        self.function = function


class Library:
    """Functions are named without their prefix `nixl_capi_`. All methods but `status` raise NixlError."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            library = ctypes.CDLL(path)
            self._functions = {name: library[f"nixl_capi_{name}"] for name in _ARGUMENTS}
        except (OSError, AttributeError) as error:
            raise BackendError(f"NIXL's C API cannot be used ({error}): {_FIX}") from error
        for name, function in self._functions.items():
            function.argtypes = _ARGUMENTS[name]

    def status(self, function: str, *arguments: object) -> int:
        return int(self._functions[function](*arguments))

    def call(self, function: str, *arguments: object) -> int:
        status = self.status(function, *arguments)
        if status < 0:
            raise NixlError(function, status)
        return status

    def pointer(self, function: str, *arguments: object) -> int:
        """What the function stores through its last argument."""
        result = c_void_p()
        self.call(function, *arguments, byref(result))
        return result.value or 0

    def size(self, function: str, *arguments: object) -> int:
        result = c_size_t()
        self.call(function, *arguments, byref(result))
        return result.value

    @contextmanager
    def temporary(self, kind: str, *arguments: object) -> Iterator[int]:
        """An object from `create_KIND`, which ends with the block."""
        handle = self.pointer(f"create_{kind}", *arguments)
        try:
            yield handle
        finally:
            self.call(f"destroy_{kind}", handle)

    def silence(self) -> None:
        """Does what NIXL_LOG_LEVEL=FATAL does, if this build allows it."""
        common = Path(self.path).with_name("libnixl_common.so")
        with suppress(OSError, AttributeError):
            if symbol := _SET_MIN_LOG_LEVEL.search(common.read_bytes()):
                ctypes.CDLL(str(common))[symbol[0].decode()](_FATAL)

    def plugins(self, agent: int) -> list[str]:
        names = self.pointer("get_available_plugins", agent)
        try:
            indexes = range(self.size("string_list_size", names))
            return [ctypes.string_at(self.pointer("string_list_get", names, index)).decode() for index in indexes]
        finally:
            self.call("destroy_string_list", names)

    def load_plugin(self, agent: int, plugin: str) -> None:
        """Asking for a plugin's parameters loads its libraries, and starts nothing."""
        memory_types, params = c_void_p(), c_void_p()
        self.call("get_plugin_params", agent, plugin.encode(), byref(memory_types), byref(params))
        self.call("destroy_mem_list", memory_types)
        self.call("destroy_params", params)

    def create_backend(self, agent: int, plugin: str, settings: dict[str, str]) -> None:
        with self.temporary("params") as params:
            for name, value in settings.items():
                self.call("params_add", params, name.encode(), value.encode())
            backend = self.pointer("create_backend", agent, plugin.encode(), params)
        self.call("destroy_backend", backend)  # only the handle: the agent owns the backend

    def register(self, agent: int, address: int, nbytes: int, device: int | None) -> None:
        with self.temporary("reg_dlist", memory_type(device)) as descriptors:
            self.call("reg_dlist_add_desc", descriptors, address, nbytes, device or 0, None, 0)
            self.call("register_mem", agent, descriptors, None)

    def local_metadata(self, agent: int) -> bytes:
        data, size = c_void_p(), c_size_t()
        self.call("get_local_md", agent, byref(data), byref(size))
        try:
            return ctypes.string_at(data, size.value)
        finally:
            _LIBC.free(data)

    def load_remote_metadata(self, agent: int, metadata: bytes) -> str:
        """The peer's name."""
        name = self.pointer("load_remote_md", agent, metadata, len(metadata))
        try:
            return ctypes.string_at(name).decode()
        finally:
            _LIBC.free(name)


def memory_type(device: int | None) -> int:
    return DRAM if device is None else VRAM


@cache
def load() -> Library:
    """The C API beside the libnixl that the process has loaded."""
    folders = [file.parent for file in mapped_files() if file.name.startswith("libnixl.so")]
    for folder in folders:
        if (folder / _FILE_NAME).exists():
            return Library(str(folder / _FILE_NAME))
    raise BackendError(f"this build of NIXL has no {_FILE_NAME} beside its libnixl.so: {_FIX}")
