"""Chunks as NIXL notifications, for links on which UCX has nothing better than TCP.

There UCX emulates a read in the sender's process, and aborts that process if the reader dies meanwhile.
"""

import ctypes
import itertools
import secrets
from collections import deque

import msgspec

from kvferry.backends.backend import Outlet
from kvferry.backends.context import Context
from kvferry.backends.fabric import FabricInlet
from kvferry.backends.messages import WINDOW
from kvferry.backends.nixl.agents import Agents
from kvferry.copy.copier import Cancel, Copy
from kvferry.errors import BackendError, PeerLostError, ProtocolError
from kvferry.reactor import Done

_KEY_BYTES = 8  # a message is its link's key, its number, and a piece of a chunk
_HEAD_BYTES = 16
_PIECE_BYTES = 60 << 10  # NIXL copies a message several times, and larger ones into fresh pages
_NOT_AWAITED = "its TCP route needs UCX to connect by TCP, and backend='nixl'"


class Mailbox(dict[bytes, dict[int, bytes]]):
    """Messages that have arrived, by link and number."""

    def __init__(self, chunk_bytes: int) -> None:
        self._most = WINDOW * (chunk_bytes // _PIECE_BYTES + 1)
        self.awaited: dict[tuple[str, int], tuple[bool, str]] = {}
        """Senders that could not be read: whether they are on loopback, and the transport."""

    def sort(self, messages: list[bytes]) -> None:
        for message in messages:
            if (pieces := self.get(message[:_KEY_BYTES])) is not None and len(pieces) < self._most:
                pieces[int.from_bytes(message[_KEY_BYTES:_HEAD_BYTES])] = message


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
        self._announced = 0
        self.greeting = msgspec.msgpack.encode(_Greeting(self._key, known))

    def attach(self, reply: bytes, peer: tuple[str, int]) -> None:
        if peer not in self._mailbox.awaited:
            raise BackendError(_NOT_AWAITED)
        self.accept(self._mailbox.awaited.pop(peer)[1], False, peer)
        self._agent, self.ring = self._agents.get("mail", reply == b"loopback"), self.context.ring("receive")
        self._mailbox[self._key] = {}

    def read(self, copy: Copy, tag: int, done: Done) -> Cancel:
        slot = _memory(copy.dst, copy.nbytes)
        missing = deque(enumerate(range(0, copy.nbytes, _PIECE_BYTES), self._announced))
        self._announced += len(missing)

        def arrived() -> bool:
            if (pieces := self._mailbox.get(self._key)) is None:
                raise BackendError("the link is closed")
            self._mailbox.sort(self._agent.received())
            while missing and missing[0][0] in pieces:
                number, at = missing.popleft()
                place, piece = slot[at : at + _PIECE_BYTES], memoryview(pieces.pop(number))[_HEAD_BYTES:]
                if len(piece) != len(place):
                    raise ProtocolError(f"the sender sent {len(piece)} bytes in place of {len(place)}")
                place[:] = piece
            return not missing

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
        self._numbers = itertools.count()
        self._peer = self._agent.connect(peer.agents[loopback])

    def post(self, copy: Copy, tag: int, done: Done) -> None:
        slot = _memory(copy.src, copy.nbytes)
        try:
            for at in range(0, copy.nbytes, _PIECE_BYTES):
                head = self._key + next(self._numbers).to_bytes(_HEAD_BYTES - _KEY_BYTES)
                self._agent.send(self._peer, head + slot[at : at + _PIECE_BYTES])
        except Exception as error:
            raise PeerLostError(f"NIXL cannot reach the receiver: {error}") from error

    def close(self) -> None:
        self._agent.disconnect(self._peer)


def _memory(address: int, nbytes: int) -> memoryview:
    return memoryview((ctypes.c_uint8 * nbytes).from_address(address)).cast("B")
