"""Why a peer cannot be reached, and what is remembered of one that costs a wait."""

import logging
import socket

import pytest

import kvferry as kf
from kvferry.transfer.control import dialer, unreachable
from tests.transfer.ports import black_hole, closed_port, silent_port
from tests.transfer.rig import done, failed, port, until
from tests.transfer.test_host_port_sources import at, dns  # noqa: F401

KNOWN = "known to be unreachable for"
FORMS = pytest.mark.parametrize(
    "form", ["{}", "kvferry://{}/" + "a" * 16 + "-" + "a" * 16], ids=["host:port", "address"]
)


def retried(receiver):
    return {str(each) for each in list(receiver.ferry._runtime.network._dialer.unreachable._retried)}


def be_patient(receiver):
    """From now on, only what is remembered can fail a request within the test's time."""
    network = receiver.ferry._runtime.network
    network._heartbeat_s = network._dialer.patience_s = 60


@FORMS
@pytest.mark.parametrize(("make", "cause"), [(black_hole, "packets are being dropped"), (silent_port, "is frozen")])
def test_a_wait_is_explained_and_not_repeated(rank, log, make, cause, form):
    receiver = rank(heartbeat_s=0.25)
    with make() as peer:
        failed(first := receiver.receive("first", form.format(peer)), kf.PeerLostError, cause)
        be_patient(receiver)
        failed(second := receiver.receive("second", form.format(peer)), kf.PeerLostError, KNOWN)
    assert type(first.error) is kf.PeerLostError
    assert KNOWN not in str(first.error)
    assert "loopback" not in str(first.error)
    assert cause in str(second.error)
    receiver.ferry._runtime.reactor.catch_up()
    assert len([record for record in log.records if record.levelno > logging.DEBUG]) == 2


@FORMS
def test_a_refusal_is_explained_and_not_remembered(rank, form):
    receiver = rank()
    with closed_port() as peer:
        failed(got := receiver.receive("r", form.format(peer)), kf.PeerLostError, "nothing listens on that port")
    assert "127.0.0.1 is a loopback address" in str(got.error)
    assert not retried(receiver)


@pytest.mark.parametrize("is_full", [False, True])
def test_a_lost_peer_costs_each_request_one_warning(instance, rank, log, is_full):
    senders, receiver = instance("tcp"), rank("tcp")
    source = senders[0].address if is_full else at(senders[0])
    waiting = receiver.receive("during", source)
    until(lambda: all(sender.waiting_for("during") for sender in senders))
    for sender in senders:
        sender.ferry.close()
    failed(waiting, kf.PeerLostError)
    failed(receiver.receive("after", source), kf.PeerLostError)
    until(lambda: not receiver.ferry._runtime.receiving.instances)
    receiver.ferry._runtime.reactor.catch_up()
    warnings = [record.getMessage() for record in log.records if record.levelno >= logging.WARNING]
    assert [text.split("'")[1] for text in warnings] == ["during", "after"], warnings


def test_a_loopback_address_that_leads_to_another_rank_is_explained(rank):
    receiver = rank()
    elsewhere = f"kvferry://{at(receiver)}/{'a' * 16}-{'a' * 16}"
    failed(receiver.receive("r", elsewhere), kf.PeerLostError, "is a loopback address")
    failed(receiver.receive("s", at(receiver)), kf.PeerIncompatibleError, "is a loopback address")


def test_loopback_is_not_blamed_for_a_port_that_has_answered(pair):
    sender, receiver = pair()
    done(sender.send("r"), receiver.receive("r", at(sender)))
    sender.ferry.close()
    until(lambda: not receiver.ferry._runtime.receiving.instances)
    for number, source in enumerate([at(sender), sender.address]):
        failed(got := receiver.receive(f"r{number}", source), kf.PeerLostError, "refused")
        assert "loopback" not in str(got.error)


@pytest.mark.slow
def test_a_name_that_does_not_resolve_is_remembered_only_if_that_is_slow(rank, dns):  # noqa: F811
    sender, receiver = rank(), rank(heartbeat_s=0.25)
    dns.records["unknown.test"] = []
    failed(receiver.receive("r", "unknown.test:1"), kf.PeerLostError, "its name does not resolve")
    assert not retried(receiver)
    source = at(sender, "slow.test")
    failed(receiver.receive("first", source), kf.PeerLostError, "its name does not resolve")
    be_patient(receiver)
    for number in range(5):
        failed(receiver.receive(f"r{number}", source), kf.PeerLostError, KNOWN)
    assert dns.asked.count("slow.test") <= 2
    dns.answer.set()
    until(lambda: not retried(receiver))
    done(sender.send("last"), receiver.receive("last", source))


def test_a_rank_that_has_just_taken_an_unanswering_port_is_served(rank, monkeypatch):
    monkeypatch.setattr(unreachable, "_PAUSE_S", 60)
    monkeypatch.setattr(dialer, "_GLANCE_S", 30)
    receiver = rank(heartbeat_s=0.25)
    with black_hole() as peer:
        failed(receiver.receive("first", peer), kf.PeerLostError, "dropped")
    be_patient(receiver)
    sender = rank(port=int(peer.rpartition(":")[2]))
    done(sender.send("r"), receiver.receive("r", peer))


@pytest.mark.slow
def test_a_peer_that_froze_while_connected_fails_at_once_and_returns_by_itself(rank, process, log):
    child, receiver = process(backend="tcp", name="prefill-0"), rank("tcp", heartbeat_s=1)
    child.call("send", "first")
    done(receiver.receive("first", child))
    child.freeze()
    failed(receiver.receive("second", child), kf.PeerLostError, "frozen")
    until(lambda: retried(receiver))
    be_patient(receiver)
    failed(receiver.receive("third", child), kf.PeerLostError, KNOWN)
    child.thaw()
    until(lambda: "answers again" in log.text)
    child.call("send", "last")
    done(receiver.receive("last", child))


@pytest.mark.slow
def test_strangers_fill_only_their_own_share_and_unused_entries_go(rank, stack, monkeypatch):
    monkeypatch.setattr(unreachable, "_MAX_STRANGERS", 2)
    sender, receiver = rank(), rank(heartbeat_s=0.25)
    until(lambda: receiver.ferry.hold("r", sender.address) or receiver.ferry._runtime.network._dialer.proven)
    sender.ferry.close()
    stack.enter_context(socket.create_server(("127.0.0.1", port(sender.address))))
    strangers = [receiver.receive("s", stack.enter_context(silent_port())) for _ in range(5)]
    for got in [*strangers, receiver.receive("met", at(sender))]:
        failed(got, kf.PeerLostError, "frozen")
    assert len(retried(receiver)) == 3
    assert at(sender) in retried(receiver)
    monkeypatch.setattr(unreachable, "_UNUSED_S", 0)
    until(lambda: not retried(receiver))


@pytest.mark.slow
def test_a_retry_dials_only_what_allowed_sources_lists(rank, dns, stack):  # noqa: F811
    receiver, number = rank(heartbeat_s=0.25, allowed_sources=["127.0.0.1"]), stack.enter_context(silent_port())[10:]
    decoy = stack.enter_context(socket.create_server(("127.0.0.2", int(number))))
    got = receiver.receive("r", f"moving.test:{number}")
    until(lambda: receiver.ferry._runtime.network._dialer.sockets._running or got.error)
    dns.records["moving.test"] = ["127.0.0.2"]
    failed(got, kf.PeerLostError, "frozen")
    until(lambda: len(dns.asked) > 1 and not retried(receiver))
    decoy.setblocking(False)
    with pytest.raises(BlockingIOError):
        decoy.accept()
