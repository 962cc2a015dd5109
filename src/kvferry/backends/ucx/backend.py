"""Any fabric that UCX reaches, through UCXX: each chunk is one tagged message from ring to ring.

A message lands only in a slot that the receiver has posted for it. UCXX's own thread makes all progress.
"""

import ctypes
import os
import secrets
import time
from collections import deque
from collections.abc import Callable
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
from kvferry.errors import BackendError, PeerLostError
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
        self.routes, device = fabric.routes(context), context.table.device
        self.loopback = fabric.is_loopback(context.config.host)
        with environment.loading_ucx(MEMTYPE_CACHE="n"):  # that cache can take GPU memory for host memory
            try:
                api = self.api = import_ucxx("_lib.libucxx")
                self.array = import_ucxx("_lib.arr").Array
            except ModuleNotFoundError as error:
                raise BackendError("UCXX is not installed: pip install 'kvferry[ucx]'") from error
        with environment.current(device):
            options = _options(UcxLibrary(api.__file__), self.loopback, device)
            try:
                library = api.UCXContext(options, (api.Feature.TAG, api.Feature.AM, api.Feature.WAKEUP))
                self.worker = api.UCXWorker(library, enable_delayed_submission=True)
            except api.UCXError as error:
                raise BackendError(f"UCX cannot start ({error}): check UCX_TLS and UCX_NET_DEVICES") from error
        self.reaches_gpu = device is not None and bool(library.cuda_support)
        self.address: bytes = self.worker.address.tobytes()
        self.worker.set_progress_thread_start_callback(environment.current(device).__enter__)
        self.worker.start_progress_thread(polling_mode=False, epoll_timeout=environment.IDLE_POLL_MS)

    def inlet(self, route: str) -> Inlet:
        return _UcxInlet(self, self.reaches_gpu and route != "host")

    def outlet(self, route: str, greeting: bytes) -> Outlet:
        peer = msgspec.msgpack.decode(greeting, type=_Greeting)
        if peer.only_on not in (None, machine()):
            raise BackendError("the receiver listens only on loopback, and UCX connects both ways: set its `host`")
        return _UcxOutlet(self, peer)

    def close(self) -> None:
        self.worker.stop_progress_thread()
        del self.worker


def _options(ucx: UcxLibrary, loopback: bool, device: int | None) -> dict[str, str]:
    """UCXX would refuse to start over an option for a transport that is absent."""
    settings = dict(_SETTINGS)
    if device is not None and "UCX_RNDV_FRAG_MEM_TYPE" not in os.environ:  # the option's older name
        settings["RNDV_FRAG_MEM_TYPES"] = "cuda"
    options = environment.context_options(loopback, device, **settings)
    return {name: value for name, value in options.items() if ucx.accepts(name, value)}


class _Pipe:
    """An endpoint. Closing it ends its messages with an error."""

    def __init__(self, backend: UcxBackend, worker: bytes, link: int, on_gpu: bool) -> None:
        self._backend, self._link, self._on_gpu = backend, link, on_gpu
        self._sequence = 0
        self._recent: deque[Any] = deque(maxlen=WINDOW + 1)
        address = backend.api.UCXAddress.create_from_buffer(worker)
        try:
            self.endpoint = backend.worker.create_endpoint_from_worker_address(address, endpoint_error_handling=True)
        except backend.api.UCXError as error:
            raise BackendError(f"UCX finds no way to the peer ({error}): check `host` and UCX_NET_DEVICES") from error

    def start(self, operation: Callable[[Any, Any], Any], address: int, nbytes: int) -> Callable[[], bool]:
        """Both ends number their messages alike. The result is true once this one has ended, or raises."""
        api = self._backend.api
        if self._on_gpu:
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
        self._backend.context.reactor.clean_up(self._disconnect)

    def _disconnect(self) -> None:
        """A cancelled send keeps the worker alive until it is counted, by a method that UCXX offers only in C++."""
        self.endpoint.close_blocking()
        deadline = time.monotonic() + _CLOSE_S
        while time.monotonic() < deadline and not all(request.completed for request in self._recent):
            time.sleep(0.001)
        if count := getattr(ctypes.CDLL(self._backend.api.__file__), "_ZNK4ucxx8Endpoint16getCancelingSizeEv", None):
            count(ctypes.c_void_p(self.endpoint.ucxx_ptr))
        self._recent.clear()
        del self.endpoint


class _UcxInlet(fabric.FabricInlet):
    staged = True

    def __init__(self, backend: UcxBackend, on_gpu: bool) -> None:
        super().__init__(backend.context)
        self._backend, self._link = backend, secrets.randbits(63) & ~_SEQUENCE
        self._pipe: _Pipe
        only_on = machine() if backend.loopback else None
        self.greeting = msgspec.msgpack.encode(_Greeting(backend.address, self._link, on_gpu, only_on))

    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        sender = msgspec.msgpack.decode(reply, type=_Reply)
        self._pipe = _Pipe(self._backend, sender.worker, self._link, sender.on_gpu)
        self.probe(0, self.context.ring("probe", sender.on_gpu))
        endpoint = Endpoint(self._pipe.endpoint.worker_handle, self._pipe.endpoint.handle)
        library = UcxLibrary(self._backend.api.__file__ or "")
        transport = library.transport([endpoint], "rendezvous data fetch", sender.on_gpu)
        self.accept(transport or "UCX", sender.on_gpu, peer)
        self.ring = self.context.ring("receive", sender.on_gpu)

    def read(self, copy: Copy, tag: int, done: Done) -> Cancel:
        self.context.reactor.watch(self._pipe.start(self._pipe.endpoint.tag_recv, copy.dst, copy.nbytes), done)
        return lambda: False

    def close(self) -> None:
        if hasattr(self, "_pipe"):
            self._pipe.close()


class _UcxOutlet(Outlet):
    def __init__(self, backend: UcxBackend, peer: _Greeting) -> None:
        context, on_gpu = backend.context, peer.on_gpu and backend.reaches_gpu
        super().__init__(msgspec.msgpack.encode(_Reply(backend.address, on_gpu)), context.ring("send", on_gpu))
        self._pipe, probe = _Pipe(backend, peer.worker, peer.link, on_gpu), context.ring("probe", on_gpu)
        self._pipe.start(self._pipe.endpoint.tag_send, probe.address, probe.nbytes)

    def post(self, copy: Copy, tag: int, done: Done) -> None:
        """The receiver sees a failure too, so nobody watches the send."""
        self._pipe.start(self._pipe.endpoint.tag_send, copy.src, copy.nbytes)

    def close(self) -> None:
        self._pipe.close()
