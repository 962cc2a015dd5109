"""Staging and tables are bounded, requests take turns, and checksums notice what the transport does not."""

import pytest

import kvferry as kf
from tests.transfer.frames import Gather
from tests.transfer.rig import SENT, done, failed, move, pending, until


def test_the_cap_on_transfers_in_flight_raises_and_loses_nothing(pair):
    sender, receiver = pair(max_transfers=2)
    outs = [sender.send("a", [0]), sender.send("b", [1])]
    with pytest.raises(kf.BusyError, match=r"max_transfers \(2\) sends"):
        sender.send("c", [2])
    done(receiver.receive("a", sender, [0]), outs[0])
    done(sender.send("c", [2]), receiver.receive("c", sender, [2]))
    incs = [receiver.receive(request, sender, [3]) for request in ("x", "y")]
    with pytest.raises(kf.BusyError, match=r"max_transfers \(2\) receives"):
        receiver.receive("b", sender, [1])
    incs[0].cancel()
    done(receiver.receive("b", sender, [1]), outs[1])


def test_holds_are_capped_too(pair):
    sender, receiver = pair(max_transfers=1)
    receiver.ferry.hold("a", sender.address)
    receiver.ferry.hold("a", sender.address)
    with pytest.raises(kf.BusyError, match="holds max_transfers"):
        receiver.ferry.hold("b", sender.address)


def test_one_receiver_cannot_fill_a_senders_table_for_the_others(rank):
    sender, greedy, other = rank(max_transfers=2), rank(), rank()
    incs = [greedy.receive(f"r{n}", sender, [n]) for n in range(3)]
    failed(incs[2], kf.BusyError, "the sender's max_transfers, 2")
    pending(*incs[:2])
    move(sender, other)


def test_an_outcome_is_forgotten_after_the_timeout(rank):
    sender = rank(timeout_s=0.1)
    sender.send("r").cancel()

    def is_forgotten():
        try:
            return sender.send("r")
        except kf.UsageError:
            return False

    until(is_forgotten)


def test_thousands_of_requests_may_be_in_flight(pair, backend):
    sender, receiver = pair(backend, slots=2000, dim=1)
    incs = [receiver.receive(f"r{n}", sender, [n]) for n in range(2000)]
    done(*[sender.send(f"r{n}", [1999 - n]) for n in reversed(range(2000))], *incs)
    assert all(receiver.holds(f"r{n}", [n]) for n in range(2000))


def test_a_request_may_be_far_larger_than_staging(pair, backend):
    sender, receiver = pair(backend, slots=16, dim=4096, staging_mb=1)
    done(sender.send("r", range(16)), inc := receiver.receive("r", sender, range(15, -1, -1)))
    assert inc.stats.nbytes == 8 << 20
    assert receiver.holds("r", range(15, -1, -1))


def test_a_small_request_overtakes_a_large_one(pair, backend, tap):
    """Both offers arrive in one write: on a busy machine, the large copy is often over between two calls."""
    sender, receiver = pair(backend, slots=65, dim=4096, copy_threads=1)
    done(sender.send("warm", [64]), receiver.receive("warm", sender, [64]))

    def order_of_ends(large, small):
        receiver.ferry.poll()
        tap.sizes.clear()
        tap.dam("Offer")
        outs = sender.send(large, range(64), fill=False), sender.send(small, [64], fill=False)
        incs = receiver.receive(large, sender, range(64)), receiver.receive(small, sender, [64])
        until(lambda: tap.count("Offer") == 2)
        tap.release()
        done(*incs, *outs)
        return [transfer.id.split()[0] for transfer in receiver.ferry.poll()]

    # The thread that reads the offers can still lose its core between them.
    assert ["small", "large"] in (order_of_ends(f"large {n}", f"small {n}") for n in range(10))


def test_receivers_that_stall_cannot_take_the_whole_ring(rank, tap):
    sender = rank("staged", dim=2048)  # 8 slots of 128 KiB, and a request of 16 chunks
    stalled, healthy = [rank("staged", dim=2048) for _ in range(3)], rank("staged", dim=2048)
    tap.rule = lambda message, path: type(message).__name__ == "Release" and not path.is_from(healthy.ferry)
    outs, incs = [], []
    for number, receiver in enumerate(stalled):
        sender.fill("r", range(8))
        outs.append(sender.send(f"r{number}", range(8), fill=False))
        incs.append(receiver.receive(f"r{number}", sender, range(8)))
        tap.caught(number + 1)
    done(sender.send("r", range(8), fill=False), healthy.receive("r", sender, range(8)))
    pending(*incs)
    tap.release()
    done(*incs, *outs)
    assert all(receiver.holds("r", range(8)) for receiver in [healthy, *stalled])


@pytest.mark.parametrize("asked_by", ["sender", "receiver"])
def test_checksums_pass_what_is_right_and_catch_a_flipped_bit(rank, backend, tap, asked_by):
    sender, receiver = (rank(backend, dim=2048, checksums=side == asked_by) for side in ("sender", "receiver"))
    move(sender, receiver, "first")

    def flip_after_the_copy(message):
        if isinstance(message, Gather) and message.checksum and message.id == "r":
            sender.pool[1, SENT[1], 3, 3, -1] ^= 1
        return [message]

    tap.rewrite = flip_after_the_copy
    for transfer in (sender.send("r"), receiver.receive("r", sender)):
        failed(transfer, kf.ChecksumError)
    move(sender, receiver)
