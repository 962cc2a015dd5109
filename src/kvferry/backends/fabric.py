"""What `nixl` and `ucx` share: where chunks are staged, how UCX is set up, and what counts as a slow path."""

import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from queue import Empty, SimpleQueue

from kvferry.backends.backend import Inlet
from kvferry.backends.context import Context
from kvferry.backends.ring import Ring
from kvferry.copy.copier import Copy
from kvferry.errors import BackendError
from kvferry.planning.plan import TransferPlan
from kvferry.reactor import TICK_S

log = logging.getLogger("kvferry")

IDLE_POLL_MS = 100  # progress threads sleep on UCX's descriptor; this only covers wake-ups that UCX misses

_environment = threading.RLock()


def rdma_devices() -> list[Path]:
    return sorted(Path("/sys/class/infiniband").glob("*"))


def is_loopback(host: str) -> bool:
    found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def is_slow(transport: str) -> bool:
    return "tcp/" in transport or "emulation" in transport


def routes(context: Context) -> tuple[str, ...]:
    """`ring` stages on the GPUs if both pools lie there. `host` is for a fabric that cannot reach GPU memory."""
    return ("ring",) if context.table.device is None else ("ring", "host")


def current(device: int | None) -> AbstractContextManager[None]:
    """Makes a GPU's context current, which UCX needs in order to recognise its memory."""
    if device is None:
        return nullcontext()
    from kvferry.copy.cuda import driver

    return driver.device(device)


@contextmanager
def ucx_defaults(loopback: bool, device: int | None, **more: str) -> Iterator[None]:
    """Load UCX and make its workers inside this. The user's variables win, and none of ours is left behind."""
    defaults = {"DEBUG_SIGNO": "0", **more}  # UCX would swallow SIGHUP
    if loopback:  # UCX's own ports ask for no key, so they face no further than the link does
        defaults["NET_DEVICES"] = "lo"
    if not rdma_devices():  # NIXL's copy of the verbs libraries can crash at exit
        defaults["MODULES"] = "^ib"
    if device is not None:  # without NVLink, UCX would otherwise emulate reads in software
        defaults["CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"
    with _environment, current(device):
        given = set(os.environ)
        for name, value in defaults.items():
            os.environ.setdefault(f"UCX_{name}", value)
        try:
            yield
        finally:
            for name in set(os.environ) - given:
                if name.startswith("UCX_"):
                    del os.environ[name]


class FabricInlet(Inlet):
    """Tries its link with one small read, and accepts or refuses the transport that UCX took for it."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def probe(self, source: int, scratch: Ring) -> None:
        """Blocks until the read has ended."""
        reactor, timeout_s = self.context.reactor, self.context.config.timeout_s
        ended: SimpleQueue[Exception | None] = SimpleQueue()
        with reactor:
            self.read(Copy(TransferPlan(), 0, scratch.nbytes, source, scratch.address), 0, ended.put)
        deadline = time.monotonic() + timeout_s
        while not reactor.closed and time.monotonic() < deadline:
            try:
                error = ended.get(timeout=TICK_S)
            except Empty:
                continue
            if error:
                raise error
            return
        raise BackendError(f"the first read did not end within {timeout_s} s: check UCX_NET_DEVICES and the firewall")

    def accept(self, transport: str, on_gpu: bool, peer: tuple[str, int]) -> None:
        """`transport` is just `UCX` where UCX did not tell."""
        self.transport = transport
        if transport == "UCX" and not self.context.config.allow_tcp_fallback:
            raise BackendError("this build of UCX does not tell whether it uses TCP, and allow_tcp_fallback is off")
        if not is_slow(transport):
            return
        if on_gpu:
            raise BackendError(f"UCX cannot read the sender's GPU memory, and would copy it by {transport}")
        if "tcp/" in transport and not self.context.config.allow_tcp_fallback:
            raise BackendError(f"UCX reaches the sender only by {transport}, and allow_tcp_fallback is off")
        log.warning("UCX reaches %s:%d only by %s, which is slower than backend 'tcp'", *peer, transport)
