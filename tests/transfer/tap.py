"""Holds back, drops, repeats or rewrites the control messages of every rank in this process."""

import socket
import threading
from contextlib import suppress
from functools import partial

from kvferry.transfer.control.connection import Connection
from tests.transfer import frames
from tests.transfer.rig import until
from tests.transfer.wire import read_exactly


class Path:
    """One direction of a connection."""

    def __init__(self, connection):
        self._connection = connection

    def is_from(self, ferry):
        return self._connection._core is ferry._core

    def is_to(self, ferry):
        return self._connection.name == ferry.address


class Tap:
    """Heartbeats always pass, so that each peer looks healthy. `sizes` lists the name and size of all the rest.

    `rule(message, path)` says whether a message starts a dam, and `rewrite(message)` gives those sent in its place.
    Both run on the tap's threads, one at a time, shortly after the core has written the message. So messages keep
    their order only within a connection.
    """

    def __init__(self, monkeypatch):
        self.rule = lambda message, path: False
        self.rewrite = lambda message: [message]
        self.sizes = []
        self._held, self._muted, self._before = {}, set(), {}
        self._lock = threading.Lock()
        lend = Connection.lend
        monkeypatch.setattr(Connection, "lend", lambda connection: lend(self._splice(connection)))

    def dam(self, name, of=None):
        """Each message with this name (from the Transceiver `of`) waits, with all that follow it on its connection."""
        self.rule = lambda message, path: type(message).__name__ == name and (not of or path.is_from(of))

    def mute(self, ferry):
        """Nothing more comes from this Transceiver, not even a heartbeat."""
        self._muted.add(ferry)

    def before_arrival(self, kind, callback):
        """Calls back once, just before a rank in this process gets the next frame of this kind."""
        self._before[bytes([frames.KINDS.index(kind)])] = callback

    def caught(self, count=1):
        until(lambda: len(self._held) >= count)

    def release(self):
        with self._lock:
            self.rule = lambda message, path: False
            for peer in list(self._held):
                _send(peer, self._held.pop(peer))

    def count(self, name):
        return sum(kind == name for kind, _ in self.sizes)

    def _splice(self, connection):
        """The core gets one end of a socket pair in place of its peer."""
        if peer := connection._socket:
            connection._socket, inner = socket.socketpair()
            peer.setblocking(True)
            threading.Thread(target=self._relay, args=(Path(connection), inner, peer), daemon=True).start()
        return connection

    def _relay(self, path, inner, peer):
        """Its threads and sockets end when the core hangs up."""
        inward = threading.Thread(target=self._relay_inward, args=(peer, inner), daemon=True)
        inward.start()
        with inner, peer:
            for frame in _frames_of(inner):
                with self._lock:
                    self._pass(path, peer, frame)
            _shut(peer, socket.SHUT_RDWR)
            _shut(inner, socket.SHUT_RDWR)
            inward.join()

    def _relay_inward(self, peer, inner):
        for frame in _frames_of(peer):
            if callback := self._before.pop(frame[4:5], None):
                callback()
            _send(inner, [frame])
        _shut(inner, socket.SHUT_WR)

    def _pass(self, path, peer, frame):
        if any(map(path.is_from, list(self._muted))):
            return
        message = frames.decode(frame)
        if isinstance(message, frames.Beat | frames.Bye):
            _send(peer, [frame])
            return
        self.sizes.append((type(message).__name__, len(frame)))
        if peer in self._held or self.rule(message, path):
            self._held.setdefault(peer, []).append(frame)
        else:
            _send(peer, self.rewrite(message))


def _frames_of(connection):
    with suppress(OSError):
        while True:
            yield frames.read_frame(partial(read_exactly, connection))


def _send(connection, messages):
    with suppress(OSError):  # whoever reads from it hears of that
        connection.sendall(b"".join(map(frames.encode, messages)), socket.MSG_NOSIGNAL)


def _shut(connection, how):
    with suppress(OSError):
        connection.shutdown(how)
