"""A rank's listening port and all its connections."""

import logging
import os
import secrets
import socket
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from kvferry.config import TransceiverConfig, check_advertised_port
from kvferry.errors import BusyError, KVFerryError, PeerLostError, UsageError
from kvferry.keys import Keys
from kvferry.native import _native, events
from kvferry.native.faults import is_shortage, to_error
from kvferry.reactor import Reactor
from kvferry.transfer.control import causes
from kvferry.transfer.control.address import Address, HostPort, parse, port_of
from kvferry.transfer.control.connection import Connection, Handler
from kvferry.transfer.control.dialer import Dial, Dialer
from kvferry.transfer.control.handshake import SECRET_BYTES, Handshake, opening
from kvferry.transfer.control.key_watch import KeyWatch
from kvferry.transfer.control.messages import Message
from kvferry.transfer.control.turned_away import TurnedAway

log = logging.getLogger("kvferry")

_MAX_UNIDENTIFIED = 512
_MAX_FOUND = 1024
_ACCEPT_RETRY_S = 0.05

Greeter = Callable[[Connection, Message], Handler]
"""Takes a caller's first message, and gives the handler of the rest."""


class Network:
    address: Address  # of this rank, which is set once `port` is known

    def __init__(
        self, core: _native.Core, queue: events.Events, reactor: Reactor, config: TransceiverConfig, greet: Greeter
    ) -> None:
        check_advertised_port(config)
        self._core, self._reactor, self._greet = core, reactor, greet
        self._heartbeat_s, self._keys = config.heartbeat_s, Keys(config.key)
        self._key_watch = KeyWatch(reactor, self._keys)
        self._dialer = Dialer(reactor, config, partial(self._look_up, is_retry=True))
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._lent: dict[int, Connection] = {}  # by the core's number, until it has released them
        self._unidentified: dict[Connection, None] = {}  # callers that have not introduced themselves, oldest first
        self._tickets: dict[bytes, Callable[[socket.socket], None]] = {}
        self._entering: set[SimpleQueue[socket.socket | Exception]] = set()
        self._found_instances: deque[str] = deque(maxlen=_MAX_FOUND)
        self._turned_away = TurnedAway()
        self._accepting = True
        self.closed = False
        queue.subscribe(events.Control, lambda event: self._lent[event.connection].deliver(event.body))
        queue.subscribe(events.Closed, lambda event: self._lent[event.connection].ended(to_error(event.fault)))
        queue.subscribe(events.Released, lambda event: self._lent.pop(event.connection).handler.released())
        self._listener = _listen(config.host.strip("[]"), config.port)
        self.port: int = self._listener.getsockname()[1]
        self._resume()
        _networks.add(self)

    def dial(self, address: Address | HostPort, handler: Handler, is_source: bool = False) -> Connection:
        """`is_source` says that the address came from a caller, and not from a peer with the key."""
        connection = self._connection(str(address), handler)
        handshake = Handshake(self._keys.all, calling=True)
        self._call(connection, address, is_source, handshake, partial(self._lend, connection, handshake))
        return connection

    def look_up(self, source: HostPort, then: Callable[[Address | KVFerryError], None]) -> Connection:
        """Asks for the address of the rank that listens there. Whatever is at `source` may only be forwarding bytes,
        so the connection carries nothing else. `then` is called once it has closed.
        """
        note = "" if source in self._dialer.proven else causes.loopback_note(source.host)
        return self._look_up(
            source,
            True,
            lambda found: then(causes.with_note(found, note) if isinstance(found, KVFerryError) else found),
        )

    def found(self, address: Address) -> None:
        self._found_instances.append(address.instance)

    def explain_absence(self, address: Address, error: KVFerryError) -> KVFerryError:
        """A loopback address is suspect until its instance has been found on this host."""
        was_found = address.instance in self._found_instances
        return error if was_found else causes.with_note(error, causes.loopback_note(address.host))

    def went_silent(self, address: Address, is_source: bool, error: KVFerryError) -> None:
        """An open connection to it has, so the next dial would most likely wait as long."""
        self._dialer.unanswered(port_of(address), is_source, causes.UnansweredError(str(error)))

    def _look_up(
        self, source: HostPort, is_source: bool, then: Callable[[Address | KVFerryError], None], is_retry: bool = False
    ) -> Connection:
        handshake, handler = Handshake(self._keys.all, calling=True, is_lookup=True), _LookupHandler(then)
        connection = self._connection(str(source), handler)

        def answered() -> None:
            handler.found = parse(handshake.address)
            connection.end_lookup()

        self._call(connection, source, is_source, handshake, answered, is_retry)
        return connection

    def expect(self, arrived: Callable[[socket.socket], None]) -> bytes:
        ticket = secrets.token_bytes(SECRET_BYTES)
        self._tickets[ticket] = arrived
        return ticket

    def revoke(self, ticket: bytes) -> None:
        self._tickets.pop(ticket, None)

    def enter(self, peer: tuple[str, int], ticket: bytes) -> socket.socket:
        """It dials on a thread that `close` does not wait for, since the peer may be frozen."""
        outcome: SimpleQueue[socket.socket | Exception] = SimpleQueue()

        def entered(result: socket.socket | Exception) -> None:
            if outcome in self._entering:
                self._entering.remove(outcome)
                outcome.put(result)
            elif isinstance(result, socket.socket):
                result.close()

        with self._reactor:
            if self.closed:
                raise PeerLostError("this rank has closed")
            self._entering.add(outcome)
            self._reactor.run_in_thread(partial(self._show_ticket, peer, ticket), entered, join=False)
        result = outcome.get()
        if isinstance(result, Exception):
            raise result
        return result

    def _show_ticket(self, peer: tuple[str, int], ticket: bytes) -> socket.socket:
        connection = socket.create_connection(peer, self._heartbeat_s)
        try:
            connection.sendall(opening(ticket, is_ticket=True), socket.MSG_NOSIGNAL)
            if not connection.recv(1):
                raise ConnectionRefusedError("the peer refused the data connection")
        except OSError:
            connection.close()
            raise
        return connection

    def close(self, reason: KVFerryError) -> None:
        if self.closed:
            return
        self.closed = True
        self._reactor.unregister(self._listener.fileno())
        self._listener.close()
        for connection in list(self._connections):
            connection.close(reason)
        while self._entering:
            self._entering.pop().put(PeerLostError("this rank has closed"))

    def release_all(self) -> None:
        """Once the core has stopped, which ends the reads that a frozen peer had kept open."""
        while self._lent:
            self._lent.popitem()[1].handler.released()

    def disown(self) -> None:
        """In a fork, whose copies of the sockets would hide its parent's death and keep its port."""
        self._listener.close()
        for connection in self._connections:
            connection.disown()

    def _connection(self, name: str, handler: Handler) -> Connection:
        connection = Connection(self._core, self._reactor, name, handler)
        self._connections.add(connection)
        return connection

    def _call(
        self,
        connection: Connection,
        address: Address | HostPort,
        is_source: bool,
        handshake: Handshake,
        then: Callable[[], None],
        is_retry: bool = False,
    ) -> None:
        def connected(result: socket.socket, ip: str) -> None:
            connection.ip = ip
            connection.shake_hands(result, handshake, self._heartbeat_s, then)

        if not self.closed:
            connection.dial = Dial(self._dialer, address, is_source, connected, connection.close, is_retry)
            connection.dial.start()

    def _lend(self, connection: Connection, handshake: Handshake) -> None:
        try:
            connection.lend()
            self._key_watch.add(connection, handshake)
        except UsageError:  # the core has closed, and the reactor is about to hear of it
            connection.close(PeerLostError("this rank has closed"))
        finally:
            if connection.number:
                self._lent[connection.number] = connection

    def _resume(self) -> None:
        if not self.closed:
            self._reactor.register(self._listener.fileno(), self._accept)

    def _accept(self, _: int) -> None:
        try:
            accepted, (host, port, *_rest) = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:  # out of descriptors: try again in a while, and do not spin
            if self._accepting:
                log.warning("cannot accept a connection: %s", error)
            self._accepting = False
            self._reactor.unregister(self._listener.fileno())
            self._reactor.call_later(_ACCEPT_RETRY_S, self._resume)
            return
        self._accepting = True
        if len(self._unidentified) >= _MAX_UNIDENTIFIED:
            next(iter(self._unidentified)).close(BusyError("too many handshakes at once"))
        handler = _HelloHandler(self._unidentified, self._greet, partial(self._turned_away.report, host))
        connection = handler.connection = self._connection(f"{host} port {port}", handler)
        self._unidentified[connection] = None
        handshake = Handshake(self._keys.all, calling=False, address=str(self.address))
        connection.shake_hands(accepted, handshake, self._heartbeat_s, partial(self._admit, connection, handshake))

    def _admit(self, connection: Connection, handshake: Handshake) -> None:
        if connection.closed:
            return
        if handshake.is_lookup:
            del self._unidentified[connection]
            connection.handler = Handler()
            connection.end_lookup()
            return
        if not handshake.ticket:
            self._lend(connection, handshake)
            return
        del self._unidentified[connection]
        data_socket = connection.detach()
        if not data_socket:
            return
        try:
            arrived = self._tickets.pop(handshake.ticket)
            data_socket.send(b"\1", socket.MSG_NOSIGNAL)
        except (KeyError, OSError):
            log.warning("refused a data connection from %s", connection.name)
            data_socket.close()
        else:
            arrived(data_socket)


class _LookupHandler(Handler):
    def __init__(self, then: Callable[[Address | KVFerryError], None]) -> None:
        self._then = then
        self.found: Address | None = None

    def lost(self, error: KVFerryError) -> None:
        self._then(self.found or error)


class _HelloHandler(Handler):
    connection: Connection

    def __init__(
        self, unidentified: dict[Connection, None], greet: Greeter, report: Callable[[str, KVFerryError], None]
    ) -> None:
        self._unidentified, self._greet, self._report = unidentified, greet, report

    def handle(self, message: Message) -> None:
        self.connection.handler = self._greet(self.connection, message)
        del self._unidentified[self.connection]

    def lost(self, error: KVFerryError) -> None:
        del self._unidentified[self.connection]
        self._report(self.connection.name, error)


_networks: weakref.WeakSet[Network] = weakref.WeakSet()


def _disown_all() -> None:
    for network in _networks:
        network.disown()


os.register_at_fork(after_in_child=_disown_all)


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=4096, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        if is_shortage(error):
            raise
        raise UsageError(f"cannot listen on {host} port {port}: {error}") from error
    listener.setblocking(False)
    return listener
