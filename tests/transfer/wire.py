"""Speaks the protocol by hand, to a Transceiver of the test's own on loopback."""

import os
import socket

from msgspec import structs

from kvferry.transfer.control import messages
from kvferry.transfer.control.address import parse
from kvferry.transfer.control.handshake import Handshake
from tests.transfer import frames
from tests.transfer.rig import PATIENCE_S


def read_exactly(connection, size):
    data = bytearray()
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return bytes(data)


class Wire:
    def __init__(self, connection):
        self.socket, self.sent = connection, b""
        connection.settimeout(PATIENCE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    @classmethod
    def to(cls, rank):
        return cls(socket.create_connection(parse(rank.address)[:2]))

    @classmethod
    def welcomed(cls, sender, profile):
        """As a receiver with this profile."""
        wire = cls.to(sender).shake()
        wire.tell(messages.Hello(parse(sender.address).incarnation, profile))
        wire.welcome = wire.expect(messages.Welcome)
        return wire

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def shake(self, calling=True):
        handshake = Handshake(os.environ["KVFERRY_KEY"], calling)
        self.write(handshake.take())
        while handshake.wanted:
            handshake.feed(self.read(handshake.wanted))
            self.write(handshake.take())
        return self

    def write(self, data):
        self.sent += data
        self.socket.sendall(data)

    def read(self, size):
        return read_exactly(self.socket, size)

    def tell(self, *told):
        self.write(b"".join(map(frames.encode, told)))

    def hear(self):
        return frames.decode(frames.read_frame(self.read))

    def expect(self, kind):
        while not isinstance(message := self.hear(), kind):
            assert not isinstance(message, frames.Bye), message
        return message

    def rest(self, hang_up=False):
        """All that comes until the other end closes."""
        data = b""
        try:
            if hang_up:
                self.socket.shutdown(socket.SHUT_WR)
            while more := self.socket.recv(1 << 16):
                data += more
        except TimeoutError:
            raise
        except OSError:
            pass
        return data


def profile_of(rank, **changes):
    return structs.replace(rank.ferry._runtime.identity.profile, **changes)
