"""One control connection. Python makes the handshake, and then lends the socket to the core."""

import logging
import socket
from collections.abc import Callable
from contextlib import suppress

from kvferry.errors import KVFerryError, PeerLostError, ProtocolError
from kvferry.native import _native
from kvferry.native.faults import to_fault
from kvferry.reactor import Reactor, Timer
from kvferry.transfer.control import causes, messages
from kvferry.transfer.control.dialer import Dial
from kvferry.transfer.control.handshake import Handshake
from kvferry.transfer.control.messages import KeysHeld, Message

log = logging.getLogger("kvferry")


class Handler:
    """What is at this end of a connection. All its methods run under the reactor's lock."""

    def handle(self, message: Message) -> None:
        """An exception closes the connection."""
        raise ProtocolError(f"{type(message).__name__} came out of turn")

    def lost(self, error: KVFerryError) -> None:
        """Called once, when the connection has closed."""

    def released(self) -> None:
        """Called after `lost`, once no copy on its link touches any memory."""


class Connection:
    """`number` is the core's for it, or 0 until the peer has proved the key. Messages may be told before that."""

    def __init__(self, core: _native.Core, reactor: Reactor, name: str, handler: Handler) -> None:
        self.name, self.handler = name, handler
        self.number, self.closed = 0, False
        self.dial: Dial | None = None  # until the peer has proved the key
        self.ip = ""  # that was dialled
        self.peer_proofs: list[bytes] = []  # of its latest KeysHeld
        self._core, self._reactor = core, reactor
        self._socket: socket.socket | None = None
        self._untold: list[Message] = []
        self._inbox = b""
        self._timer: Timer | None = None

    def shake_hands(
        self, connection: socket.socket, handshake: Handshake, patience_s: float, then: Callable[[], None]
    ) -> None:
        """`then` is called once the handshake has ended well. It must call `lend`, `detach` or `end_lookup`."""
        self._socket = connection

        def read(_: int) -> None:
            try:
                self._continue_handshake(connection, handshake, patience_s)
                if not handshake.wanted:
                    self._end_handshake(connection)
                    then()
            except (OSError, KVFerryError, MemoryError) as error:
                self._fail(error)

        try:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self._reactor.register(connection.fileno(), read)
            self._answer(connection, handshake, patience_s)
        except OSError as error:
            self._fail(error)

    def lend(self) -> None:
        self._end_dial(None)
        if self._socket:
            self.number = self._core.adopt(self._socket.fileno(), self.name)
        while self._untold:
            self.tell(self._untold.pop(0))

    def detach(self) -> socket.socket | None:
        """Give the socket up, for it is a backend's data connection."""
        connection, self._socket, self.closed = self._socket, None, True
        return connection

    def end_lookup(self) -> None:
        self._end_dial(None)
        self.close(PeerLostError("it was only a lookup"))

    def rename(self, name: str) -> None:
        self.name = name
        self._core.rename(self.number, name)

    def tell(self, message: Message) -> None:
        if self.number:
            self._core.tell(self.number, messages.encode(message))
        else:
            self._untold.append(message)

    def deliver(self, body: bytes) -> None:
        try:
            message = None if self.closed else messages.decode(body)
            if isinstance(message, KeysHeld):
                self.peer_proofs = message.proofs
            elif message:
                self.handler.handle(message)
        except KVFerryError as error:
            self.close(ProtocolError(str(error)) if isinstance(error, ValueError) else error)
        except Exception as error:
            self.close(KVFerryError(f"a message could not be handled: {error!r}"))
            log.exception("a message from %s could not be handled", self.name)

    def close(self, error: KVFerryError, idle: bool = False) -> None:
        """The handler hears of it later. With `idle`, a sender knows that this rank has not failed."""
        if self.closed:
            return
        self.closed = True
        self._end_dial(error)
        if self.number:
            self._core.hang_up(self.number, (to_fault(error), idle))
            return
        if self._socket:
            self._end_handshake(self._socket)
        self._reactor.soon(lambda: self.ended(error))
        self._reactor.soon(lambda: self.handler.released())

    def ended(self, error: KVFerryError) -> None:
        """Nothing uses the socket any more."""
        self.closed = True
        if self._socket:
            with self._socket, suppress(OSError):
                self._socket.recv(1 << 16)  # unread bytes would turn the close into a reset
        self.handler.lost(error)

    def disown(self) -> None:
        if self.dial:
            self.dial.disown()
        if self._socket:
            self._socket.close()

    def _end_dial(self, error: KVFerryError | None) -> None:
        dial, self.dial = self.dial, None
        if dial:
            dial.end(error)

    def _continue_handshake(self, connection: socket.socket, handshake: Handshake, patience_s: float) -> None:
        """It reads no byte beyond the handshake, since those are the core's."""
        try:
            data = connection.recv(handshake.wanted - len(self._inbox))
        except BlockingIOError:
            return
        if not data:
            raise ConnectionResetError("it has exited")
        self._inbox += data
        handshake.check_start(self._inbox)
        if len(self._inbox) == handshake.wanted:
            piece, self._inbox = self._inbox, b""
            try:
                handshake.feed(piece)
            finally:
                self._answer(connection, handshake, patience_s)

    def _answer(self, connection: socket.socket, handshake: Handshake, patience_s: float) -> None:
        if output := handshake.take():
            connection.send(output, socket.MSG_NOSIGNAL)  # a few bytes into an empty buffer
        if self._timer:
            self._timer.cancel()
        silent = causes.frozen(self.name, patience_s)
        self._timer = self._reactor.call_later(patience_s, lambda: self.close(silent))

    def _end_handshake(self, connection: socket.socket) -> None:
        self._reactor.unregister(connection.fileno())
        if self._timer:
            self._timer.cancel()

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, KVFerryError):
            self.close(causes.hung_up(self.name, error))
        else:
            self.close(type(error)(f"{self.name}: {error}") if self.dial else error)
