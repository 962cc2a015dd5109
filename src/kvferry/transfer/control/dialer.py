"""From a host and a port to a connected socket, without blocking.

A new `host:port` waits its turn, which bounds its cost. A full address never does: a turn may be cut short, and the
first contact with an instance dials all its ranks at once.

A port that is known not to answer gets only a glance, so a request fails at once, unless it has just come back.
"""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from kvferry.allowed_sources import AllowedSources
from kvferry.config import TransceiverConfig
from kvferry.errors import BusyError, KVFerryError
from kvferry.host_port import as_ip
from kvferry.reactor import Reactor, Timer
from kvferry.transfer.control import causes
from kvferry.transfer.control.address import Address, HostPort, port_of
from kvferry.transfer.control.turns import Turns
from kvferry.transfer.control.unreachable import Outage, Retry, Unreachable

_MAX_LOOKUPS, _MAX_SOCKETS = 32, 256  # for a `host:port` that has never proved the key
_MAX_PROVEN = 1024
_SLOW_RESOLVER_S = 0.5
_GLANCE_S = 0.1
_RETRY_CONNECT_S = 0.75  # the kernel would repeat a dropped packet at ever longer intervals


class Dialer:
    """What all the dials of a rank share."""

    def __init__(self, reactor: Reactor, config: TransceiverConfig, retry: Retry) -> None:
        self.reactor, self.patience_s = reactor, config.heartbeat_s
        self.allowed = None if config.allowed_sources is None else AllowedSources(config.allowed_sources)
        self.lookups, self.sockets = Turns(reactor, _MAX_LOOKUPS, evicts=False), Turns(reactor, _MAX_SOCKETS)
        self.proven: dict[HostPort, None] = {}  # oldest first
        self.unreachable = Unreachable(reactor, retry)

    def unanswered(self, address: HostPort, is_source: bool, cause: causes.UnansweredError) -> None:
        self.unreachable.add(address, Outage(cause, is_source, was_met=address in self.proven))

    def remember(self, address: HostPort) -> None:
        self.unreachable.answered(address)
        self.proven.pop(address, None)
        self.proven[address] = None
        if len(self.proven) > _MAX_PROVEN:
            del self.proven[next(iter(self.proven))]


class Dial:
    """It lasts until `end`, which is due when the peer has proved the key or the connection has failed.

    `connected` takes over the socket, and gets the IP address that was dialled. `failed` must call `end`.
    """

    def __init__(
        self,
        dialer: Dialer,
        address: Address | HostPort,
        is_source: bool,
        connected: Callable[[socket.socket, str], None],
        failed: Callable[[KVFerryError], None],
        is_retry: bool = False,
    ) -> None:
        self._dialer, self._reactor, self._address = dialer, dialer.reactor, address
        self._connected, self._failed = connected, failed
        self._allowed = dialer.allowed if is_source else None
        self._port, self._is_source, self._is_retry = port_of(address), is_source, is_retry
        self._takes_turns = isinstance(address, HostPort) and address not in dialer.proven and not is_retry
        self._glance: Timer | None = None
        self._untried: list[str] = []
        self._socket: socket.socket | None = None
        self._timer: Timer | None = None
        self._looking_up = self._ended = False

    def start(self) -> None:
        host, port = self._address[:2]
        outage = None if self._is_retry else self._dialer.unreachable.get(self._port)
        if outage:
            self._glance = self._reactor.call_later(_GLANCE_S, self._end_glance)
        if ip := as_ip(host):
            self._found([str(ip)])
        elif self._allowed and not self._allowed.may_look_up(host, port):
            self._failed(causes.not_allowed(self._address))
        elif outage and isinstance(outage.cause, causes.SlowResolverError):  # a glance would leave a thread behind
            self._failed(outage.error())
        else:
            self._in_turn(self._dialer.lookups, self._look_up, self._not_resolved_in_time)

    def end(self, error: KVFerryError | None) -> None:
        self._ended = True
        if self._glance:
            self._glance.cancel()
        self._drop_socket()
        self._dialer.sockets.leave(self)
        if not self._looking_up:  # a thread cannot be stopped, so it keeps its turn
            self._dialer.lookups.leave(self)
        if not error:
            self._dialer.remember(self._port)
        elif isinstance(error, causes.UnansweredError) and not self._is_retry:
            self._dialer.unanswered(self._port, self._is_source, error)

    def disown(self) -> None:
        if self._socket:
            self._socket.close()

    def _end_glance(self) -> None:
        if outage := self._dialer.unreachable.get(self._port):
            self._failed(outage.error())

    def _in_turn(self, turns: Turns, step: Callable[[], None], too_late: Callable[[], None]) -> None:
        if not self._takes_turns:
            step()
            return
        self._set_timer(self._dialer.patience_s, too_late)
        turns.join(self, step, self._crowded_out)

    def _look_up(self) -> None:
        self._looking_up = True
        looked_up = partial(self._looked_up, time.monotonic())
        self._reactor.run_in_thread(partial(resolve, *self._address[:2]), looked_up, join=False)

    def _looked_up(self, began: float, found: list[str] | Exception) -> None:
        self._looking_up = False
        self._dialer.lookups.leave(self)
        if self._ended:
            return
        if isinstance(found, BusyError):
            self._failed(causes.cannot_reach(self._address, found))
        elif isinstance(found, Exception):
            self._failed(causes.unresolved(self._address, found, time.monotonic() - began > _SLOW_RESOLVER_S))
        else:
            self._found(found)

    def _found(self, ips: list[str]) -> None:
        """The addresses that are checked are the very ones that are dialled."""
        host, port = self._address[:2]
        self._untried = [ip for ip in ips if not self._allowed or self._allowed.may_dial(host, ip, port)]
        if self._untried:
            self._in_turn(self._dialer.sockets, self._connect, self._got_no_turn)
        else:
            self._failed(causes.not_allowed(self._address))

    def _connect(self) -> None:
        ip = self._untried.pop(0)
        try:
            attempt, target = open_socket(ip, self._address.port)
            self._socket = attempt
            with suppress(BlockingIOError):
                attempt.connect(target)
            self._reactor.register(attempt.fileno(), lambda _: self._answered(attempt, ip))
            self._reactor.want_writable(attempt.fileno(), True)
        except (OSError, ValueError, MemoryError) as error:
            self._try_next(causes.not_connected(self._address, error))
        else:
            patience_s = _RETRY_CONNECT_S if self._is_retry else self._dialer.patience_s
            self._set_timer(patience_s, partial(self._try_next, causes.dropped(self._address, patience_s)))

    def _answered(self, attempt: socket.socket, ip: str) -> None:
        code = attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            self._try_next(causes.not_connected(self._address, OSError(code, os.strerror(code))))
        elif _is_connected(attempt):  # the event may have been for an earlier socket with this descriptor
            self._reactor.unregister(attempt.fileno())
            self._socket = None
            self._cancel_timer()
            self._connected(attempt, ip)

    def _try_next(self, error: KVFerryError) -> None:
        self._drop_socket()
        if self._untried:
            self._connect()
        else:
            self._failed(error)

    def _not_resolved_in_time(self) -> None:
        reason = f"no answer within {self._dialer.patience_s:g} s"
        self._failed(causes.unresolved(self._address, reason, was_slow=self._looking_up))

    def _got_no_turn(self) -> None:
        reason = f"other new sources left it no turn within {self._dialer.patience_s:g} s"
        self._failed(causes.cannot_reach(self._address, reason))

    def _crowded_out(self) -> None:
        self._failed(BusyError(f"gave up on {self._address}: too many new sources are being dialled at once"))

    def _set_timer(self, delay_s: float, callback: Callable[[], None]) -> None:
        self._cancel_timer()
        self._timer = self._reactor.call_later(delay_s, callback)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _drop_socket(self) -> None:
        self._cancel_timer()
        if self._socket:
            self._reactor.unregister(self._socket.fileno())
            self._socket.close()
            self._socket = None


def resolve(host: str, port: int) -> list[str]:
    """It blocks."""
    return [_ip_of(address) for *_, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]


def open_socket(ip: str, port: int) -> tuple[socket.socket, Any]:
    """A socket that does not block, and what to give its `connect`."""
    family, kind, _, _, target = socket.getaddrinfo(ip, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)[0]
    connection = socket.socket(family, kind)
    connection.setblocking(False)
    return connection, target


def _ip_of(address: tuple[Any, ...]) -> str:
    """A link-local IPv6 address keeps its interface."""
    ip, _, *ipv6 = address
    return f"{ip}%{ipv6[1]}" if ipv6 and ipv6[1] else str(ip)


def _is_connected(attempt: socket.socket) -> bool:
    try:
        attempt.getpeername()
    except OSError:
        return False
    return True
