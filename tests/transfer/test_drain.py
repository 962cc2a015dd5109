"""`Transceiver.drain`: no new requests, and a wait for those in flight."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvferry as kf
from tests.transfer import frames
from tests.transfer.ports import silent_port
from tests.transfer.rig import BLOCK, PATIENCE_S, done, failed, move, pending, until
from tests.transfer.test_host_port_sources import at


def test_a_draining_rank_refuses_new_requests(pair):
    sender, receiver = pair()
    assert sender.ferry.drain(0)
    assert receiver.ferry.drain()
    for call in (
        lambda: sender.send("r"),
        lambda: receiver.receive("r", sender),
        lambda: receiver.ferry.hold("r", sender.address),
    ):
        with pytest.raises(kf.BusyError, match="this rank is draining"):
            call()
    assert sender.ferry.drain(0)
    assert sender.ferry.poll() == receiver.ferry.poll() == []


def test_it_waits_for_an_unclaimed_offer_and_a_close_then_fails_no_receiver(pair, backend):
    sender, receiver = pair(backend)
    out = sender.send("r")
    assert not sender.ferry.drain(0)
    began = time.monotonic()
    assert not sender.ferry.drain(0.02)
    assert time.monotonic() - began >= 0.02
    with ThreadPoolExecutor(2) as threads:
        waits = [threads.submit(sender.ferry.drain, PATIENCE_S) for _ in range(2)]
        inc = receiver.receive("r", sender)
        assert [wait.result() for wait in waits] == [True, True]
    sender.ferry.close()
    done(inc, out)
    assert receiver.holds("r")
    assert sender.ferry.drain(0)


def test_a_stream_and_holds_go_on(pair):
    sender, receiver = pair()
    streamed, declined = sender.send("streamed", streaming=True), sender.send("declined")
    for request in ("streamed", "declined"):
        receiver.ferry.hold(request, sender.address)
    assert not sender.ferry.drain(0)
    assert not receiver.ferry.drain(0)
    receiver.ferry.hold("streamed", sender.address)
    inc = receiver.receive("streamed", sender)
    streamed.advance(tokens=2 * BLOCK)
    done(inc, streamed)
    assert not receiver.ferry.drain(0.06)
    receiver.ferry.decline("declined", sender.address)
    failed(declined, kf.PeerCancelledError)
    assert receiver.ferry.drain(PATIENCE_S)
    assert sender.ferry.drain(PATIENCE_S)


@pytest.mark.slow
def test_it_waits_for_messages_that_have_not_left(rank, process):
    sender, receiver = rank(), process()
    sends = [sender.send(f"r{n}", aux={"pad": "x" * 1_000_000}, streaming=True) for n in range(16)]
    for send in sends:
        receiver.call("receive", send.id, sender.address)
    until(lambda: all(sender.ferry.receivers_waiting(send.id) for send in sends))
    receiver.freeze()
    for send in sends:
        send.advance(tokens=2 * BLOCK)
    until(lambda: all("commit" in sender.waiting_for(send.id) for send in sends))
    for send in sends:
        send.cancel()
    assert sender.idle()
    assert not sender.ferry.drain(0.05)
    receiver.thaw()
    assert sender.ferry.drain(PATIENCE_S)


def test_a_receiver_learns_at_once_of_a_request_that_will_not_be_sent(pair):
    sender, receiver = pair(name="p0")
    early = receiver.receive("early", sender)
    receiver.ferry.hold("held", sender.address)
    until(lambda: sender.waiting_for("early") and sender.waiting_for("held"))
    assert sender.ferry.drain(PATIENCE_S)
    for transfer in (early, receiver.receive("late", sender), receiver.receive("held", sender)):
        failed(transfer, kf.BusyError, "the sender p0 is draining")
    assert sender.idle()


def test_so_does_a_receiver_that_ignores_the_message_draining(tap, pair):
    tap.rewrite = lambda message: [] if isinstance(message, frames.Draining) else [message]
    sender, receiver = pair(timeout_s=5)
    assert sender.ferry.drain(0)
    failed(receiver.receive("r", sender), kf.BusyError, "is draining")


@pytest.mark.parametrize("source_of", [lambda sender: sender.address, at], ids=["address", "host:port"])
def test_a_decline_reaches_senders_that_were_not_met_before_the_drain_ends(instance, rank, source_of):
    senders, receiver = instance(), rank()
    sends = [sender.send("r") for sender in senders]
    with senders[1].ferry._runtime.reactor:  # it answers no caller meanwhile
        receiver.ferry.decline("r", source_of(senders[0]))
        assert not receiver.ferry.drain(0)
        failed(sends[0], kf.PeerCancelledError)
        assert not receiver.ferry.drain(0.05)
    assert receiver.ferry.drain(PATIENCE_S)
    receiver.ferry.close()
    failed(sends[1], kf.PeerCancelledError)


@pytest.mark.parametrize("limit", [{"heartbeat_s": 0.25}, {"timeout_s": 0.1}])
def test_a_decline_that_cannot_be_told_holds_no_drain_up_for_ever(rank, limit):
    receiver = rank(**limit)
    with silent_port() as peer:
        receiver.ferry.decline("r", peer)
        assert receiver.ferry.drain(PATIENCE_S)


def test_a_fork_waits_for_none_of_its_parents_transfers(rank, monkeypatch):
    sender = rank()
    sender.send("r")
    with monkeypatch.context() as fork:
        fork.setattr(os, "getpid", lambda: -1)
        assert sender.ferry.drain(0)
    assert sender.send("next").status is kf.Status.PENDING


def test_a_draining_dp_group_leaves_the_others_in_the_running(instance, rank):
    senders, receiver = instance(attention_dp=True), rank()
    move(senders[0], receiver)
    assert senders[0].ferry.drain(PATIENCE_S)
    inc, lost = receiver.receive("r", senders[0]), receiver.receive("unsent", senders[0], slots=(6, 7))
    pending(inc, lost)
    done(senders[1].send("r"), inc)
    assert receiver.holds("r")
    assert senders[1].ferry.drain(PATIENCE_S)
    failed(lost, kf.BusyError, "is draining")


def test_the_receive_of_a_hold_that_has_failed_gives_the_reason(pair):
    sender, receiver = pair()
    receiver.ferry.hold("r", sender.address)
    sender.send("r").cancel()
    assert receiver.ferry.drain(PATIENCE_S)
    failed(receiver.receive("r", sender), kf.PeerCancelledError)


@pytest.mark.parametrize("timeout", ["1", float("nan")])
def test_a_bad_timeout_begins_no_drain(rank, timeout):
    sender = rank()
    with pytest.raises(kf.UsageError, match="timeout must be a number"):
        sender.ferry.drain(timeout)
    assert sender.send("r").status is kf.Status.PENDING
