"""What `nixl` and `ucx` share: how a link is tried, where chunks are staged, and what counts as a slow path.

Their links are made in two rounds. The first is that of any backend, but shares only a small buffer, with which the
receiver probes the route. If it accepts the route, it sends a second `Open`, and both ends `complete` the link.
"""

import ipaddress
import logging
import socket
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future, wait
from functools import partial

from kvferry.backends.backend import Inlet, Outlet
from kvferry.backends.context import Context
from kvferry.backends.copier import Copy
from kvferry.backends.ring import Ring
from kvferry.errors import BackendError
from kvferry.planning.plan import TransferPlan

log = logging.getLogger("kvferry")

_LOOK_S = 0.05  # how often a probe looks whether its Transceiver has closed
_MIN_PROBE_S = 2.0

ACCEPTED = ""
"""The route that the second `Open` names."""


class UnreachableError(BackendError):
    """The peer does not answer on this fabric, so the backend's other routes are not worth a wait each."""


class InapplicableError(BackendError):
    """The route is meant for other links, which is not worth telling."""


def is_loopback(host: str) -> bool:
    found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def is_slow(transport: str) -> bool:
    return "tcp/" in transport or "emulation" in transport


def routes(context: Context) -> tuple[str, ...]:
    """`ring` stages on the GPUs if both pools lie there. `host` is for a fabric that cannot reach GPU memory."""
    return ("ring",) if context.table.device is None else ("ring", "host")


def settle(work: Future[None], error: Exception | None) -> None:
    if error:
        work.set_exception(error)
    else:
        work.set_result(None)


class FabricOutlet(Outlet, ABC):
    """It carries no chunk before `complete`."""

    @abstractmethod
    def complete(self) -> None:
        """Sets `ring`, and the second `reply`. It may block. After an exception the outlet is closed."""


class FabricInlet(Inlet):
    """Tries its link with one small read, and accepts or refuses the transport that UCX took for it."""

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def complete(self, reply: bytes) -> None:
        """Sets `ring`, given the second reply. It may block. An exception moves on to the next route."""

    def probe(self, source: int, scratch: Ring) -> None:
        """Reads into `scratch`, and waits as `await_answer` does."""
        read: Future[None] = Future()
        with self.context.reactor:
            self.read(Copy(TransferPlan(), 0, scratch.nbytes, source, scratch.address), 0, partial(settle, read))
        self.await_answer(read)

    def await_answer(self, work: Future[None]) -> None:
        """Blocks until `work` has ended, for a few seconds at most, and not past `close`. Raises BackendError."""
        config = self.context.config
        patience_s = min(max(config.heartbeat_s / 2, _MIN_PROBE_S), config.timeout_s / 2)
        deadline = time.monotonic() + patience_s
        while not (work.done() or self.context.reactor.closed or time.monotonic() >= deadline):
            wait([work], _LOOK_S)
        devices = "UCX_NET_DEVICES" if config.nixl_plugin == "UCX" else "their devices"
        hint = f"check the firewalls of both sides, and {devices}"
        if not work.done():
            raise UnreachableError(f"the fabric's own connection got no answer in {patience_s:g} s: {hint}")
        if error := work.exception():
            raise BackendError(f"the fabric's own connection failed ({error}): {hint}") from error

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
