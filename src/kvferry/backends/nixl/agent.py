"""A NIXL agent. It uses the bindings themselves, because NIXL's Python class gives its progress thread a whole core."""

import importlib
import secrets
import sys
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from kvferry.backends.fabric import IDLE_POLL_MS, current, ucx_defaults
from kvferry.backends.ucx import introspect
from kvferry.cache.blocks import Int64s
from kvferry.errors import BackendError

PACKAGES = ("nixl_cu13", "nixl_cu12", "nixl")


def package() -> Any:
    """The build that the process already uses, else the one for torch's CUDA, else any."""
    cuda = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None) or "?"
    for name in sorted(PACKAGES, key=lambda name: (name not in sys.modules, not name.endswith(cuda[:2]))):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name != name:
                raise
    raise BackendError("NIXL is not installed: pip install 'kvferry[nixl]'")


class Agent:
    """Thread-safe. Memory stays registered until `close`."""

    def __init__(self, plugin: str, loopback: bool, device: int | None) -> None:
        self._plugin, self._device, self._name = plugin, device, f"kvferry-{secrets.token_hex(8)}"
        self._lock = threading.Lock()
        self._registered: dict[tuple[int, int], Any] = {}
        self._links: Counter[str] = Counter()
        self._endpoints: dict[str, set[int]] = {}
        self._handles: set[int] = set()
        with ucx_defaults(loopback, device):
            nixl = self._nixl = importlib.import_module(f"{package().__name__}._bindings")
            config = nixl.nixlAgentConfig()
            config.useProgThread, config.pthrDelay = True, IDLE_POLL_MS * 1000
            config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
            self._agent = nixl.nixlAgent(self._name, config)
            if plugin not in (plugins := self._agent.getAvailPlugins()):
                raise BackendError(f"NIXL has no plugin {plugin!r}: set nixl_plugin to one of {', '.join(plugins)}")
            try:
                self._agent.createBackend(plugin, {})
            except Exception as error:
                hint = "check UCX_TLS and UCX_NET_DEVICES" if plugin == "UCX" else "install its library and driver"
                raise BackendError(f"NIXL cannot start its {plugin} plugin ({error}): {hint}") from error

    def register(self, ranges: Iterable[tuple[int, int]], device: int | None) -> None:
        with self._lock, current(device):
            for span in ranges:
                if span not in self._registered:
                    descriptors = self._nixl.nixlRegDList(self._kind(device), [(*span, device or 0, "")])
                    try:
                        self._agent.registerMem(descriptors, [])
                    except Exception as error:
                        where = "host" if device is None else "GPU"
                        raise BackendError(
                            f"NIXL cannot register {span[1]} bytes of {where} memory ({error}): check `ulimit -l`"
                        ) from error
                    self._registered[span] = descriptors

    def metadata(self) -> bytes:
        try:
            return bytes(self._agent.getLocalMD())
        except Exception as error:
            raise BackendError(f"NIXL's {self._plugin} plugin does not reach other processes ({error})") from error

    def connect(self, metadata: bytes) -> str:
        """The peer's name. A link that is still ending shares its connection with the next one to the same peer."""
        with self._lock, current(self._device):
            before = self._all_endpoints()
            try:
                name: str = self._agent.loadRemoteMD(metadata).decode()
            except Exception as error:
                raise BackendError(
                    f"NIXL finds no way to the peer ({error}): check its devices on both sides"
                ) from error
            self._links[name] += 1
            self._endpoints[name] = self._all_endpoints() - before or self._endpoints.get(name, set())
        return name

    def disconnect(self, name: str) -> None:
        """Only once the link's reads have ended: NIXL forgets how they are doing."""
        with self._lock:
            self._links[name] -= 1
            if not self._links[name]:
                del self._links[name], self._endpoints[name]
                if self._agent and self._knows(name):
                    self._agent.invalidateRemoteMD(name)

    def transport(self, name: str, on_gpu: bool) -> str:
        if self._worker:
            ucx, worker = self._worker
            handle = ucx.handle(worker)
            with self._lock:
                for endpoint in self._endpoints[name] & self._all_endpoints():
                    return ucx.transport(handle, endpoint, "ucp_get", on_gpu) or self._plugin
        return self._plugin

    def read(self, name: str, pieces: Int64s, device: int | None, their_device: int | None) -> int:
        """Post rows of (source, destination, size). On one host, this may do the whole copy."""
        source, destination, size = pieces.T
        local, remote = self._list(destination, size, device), self._list(source, size, their_device)
        handle: int = self._agent.createXferReq(self._nixl.NIXL_READ, local, remote, name)
        self._handles.add(handle)
        try:
            with current(device):
                self._agent.postXferReq(handle)
        except Exception:
            self._release(handle)
            raise
        return handle

    def ended(self, handle: int) -> bool:
        """Raises if the read failed. Once it is true or has raised, the handle is gone."""
        status = None
        try:
            status = self._agent.getXferStatus(handle)
        finally:
            if status != self._nixl.NIXL_IN_PROG:
                self._release(handle)
        return bool(status == self._nixl.NIXL_SUCCESS)

    def send(self, name: str, message: bytes) -> None:
        self._agent.genNotif(name, message)

    def received(self) -> list[bytes]:
        return [message for messages in self._agent.getNotifs({}).values() for message in messages]

    def is_disconnect(self, error: Exception) -> bool:
        return isinstance(error, self._nixl.nixlRemoteDisconnectError)

    def close(self) -> None:
        """Ends the connections, and with them the reads that are still running in either direction."""
        for handle in list(self._handles):
            self._release(handle)
        with self._lock, current(self._device):
            self._agent = None

    @cached_property
    def _worker(self) -> tuple[introspect.UcxLibrary, str] | None:
        copies = introspect.loaded("libplugin_UCX.so")
        return next(((ucx, worker) for ucx in copies if (worker := ucx.worker(self._name))), None)

    def _all_endpoints(self) -> set[int]:
        return self._worker[0].endpoints(self._worker[1]) if self._worker else set()

    def _knows(self, name: str) -> bool:
        """NIXL forgets a peer by itself when the connection breaks."""
        nothing = self._nixl.nixlXferDList(self._nixl.DRAM_SEG)
        return bool(self._agent.checkRemoteMD(name, nothing) == self._nixl.NIXL_SUCCESS)

    def _release(self, handle: int) -> None:
        self._handles.remove(handle)
        with suppress(Exception):  # it reports the read's failure once more
            self._agent.releaseXferReq(handle)

    def _kind(self, device: int | None) -> Any:
        return self._nixl.DRAM_SEG if device is None else self._nixl.VRAM_SEG

    def _list(self, addresses: Int64s, sizes: Int64s, device: int | None) -> Any:
        rows = np.empty((len(sizes), 3), np.int64)
        rows[:, 0], rows[:, 1], rows[:, 2] = addresses, sizes, device or 0
        return self._nixl.nixlXferDList(self._kind(device), rows)
