"""`look_up` asks a port for its rank's address, with no Transceiver."""

import asyncio
import logging
import socket
import struct
import threading

import pytest

import kvferry as kf
from kvferry.transfer.control.lookup import look_up
from tests.transfer.ports import black_hole, closed_port, silent_port
from tests.transfer.rig import PATIENCE_S, port, until
from tests.transfer.test_host_port_sources import at, dns  # noqa: F401


def ask(peer, timeout_s=PATIENCE_S, **settings):
    return asyncio.run(look_up(peer, kf.TransceiverConfig(**settings), timeout_s))


def settle(rank):
    rank.ferry._runtime.reactor.catch_up()
    until(lambda: not rank.ferry._runtime.network._unidentified)


def test_a_lookup_gives_the_address_and_leaves_no_trace(rank, log, dns):  # noqa: F811
    sender = rank()
    dns.records["prefill.test"] = ["127.0.0.2", "127.0.0.1"]
    log.clear()
    assert ask(at(sender)) == ask(at(sender, "prefill.test")) == ask(sender.address) == sender.address
    settle(sender)
    assert [record for record in log.records if record.name == "kvferry"] == []


def test_a_caller_proves_its_first_key_and_a_listener_takes_any(rank):
    sender = rank(key=["first", "second"])
    assert ask(at(sender), key=["second", "third"]) == sender.address
    with pytest.raises(kf.AuthenticationError, match="key differs"):
        ask(at(sender), key=["third", "first"])


def test_a_wrong_key_is_logged_once_however_often_it_calls(rank, log):
    sender = rank()
    for _ in range(5):
        with pytest.raises(kf.AuthenticationError):
            ask(at(sender), key="a key that the sender lacks")
    settle(sender)
    assert [record.levelno for record in log.records if "turned away" in record.message].count(logging.WARNING) == 1


@pytest.mark.parametrize(("allowed", "host"), [(["127.0.0.2"], "127.0.0.1"), (["127.0.0.2"], "a.test"), ([], "a.test")])
def test_a_lookup_honours_allowed_sources(rank, dns, allowed, host):  # noqa: F811
    sender = rank()
    with pytest.raises(kf.PeerLostError, match="allowed_sources"):
        ask(at(sender, host), allowed_sources=allowed)
    assert ask(at(sender, host), allowed_sources=["127.0.0.1"]) == sender.address


@pytest.mark.parametrize(
    ("make", "cause"), [(closed_port, "was refused"), (black_hole, "being dropped"), (silent_port, "is frozen")]
)
def test_a_lookup_names_the_cause(make, cause):
    with make() as peer, pytest.raises(kf.PeerLostError, match=cause):
        ask(peer, 0.1)


def test_a_lookup_names_a_name_that_does_not_resolve(dns):  # noqa: F811
    dns.records["unknown.test"] = []
    with pytest.raises(kf.PeerLostError, match=r"does not resolve .*not known"):
        ask("unknown.test:1")


def test_lookups_share_a_resolver_that_hangs(rank, dns):  # noqa: F811
    sender = rank()
    for _ in range(3):
        with pytest.raises(kf.PeerLostError, match=r"does not resolve .*no answer"):
            ask(at(sender, "slow.test"), 0.02)
    assert until(lambda: dns.asked) == ["slow.test"]
    dns.answer.set()
    assert ask(at(sender, "slow.test")) == sender.address


def test_a_lookup_knows_another_protocol(stack):
    server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    greeter = threading.Thread(target=lambda: stack.enter_context(server.accept()[0]).sendall(b"220 ready\r\n"))
    greeter.start()
    with pytest.raises(kf.ProtocolError, match="does not speak kvferry"):
        ask(f"127.0.0.1:{server.getsockname()[1]}")
    greeter.join()


@pytest.mark.parametrize("manner", ["close", "reset", "stay"])
def test_a_plain_probe_of_the_port_logs_nothing_above_debug(rank, log, manner):
    sender = rank(heartbeat_s=0.25)
    log.clear()
    with socket.create_connection(("127.0.0.1", port(sender.address)), PATIENCE_S) as probe:
        if manner == "reset":
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif manner == "stay":
            assert probe.recv(1) == b""
    until(lambda: "turned away" in log.text)
    assert {record.levelno for record in log.records} == {logging.DEBUG}
