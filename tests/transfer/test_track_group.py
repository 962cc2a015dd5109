"""The first rank of a sending DP group can answer for all of them."""

import pytest

import kvferry as kf
from tests.transfer.frames import Commit
from tests.transfer.rig import BLOCK, PATIENCE_S, SENT, done, failed, pending, until


def send_on(ranks, **options):
    return [rank.send("r", track_group=True, **options) for rank in ranks]


def test_the_first_rank_is_done_only_after_the_last(instance, backend):
    senders, receivers = instance(backend), instance(backend)
    first, second = senders[0].send("r", track_group=True), senders[1].send("r", streaming=True)
    receives = [receiver.receive("r", senders[0]) for receiver in receivers]
    until(lambda: receivers[0].holds("r"))
    pending(first)
    assert first.status is second.status is kf.Status.PENDING
    second.advance(tokens=2 * BLOCK)
    until(lambda: first.status is kf.Status.DONE)
    second.cancel()
    for sender in senders:
        sender.scribble(SENT)
    assert second.status is kf.Status.DONE
    done(*receives)
    assert all(receiver.holds("r") for receiver in receivers)


@pytest.mark.parametrize("late", [0, 1], ids=["by a rank that does not read it", "by its reader"])
@pytest.mark.parametrize("ending", [kf.Status.DONE, kf.Status.FAILED])
def test_it_waits_for_each_commit_to_another_rank(tap, instance, late, ending):
    senders, receivers = instance(), instance()
    tap.rule = lambda message, path: (
        isinstance(message, Commit) and path.is_from(receivers[late].ferry) and path.is_to(senders[1].ferry)
    )
    first, second = send_on(senders)
    receives = [receiver.receive("r", senders[0]) for receiver in receivers]
    tap.caught()
    done(receives[1 - late])
    pending(first, second, receives[late])
    if ending is kf.Status.FAILED:
        second.cancel()
    tap.release()
    assert first.wait(PATIENCE_S) is ending


def test_a_cancel_on_another_rank_fails_the_group(instance, rank):
    senders, receiver = instance(), rank()
    first, second = send_on(senders, streaming=True)
    receiver.ferry.hold("r", senders[0].address)
    second.cancel()
    failed(first, kf.PeerCancelledError, "sending rank 1")
    assert (first.status, second.status) == (kf.Status.FAILED, kf.Status.CANCELLED)


def test_a_lost_rank_fails_the_group(instance, rank):
    senders, receiver = instance(), rank()
    first = senders[0].send("r", track_group=True)
    receiver.receive("r", senders[0])
    until(lambda: senders[1].ferry.receivers_waiting("r"))
    senders[1].ferry.close()
    failed(first, kf.PeerLostError)


def test_a_rank_that_never_sends_fails_the_group_in_time(instance, rank):
    senders, receiver = instance(timeout_s=0.5), rank()
    first = senders[0].send("r", track_group=True)
    receiver.receive("r", senders[0])
    failed(first, kf.TransferTimeoutError)


def test_with_attention_dp_each_group_has_a_first_rank(rank):
    topology = kf.Topology(tp=2, pp=2, attention_dp=True)
    ranks = [rank("shm", topology)]
    ranks += [rank("shm", topology, number, ranks[0].address) for number in range(1, 4)]
    group = [ranks[number] for number in topology.dp_group(1)]
    first, second = send_on(group)
    second.cancel()
    rank().receive("r", ranks[0])
    until(lambda: first.status is kf.Status.FAILED)
    assert second.status is kf.Status.CANCELLED
