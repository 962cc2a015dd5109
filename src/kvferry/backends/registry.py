"""Finds backends by name, and says which to try for a peer."""

import importlib
import logging
import threading
from collections.abc import Callable, Container, Iterator
from importlib.metadata import entry_points

from kvferry.backends.backend import Backend, Inlet, Outlet
from kvferry.backends.context import Context
from kvferry.backends.fabric import InapplicableError
from kvferry.backends.native_ends import NativeInlet, NativeOutlet
from kvferry.backends.python_ends import PythonEnds
from kvferry.errors import BackendError, KVFerryError, UsageError

log = logging.getLogger("kvferry")

_BUILT_IN = {
    "cuda_ipc": "CudaIpcBackend",
    "shm": "ShmBackend",
    "nixl": "NixlBackend",
    "ucx": "UcxBackend",
    "tcp": "TcpBackend",
}
_HOST_BACKENDS = ("shm", "nixl", "tcp")
_GPU_BACKENDS = ("cuda_ipc", *_HOST_BACKENDS)


def names() -> list[str]:
    """The built-in backends, then those of the `kvferry.backends` entry point."""
    return list(dict.fromkeys([*_BUILT_IN, *entry_points(group="kvferry.backends").names]))


def _load(name: str) -> type[Backend]:
    try:
        if name in _BUILT_IN:
            backend = getattr(importlib.import_module(f"kvferry.backends.{name}"), _BUILT_IN[name])
        elif entries := entry_points(group="kvferry.backends", name=name):
            backend = entries[name].load()
        else:
            raise UsageError(f"unknown backend {name!r}; use auto, {', '.join(names())}")
    except (ImportError, AttributeError) as error:
        raise BackendError(f"backend {name!r} cannot be loaded: {error}") from error
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise BackendError(f"the entry point of backend {name!r} is not a subclass of kvferry.backends.Backend")
    return backend


class Backends:
    """One Transceiver's backends. A named one starts at once, so that it fails at start-up; `auto` waits for a peer."""

    def __init__(self, context: Context, python_ends: PythonEnds) -> None:
        self.context, self._python_ends = context, python_ends
        self._started: dict[str, Backend] = {}
        self._setup = threading.RLock()  # links are made on threads of their own, and share backends and rings
        config = context.config
        if config.backend in _BUILT_IN:
            self._get(config.backend)
        elif config.direct or config.nixl_plugin != "UCX":
            self._get("nixl")

    def start_plugin(self) -> None:
        """A named backend of another package is promised the thread that makes the Transceiver."""
        if (name := self.context.config.backend) != "auto" and name not in _BUILT_IN:
            self._get(name)

    def inlets(
        self, peer_backend: str, passed_over: list[str], given_up: Container[str]
    ) -> Iterator[tuple[str, str, Inlet]]:
        """(backend, route, inlet) for each way to try, best first. Reasons for skipping one go to `passed_over`.

        A backend that is added to `given_up` offers no further route.
        """
        named = [name for name in (self.context.config.backend, peer_backend) if name != "auto"]
        auto_order = _HOST_BACKENDS if self.context.table.device is None else _GPU_BACKENDS
        for name in named[:1] or auto_order:
            try:
                routes = self._get(name).routes
            except Exception as error:
                passed_over.append(f"{name}: {error}")
                continue
            for route in routes:
                if name in given_up:
                    break
                try:
                    with self._setup:
                        inlet = self._get(name).inlet(route)
                except InapplicableError:
                    continue
                except Exception as error:
                    passed_over.append(f"{name}: {error}")
                else:
                    yield name, route, inlet

    def outlet(self, name: str, route: str, greeting: bytes) -> Outlet:
        with self._setup:
            return self._get(name).outlet(route, greeting)

    def bind(
        self, end: Inlet | Outlet, chunk_bytes: int, broken: Callable[[KVFerryError], None]
    ) -> tuple[tuple[int | None, int | None, int, int], Callable[[], None]]:
        """The ChunkSpec of csrc/protocol/endpoint.h for one end of a link, and the function that closes that end."""
        chunks = end.ring._number if end.ring else None, end.max_chunks, min(chunk_bytes, self.context.chunk_bytes)
        if isinstance(end, NativeInlet | NativeOutlet):
            return (end.mover, *chunks), end.close
        if isinstance(end, Outlet) and getattr(end.post, "__func__", None) is Outlet.post:  # the receiver pulls
            return (None, *chunks), end.close
        mover, close = self._python_ends.add(end, broken)
        return (mover, *chunks), close

    def close(self) -> None:
        for name, backend in self._started.items():
            try:
                backend.close()
            except Exception:
                log.exception("cannot close backend %s", name)
        self._started.clear()

    def _get(self, name: str) -> Backend:
        config = self.context.config
        if config.backend not in ("auto", name):
            raise BackendError(f"the peer is set to backend {config.backend!r}")
        if name == "tcp" and not config.allow_tcp_fallback:
            raise BackendError("allow_tcp_fallback is off")
        with self._setup:
            if name not in self._started:
                self._started[name] = _load(name)(self.context)
            return self._started[name]
