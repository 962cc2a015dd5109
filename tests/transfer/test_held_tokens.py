"""Sinks, a receiver's wider window and a group with a length of its own, between Transceivers."""

import random

import pytest
from msgspec import structs

import kvferry as kf
from kvferry.planning import registry
from tests.held_tokens import POISON, Rank, Request, random_case
from tests.transfer.frames import Offer
from tests.transfer.rig import done, failed


class InPython(kf.DefaultTransferPlanner):
    planner_id = "test.in_python"
    group_options = kf.DefaultTransferPlanner.group_options

    def pair(self, *arguments):
        return kf.TransferPlan.from_fragments(*super().pair(*arguments).fragments())


@pytest.fixture
def start(stack, monkeypatch):
    monkeypatch.setitem(registry._planners, InPython.planner_id, InPython)

    def start_instance(*ranks, backend="tcp", planner="kvferry.default", **settings):
        config = kf.TransceiverConfig(backend, staging_mb=1, planner=planner, **settings)
        for rank in ranks:
            leader = ranks[0].ferry.address if rank.number else None
            place = {"topology": rank.topology, "rank": rank.number, "leader": leader}
            rank.ferry = stack.enter_context(kf.Transceiver(rank.table, model="m", config=config, **place))
        return ranks[0]

    return start_instance


def arguments(rank, request):
    return {"blocks": rank.blocks, "tokens": request.tokens, "lengths": {"cross": request.cross}}


@pytest.mark.parametrize("backend", ["tcp", "shm"])
@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 40))])
def test_random_groups_move_exactly(start, seed, backend):
    move_random_case(start, seed, backend=backend)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["nixl"], indirect=True)
@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_random_groups_move_exactly_through_nixl(start, seed, backend, direct):
    move_random_case(start, seed, backend=backend, direct=direct)


def move_random_case(start, seed, **settings):
    senders, receivers, request = random_case(seed)
    rng, streaming = random.Random(seed), seed % 3 > 0
    settings |= {"planner": InPython.planner_id if seed % 2 else "kvferry.default", "checksums": seed % 4 == 0}
    source = start(*senders, **settings).ferry.address
    start(*receivers, **settings)
    wanted = {"source": source, "start": request.start, "stop": request.stop}
    receives = [rank.ferry.receive("r", **wanted, **arguments(rank, request)) for rank in receivers]
    for rank in senders:
        rank.fill(request, ready=0 if streaming else None)
    sends = [rank.ferry.send("r", streaming=streaming, **arguments(rank, request)) for rank in senders]
    if streaming:
        for ready in [*sorted(rng.randrange(request.tokens) for _ in range(2)), None]:
            receives[0].wait(0.02)
            for rank, send in zip(senders, sends, strict=True):
                rank.fill(request, ready)
                send.advance(tokens=request.tokens if ready is None else ready)
    done(*receives, *sends)
    for rank in receivers:
        rank.check(request, senders[0])


def test_lengths_that_differ_fail_both_sides_before_any_copy(start):
    sender, receiver = start(Rank({})), start(Rank({}))
    for rank in (sender, receiver):
        rank.allocate(Request(8, 30))
    sender.fill(Request(8, 30))
    send = sender.ferry.send("r", **arguments(sender, Request(8, 30)))
    receive = receiver.ferry.receive("r", source=sender.ferry.address, **arguments(receiver, Request(8, 29)))
    for transfer in (receive, send):
        failed(transfer, kf.PeerIncompatibleError, "layer 1 'key' differs: 29 on the receiver, 30 on the sender")
    assert all((pool == POISON).all() for pool in receiver.pools.values())


def test_an_offer_without_its_lengths_fails_before_any_copy(tap, start):
    tap.rewrite = lambda message: [structs.replace(message, lengths=b"") if type(message) is Offer else message]
    sender, receiver, request = start(Rank({})), start(Rank({})), Request(8, 30)
    for rank in (sender, receiver):
        rank.allocate(request)
    sender.fill(request)
    sender.ferry.send("r", **arguments(sender, request))
    receive = receiver.ferry.receive("r", source=sender.ferry.address, **arguments(receiver, request))
    failed(receive, kf.ProtocolError, "no length for 'cross'")
    assert all((pool == POISON).all() for pool in receiver.pools.values())


def test_a_sender_that_holds_too_little_fails_even_a_short_prompt(start):
    sender, receiver = start(Rank({"window": 8})), start(Rank({"window": 16, "min_window": 12}))
    request = {"blocks": {"self": [0]}, "tokens": 3, "exclude": [("cross", "key")]}
    send = sender.ferry.send("r", **request)
    for transfer in (receiver.ferry.receive("r", source=sender.ferry.address, **request), send):
        failed(transfer, kf.PeerIncompatibleError, "needs a window of 12 tokens")


@pytest.mark.parametrize(
    ("lengths", "cause"),
    [
        (None, "group 'cross' has a length of its own"),
        ({}, "group 'cross' has a length of its own"),
        ({"cross": 9}, "has 2 blocks, but 9 tokens need 3"),
        ({"cross": -1}, "must lie between"),
        ({"cross": 8, "self": 4}, "lengths names 'self'"),
        (8, "lengths maps group names"),
    ],
)
def test_wrong_lengths_raise_at_the_call(start, lengths, cause):
    ferry = start(Rank({})).ferry
    request = {"blocks": {"self": [0], "cross": [0, 1]}, "tokens": 4, "lengths": lengths}
    with pytest.raises(kf.UsageError, match=cause):
        ferry.send("r", **request)
    with pytest.raises(kf.UsageError, match=cause):
        ferry.receive("r", source=ferry.address, **request)


def test_a_block_of_sinks_cannot_share_a_slot_with_the_window(start):
    ferry = start(Rank({"window": 4, "sinks": 2})).ferry
    request = {"source": ferry.address, "tokens": 16, "exclude": [("cross", "key")]}
    with pytest.raises(kf.UsageError, match="slot 5 twice"):
        ferry.receive("r", blocks={"self": [5, -1, -1, 5]}, **request)
    assert ferry.receive("r", blocks={"self": [5, 6, 6, 6]}, **request).status is kf.Status.PENDING
    assert ferry.receive("s", blocks={"self": [5, -1, -1, 5]}, start=2, **request).status is kf.Status.PENDING
