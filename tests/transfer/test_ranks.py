"""Instances of several ranks: how they are found, and how they agree."""

import pytest

import kvferry as kf
from tests.transfer.rig import done, failed, move, pending, until

TP2 = kf.Topology(tp=2)


@pytest.mark.parametrize("entry", range(4))
def test_source_may_be_any_rank(instance, entry):
    senders, receivers = instance(tp=4), instance(tp=2)
    outs = [rank.send("r", aux={f"from {n}": n}) for n, rank in enumerate(senders)]
    incs = [rank.receive("r", senders[entry]) for rank in receivers]
    done(*incs, *outs)
    assert all(rank.holds("r") for rank in receivers)
    assert [inc.aux for inc in incs] == [{f"from {n}": n for n in range(4)}] * 2
    assert [sorted(inc.stats.peers) for inc in incs] == [[0, 1], [2, 3]]


def test_a_receive_waits_for_a_rank_that_starts_late(rank):
    leader, receiver = rank(topology=TP2), rank()
    out, inc = leader.send("r"), receiver.receive("r", leader)
    pending(inc, out)
    assert "join their leader" in receiver.waiting_for("r")
    done(rank(topology=TP2, rank=1, leader=leader.address).send("r"), inc, out)
    assert receiver.holds("r")


@pytest.mark.parametrize("order", ["context first", "generation first"])
@pytest.mark.parametrize("hint", [None, 2, 1, 99], ids=["no hint", "right", "wrong", "no such group"])
def test_attention_dp_finds_the_group_that_holds_the_request(instance, backend, order, hint):
    senders, receivers = instance(backend, tp=3, attention_dp=True), instance(backend)
    out = senders[2].send("r") if order == "context first" else None
    incs = [rank.receive("r", senders[0], source_dp_rank=hint) for rank in receivers]
    if not out:
        until(lambda: senders[2].ferry.receivers_waiting("r"))
    done(out or senders[2].send("r"), *incs)
    assert all(rank.holds("r") for rank in receivers)
    until(lambda: all(rank.idle() for rank in senders))


def test_a_cancel_reaches_the_holder_despite_a_wrong_hint(instance, rank):
    senders, receiver = instance(attention_dp=True), rank()
    out = senders[1].send("r")
    receiver.receive("r", senders[0], source_dp_rank=0).cancel()
    failed(out, kf.PeerCancelledError)


def test_a_dp_group_that_is_down_costs_only_its_own_requests(instance, rank):
    senders, receiver = instance(tp=3, attention_dp=True), rank()
    move(senders[2], receiver, "before")
    senders[2].ferry.close()
    move(senders[1], receiver, "without a hint")
    move(senders[0], receiver, "with one", source_dp_rank=0)
    failed(receiver.receive("lost", senders[0], source_dp_rank=2), kf.PeerLostError)


def test_a_receiver_that_is_done_may_close_while_its_sibling_still_looks_for_the_group(instance, tap):
    senders, (quick, slow) = instance(attention_dp=True), instance()
    move(senders[1], [quick, slow])
    out, inc = senders[1].send("r"), quick.receive("r", senders[0])
    done(inc)
    until(senders[0].idle)
    tap.dam("Offer")
    late = slow.receive("r", senders[0])
    until(lambda: senders[0].waiting_for("r"))
    quick.ferry.close()
    until(lambda: len(senders[0].ferry.dump()["receivers"]) == 1)
    pending(late)
    tap.release()
    done(late, out)


def test_a_receiving_rank_that_leaves_before_it_asks_ends_the_request(rank, instance):
    sender, (stays, leaves) = rank(), instance()
    move(sender, [stays, leaves])
    out = sender.send("r")
    done(stays.receive("r", sender))
    leaves.ferry.close()
    failed(out, kf.PeerLostError, "has closed")


def test_a_rank_that_contradicts_its_leader_fails_its_sends_with_the_reason(rank):
    leader = rank(topology=TP2)
    failed(rank(topology=TP2, rank=1, leader=leader.address, model="x").send("r"), kf.PeerIncompatibleError, "model")
    other = rank(topology=kf.Topology(tp=4), rank=1, leader=leader.address)
    failed(other.send("r"), kf.PeerIncompatibleError, "topology")


def test_a_second_rank_with_one_number_waits_until_the_first_has_gone(instance, rank, log):
    (leader, first), receiver = instance(), rank()
    second = rank(topology=TP2, rank=1, leader=leader.address)
    until(lambda: "rank 1 is already held" in log.text)
    move([leader, first], receiver, "before")
    first.ferry.close()
    until(lambda: leader.ferry.dump()["ranks"][1] == second.address)
    move([leader, second], receiver)


def test_a_member_with_a_longer_heartbeat_than_its_leader_stays_joined(rank, log):
    leader = rank(topology=TP2, heartbeat_s=1.0)
    member = rank(topology=TP2, rank=1, leader=leader.address, heartbeat_s=60)
    until(lambda: len(member.ferry.dump()["ranks"]) == 2)
    leader.send("r").wait(1.3)
    assert "a rank has left" not in log.text


def gather_from(*others):
    """An engine's all-gather, as one rank sees it."""
    views = []
    for transfers in others:
        kf.verdict(transfers, lambda own: views.append(own) or [own])
    return lambda own: [own, *views]


def test_the_verdict_is_the_same_on_every_rank(rank, instance):
    sender, ranks = rank(), instance()
    names = ("whole", "unfinished", "cancelled", "failed", "begun on one")
    for name in names[:1] + names[3:]:
        sender.send(name)
    first = [ranks[0].receive(name, sender) for name in names]
    done(first[0], first[3], first[4])
    second = [ranks[1].receive(name, sender, tokens=7 if name == "failed" else 8) for name in names[:4]]
    second[2].cancel()
    done(second[0])
    failed(second[3], kf.PeerIncompatibleError)
    failed(first[2], kf.PeerCancelledError)
    statuses = [kf.Status.DONE, kf.Status.PENDING, kf.Status.CANCELLED, kf.Status.FAILED, kf.Status.PENDING]
    expected = dict(zip(names, statuses, strict=True))
    assert kf.verdict(first, gather_from(second)) == kf.verdict(second, gather_from(first)) == expected


def test_the_verdict_waits_for_every_transfer_with_an_id(pair):
    sender, receiver = pair()
    inc, duplicate = receiver.receive("r", sender), receiver.receive("r", sender)
    for transfers in ([inc, duplicate], [duplicate, inc]):
        assert kf.verdict(transfers, gather_from()) == {"r": kf.Status.PENDING}


def test_a_receive_that_waits_for_a_missing_dp_group_fails_when_its_source_closes(rank):
    leader, receiver = rank(topology=kf.Topology(tp=2, attention_dp=True)), rank()
    inc = receiver.receive("r", leader)
    assert inc.wait(0.3) is kf.Status.PENDING
    leader.ferry.close()
    failed(inc, kf.PeerLostError)
