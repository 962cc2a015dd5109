"""Where a rank listens, and what it tells others to dial."""

import socket

import pytest

import kvferry as kf
from tests.transfer.rig import failed, move, port


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


needs_ipv6 = pytest.mark.skipif(not has_ipv6(), reason="loopback has no IPv6 address")


@pytest.mark.parametrize(
    ("host", "shown"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("localhost", "localhost"),
        pytest.param("::1", "[::1]", marks=needs_ipv6),
        pytest.param("[::1]", "[::1]", marks=needs_ipv6),
    ],
)
def test_a_host_may_be_ipv4_ipv6_or_a_name(instance, rank, host, shown):
    senders = instance("tcp", host=host)
    assert senders[0].address.startswith(f"kvferry://{shown}:")
    assert port(senders[0].address) > 0
    move(senders, rank("tcp"))


def test_the_advertised_host_is_the_one_that_peers_dial(rank):
    sender = rank("tcp", host="127.0.0.1", advertise_host="localhost")
    assert "//localhost:" in sender.address
    move(sender, rank("tcp"))
    misled = rank("tcp", host="127.0.0.1", advertise_host="127.0.0.2")
    failed(rank("tcp").receive("r", misled), kf.PeerLostError, "cannot reach kvferry://127.0.0.2")


@pytest.mark.parametrize("wildcard", ["0.0.0.0", "::", "[::]", "0", "*", "0:0:0:0:0:0:0:0"])
def test_a_wildcard_is_never_advertised(wildcard):
    for settings in ({"host": wildcard}, {"advertise_host": wildcard}):
        with pytest.raises(kf.UsageError, match="set advertise_host"):
            kf.TransceiverConfig(**settings)


def test_a_rank_looks_up_and_contacts_nothing_to_find_its_own_address(rank, monkeypatch):
    asked, resolve = [], socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *a, **k: asked.append(host) or resolve(host, *a, **k))
    for name in ("gethostname", "gethostbyname", "getfqdn", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *_, name=name: asked.append(name))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: asked.append("connect"))
    assert "//prefill-3.invalid:" in rank("tcp", advertise_host="prefill-3.invalid").address
    assert asked == ["127.0.0.1"]


def test_a_port_that_is_taken_is_an_error_that_names_it(rank):
    taken = port(rank().address)
    with pytest.raises(kf.UsageError, match=f"cannot listen on 127.0.0.1 port {taken}"):
        rank(port=taken)


@pytest.mark.parametrize("source", ["", "127.0.0.1", "kvferry://127.0.0.1:0/" + "-".join(["0" * 16] * 2), None])
def test_a_source_that_is_no_address_raises(rank, source):
    with pytest.raises(kf.UsageError, match="not the `address`"):
        rank().receive("r", source)


def test_a_source_that_is_gone_is_noticed_however_its_host_is_spelt(pair):
    sender, receiver = pair()
    sender.ferry.close()
    failed(receiver.receive("r", sender.address.replace("127.0.0.1", "[127.0.0.1]")), kf.PeerLostError)
