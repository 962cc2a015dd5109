"""Either side may let go at any step, and the other hears of it."""

import time

import pytest

import kvferry as kf
from tests.transfer.rig import RECEIVED, SENT, Event, done, failed, move, pending, until

STEPS = ["Hello", "Welcome", "Open", "Opened", "Ask", "Offer", "Gather", "Packed", "Commit", "Held"]


def stop_at(step, pair, backend, tap):
    """A request whose next message is `step`. A mapped pool has no chunks, but its checksums take the same turns."""
    summed = backend == "shm" and step in ("Gather", "Packed")
    sender, receiver = pair(backend, checksums=summed)
    tap.dam("Digest" if summed and step == "Packed" else step)
    out, inc = sender.send("r"), receiver.receive("r", sender)
    tap.caught()
    return sender, receiver, out, inc


@pytest.mark.parametrize("step", STEPS)
def test_the_receiver_cancels_at_each_step(pair, backend, tap, step):
    sender, receiver, out, inc = stop_at(step, pair, backend, tap)
    inc.cancel()
    assert inc.status is kf.Status.CANCELLED
    receiver.scribble(RECEIVED)
    tap.release()
    if step in ("Commit", "Held"):
        done(out)
    else:
        failed(out, kf.PeerCancelledError, "cancelled by receiving rank 0")
    done(sender.send("next", [0]), receiver.receive("next", sender, [7]))
    assert receiver.holds("next", [7])
    assert receiver.clean_outside([7])
    assert [transfer.id for transfer in receiver.ferry.poll()] == ["r", "next"]
    assert sender.idle()
    assert receiver.idle()


@pytest.mark.parametrize("step", STEPS)
def test_the_sender_cancels_at_each_step_and_reuses_its_blocks(pair, backend, tap, step):
    sender, receiver, out, inc = stop_at(step, pair, backend, tap)
    out.cancel()
    assert out.status is (kf.Status.DONE if step == "Held" else kf.Status.CANCELLED)
    sender.fill("another request")
    tap.release()
    if step == "Held":
        done(inc)
        assert receiver.holds("r")
    else:
        failed(inc, kf.PeerCancelledError, "cancelled by sending rank 0")
    move(sender, receiver)
    assert [transfer.id for transfer in sender.ferry.poll()] == ["r", "next"]
    assert sender.idle()
    assert receiver.idle()


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_a_cancel_in_the_middle_of_a_large_copy(pair, backend, side):
    sender, receiver = pair(backend, slots=17, dim=8192)
    slots, cut_short = range(16), 0
    for attempt in range(200):  # on a busy machine, the copy mostly ends before this thread runs again
        request = f"large {attempt}"
        out, inc = sender.send(request, slots), receiver.receive(request, sender, slots)
        while receiver.pool[0, 0, 0, 0, 0] != sender.pool[0, 0, 0, 0, 0] and inc.status is kf.Status.PENDING:
            time.sleep(0.0001)
        (out if side == "sender" else inc).cancel()
        assert out.wait(30) is not kf.Status.PENDING
        sender.scribble(slots)
        assert inc.wait(30) is not kf.Status.DONE or receiver.holds(request, slots)
        receiver.scribble(slots)
        done(sender.send(f"small {attempt}", [16]), receiver.receive(f"small {attempt}", sender, [16]))
        assert receiver.holds(f"small {attempt}", [16])
        assert receiver.clean(slots)
        if (cut_short := cut_short + (inc.status is not kf.Status.DONE)) == 2:
            return
    assert cut_short


def test_a_cancel_that_comes_before_send_is_remembered(pair):
    sender, receiver = pair()
    inc = receiver.receive("r", sender)
    until(lambda: sender.ferry.receivers_waiting("r"))
    inc.cancel()
    until(sender.idle)
    out = sender.send("r")
    assert out.status is kf.Status.FAILED
    failed(out, kf.PeerCancelledError)


def test_a_cancel_that_comes_before_receive_is_remembered(pair):
    sender, receiver = pair()
    sender.send("r").cancel()
    failed(receiver.receive("r", sender), kf.PeerCancelledError)


def test_a_cancel_does_not_wait_for_a_stream(pair):
    sender, receiver = pair()
    for transfer in (sender.send("a", stream=Event()), receiver.receive("b", sender, stream=Event())):
        transfer.cancel()
        assert transfer.status is kf.Status.CANCELLED


def test_a_cancel_after_the_end_changes_nothing(pair):
    inc = move(*pair())
    inc.cancel()
    assert (inc.status, inc.error) == (kf.Status.DONE, None)


def test_one_ranks_cancel_reaches_every_other_rank(instance, backend):
    senders, receivers = instance(backend), instance(backend)
    for name, canceller in (("a", 1), ("b", 3)):
        transfers = [rank.send(name, streaming=True) for rank in senders]
        transfers += [rank.receive(name, senders[0]) for rank in receivers]
        transfers.pop(canceller).cancel()
        for transfer in transfers:
            failed(transfer, kf.PeerCancelledError)
    move(senders, receivers)


def test_a_cancel_reaches_the_ranks_that_are_up_while_another_has_yet_to_start(rank):
    leader, receiver = rank(topology=kf.Topology(tp=2)), rank()
    out = leader.send("r")
    receiver.receive("r", leader).cancel()
    failed(out, kf.PeerCancelledError)
    failed(rank(topology=kf.Topology(tp=2), rank=1, leader=leader.address).send("r"), kf.PeerCancelledError)


def test_keep_s_keeps_an_offer_that_nobody_has_asked_for(pair):
    sender, receiver = pair(timeout_s=0.1)
    kept, other = sender.send("kept", keep_s=60), sender.send("other")
    assert other.wait() is kf.Status.FAILED
    assert kept.wait(0.15) is kf.Status.PENDING
    done(receiver.receive("kept", sender), kept)


def test_a_kept_offer_that_was_cancelled_fails_a_late_receive_at_once(pair):
    sender, receiver = pair(timeout_s=0.1)
    sender.send("kept", keep_s=60).cancel()
    time.sleep(0.4)
    failed(receiver.receive("kept", sender), kf.PeerCancelledError)


def test_a_kept_offer_is_not_slow_for_its_wait(pair):
    sender, receiver = pair(slow_s=0.3)
    kept, other = sender.send("kept", keep_s=60), sender.send("other")
    time.sleep(0.4)
    done(receiver.receive("kept", sender), kept, receiver.receive("other", sender), other)
    assert 'kvferry_slow_transfers_total{rank="0",kind="send"} 1' in sender.ferry.metrics()


@pytest.mark.parametrize("keep_s", [-1, float("inf"), float("nan"), "60", None])
def test_keep_s_must_be_a_finite_time(rank, keep_s):
    with pytest.raises(kf.UsageError, match="keep_s must be"):
        rank().send("r", keep_s=keep_s)


def test_a_hold_outlasts_the_timeout_and_one_rank_is_enough(instance):
    senders, receivers = instance(timeout_s=1.0), instance()
    receivers[0].ferry.hold("r", senders[1].address)
    until(lambda: all(rank.waiting_for("r") for rank in senders))
    outs, control = [rank.send("r") for rank in senders], senders[0].send("not held", [0])
    failed(control, kf.TransferTimeoutError)
    time.sleep(0.5)
    pending(*outs)
    assert receivers[0].clean()
    done(*[rank.receive("r", senders[0]) for rank in receivers], *outs)
    assert all(rank.holds("r") for rank in receivers)


@pytest.mark.parametrize("held", [True, False])
def test_decline_frees_the_sender_now(pair, backend, held):
    sender, receiver = pair(backend)
    out = sender.send("r")
    if held:
        receiver.ferry.hold("r", sender.address)
        until(lambda: "holds" in sender.waiting_for("r"))
    receiver.ferry.decline("r", sender.address)
    failed(out, kf.PeerCancelledError, "declined")
    failed(receiver.receive("r", sender), kf.PeerCancelledError, "declined")
    assert sender.idle()
    assert receiver.idle()


def test_what_befell_a_hold_is_told_to_its_receive(pair):
    sender, receiver = pair()
    receiver.ferry.hold("r", sender.address)
    sender.send("r").cancel()
    until(receiver.idle)
    failed(receiver.receive("r", sender), kf.PeerCancelledError)


def test_a_receive_is_cancelled_and_not_declined(pair):
    sender, receiver = pair()
    inc = receiver.receive("r", sender)
    with pytest.raises(kf.UsageError, match="cancel its Transfer"):
        receiver.ferry.decline("r", sender.address)
    done(sender.send("r"), inc)


def test_an_offer_that_nobody_takes_expires_by_itself(rank):
    out = rank(timeout_s=0.2).send("r", SENT)
    until(lambda: out.status is not kf.Status.PENDING)
    failed(out, kf.TransferTimeoutError, "waiting for a receiver")
    assert out.stats.total_s >= 0.2


def test_a_receive_that_nobody_serves_expires_and_the_late_send_hears_why(rank):
    sender, receiver = rank(), rank(timeout_s=1.0)
    failed(receiver.receive("r", sender), kf.TransferTimeoutError, "request 'r': no progress for 1 s on the receiver")
    failed(sender.send("r"), kf.TransferTimeoutError)
