"""Peers that a fabric cannot reach, or that freeze while a link is made. UCX has only TCP between these hosts."""

import time
from contextlib import ExitStack

import pytest

from tests.backends.hosts import ask, carrier, start_hosts
from tests.backends.support import fabrics, needs_nixl, needs_ucx
from tests.transfer.rig import until

pytestmark = pytest.mark.slow

IMPATIENT = {"heartbeat_s": 4}  # a probe gets half of it
PROMPT_S = 5  # far below the time that a probe or a frozen peer gets otherwise


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with ExitStack() as stack:
        yield start_hosts(stack, tmp_path_factory.mktemp("hosts"), 3, UCX_TLS="tcp")


def start(hosts, backend, **options):
    for host in hosts:
        host.start(backend, **options)
    return hosts


def behind_firewalls(hosts, walled, verdict, backend, **options):
    sender, receiver = start(hosts[:2], backend, **options)
    for host in {"sender": [sender], "receiver": [receiver], "both": [sender, receiver]}[walled]:
        host.admit_only_kvferry(verdict)
    return sender, receiver


def seconds_to_close(host):
    began = time.monotonic()
    host.do("close")
    return time.monotonic() - began


@needs_nixl
@pytest.mark.parametrize(
    ("walled", "verdict", "direct"), [("sender", "drop", True), ("receiver", "drop", False), ("both", "reject", False)]
)
def test_behind_a_firewall_auto_takes_tcp_and_says_so_in_one_line(hosts, walled, verdict, direct):
    sender, receiver = behind_firewalls(hosts, walled, verdict, "auto", direct=direct, **IMPATIENT)
    assert carrier(sender, receiver, "r") == "tcp"
    assert len(receiver.do("warnings") + sender.do("warnings")) == 1
    assert receiver.printed() + sender.printed() == ""


@pytest.mark.parametrize(
    ("backend", "walled", "verdict"),
    [
        pytest.param("nixl", "sender", "reject with tcp reset", marks=needs_nixl),
        pytest.param("nixl", "receiver", "drop", marks=needs_nixl),
        pytest.param("ucx", "both", "drop", marks=needs_ucx),
    ],
)
def test_a_named_backend_names_the_firewall_and_works_once_that_is_open(hosts, backend, walled, verdict):
    sender, receiver = behind_firewalls(hosts, walled, verdict, backend, **IMPATIENT)
    assert "check the firewalls" in carrier(sender, receiver, "walled")
    sender.open_firewall()
    receiver.open_firewall()
    assert any(carrier(sender, receiver, f"open {n}") == backend for n in range(4))  # a dial may still be under way


@fabrics
@pytest.mark.parametrize("role", ["sender", "receiver"])
def test_an_unreachable_peer_delays_no_other_and_not_close(hosts, backend, role):
    own, walled, healthy = start(hosts, backend)
    walled.admit_only_kvferry("drop")
    if backend == "ucx":
        walled.dial_only_kvferry(own)
    ask(*pair(own, walled, role), "walled")
    until(own.is_dialling)
    assert carrier(*pair(own, healthy, role), "healthy") == backend
    assert own.do("is_pending", "walled")
    assert seconds_to_close(own) < PROMPT_S


@pytest.mark.parametrize(
    "backend", ["tcp", pytest.param("nixl", marks=needs_nixl), pytest.param("ucx", marks=needs_ucx)]
)
@pytest.mark.parametrize("role", ["sender", "receiver"])
def test_a_peer_that_freezes_at_any_step_of_a_link_delays_no_other_and_not_close(hosts, backend, role):
    """Each side sends one message to meet, and one for each round of each route."""
    for num_messages in range(1, 1 + {"tcp": 2, "ucx": 3, "nixl": 4}[backend]):
        own, frozen, healthy = start(hosts, backend)
        frozen.do("freeze_after", num_messages)
        frozen.begin(*(("send", "r") if role == "sender" else ("receive", "r", own.address)))
        own.do(*(("receive", "r", frozen.address) if role == "sender" else ("send", "r")))
        until(frozen.is_frozen)
        assert carrier(*pair(own, healthy, role), "healthy") == backend
        assert seconds_to_close(own) < PROMPT_S
        frozen.thaw()
        frozen.result()
        assert carrier(*pair(healthy, frozen, role), "thawed") == backend


@needs_nixl
def test_a_direct_read_ends_when_a_firewall_cuts_its_link_and_later_ones_get_a_new_link(hosts):
    sender, receiver = start(hosts[:2], "nixl", direct=True, heartbeat_s=2)
    assert carrier(sender, receiver, "open") == "nixl"
    sender.cut_fabric()
    assert "PeerLostError" in carrier(sender, receiver, "cut")
    sender.open_firewall()
    carrier(sender, receiver, "first")
    assert {carrier(sender, receiver, f"again {n}") for n in range(4)} == {"nixl"}


@needs_nixl
def test_a_sender_recovers_if_its_agent_could_not_dial_itself(hosts):
    """These hosts have no loopback, which to that call is like a firewall."""
    sender, receiver = start(hosts[:2], "nixl")
    until(lambda: not sender.is_dialling())
    time.sleep(0.3)  # for the agent's thread to notice
    assert any(carrier(sender, receiver, f"r{n}") == "nixl" for n in range(2))


def pair(own, peer, peers_role):
    """The sender, and the receiver."""
    return (peer, own) if peers_role == "sender" else (own, peer)


@fabrics
def test_a_process_exits_while_it_dials_an_unreachable_peer(stack, tmp_path, backend):
    sender, receiver = behind_firewalls(start_hosts(stack, tmp_path, 2, UCX_TLS="tcp"), "both", "drop", backend)
    ask(sender, receiver, "r")
    until(receiver.is_dialling)
    began = time.monotonic()
    assert (receiver.exit(), sender.exit()) == (0, 0)
    assert time.monotonic() - began < PROMPT_S
