"""Hands file descriptors to another process of this machine, from a sender's `Courier` to a receiver's `Mailbox`.

They travel over an abstract Unix socket, so the two need only share a network namespace, and nothing is left behind by
a process that dies. They go in small batches, each when the last has been used and closed, so that thousands of them
pass under any `ulimit -n`.
"""

import errno
import os
import secrets
import select
import socket
import time
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import NamedTuple

from kvferry.backends.context import Context
from kvferry.errors import BackendError

Descriptor = AbstractContextManager[int]
"""Gives a descriptor that stays open until it is left."""

_BATCH = 32  # `ulimit -n` also bounds the descriptors that all of a user's processes have in flight
_MORE = b"+"
_MAX_TEXT = 1000
_LOOK_MS = 50  # how often a wait looks whether its Transceiver has closed


class MailboxAddress(NamedTuple):
    name: bytes  # any local user can list it
    token: bytes


class Mailbox:
    """The receiving end, for one courier. Its `address` goes to the sender by the control connection."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.address = MailboxAddress(secrets.token_bytes(16), secrets.token_bytes(16))
        self._listener = _unix_socket()
        self._listener.bind(_socket_name(self.address))
        self._listener.listen()

    def receive(self) -> Generator[int, None, None]:
        """The courier's descriptors in order, once it has begun to send. Each is valid until the next is taken.

        Take as many as were sent, and close the generator. It may block, and raises BackendError if the sender fails.
        """
        with self._accept() as connection:
            while True:
                _wait_readable(self._context, connection)
                text, fds, flags, _ = socket.recv_fds(connection, _MAX_TEXT, _BATCH)
                try:
                    if flags & socket.MSG_CTRUNC:
                        raise BackendError("this process is out of descriptors: raise `ulimit -n`")
                    if not fds:
                        raise BackendError(text.decode(errors="replace") or "the sender stopped sending descriptors")
                    yield from fds
                finally:
                    for fd in fds:
                        os.close(fd)
                with suppress(ConnectionError):  # the next read says so
                    connection.send(_MORE, socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._listener.close()

    def _accept(self) -> socket.socket:
        while True:
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            with suppress(OSError):
                if secrets.compare_digest(connection.recv(_MAX_TEXT), self.address.token):
                    return connection
            connection.close()


class Courier:
    """The sending end. Making one raises BackendError if the mailbox is in another network namespace."""

    def __init__(self, context: Context, address: MailboxAddress) -> None:
        self._context = context
        self._socket = _unix_socket()
        try:
            self._socket.connect(_socket_name(address))
            self._socket.send(address.token, socket.MSG_NOSIGNAL)
        except OSError as error:
            self.close()
            raise BackendError("the peer is in another network namespace") from error

    def send(self, descriptors: Sequence[Descriptor]) -> None:
        """Send the first batch, and leave any others to a thread. It never waits for the peer. Close it afterwards."""
        batches = [descriptors[first : first + _BATCH] for first in range(0, len(descriptors), _BATCH)]
        if batches:
            _send_batch(self._socket, batches[0])
        if len(batches) > 1:
            connection = self._socket.dup()
            reactor = self._context.reactor
            with reactor:
                reactor.run_in_thread(partial(self._send_rest, connection, batches[1:]), lambda _: connection.close())

    def close(self) -> None:
        """What `send` has begun goes on."""
        self._socket.close()

    def _send_rest(self, connection: socket.socket, batches: list[Sequence[Descriptor]]) -> None:
        try:
            for batch in batches:
                _wait_readable(self._context, connection)
                if connection.recv(len(_MORE)) != _MORE:
                    return
                _send_batch(connection, batch)
        except (BackendError, OSError) as error:
            connection.send(str(error).encode()[:_MAX_TEXT], socket.MSG_NOSIGNAL)


def _unix_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _socket_name(address: MailboxAddress) -> bytes:
    return b"\0kvferry-" + address.name.hex().encode()


def _send_batch(connection: socket.socket, batch: Sequence[Descriptor]) -> None:
    with ExitStack() as opened:
        fds = [opened.enter_context(descriptor) for descriptor in batch]
        try:
            socket.send_fds(connection, [_MORE], fds)
        except OSError as error:
            if error.errno == errno.ETOOMANYREFS:
                raise BackendError("the sender has too many descriptors in flight: raise its `ulimit -n`") from error
            raise


def _wait_readable(context: Context, connection: socket.socket) -> None:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    deadline = time.monotonic() + context.config.timeout_s
    while not context.reactor.closed and time.monotonic() < deadline:
        if poller.poll(_LOOK_MS):
            return
    raise BackendError("the exchange of descriptors has stalled")
