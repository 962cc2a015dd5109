"""A rank's listening port and all its connections."""

import logging
import os
import secrets
import socket
import time
import weakref
from collections.abc import Callable
from functools import partial

from kvferry.backends.messages import Message
from kvferry.config import TransceiverConfig, resolve_key
from kvferry.errors import BusyError, KVFerryError, PeerLostError, UsageError
from kvferry.reactor import TICK_S, Reactor
from kvferry.transfer.address import Address
from kvferry.transfer.channel import Channel, Handler
from kvferry.transfer.handshake import SECRET_BYTES, Handshake, opening

log = logging.getLogger("kvferry")

_MAX_STRANGERS = 512

Greeter = Callable[[Channel, Message], Handler]
"""Takes a caller's first message, and gives the handler of the rest."""


class Network:
    def __init__(self, reactor: Reactor, config: TransceiverConfig, greet: Greeter) -> None:
        self._reactor, self._heartbeat_s, self._key = reactor, config.heartbeat_s, resolve_key(config.key)
        self._greet, self.closed = greet, False
        self._channels: list[Channel] = []
        self._strangers: dict[Channel, None] = {}  # callers that have not introduced themselves, oldest first
        self._tickets: dict[bytes, Callable[[socket.socket], None]] = {}
        self._listener = _listen(config.host.strip("[]"), config.port)
        self._listening, self._ticked_at = False, time.monotonic()
        self.port: int = self._listener.getsockname()[1]
        self._resume()
        _networks.add(self)

    def dial(self, address: Address, handler: Handler) -> Channel:
        channel = self._channel(str(address), handler, calling=True)

        def connected(result: socket.socket | Exception) -> None:
            if isinstance(result, Exception):
                channel.close(PeerLostError(f"cannot reach {address}: {result}"))
            elif channel.closed:
                result.close()
            else:
                channel.attach(result)

        connect = partial(socket.create_connection, address[:2], self._heartbeat_s)
        self._reactor.chore(connect, connected, join=False)
        return channel

    def expect(self, arrived: Callable[[socket.socket], None]) -> bytes:
        ticket = secrets.token_bytes(SECRET_BYTES)
        self._tickets[ticket] = arrived
        return ticket

    def revoke(self, ticket: bytes) -> None:
        self._tickets.pop(ticket, None)

    def enter(self, peer: tuple[str, int], ticket: bytes) -> socket.socket:
        connection = socket.create_connection(peer, self._heartbeat_s)
        try:
            connection.sendall(opening(ticket, is_ticket=True), socket.MSG_NOSIGNAL)
            if not connection.recv(1):
                raise ConnectionRefusedError("the peer refused the data connection")
        except OSError:
            connection.close()
            raise
        return connection

    def tick(self, now: float) -> None:
        self._channels = [channel for channel in self._channels if not channel.closed]
        overslept, self._ticked_at = now - self._ticked_at > max(self._heartbeat_s / 2, 3 * TICK_S), now
        for channel in self._channels:
            if overslept:  # this rank was the frozen one, so the silence says nothing of the peer
                channel.heard_at = now
            channel.tick(now)
        self._resume()

    def close(self, reason: KVFerryError) -> None:
        self.closed = True
        self._reactor.unregister(self._listener.fileno())
        self._listener.close()
        for channel in self._channels:
            channel.close(reason)

    def disown(self) -> None:
        """In a fork, whose copies of the sockets would hide its parent's death and keep its port."""
        self._listener.close()
        for channel in self._channels:
            channel.disown()

    def _channel(self, name: str, handler: Handler, calling: bool) -> Channel:
        channel = Channel(self._reactor, name, Handshake(self._key, calling), self._heartbeat_s, handler)
        self._channels.append(channel)
        return channel

    def _resume(self) -> None:
        if not self._listening:
            self._listening = True
            self._reactor.register(self._listener.fileno(), self._accept)

    def _accept(self, _: int) -> None:
        try:
            connection, (host, port, *_rest) = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:  # out of descriptors: try again at the next tick, and do not spin
            log.warning("cannot accept a connection: %s", error)
            self._listening = False
            self._reactor.unregister(self._listener.fileno())
            return
        if len(self._strangers) >= _MAX_STRANGERS:
            next(iter(self._strangers)).close(BusyError("too many handshakes at once"))
        stranger = _Stranger(self._strangers, self._greet)
        stranger.channel = channel = self._channel(f"{host} port {port}", stranger, calling=False)
        channel.on_ticket = partial(self._admit, channel)
        self._strangers[channel] = None
        channel.attach(connection)

    def _admit(self, channel: Channel, ticket: bytes, connection: socket.socket) -> None:
        del self._strangers[channel]
        try:
            arrived = self._tickets.pop(ticket)
            connection.send(b"\1", socket.MSG_NOSIGNAL)
        except (KeyError, OSError):
            log.warning("refused a data connection from %s", channel.name)
            connection.close()
        else:
            arrived(connection)


class _Stranger:
    channel: Channel

    def __init__(self, strangers: dict[Channel, None], greet: Greeter) -> None:
        self._strangers, self._greet = strangers, greet

    def handle(self, message: Message) -> None:
        self.channel.handler = self._greet(self.channel, message)
        del self._strangers[self.channel]

    def lost(self, error: KVFerryError) -> None:
        del self._strangers[self.channel]
        level = logging.DEBUG if isinstance(error, PeerLostError) else logging.WARNING
        log.log(level, "turned away %s: %s", self.channel.name, error)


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
        raise UsageError(f"cannot listen on {host} port {port}: {error}") from error
    listener.setblocking(False)
    return listener
