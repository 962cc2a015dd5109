"""A NIXL agent, made through NIXL's C API so that native code can use it without the GIL."""

import importlib
import logging
import os
import secrets
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from kvferry.backends.nixl import capi
from kvferry.backends.ucx import introspect, log
from kvferry.backends.ucx.environment import IDLE_POLL_MS, context_options, current, loading_ucx
from kvferry.backends.ucx.listeners import Listeners
from kvferry.errors import BackendError
from kvferry.native.gpus import driver_version

PACKAGES = ("nixl_cu13", "nixl_cu12", "nixl")

_NAP_US = 1000  # only UCX's progress thread wakes on a descriptor; the others sleep this long after each empty poll


def package() -> Any:
    """The build that the process already uses, else the one for torch's CUDA, else the driver's, else any."""
    cuda = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None)
    if not cuda:
        driver = driver_version()
        cuda = str(driver[0]) if driver else "?"
    for name in sorted(PACKAGES, key=lambda name: (name not in sys.modules, not name.endswith(cuda[:2]))):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name != name:
                raise
    raise BackendError("NIXL is not installed: pip install 'kvferry[nixl]'")


def ucx_params(options: dict[str, str]) -> dict[str, str]:
    """Hands options of a UCX context to NIXL's UCX plugin. No value may hold a comma."""
    return {"engine_config": ",".join(f"{name}={value}" for name, value in options.items())}


class Agent:
    """Thread-safe. Memory stays registered until `close`.

    `handle` is the nixl_capi_agent_t, and `library` the path of the libnixl_capi.so that made it. Whoever uses the
    handle keeps this object alive, and releases its requests before `close`, which sets the handle to 0.

    Without a progress thread, the agent moves only while one of its reads is polled, so it cannot serve others.
    `num_threads` of the core post its reads, and under UCX each has a worker of its own. `ucx_defaults` are further
    options for its UCX context.
    """

    def __init__(
        self,
        plugin: str,
        loopback: bool,
        device: int | None,
        *,
        progress_thread: bool = True,
        num_threads: int = 1,
        ucx_defaults: dict[str, str] | None = None,
    ) -> None:
        self._plugin, self._device, self._num_threads = plugin, device, num_threads
        self._name = f"kvferry-{secrets.token_hex(8)}"
        self._lock = threading.Lock()
        self._registered: set[tuple[int, int]] = set()
        self._links: Counter[str] = Counter()
        self._endpoints: dict[str, set[introspect.Endpoint]] = {}
        self.listeners = Listeners()
        with current(device), log.explained(logging.WARNING):
            try:
                with loading_ucx():
                    package()
                    self._api = capi.load()
                    self.library: str = self._api.path
                    self.handle: int = self._create(progress_thread)
                    self._destroy = weakref.finalize(self, self._api.status, "destroy_agent", self.handle)
                    self._destroy.atexit = False  # a Transceiver first stops those who use the handle
                    self._load_plugin()
                if plugin == "UCX" and log.is_captured() and "NIXL_LOG_LEVEL" not in os.environ:
                    self._api.silence()  # it would only repeat, in several lines, that UCX has failed
                params = {}
                if plugin == "UCX":
                    options = context_options(loopback, device, **ucx_defaults or {})
                    params = ucx_params(options) | {"num_workers": str(num_threads)}
                with self.listeners.opening():
                    self._api.create_backend(self.handle, plugin, params)
            except capi.NixlError as error:
                hint = "check UCX_TLS and UCX_NET_DEVICES" if plugin == "UCX" else "install its library and driver"
                raise BackendError(f"NIXL cannot start its {plugin} plugin ({error}): {hint}") from error

    @property
    def spec(self) -> tuple[str, int, int | None, int]:
        """The struct of csrc/net/nixl/agent.h."""
        return self.library, self.handle, self._device, self._num_threads

    def register(self, ranges: Iterable[tuple[int, int]], device: int | None) -> None:
        with self._lock, current(device), log.explained(logging.WARNING):
            for address, nbytes in ranges:
                if (address, nbytes) in self._registered:
                    continue
                try:
                    self._api.register(self.handle, address, nbytes, device)
                except capi.NixlError as error:
                    where = "host" if device is None else "GPU"
                    raise BackendError(
                        f"NIXL cannot register {nbytes} bytes of {where} memory ({error}): check `ulimit -l`"
                    ) from error
                self._registered.add((address, nbytes))

    def metadata(self) -> bytes:
        with self._lock:
            try:
                return self._api.local_metadata(self.handle)
            except capi.NixlError as error:
                raise BackendError(f"NIXL's {self._plugin} plugin does not reach other processes ({error})") from error

    def connect(self, metadata: bytes) -> str:
        """The peer's name. A link that is still ending shares its connection with the next one to the same peer."""
        with self._lock:
            before = self._all_endpoints()
            name = self._load(metadata)
            self._links[name] += 1
            self._endpoints[name] = self._all_endpoints() - before or self._endpoints.get(name, set())
        return name

    def await_greeting(self, name: str) -> None:
        """Under a plugin that has peers greet each other. The agent can do nothing else meanwhile."""
        with self._lock, current(self._device):
            self._api.call("agent_make_connection", self.handle, name.encode(), None)

    def update(self, metadata: bytes) -> None:
        """Learns of the memory that a connected peer has registered since."""
        with self._lock:
            self._load(metadata)

    def disconnect(self, name: str) -> None:
        """Only once the link's reads have ended: NIXL forgets how they are doing.

        Under other plugins than UCX the peer stays known. LIBFABRIC answers an agent's greeting only once, so a second
        connection would wait for that in vain.
        """
        with self._lock:
            self._links[name] -= 1
            if not self._links[name]:
                del self._links[name], self._endpoints[name]
                if self._plugin == "UCX" and self._knows(name):
                    self._api.call("invalidate_remote_md", self.handle, name.encode())

    def transport(self, name: str, on_gpu: bool) -> str:
        with self._lock:
            if self.handle and self._ucx:
                endpoints = self._endpoints[name] & self._all_endpoints()
                return self._ucx.transport(endpoints, "ucp_get", on_gpu) or self._plugin
        return self._plugin

    def close(self) -> None:
        """Ends the connections, and with them the reads that are still running in either direction."""
        with self._lock, current(self._device):
            self.handle = 0
            self.listeners.forget()
            self._destroy()

    def _create(self, progress_thread: bool) -> int:
        # `transport` looks into UCX's worker beside NIXL, and relies on the worker's own lock.
        # NIXL gives it none if the agent is strict and has no progress thread.
        config = capi.AgentConfig(
            progress_thread=progress_thread,
            progress_delay_us=IDLE_POLL_MS * 1000 if self._plugin == "UCX" else _NAP_US,
            thread_sync=capi.SYNC_STRICT if progress_thread else capi.SYNC_READERS_WRITER,
            num_workers=1,
            listen_delay_us=IDLE_POLL_MS * 1000,
        )
        return self._api.pointer("create_configured_agent", self._name.encode(), config)

    def _load(self, metadata: bytes) -> str:
        with current(self._device), log.explained():
            try:
                return self._api.load_remote_metadata(self.handle, metadata)
            except capi.NixlError as error:
                hint = "check the firewalls and the devices of both sides"
                raise BackendError(f"NIXL finds no way to the peer ({error}): {hint}") from error

    def _load_plugin(self) -> None:
        plugins = self._api.plugins(self.handle)
        if self._plugin not in plugins:
            raise BackendError(f"NIXL has no plugin {self._plugin!r}: set nixl_plugin to one of {', '.join(plugins)}")
        self._api.load_plugin(self.handle, self._plugin)

    @cached_property
    def _ucx(self) -> introspect.UcxLibrary | None:
        return next((ucx for ucx in introspect.loaded("libplugin_UCX.so") if ucx.has_context(self._name)), None)

    def _all_endpoints(self) -> set[introspect.Endpoint]:
        return self._ucx.endpoints(self._name) if self._ucx else set()

    def _knows(self, name: str) -> bool:
        """False after `close`. Some versions of NIXL also forget a peer whose connection has broken."""
        return self._api.status("check_remote_md", self.handle, name.encode(), None) == capi.SUCCESS
