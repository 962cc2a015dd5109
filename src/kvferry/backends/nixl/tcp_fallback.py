"""Chunks as NIXL notifications, for links on which UCX has nothing better than TCP.

There UCX emulates a read in the sender's process, and aborts that process if the reader dies meanwhile.
"""

import secrets
from functools import partial

import msgspec

from kvferry.backends.context import Context
from kvferry.backends.fabric import FabricInlet
from kvferry.backends.native_ends import NativeInlet, NativeOutlet
from kvferry.backends.nixl.agents import Agents
from kvferry.backends.ring import WINDOW
from kvferry.errors import BackendError

Awaited = dict[tuple[str, int], tuple[bool, str]]
"""Senders that could not be read, by host and port: whether they are on loopback, and the transport."""

_NOT_AWAITED = "its TCP route needs UCX to connect by TCP, and backend='nixl'"


class _Greeting(msgspec.Struct, array_like=True):
    key: int  # names the link in each notification
    agents: dict[bool, bytes]  # by whether they keep to loopback


class MailInlet(NativeInlet, FabricInlet):
    staged = True

    def __init__(self, context: Context, agents: Agents, awaited: Awaited) -> None:
        super().__init__(context)
        self._agents, self._awaited, self._key = agents, awaited, secrets.randbits(63)
        if not (sides := {loopback for loopback, _ in list(awaited.values())}):
            raise BackendError(_NOT_AWAITED)
        known = {loopback: agents.get("mail", loopback).metadata() for loopback in sides}
        self.greeting = msgspec.msgpack.encode(_Greeting(self._key, known))

    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        if peer not in self._awaited:
            raise BackendError(_NOT_AWAITED)
        self.accept(self._awaited.pop(peer)[1], False, peer)
        agent = self._agents.get("mail", reply == b"loopback")
        self.ring = self.context.ring("receive")
        max_bytes = (2 * WINDOW + 1) * self.context.chunk_bytes  # a window, and one that was given up
        self.mover = self.context._core.add_nixl_mail_inlet(agent.spec, self._key, max_bytes)


class MailOutlet(NativeOutlet):
    def __init__(self, context: Context, agents: Agents, greeting: bytes) -> None:
        peer = msgspec.msgpack.decode(greeting, type=_Greeting)
        loopback = agents.loopback if agents.loopback in peer.agents else not agents.loopback
        ring = context.ring("send")
        self._agent = agents.get("send", agents.loopback)
        self._peer = self._agent.connect(peer.agents[loopback])
        mover = context._core.add_nixl_mail_outlet(self._agent.spec, peer.key, self._peer)
        super().__init__(context, mover, b"loopback" if loopback else b"", ring)

    def close(self) -> None:
        super().close()
        self.context.reactor.clean_up(partial(self._agent.disconnect, self._peer))
