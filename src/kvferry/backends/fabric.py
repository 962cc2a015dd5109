"""What `nixl` and `ucx` share: where chunks are staged, and what counts as a slow path."""

import ipaddress
import logging
import socket
import time
from queue import Empty, SimpleQueue

from kvferry.backends.backend import Inlet
from kvferry.backends.context import Context
from kvferry.backends.copier import Copy
from kvferry.backends.ring import Ring
from kvferry.errors import BackendError
from kvferry.planning.plan import TransferPlan

log = logging.getLogger("kvferry")

_LOOK_S = 0.05  # how often a probe looks whether its Transceiver has closed


def is_loopback(host: str) -> bool:
    found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def is_slow(transport: str) -> bool:
    return "tcp/" in transport or "emulation" in transport


def routes(context: Context) -> tuple[str, ...]:
    """`ring` stages on the GPUs if both pools lie there. `host` is for a fabric that cannot reach GPU memory."""
    return ("ring",) if context.table.device is None else ("ring", "host")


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
                error = ended.get(timeout=_LOOK_S)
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
