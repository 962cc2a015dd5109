"""Chunks as NIXL notifications, for links on which UCX has nothing better than TCP.

There UCX emulates a read in the sender's process, and aborts that process if the reader dies meanwhile.
"""

import ctypes
import secrets

import msgspec

from kvferry.backends.backend import Outlet
from kvferry.backends.context import Context
from kvferry.backends.fabric import FabricInlet
from kvferry.backends.messages import WINDOW
from kvferry.backends.nixl.agents import Agents
from kvferry.copy.copier import Cancel, Copy
from kvferry.errors import BackendError, PeerLostError, ProtocolError
from kvferry.reactor import Done

_KEY_BYTES = 8  # a message is its link's key, its tag, and the chunk
_HEAD_BYTES = 16
_NOT_AWAITED = "it falls back to TCP only where it is named"


class Mailbox(dict[bytes, dict[int, memoryview]]):
    """Chunks that have arrived, by link and tag."""

    def __init__(self) -> None:
        self.awaited: dict[tuple[str, int], tuple[bool, str]] = {}
        """Senders that could not be read: whether they are on loopback, and the transport."""

    def sort(self, messages: list[bytes]) -> None:
        for message in messages:
            if (chunks := self.get(message[:_KEY_BYTES])) is not None and len(chunks) < WINDOW:
                chunks[int.from_bytes(message[_KEY_BYTES:_HEAD_BYTES])] = memoryview(message)[_HEAD_BYTES:]


class _Greeting(msgspec.Struct, array_like=True):
    key: bytes
    agents: dict[bool, bytes]  # by whether they keep to loopback


class MailInlet(FabricInlet):
    staged = True

    def __init__(self, context: Context, agents: Agents, mailbox: Mailbox) -> None:
        super().__init__(context)
        self._agents, self._mailbox, self._key = agents, mailbox, secrets.token_bytes(_KEY_BYTES)
        if not (sides := {loopback for loopback, _ in list(mailbox.awaited.values())}):
            raise BackendError(_NOT_AWAITED)
        known = {loopback: agents.get("mail", loopback).metadata() for loopback in sides}
        self.greeting = msgspec.msgpack.encode(_Greeting(self._key, known))

    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        if peer not in self._mailbox.awaited:
            raise BackendError(_NOT_AWAITED)
        self.accept(self._mailbox.awaited.pop(peer)[1], False, peer)
        self._agent, self.ring = self._agents.get("mail", reply == b"loopback"), self.context.ring("receive")
        self._mailbox[self._key] = {}

    def read(self, copy: Copy, tag: int, done: Done) -> Cancel:
        def arrived() -> bool:
            if (chunks := self._mailbox.get(self._key)) is None:
                raise BackendError("the link is closed")
            self._mailbox.sort(self._agent.received())
            if (chunk := chunks.pop(tag, None)) is None:
                return False
            if len(chunk) != copy.nbytes:
                raise ProtocolError(f"the sender announced {copy.nbytes} bytes, and sent {len(chunk)}")
            _memory(copy.dst, copy.nbytes)[:] = chunk
            return True

        self.context.reactor.watch(arrived, done)
        return lambda: False

    def close(self) -> None:
        self._mailbox.pop(self._key, None)


class MailOutlet(Outlet):
    def __init__(self, context: Context, agents: Agents, greeting: bytes) -> None:
        peer = msgspec.msgpack.decode(greeting, type=_Greeting)
        loopback = agents.loopback if agents.loopback in peer.agents else not agents.loopback
        super().__init__(b"loopback" * loopback, context.ring("send"))
        self._agent, self._key = agents.get("send", agents.loopback), peer.key
        self._peer = self._agent.connect(peer.agents[loopback])

    def post(self, copy: Copy, tag: int, done: Done) -> None:
        message = b"".join([self._key, tag.to_bytes(_HEAD_BYTES - _KEY_BYTES), _memory(copy.src, copy.nbytes)])
        try:
            self._agent.send(self._peer, message)
        except Exception as error:
            raise PeerLostError(f"NIXL cannot reach the receiver: {error}") from error

    def close(self) -> None:
        self._agent.disconnect(self._peer)


def _memory(address: int, nbytes: int) -> memoryview:
    return memoryview((ctypes.c_uint8 * nbytes).from_address(address)).cast("B")
