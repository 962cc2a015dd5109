"""Either side may come first, and either may have work queued on its stream."""

import pytest

import kvferry as kf
from tests.transfer.rig import SENT, Event, done, failed, move, pending, until


def test_a_send_may_come_first(pair, backend):
    sender, receiver = pair(backend)
    out = sender.send("r", aux={"first_token": 13})
    pending(out)
    inc = receiver.receive("r", sender)
    done(inc, out)
    assert receiver.holds("r")
    assert receiver.clean_outside()
    assert inc.aux == {"first_token": 13}
    assert inc.stats.backend == out.stats.backend == backend.replace("staged", "shm")
    assert ("staged" in inc.stats.transport) == (backend == "staged") or backend in ("nixl", "ucx")


def test_a_receive_may_come_first(pair, backend):
    sender, receiver = pair(backend)
    assert not sender.ferry.receivers_waiting("r")
    inc = receiver.receive("r", sender)
    until(lambda: sender.ferry.receivers_waiting("r"))
    pending(inc)
    done(sender.send("r"), inc)
    assert receiver.holds("r")
    assert not sender.ferry.receivers_waiting("r")


def test_receivers_are_waiting_only_once_all_of_them_have_blocks(rank, instance):
    sender, (first, second) = rank(), instance()
    first.receive("r", sender)
    second.ferry.hold("r", sender.address)
    move(sender, [first, second])  # what they said before has arrived by now
    assert not sender.ferry.receivers_waiting("r")
    second.receive("r", sender)
    until(lambda: sender.ferry.receivers_waiting("r"))


def test_progress_needs_no_polling(pair, backend):
    sender, receiver = pair(backend)
    transfers = [sender.send("r"), receiver.receive("r", sender)]
    until(lambda: all(transfer.status is kf.Status.DONE for transfer in transfers))
    assert sender.ferry.poll() + receiver.ferry.poll() == transfers
    assert sender.ferry.poll() + receiver.ferry.poll() == []


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_a_stream_that_fails_ends_both_sides(pair, side):
    class Crashes(Event):
        def query(self):
            if self.finished:
                raise RuntimeError("an illegal memory access")
            return False

    (sender, receiver), stream = pair(), Crashes()
    out = sender.send("r", stream=stream if side == "sender" else None)
    inc = receiver.receive("r", sender, stream=stream if side == "receiver" else None)
    stream.finished = True
    for transfer in (inc, out):
        failed(transfer, kf.BackendError, f"the {side}'s stream failed: an illegal memory access")


def test_a_rank_can_send_and_receive_at_once_even_with_itself(pair, backend):
    one, other = pair(backend)
    transfers = [one.send("a"), other.send("b"), one.receive("b", other), other.receive("a", one)]
    done(*transfers, one.send("c", [0]), one.receive("c", one, [7]))
    assert one.holds("b")
    assert other.holds("a")
    assert one.holds("c", [7])


def test_another_token_count_fails_both_sides(pair, backend):
    sender, receiver = pair(backend)
    for transfer in (sender.send("r"), receiver.receive("r", sender, tokens=7)):
        failed(transfer, kf.PeerIncompatibleError, "tokens differs: 7 on the receiver, 8 on the sender")
    assert receiver.clean()
    move(sender, receiver)


def test_another_model_fails_both_sides(rank):
    sender, receiver = rank(model="llama"), rank(model="qwen")
    for transfer in (sender.send("r"), receiver.receive("r", sender)):
        failed(transfer, kf.PeerIncompatibleError, "model differs: 'llama'")
    move(sender, rank(model="llama"))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"blocks": {"full": [3, 8]}}, "slot 8"),
        ({"blocks": {"full": [3]}}, "8 tokens need 2"),
        ({"blocks": {"other": SENT}}, "group 'other'"),
        ({"tokens": -1}, "tokens"),
        ({"stream": "fast"}, "stream"),
        ({"exclude": [("full", "value")]}, "exclude"),
        ({"exclude": 5}, "exclude"),
    ],
)
def test_a_callers_mistake_raises_and_leaves_the_id_unused(pair, options, text):
    sender, receiver = pair()
    with pytest.raises(kf.UsageError, match=text):
        sender.send("r", **options)
    with pytest.raises(kf.UsageError, match=text):
        receiver.receive("r", sender, **options)
    assert sender.idle()
    assert receiver.idle()
    move(sender, receiver, "r")


def test_an_argument_of_the_wrong_kind_is_named(rank):
    sender = rank()
    (group,) = sender.table.groups
    for call, text in [
        (lambda: kf.PageTable(group), "list of LayerGroups"),
        (lambda: kf.LayerGroup("full", group.buffers[0]), "list of Buffers"),
        (lambda: kf.Buffer(sender.pool[0], group.buffers[0].axes, 0, "key", shards=[1]), "layer 0 'key'"),
        (lambda: kf.Transceiver(sender.table, model="m", describer=kf.DefaultCacheDescriber), "describer must be"),
        (lambda: sender.ferry.receivers_waiting(7), "an id is a string"),
    ]:
        with pytest.raises(kf.UsageError, match=text):
            call()
