"""One control connection: a handshake, then length-prefixed messages, with heartbeats."""

import logging
import select
import socket
import time
from collections.abc import Callable
from typing import Protocol

from kvferry.backends.messages import Message
from kvferry.errors import BackendError, KVFerryError, PeerLostError, ProtocolError
from kvferry.reactor import TICK_S, Reactor
from kvferry.transfer import messages
from kvferry.transfer.handshake import Handshake
from kvferry.transfer.messages import MAX_FRAME, Beat, Bye, Fault

log = logging.getLogger("kvferry")

_MAX_BACKLOG = 4 * MAX_FRAME


class Handler(Protocol):
    def handle(self, message: Message) -> None:
        """An exception closes the channel."""

    def lost(self, error: KVFerryError) -> None:
        """Called once, when the channel closes."""


class Channel:
    """Messages may be told before there is a socket. They leave together, when the reactor's lock is let go."""

    def __init__(self, reactor: Reactor, name: str, handshake: Handshake, heartbeat_s: float, handler: Handler) -> None:
        self.name, self.handler, self.closed = name, handler, False
        self.on_ticket: Callable[[bytes, socket.socket], None] | None = None
        self._reactor, self._heartbeat_s, self._beat_s = reactor, heartbeat_s, heartbeat_s / 4
        self._handshake: Handshake | None = handshake
        self._socket: socket.socket | None = None
        self._inbox, self._outbox = bytearray(), bytearray()
        self._flushing = self._blocked = self._mute = False
        self.heard_at = self._told_at = time.monotonic()

    @property
    def trusted(self) -> bool:
        return self._handshake is None

    def attach(self, connection: socket.socket) -> None:
        self._socket = connection
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self._reactor.register(connection.fileno(), self._ready)
            self._shake(connection)
        except OSError as error:
            self.close(self._dropped(error))

    def pace(self, peer_heartbeat_s: float) -> None:
        self._beat_s = min(self._heartbeat_s, peer_heartbeat_s) / 4

    def tell(self, message: Message) -> None:
        if self.closed or self._mute:
            return
        frame = messages.encode(message)
        self._outbox += len(frame).to_bytes(4, "big")
        self._outbox += frame
        if not self._flushing:
            self._flushing = True
            self._reactor.soon(self._flush)

    def hurry(self) -> None:
        """Write now, unless more messages wait to be handled: their answers can then share one write."""
        if not self._inbox:
            self._write()

    def tick(self, now: float) -> None:
        if now - self.heard_at > max(self._heartbeat_s - TICK_S, self._heartbeat_s / 2):
            self.close(PeerLostError(f"{self.name} is frozen or cut off: silent for {self._heartbeat_s:g} s"))
        elif self.trusted and now - self._told_at > self._beat_s:
            self.tell(Beat())

    def fail(self, error: Exception) -> None:
        """Close once the current callback has ended. For failures in the midst of other work."""
        cause = error if isinstance(error, KVFerryError) else BackendError(f"the link to {self.name} broke: {error}")
        self._reactor.soon(lambda: self.close(self._dropped(error) if isinstance(error, ConnectionError) else cause))

    def close(self, error: KVFerryError) -> None:
        if self.closed:
            return
        self.tell(Bye(Fault.of(error)))
        self.closed = True
        if self._socket:
            self._reactor.unregister(self._socket.fileno())
            try:
                if self.trusted:
                    self._socket.send(self._outbox, socket.MSG_NOSIGNAL)
                    self._socket.recv(1 << 20)  # unread bytes would turn the close into a reset
            except OSError as failure:
                log.debug("closing the connection to %s: %s", self.name, failure)
            self._socket.close()
        self._inbox, self._outbox = bytearray(), bytearray()
        self.handler.lost(error)

    def disown(self) -> None:
        if self._socket:
            self._socket.close()

    def _dropped(self, why: object) -> PeerLostError:
        return PeerLostError(f"lost the connection to {self.name}: {why}")

    def _ready(self, events: int) -> None:
        if events & select.EPOLLOUT:
            self._flush()
        if self.closed or not self._socket or events == select.EPOLLOUT:
            return
        try:
            if not (data := self._socket.recv(1 << 16 if len(self._inbox) < 1 << 15 else 1 << 20)):
                raise self._dropped("it has exited")
            self._inbox += data
            if self._handshake:
                self._shake(self._socket)
            if not self._handshake:
                self.heard_at = time.monotonic()
                self._deliver()
        except BlockingIOError:
            return
        except OSError as error:
            self.close(self._dropped(error))
        except KVFerryError as error:
            self.close(ProtocolError(str(error)) if isinstance(error, ValueError) else error)
        except Exception as error:
            log.exception("a message from %s could not be handled", self.name)
            self.close(KVFerryError(f"a message could not be handled: {error!r}"))

    def _shake(self, connection: socket.socket) -> None:
        while handshake := self._handshake:
            fed = len(self._inbox) >= handshake.wanted
            try:
                if fed:
                    data = bytes(self._inbox[: handshake.wanted])
                    del self._inbox[: handshake.wanted]
                    handshake.feed(data)
            finally:
                if output := handshake.take():
                    connection.send(output, socket.MSG_NOSIGNAL)  # a few bytes into an empty buffer
            if handshake.ticket and self.on_ticket:
                self._reactor.unregister(connection.fileno())
                self._socket, self.closed = None, True
                self.on_ticket(handshake.ticket, connection)
                return
            if not handshake.wanted:
                self._handshake = None
                self._flush()
            elif not fed:
                return

    def _deliver(self) -> None:
        inbox = self._inbox
        while len(inbox) >= 4 and not self.closed:
            size = int.from_bytes(inbox[:4], "big")
            if size > MAX_FRAME:
                raise ProtocolError(f"a message of {size} bytes is over the limit of {MAX_FRAME}")
            if len(inbox) < 4 + size:
                return
            message = messages.decode(inbox[4 : 4 + size])
            del inbox[: 4 + size]
            if type(message) is Bye:
                error = message.fault.error()
                about_us = isinstance(error, PeerLostError) and self.name not in str(error)
                self.close(PeerLostError(f"{self.name} has hung up, saying: {error}") if about_us else error)
            elif type(message) is not Beat:
                self.handler.handle(message)

    def _flush(self) -> None:
        self._flushing = False
        self._write()
        if len(self._outbox) > _MAX_BACKLOG:
            self.close(PeerLostError(f"{self.name} does not read its messages"))

    def _write(self) -> None:
        if self.closed or self._handshake or not self._socket or not self._outbox:
            return
        try:
            del self._outbox[: self._socket.send(self._outbox, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass  # it waits for EPOLLOUT, as the rest of a partial write does
        except OSError as error:  # reading goes on, and ends with the peer's own reason if it gave one
            log.debug("cannot write to %s: %s", self.name, error)
            self._outbox.clear()
            self._mute = True  # no message may follow one that was lost
        self._told_at = time.monotonic()
        if self._blocked != bool(self._outbox):
            self._blocked = not self._blocked
            self._reactor.want_writable(self._socket.fileno(), self._blocked)
