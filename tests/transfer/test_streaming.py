"""A sender posts early, and what it has marked as ready is copied while it computes the rest."""

import threading
import time

import numpy as np
import pytest

import kvferry as kf
from tests import world
from tests.transfer.rig import BLOCK, PATIENCE_S, POISON, RECEIVED, SENT, Event, done, failed, move, pending, until


def test_by_tokens_with_a_table_that_grows_and_aux_at_the_end(pair, backend):
    sender, receiver = pair(backend)
    out = sender.send("r", SENT[:1], tokens=2 * BLOCK, streaming=True)
    inc = receiver.receive("r", sender)
    until(lambda: sender.ferry.receivers_waiting("r"))
    assert receiver.clean()
    out.advance(tokens=BLOCK)
    until(lambda: receiver.holds("r", RECEIVED[:1]))
    pending(inc, out)
    assert receiver.clean(RECEIVED[1:])
    sender.fill("r")
    out.advance(tokens=2 * BLOCK, blocks={"full": SENT}, aux={"first_token": 13, "draft_tokens": [1, 2]})
    done(inc, out)
    assert receiver.holds("r")
    assert receiver.clean_outside()
    assert inc.aux == {"first_token": 13, "draft_tokens": [1, 2]}
    assert inc.stats.nbytes == receiver.values("r", 2).nbytes


@pytest.mark.parametrize(("layers", "ready"), [(1, 0), ([1], 1)])
def test_a_layer_moves_as_soon_as_it_is_ready(pair, backend, layers, ready):
    sender, receiver = pair(backend)
    out, inc = sender.send("r", streaming=True), receiver.receive("r", sender)
    out.advance(layers=layers)
    until(lambda: np.array_equal(receiver.pool[ready, RECEIVED], receiver.values("r", 2)[ready]))
    pending(inc, out)
    assert (receiver.pool[1 - ready] == POISON).all()
    out.advance(layers=[1 - ready])
    done(inc, out)
    assert receiver.holds("r")


def test_a_chunk_that_ends_inside_a_block_copies_only_its_own_tokens(pair, backend):
    sender, receiver = pair(backend)
    out, inc = sender.send("r", streaming=True), receiver.receive("r", sender)
    sender.pool[:, SENT[0], 3:] = 0  # yet to be computed
    out.advance(tokens=3)
    until(lambda: np.array_equal(receiver.pool[:, RECEIVED[0], :3], receiver.values("r", 1)[:, 0, :3]))
    sender.fill("r")
    out.advance(tokens=2 * BLOCK)
    done(inc, out)
    assert receiver.holds("r")


def test_a_late_receiver_gets_all_that_is_ready(pair):
    sender, receiver = pair()
    out = sender.send("r", streaming=True)
    out.advance(tokens=2)
    out.advance(tokens=BLOCK)
    inc = receiver.receive("r", sender)
    until(lambda: receiver.holds("r", RECEIVED[:1]))
    out.advance(tokens=2 * BLOCK)
    done(inc, out)
    assert receiver.holds("r")


def test_windows_and_state_go_last():
    roles = {name: {name: (2, {"head": 2, "dim": 4})} for name in ("key", "recent", "ssm")}
    model = [
        world.Kind("full", roles["key"], [0]),
        world.Kind("window", roles["recent"], [1], window=10),
        world.Kind("state", roles["ssm"], [2], state=True),
    ]
    request, early = world.Request(32), world.Request(32, stop=16, exclude=(("window", "recent"), ("state", "ssm")))
    with world.instance(model, world.Side()) as [sender], world.instance(model, world.Side()) as [receiver]:
        theirs, ours = sender.blocks(request, False), receiver.blocks(request, True)
        sender.fill(request, theirs)
        out = sender.ferry.send("r", blocks=theirs, tokens=32, streaming=True)
        inc = receiver.ferry.receive("r", source=sender.ferry.address, blocks=ours, tokens=32)
        out.advance(tokens=16)
        [(where, values, _)] = receiver.cells(early, ours, receiving=True)
        until(lambda: np.array_equal(receiver.load()[where], values))
        pending(inc)
        receiver.check(early, ours)
        out.advance(tokens=32)
        done(inc, out)
        receiver.check(request, ours)


def test_each_advance_follows_its_own_stream_and_they_stay_in_order(pair):
    sender, receiver = pair()
    first, second = Event(), Event()
    out, inc = sender.send("r", streaming=True), receiver.receive("r", sender)
    out.advance(tokens=BLOCK, stream=first)
    out.advance(tokens=2 * BLOCK, stream=second)
    second.finished = True
    until(lambda: sender.ferry.receivers_waiting("r"))
    pending(inc, out)
    assert receiver.clean()
    first.finished = True
    done(inc, out)
    assert receiver.holds("r")


def test_one_ranks_progress_keeps_the_whole_request_alive(instance, rank):
    (slow, quick), receiver = instance(timeout_s=1.5), rank(timeout_s=1.5)
    out, idle, inc = slow.send("r", streaming=True), quick.send("r"), receiver.receive("r", slow)
    for tokens in range(1, 2 * BLOCK + 1):
        time.sleep(0.25)
        out.advance(tokens=tokens)
    done(inc, out, idle)
    assert receiver.holds("r")


def test_an_advance_with_nothing_new_renews_both_sides(rank):
    sender, receiver = rank(timeout_s=1.5), rank(timeout_s=1.5)
    out, inc = sender.send("r", streaming=True), receiver.receive("r", sender)
    for _ in range(8):
        time.sleep(0.25)
        out.advance(tokens=0)
    assert receiver.clean()
    out.advance(tokens=2 * BLOCK)
    done(inc, out)


def test_a_stream_that_stops_times_out_and_says_why(rank):
    sender, receiver = rank(timeout_s=0.2), rank()
    inc = receiver.receive("r", sender)
    until(lambda: sender.ferry.receivers_waiting("r"))
    out = sender.send("r", streaming=True)
    out.advance(tokens=BLOCK)
    for transfer in (out, inc):
        failed(transfer, kf.TransferTimeoutError, "waiting for advance()")
    out.advance(tokens=2 * BLOCK)  # the engine may not know yet
    assert out.status is kf.Status.FAILED


def test_a_mistake_in_advance_raises_and_loses_nothing(pair):
    sender, receiver = pair()
    out, inc = sender.send("r", SENT[:1], tokens=2 * BLOCK, streaming=True), receiver.receive("r", sender)
    out.advance(tokens=BLOCK)
    for options, text in [
        ({}, "needs tokens"),
        ({"tokens": 9}, "between 0 and 8"),
        ({"tokens": 8}, "has 1 blocks"),
        ({"tokens": 8, "blocks": {"full": [0, 1]}}, "ready blocks unchanged"),
        ({"aux": {"what": object()}}, "JSON-like"),
    ]:
        with pytest.raises(kf.UsageError, match=text):
            out.advance(**options)
    with pytest.raises(kf.UsageError, match="streaming=True"):
        inc.advance(tokens=1)
    sender.fill("r")
    out.advance(tokens=2 * BLOCK, blocks={"full": SENT})
    done(inc, out)
    assert receiver.holds("r")


def test_an_event_that_raises_system_exit_fails_its_request_alone(pair, log):
    class Exits:
        def query(self):
            if threading.current_thread() is not threading.main_thread():
                raise SystemExit

    sender, receiver = pair()
    assert sender.send("r", stream=Exits()).wait(PATIENCE_S) is kf.Status.FAILED
    move(sender, receiver)
    log.clear()
