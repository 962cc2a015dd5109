"""Chunks as NIXL notifications, for links on which UCX has nothing better than TCP.

There UCX emulates a read in the sender's process, and aborts that process if the reader dies meanwhile.
"""

import secrets
import threading
import time
from functools import partial
from typing import NamedTuple

import msgspec

from kvferry.backends.context import PROBE_BYTES, Context
from kvferry.backends.copier import Copy
from kvferry.backends.fabric import FabricInlet, FabricOutlet, InapplicableError
from kvferry.backends.native_ends import NativeInlet, NativeOutlet
from kvferry.backends.nixl.agents import Agents
from kvferry.backends.ring import WINDOW
from kvferry.planning.plan import TransferPlan

_NOT_AWAITED = "this route is only for a sender that UCX reaches by TCP"
_AWAITED_S = 60.0


class _Sender(NamedTuple):
    loopback: bool
    transport: str
    deadline: float


class Awaited:
    """Senders that could not be read, by host and port.

    An entry lapses by itself, since any number of links may be on their way to this route, and any may be lost.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._senders: dict[tuple[str, int], _Sender] = {}

    def add(self, peer: tuple[str, int], loopback: bool, transport: str) -> None:
        with self._lock:
            self._senders[peer] = _Sender(loopback, transport, time.monotonic() + _AWAITED_S)

    def discard(self, peer: tuple[str, int]) -> None:
        with self._lock:
            self._senders.pop(peer, None)

    def current(self) -> dict[tuple[str, int], _Sender]:
        with self._lock:
            now = time.monotonic()
            self._senders = {peer: sender for peer, sender in self._senders.items() if now < sender.deadline}
            return dict(self._senders)


class _Greeting(msgspec.Struct, array_like=True):
    probe_key: int  # these name the link in each notification
    key: int
    agents: dict[bool, bytes]  # by whether they keep to loopback


class MailInlet(NativeInlet, FabricInlet):
    """The sender dials, so the probe that read from it says nothing of this route."""

    staged, max_chunks = True, WINDOW

    def __init__(self, context: Context, agents: Agents, awaited: Awaited) -> None:
        super().__init__(context)
        self._awaited, self._key = awaited, secrets.randbits(63)
        if not (sides := {sender.loopback for sender in awaited.current().values()}):
            raise InapplicableError(_NOT_AWAITED)
        self._agents = {loopback: agents.get("mail", loopback).take() for loopback in sides}
        known = {loopback: agent.metadata() for loopback, agent in self._agents.items()}
        probe_key = secrets.randbits(63)
        self.greeting = msgspec.msgpack.encode(_Greeting(probe_key, self._key, known))
        # Now, since another link may fetch the probe before `attach`, and mail that nobody awaits is dropped.
        self._probe_movers = {
            loopback: context._core.add_nixl_mail_inlet(agent.spec, probe_key, PROBE_BYTES)
            for loopback, agent in self._agents.items()
        }

    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        sender = self._awaited.current().get(peer)
        if not sender:
            raise InapplicableError(_NOT_AWAITED)
        self._loopback = reply == b"loopback"
        self.mover = self._probe_movers[self._loopback]
        scratch = self.context.ring("probe")
        self.probe(scratch.address, scratch)
        self.accept(sender.transport, False, peer)

    def complete(self, reply: bytes) -> None:
        self._end_probe()
        self.ring = self.context.ring("receive")
        max_bytes = (2 * WINDOW + 1) * self.context.chunk_bytes  # a window, and one that was given up
        self.mover = self.context._core.add_nixl_mail_inlet(self._agents[self._loopback].spec, self._key, max_bytes)

    def close(self) -> None:
        self._end_probe()
        super().close()

    def _end_probe(self) -> None:
        while self._probe_movers:
            self.context._core.close_mover(self._probe_movers.popitem()[1])


class MailOutlet(NativeOutlet, FabricOutlet):
    max_chunks = WINDOW

    def __init__(self, context: Context, agents: Agents, greeting: bytes) -> None:
        peer = msgspec.msgpack.decode(greeting, type=_Greeting)
        loopback = agents.loopback if agents.loopback in peer.agents else not agents.loopback
        probe = context.ring("probe")
        self._agent, self._key = agents.get("send", agents.loopback).take(), peer.key
        self._peer = self._agent.connect(peer.agents[loopback])
        mover = context._core.add_nixl_mail_outlet(self._agent.spec, peer.probe_key, self._peer)
        super().__init__(context, mover, b"loopback" if loopback else b"", None)
        copy = Copy(TransferPlan(), 0, probe.nbytes, probe.address, probe.address)
        with context.reactor:
            context.copier.start(copy, lambda _: None, mover)  # the receiver sees how it ends

    def complete(self) -> None:
        self.context._core.close_mover(self.mover)
        self.ring = self.context.ring("send")
        self.mover = self.context._core.add_nixl_mail_outlet(self._agent.spec, self._key, self._peer)

    def close(self) -> None:
        super().close()
        self.context.reactor.clean_up(partial(self._agent.disconnect, self._peer))
