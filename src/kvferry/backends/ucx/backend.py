"""Any fabric that UCX reaches, through UCXX: each chunk is one tagged message from ring to ring.

A message lands only in a slot that the receiver has posted for it. UCXX's own thread makes all progress.
"""

import ctypes
import logging
import os
import secrets
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import msgspec

from kvferry.backends import fabric
from kvferry.backends.backend import Backend, Inlet, Outlet
from kvferry.backends.context import Context
from kvferry.backends.copier import Cancel, Copy
from kvferry.backends.mapped import machine
from kvferry.backends.ring import WINDOW
from kvferry.backends.ucx import environment
from kvferry.backends.ucx.importing import import_ucxx
from kvferry.backends.ucx.introspect import Endpoint, UcxLibrary
from kvferry.backends.ucx.listeners import Listeners
from kvferry.backends.ucx.log import explained
from kvferry.backends.ucx.renewal import Renewing
from kvferry.errors import BackendError, PeerLostError
from kvferry.native.cuda.packages import install_command
from kvferry.reactor import Done

_SEQUENCE = (1 << 16) - 1  # these bits of a tag count chunks; the others name the link
_CLOSE_S = 1.0
_SETTINGS = {
    "CMA_MEMORY_INVALIDATE": "y",  # else UCX uses TCP within a host; a stale read is harmless, as it cannot commit
    "RNDV_THRESH": "8192",
}


class _Greeting(msgspec.Struct, array_like=True):
    worker: bytes
    link: int
    on_gpu: bool
    only_on: bytes | None  # the machine, if the receiver listens on loopback alone


class _Reply(msgspec.Struct, array_like=True):
    worker: bytes
    on_gpu: bool


class UcxBackend(Backend):
    name = "ucx"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.routes = fabric.routes(context)
        self.loopback = fabric.is_loopback(context.config.host)
        with environment.loading_ucx(MEMTYPE_CACHE="n"):  # that cache can take GPU memory for host memory
            try:
                self.api = import_ucxx("_lib.libucxx")
                self.array = import_ucxx("_lib.arr").Array
            except ModuleNotFoundError as error:
                raise BackendError(f"UCXX is not installed: {install_command('ucx')}") from error
        self.workers = Renewing(partial(_Worker, self.api, self.loopback, context.table.device))

    def inlet(self, route: str) -> Inlet:
        return _UcxInlet(self, route != "host")

    def outlet(self, route: str, greeting: bytes) -> Outlet:
        peer = msgspec.msgpack.decode(greeting, type=_Greeting)
        if peer.only_on not in (None, machine()):
            raise BackendError("the receiver listens only on loopback, and UCX connects both ways: set its `host`")
        return _UcxOutlet(self, peer)

    def close(self) -> None:
        self.workers.close()


class _Worker:
    """A context of UCX, its only worker, and the thread that makes its progress."""

    def __init__(self, api: Any, loopback: bool, device: int | None) -> None:
        self.listeners = Listeners()
        with environment.current(device), explained(logging.WARNING), self.listeners.opening():
            options = _options(UcxLibrary(api.__file__), loopback, device)
            try:
                library = api.UCXContext(options, (api.Feature.TAG, api.Feature.AM, api.Feature.WAKEUP))
                self.ucxx = api.UCXWorker(library, enable_delayed_submission=True)
            except api.UCXError as error:
                raise BackendError(f"UCX cannot start ({error}): check UCX_TLS and UCX_NET_DEVICES") from error
        self.reaches_gpu = device is not None and bool(library.cuda_support)
        self.address: bytes = self.ucxx.address.tobytes()
        self.ucxx.set_progress_thread_start_callback(environment.current(device).__enter__)
        self.ucxx.start_progress_thread(polling_mode=False, epoll_timeout=environment.IDLE_POLL_MS)

    def close(self) -> None:
        self.listeners.forget()
        self.ucxx.stop_progress_thread()
        del self.ucxx


def _options(ucx: UcxLibrary, loopback: bool, device: int | None) -> dict[str, str]:
    """UCXX would refuse to start over an option for a transport that is absent."""
    settings = dict(_SETTINGS)
    if device is not None and "UCX_RNDV_FRAG_MEM_TYPE" not in os.environ:  # the option's older name
        settings["RNDV_FRAG_MEM_TYPES"] = "cuda"
    options = environment.context_options(loopback, device, **settings)
    return {name: value for name, value in options.items() if ucx.accepts(name, value)}


class _Pipe:
    """An endpoint, and its hold on a worker. Closing it ends its messages with an error."""

    def __init__(self, backend: UcxBackend, link: int) -> None:
        self._backend, self._link = backend, link
        self._sequence = 0
        self._recent: deque[Any] = deque(maxlen=WINDOW + 1)
        self.worker = backend.workers.take()
        self.endpoint: Any = None

    def connect(self, peer: bytes, on_gpu: bool) -> None:
        api, worker, self.on_gpu = self._backend.api, self.worker.ucxx, on_gpu
        address = api.UCXAddress.create_from_buffer(peer)
        with explained():
            try:
                self.endpoint = worker.create_endpoint_from_worker_address(address, endpoint_error_handling=True)
            except api.UCXError as error:
                hint = "check the firewalls of both sides, `host` and UCX_NET_DEVICES"
                raise BackendError(f"UCX finds no way to the peer ({error}): {hint}") from error

    def start(self, operation: Callable[[Any, Any], Any], address: int, nbytes: int) -> Callable[[], bool]:
        """Both ends number their messages alike. The result is true once this one has ended, or raises."""
        api = self._backend.api
        if self.on_gpu:
            interface = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
            memory: object = SimpleNamespace(__cuda_array_interface__=interface)
        else:
            memory = (ctypes.c_uint8 * nbytes).from_address(address)
        self._sequence += 1
        try:
            request = operation(self._backend.array(memory), api.UCXXTag(self._link | self._sequence & _SEQUENCE))
        except api.UCXError as error:
            raise PeerLostError(f"the UCX connection to the peer broke: {error}") from error
        self._recent.append(request)

        def ended() -> bool:
            if not request.completed:
                return False
            try:
                request.check_error()
            except (api.UCXConnectionResetError, api.UCXEndpointTimeoutError, api.UCXCanceledError) as error:
                raise PeerLostError(f"the UCX connection to the peer broke: {error}") from error
            return True

        return ended

    def close(self) -> None:
        self._backend.context.reactor.clean_up(self.disconnect)

    def disconnect(self) -> None:
        """As `close`, but off the reactor, and it blocks."""
        try:
            if self.endpoint is not None:
                self._close_endpoint()
        finally:
            self._backend.workers.give(self.worker)

    def _close_endpoint(self) -> None:
        """A cancelled send keeps the worker alive until it is counted, by a method that UCXX offers only in C++."""
        self.endpoint.close_blocking()
        deadline = time.monotonic() + _CLOSE_S
        while time.monotonic() < deadline and not all(request.completed for request in self._recent):
            time.sleep(0.001)
        if count := getattr(ctypes.CDLL(self._backend.api.__file__), "_ZNK4ucxx8Endpoint16getCancelingSizeEv", None):
            count(ctypes.c_void_p(self.endpoint.ucxx_ptr))
        self._recent.clear()
        self.endpoint = None


class _UcxInlet(fabric.FabricInlet):
    staged = True

    def __init__(self, backend: UcxBackend, on_gpu: bool) -> None:
        super().__init__(backend.context)
        link, only_on = secrets.randbits(63) & ~_SEQUENCE, machine() if backend.loopback else None
        self._library, self._pipe = UcxLibrary(backend.api.__file__), _Pipe(backend, link)
        worker = self._pipe.worker
        self.greeting = msgspec.msgpack.encode(_Greeting(worker.address, link, on_gpu and worker.reaches_gpu, only_on))

    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        sender = msgspec.msgpack.decode(reply, type=_Reply)
        self._pipe.connect(sender.worker, sender.on_gpu)
        with explained():
            self.probe(0, self.context.ring("probe", sender.on_gpu))
        endpoint = Endpoint(self._pipe.endpoint.worker_handle, self._pipe.endpoint.handle)
        transport = self._library.transport([endpoint], "rendezvous data fetch", sender.on_gpu)
        self.accept(transport or "UCX", sender.on_gpu, peer)

    def complete(self, reply: bytes) -> None:
        self.ring = self.context.ring("receive", self._pipe.on_gpu)

    def read(self, copy: Copy, tag: int, done: Done) -> Cancel:
        self.context.reactor.watch(self._pipe.start(self._pipe.endpoint.tag_recv, copy.dst, copy.nbytes), done)
        return lambda: False

    def close(self) -> None:
        self._pipe.close()


class _UcxOutlet(fabric.FabricOutlet):
    def __init__(self, backend: UcxBackend, peer: _Greeting) -> None:
        self._context, self._pipe = backend.context, _Pipe(backend, peer.link)
        on_gpu = peer.on_gpu and self._pipe.worker.reaches_gpu
        super().__init__(msgspec.msgpack.encode(_Reply(self._pipe.worker.address, on_gpu)))
        try:
            probe = self._context.ring("probe", on_gpu)
            self._pipe.connect(peer.worker, on_gpu)
            self._pipe.start(self._pipe.endpoint.tag_send, probe.address, probe.nbytes)
        except Exception:
            self._pipe.disconnect()
            raise

    def complete(self) -> None:
        self.ring, self.reply = self._context.ring("send", self._pipe.on_gpu), b""

    def post(self, copy: Copy, tag: int, done: Done) -> None:
        """The receiver sees a failure too, so nobody watches the send."""
        self._pipe.start(self._pipe.endpoint.tag_send, copy.src, copy.nbytes)

    def close(self) -> None:
        self._pipe.close()
