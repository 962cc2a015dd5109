"""Speaks the protocol by hand, to a Transceiver of the test's own on loopback."""

import os
import socket

from msgspec import structs

from kvferry.transfer import messages
from kvferry.transfer.address import parse
from kvferry.transfer.handshake import Handshake
from tests.transfer.rig import PATIENCE_S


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
        data = b""
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data))):
                raise ConnectionResetError
            data += more
        return data

    def tell(self, *frames):
        frames = [frame if isinstance(frame, bytes) else messages.encode(frame) for frame in frames]
        self.write(b"".join(len(frame).to_bytes(4, "big") + frame for frame in frames))

    def hear(self):
        return messages.decode(self.read(int.from_bytes(self.read(4), "big")))

    def expect(self, kind):
        while not isinstance(message := self.hear(), kind):
            assert not isinstance(message, messages.Bye), message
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
    return structs.replace(rank.ferry._local.identity.profile, **changes)
