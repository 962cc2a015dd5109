"""A tag binds a send to the receive that is meant for it."""

import pytest

import kvferry as kf
from tests.transfer.frames import Ask, Bye
from tests.transfer.rig import BLOCK, Event, done, failed, move, pending, until
from tests.transfer.wire import Wire, profile_of


def test_equal_tags_of_the_greatest_length_move_a_held_request(pair):
    sender, receiver = pair()
    tag = bytes(range(256))
    receiver.ferry.hold("r", sender.address)
    out = sender.send("r", tag=tag)
    until(lambda: sender.waiting_for("r") == "a receiver that holds the offer")
    done(receiver.receive("r", sender, tag=tag), out)
    assert receiver.holds("r")


@pytest.mark.parametrize(
    ("sent", "asked", "text"),
    [(b"a\0b", b"a\0c", "the two sides mean"), (b"a", b"", "only the sender"), (b"", b"a", "only the receiver")],
)
def test_unequal_tags_fail_both_sides_and_copy_nothing(pair, sent, asked, text):
    sender, receiver = pair()
    for transfer in sender.send("r", tag=sent), receiver.receive("r", sender, tag=asked):
        failed(transfer, kf.PeerIncompatibleError, f"tag differs: {text}")
    assert receiver.clean()
    move(sender, receiver)


def test_a_prefill_need_not_compute_for_a_receiver_that_came_first_with_another_tag(pair):
    sender, receiver = pair()
    inc = receiver.receive("r", sender, tag=b"other")
    until(lambda: sender.ferry.receivers_waiting("r"))
    out = sender.ferry.send("r", blocks={}, tokens=2 * BLOCK, streaming=True, tag=b"one", stream=Event())
    assert out.status is kf.Status.FAILED
    assert not sender.ferry.receivers_waiting("r")
    for transfer in out, inc:
        failed(transfer, kf.PeerIncompatibleError, "tag differs")


def test_a_send_with_nothing_ready_fails_when_the_receiver_comes(pair):
    sender, receiver = pair()
    out = sender.ferry.send("r", blocks={}, tokens=2 * BLOCK, streaming=True, tag=b"one", stream=Event())
    pending(out)
    for transfer in receiver.receive("r", sender, tag=b"other"), out:
        failed(transfer, kf.PeerIncompatibleError, "tag differs")


def test_the_tag_of_a_rank_that_is_not_read_counts_too(instance):
    senders, receivers = instance(), instance()
    sends = [senders[0].send("r", tag=b"one"), senders[1].send("r", tag=b"other")]
    for transfer in receivers[0].receive("r", senders[0], tag=b"one"), *sends:
        failed(transfer, kf.PeerIncompatibleError, "tag differs")


def test_only_the_dp_group_that_holds_the_request_compares(instance, rank):
    senders, receiver = instance(attention_dp=True), rank()
    inc = receiver.receive("r", senders[0], tag=b"one")
    until(lambda: all(sender.ferry.receivers_waiting("r") for sender in senders))
    done(senders[1].send("r", tag=b"one"), inc)
    assert receiver.holds("r")


@pytest.mark.parametrize(("tag", "text"), [("a", "not str"), (None, "not NoneType"), (bytes(257), "at most 256 bytes")])
def test_a_bad_tag_raises_and_changes_nothing(pair, tag, text):
    sender, receiver = pair()
    with pytest.raises(kf.UsageError, match=text):
        sender.send("r", tag=tag)
    with pytest.raises(kf.UsageError, match=text):
        receiver.receive("r", sender, tag=tag)
    move(sender, receiver, "r")


def test_a_sender_keeps_no_overlong_tag(pair):
    sender, receiver = pair()
    with Wire.welcomed(sender, profile_of(receiver)) as wire:
        wire.tell(Ask("r", tag=bytes(257)))
        assert "tag is too long" in wire.expect(Bye).fault.text
    assert sender.idle()
