"""An id is used once, and one receiving group gets it."""

import itertools

import numpy as np
import pytest

import kvferry as kf
from tests.transfer.rig import done, failed, move, pending, until


def test_an_id_sent_twice_raises_and_harms_nothing(pair):
    sender, receiver = pair()
    out = sender.send("r")
    with pytest.raises(ValueError, match="already sent"):
        sender.send("r")
    done(receiver.receive("r", sender), out)
    with pytest.raises(kf.UsageError, match="already sent"):
        sender.send("r")


@pytest.mark.parametrize("request_id", ["", "x" * 513, "a\nb", 7, None])
def test_a_bad_id_raises(rank, request_id):
    with pytest.raises(kf.UsageError, match="an id is a string"):
        rank().send(request_id, fill=False)


@pytest.mark.parametrize("text", [np.str_, type("Name", (str,), {})])
def test_ids_and_names_may_be_of_a_subclass_of_str(stack, text):
    pools, ferries = np.arange(32, dtype=np.uint8).reshape(2, 2, 2, 4), []
    for pool in pools:
        buffers = [
            kf.Buffer(pool[0], [text("block"), "token"], 0, text("key")),
            kf.Buffer(pool[1], "block token", 0, "v"),
        ]
        table = kf.PageTable([kf.LayerGroup(text("full"), buffers)])
        ferries.append(
            stack.enter_context(kf.Transceiver(table, model=text("m"), config=kf.TransceiverConfig(backend="tcp")))
        )
    options = {"blocks": {text("full"): [0, 1]}, "tokens": 8, "exclude": [(text("full"), text("v"))]}
    inc = ferries[1].receive(text("r"), source=text(ferries[0].address), **options)
    done(ferries[0].send(text("r"), **options), inc)
    assert np.array_equal(pools[0, 0], pools[1, 0])


def test_a_local_duplicate_fails_alone(pair):
    sender, receiver = pair()
    inc = receiver.receive("r", sender)
    failed(receiver.receive("r", sender, [6, 7]), kf.OfferTakenError)
    done(sender.send("r"), inc)
    failed(receiver.receive("r", sender, [6, 7]), kf.OfferTakenError)
    assert receiver.holds("r")
    assert receiver.clean_outside()


def test_two_senders_may_use_one_id(pair, rank):
    (one, other), receiver = pair(), rank()
    outs = [one.send("r", [0]), other.send("r")]
    done(receiver.receive("r", one, [7]), receiver.receive("r", other), *outs)
    assert receiver.holds("r")
    assert receiver.holds("r", [7])


def test_a_second_claimant_fails_before_during_and_after(rank, backend):
    sender, first, *rivals = (rank(backend) for _ in range(5))
    inc = first.receive("r", sender)
    until(lambda: sender.ferry.receivers_waiting("r"))
    failed(rivals[0].receive("r", sender), kf.OfferTakenError)
    out = sender.send("r", streaming=True)
    failed(rivals[1].receive("r", sender), kf.OfferTakenError)
    out.advance(layers=2)
    done(inc, out)
    failed(rivals[2].receive("r", sender), kf.OfferTakenError)
    assert first.holds("r")
    assert all(rival.clean() for rival in rivals)


def test_a_hold_claims_the_offer_and_a_rivals_decline_does_not_end_it(rank):
    sender, holder, rival, decliner = (rank() for _ in range(4))
    out = sender.send("r")
    holder.ferry.hold("r", sender.address)
    until(lambda: "holds" in sender.waiting_for("r"))
    failed(rival.receive("r", sender), kf.OfferTakenError)
    move(sender, decliner, "before")
    decliner.ferry.decline("r", sender.address)
    move(sender, decliner, "after")
    pending(out)
    sender.fill("r")
    done(holder.receive("r", sender), out)
    assert holder.holds("r")


@pytest.mark.parametrize("attention_dp", [False, True])
def test_of_two_instances_that_race_for_several_ranks_exactly_one_wins(instance, backend, attention_dp):
    senders = instance(backend, attention_dp=attention_dp)
    claimants = [instance(backend), instance(backend)]
    for number, order in enumerate(itertools.permutations(range(4))):
        request, holders = f"r{number}", senders[1:] if attention_dp else senders
        outs = [rank.send(request) for rank in holders] if number % 2 else []
        incs = {n: claimants[n // 2][n % 2].receive(request, senders[n % 2]) for n in order}
        outs = outs or [rank.send(request) for rank in holders]
        done(*outs)
        winner = 0 if incs[0].wait(30) is kf.Status.DONE else 1
        done(incs[2 * winner], incs[2 * winner + 1])
        assert all(rank.holds(request) for rank in claimants[winner])
        for n in (2 - 2 * winner, 3 - 2 * winner):
            failed(incs[n], kf.OfferTakenError)
    until(lambda: all(rank.idle() for rank in senders))


def test_claimants_that_reach_the_ranks_in_opposite_orders_do_not_split_the_request(instance, rank, tap):
    senders, first, second = instance(), rank(), rank()
    move(senders, first, "a")
    move(senders, second, "b")
    outs, dammed = [sender.send("r") for sender in senders], [(first, senders[0]), (second, senders[1])]
    tap.rule = lambda _, path: any(path.is_from(ours.ferry) and path.is_to(theirs.ferry) for ours, theirs in dammed)
    loser = first.receive("r", senders[0])  # reaches only rank 1
    until(lambda: "commit" in senders[1].waiting_for("r"))
    winner = second.receive("r", senders[0])  # reaches only rank 0
    until(lambda: "commit" in senders[0].waiting_for("r"))
    tap.release()
    done(winner, *outs)
    failed(loser, kf.OfferTakenError)
    assert second.holds("r")


def test_a_claimants_death_is_not_a_later_ones_error(instance, rank, process, tap):
    senders, doomed, late = instance(), process(), rank()
    move(senders, late, "before")
    outs = [sender.send("r") for sender in senders]
    doomed.call("hold", "r", senders[0].address)
    until(lambda: all("holds" in sender.waiting_for("r") for sender in senders))
    doomed.kill()
    for out in outs:
        failed(out, kf.PeerLostError)
    tap.dam("Failed", of=senders[0].ferry)  # rank 1 answers first, and was never told who had won
    failed(late.receive("r", senders[0]), kf.OfferTakenError)


def test_two_dp_groups_of_one_receiver_are_rivals(rank, instance):
    sender, (first, second) = rank(), instance(attention_dp=True)
    move(sender, second, "r")
    failed(first.receive("r", sender), kf.OfferTakenError)
