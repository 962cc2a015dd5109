"""A rank that has no key, and peers of earlier and later releases."""

import pwd
import socket
import struct

import msgspec
import pytest

import kvferry as kf
from kvferry.transfer.control import messages, profile
from kvferry.transfer.control.connection import Connection
from tests.transfer.rig import PATIENCE_S, failed, move, port, until

OPENING = struct.Struct("!8sH?32s")
FIRST_RELEASE = OPENING.pack(b"kvferry\0", 1, False, bytes(32))


def test_a_user_with_no_home_is_told_to_set_the_key(rank, monkeypatch):
    for name in ("KVFERRY_KEY", "HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with pytest.raises(kf.UsageError, match="set KVFERRY_KEY"):
        rank()


def test_a_receiver_of_protocol_1_is_told_this_version(rank, caplog):
    with socket.create_connection(("127.0.0.1", port(rank().address)), PATIENCE_S) as caller:
        caller.sendall(FIRST_RELEASE)
        assert OPENING.unpack(caller.makefile("rb").read())[:2] == (b"kvferry\0", 2)
    until(lambda: "2 here, 1 on the peer" in caplog.text)


def test_a_sender_of_protocol_1_is_refused_with_both_numbers(rank):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        got = rank().receive("r", f"kvferry://127.0.0.1:{listener.getsockname()[1]}/{'a' * 16}-{'a' * 16}")
        with listener.accept()[0] as caller:
            caller.sendall(FIRST_RELEASE)
            failed(got, kf.PeerIncompatibleError, "2 here, 1 on the peer")


def later_rank(rank, monkeypatch, **fields):
    plain = profile.Profile
    with monkeypatch.context() as patch:
        patch.setattr(profile, "Profile", lambda **known: plain(**known | fields))
        return rank()


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_a_peer_that_requires_an_unknown_addition_is_refused_by_its_name(rank, monkeypatch, side):
    ranks = [later_rank(rank, monkeypatch, requires=frozenset({"teleport"})), rank()]
    sender, receiver = ranks if side == "sender" else reversed(ranks)
    sent = sender.send("r")
    failed(receiver.receive("r", sender), kf.PeerIncompatibleError, "needs teleport")
    failed(sent, kf.PeerIncompatibleError, "needs teleport")


def test_a_peer_that_only_offers_an_unknown_addition_is_served(rank, monkeypatch):
    later, plain = later_rank(rank, monkeypatch, features=frozenset({"teleport"})), rank()
    move(later, plain)
    move(plain, later)


def test_unknown_control_messages_and_fields_are_ignored(pair, monkeypatch):
    tell, encode = Connection.tell, messages.encode

    def encode_with_more(message):
        if message is None:
            return msgspec.msgpack.encode((200, ["of a later release"]))
        kind, fields = msgspec.msgpack.decode(encode(message))
        return msgspec.msgpack.encode((kind, [*fields, "one more"]))

    def tell_more(connection, message):
        if connection.number:
            tell(connection, None)
        tell(connection, message)

    monkeypatch.setattr(messages, "encode", encode_with_more)
    monkeypatch.setattr(Connection, "tell", tell_more)
    move(*pair())
