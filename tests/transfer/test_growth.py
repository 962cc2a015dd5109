"""What a rank spends and keeps grows no faster than its work."""

import gc
import logging
import os
import socket
import stat
import struct
import threading
import time
import weakref
from contextlib import suppress

import numpy as np
import pytest

import kvferry as kf
from tests.transfer.rig import Event, done, move, no_more, port, resources, until

MILLION = 1 << 20


@pytest.fixture
def bytewise(stack):
    """Makes a rank whose blocks hold one token of one byte, with each of its pools."""

    def make(num_slots, num_groups=1, backend="shm"):
        pools = [kf.allocate(num_slots) for _ in range(num_groups)]
        buffers = [kf.Buffer(pool.reshape(-1, 1, 1), "block token dim", n, "key") for n, pool in enumerate(pools)]
        table = kf.PageTable([kf.LayerGroup(f"g{n}", [buffer]) for n, buffer in enumerate(buffers)])
        config = kf.TransceiverConfig(backend, heartbeat_s=60)
        return stack.enter_context(kf.Transceiver(table, model="m", config=config)), pools

    return make


@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.parametrize("num_groups", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_a_million_blocks_move_beside_another_request(bytewise, backend, num_groups):
    (sender, sources), (receiver, targets) = (bytewise(MILLION + 1, num_groups, backend) for _ in range(2))
    rng = np.random.default_rng(0)
    for pool in sources:
        pool[:] = rng.integers(0, 256, len(pool))
    names, shuffled = [f"g{n}" for n in range(num_groups)], rng.permutation(MILLION)
    last = {"blocks": dict.fromkeys(names, MILLION), "tokens": 1}
    other = sender.send("other", streaming=True, **last), receiver.receive("other", source=sender.address, **last)
    sent = sender.send("r", blocks=dict.fromkeys(names, shuffled), tokens=MILLION)
    done(
        receiver.receive("r", source=sender.address, blocks=dict.fromkeys(names, range(MILLION)), tokens=MILLION), sent
    )
    other[0].advance(tokens=1)
    done(*other)
    assert all(np.array_equal(got[:MILLION], pool[shuffled]) for pool, got in zip(sources, targets, strict=True))


def bytes_received(listening_port):
    """By both ends of this process's connections to a port."""
    total = 0
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(fd).st_mode):
                continue
            with socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as each:
                info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                if listening_port in (each.getsockname()[1], each.getpeername()[1]):
                    total += struct.unpack_from("Q", info, 128)[0]
    return total


@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.parametrize("tables", ["at first", "as they grow"])
def test_the_bytes_of_streaming_are_linear_in_tokens(bytewise, backend, tables):
    (sender, _), (receiver, _) = bytewise(1 << 16, 1, backend), bytewise(1 << 16, 1, backend)
    costs = []
    for tokens in (1, 1 << 14, 1 << 16):
        before, request, slots = bytes_received(port(sender.address)), str(tokens), list(range(tokens))
        sent = sender.send(request, blocks={"g0": slots if tables == "at first" else []}, tokens=tokens, streaming=True)
        got = receiver.receive(request, source=sender.address, blocks={"g0": slots}, tokens=tokens)
        until(lambda request=request: sender.receivers_waiting(request))
        for ready in (*range(2048, tokens, 2048), tokens):
            sent.advance(tokens=ready, blocks=None if tables == "at first" else {"g0": slots[:ready]})
            got.wait(0.002)
        done(got, sent)
        costs.append(bytes_received(port(sender.address)) - before)
    assert costs[1] < costs[2] < 5 * costs[1]


@pytest.mark.parametrize("streaming", [False, True])
def test_transfers_that_nobody_polls_for_do_not_keep_their_aux(pair, streaming):
    sender, receiver = pair()
    aux, transfers = {"logits": "x" * (512 << 10)}, weakref.WeakSet()
    for n in range(100):
        sent, got = (
            sender.send(str(n), aux=None if streaming else aux, streaming=streaming),
            receiver.receive(str(n), sender),
        )
        if streaming:
            sent.advance(tokens=8, aux=aux)
        done(sent, got)
        transfers |= {sent, got}
    gc.collect()
    assert len(transfers) < 50


def test_transfers_that_nobody_polls_for_are_bounded_in_number(pair):
    sender, receiver = pair(max_transfers=8)
    transfers = weakref.WeakSet(move(sender, receiver, str(n)) for n in range(100))
    assert len(transfers) < 20


@pytest.mark.parametrize("keeps_handles", [False, True])
def test_a_caller_that_polls_loses_nothing(pair, keeps_handles):
    sender, receiver = pair()
    aux, requests, kept = {"logits": "x" * (512 << 10)}, [str(n) for n in range(60)], []
    if not keeps_handles:
        assert sender.ferry.poll() == receiver.ferry.poll() == []
    for request in requests:
        transfers = sender.send(request, aux=aux), receiver.receive(request, sender)
        done(*transfers)
        kept += transfers * keeps_handles
    for each in (sender, receiver):
        assert [(transfer.id, transfer.aux) for transfer in each.ferry.poll()] == [(name, aux) for name in requests]


@pytest.mark.parametrize("name", ["tcp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("shm", "staged"))])
def test_an_idle_link_is_closed_and_the_next_request_makes_a_new_one(rank, name):
    sender, receiver = rank(name, dim=1 << 12, copy_threads=1), rank(name, dim=1 << 12, copy_threads=1, timeout_s=0.2)
    move(sender, early := rank(name, dim=1 << 12), "starts the sender's threads and ring")
    move(early, receiver, "and the receiver's")
    early.ferry.close()
    until(lambda: not sender.ferry.dump()["receivers"] and not receiver.ferry.dump()["senders"])
    gc.collect()
    time.sleep(0.05)
    before = resources()
    move(sender, receiver, "first")
    assert not no_more(resources(), before)
    until(lambda: not receiver.ferry.dump()["senders"] and not sender.ferry.dump()["receivers"])
    until(lambda: no_more(resources(), before))
    move(sender, receiver)


@pytest.mark.slow
def test_closing_an_idle_link_fails_no_offer_that_a_sibling_holds(rank, instance):
    sender, receivers = rank(), instance(timeout_s=0.2)
    move(sender, receivers, "warm")
    sent = sender.send("r")
    receivers[0].ferry.hold("r", sender.address)
    until(lambda: sender.ferry.dump()["receivers"] == [receivers[0].address])
    done(*[each.receive("r", sender) for each in receivers], sent)
    assert all(each.holds("r") for each in receivers)


def test_a_shm_peer_costs_few_descriptors_however_many_pools_it_has(bytewise):
    (sender, _), (receiver, _) = bytewise(4, 100), bytewise(4, 100)
    before, request = resources()["fds"], {"blocks": {f"g{n}": [0] for n in range(100)}, "tokens": 1}
    done(sender.send("r", **request), got := receiver.receive("r", source=sender.address, **request))
    assert got.stats.transport == "shared memory"
    assert resources()["fds"] - before <= 4


def test_a_burst_on_cold_links_selects_each_route_once(rank, instance, log):
    senders, receiver = instance("tcp", tp=4, attention_dp=True), rank("tcp")
    sends = [senders[n % 4].send(str(n)) for n in range(100)]
    done(*[receiver.receive(str(n), senders[0]) for n in range(100)], *sends)
    assert sum("reads from ranks" in message for message in log.messages) == 4


def test_poll_does_not_query_pending_events(rank):
    class Counted(Event):
        def query(self):
            callers.append(threading.current_thread())
            return super().query()

    sender, callers, events = rank(), [], [Counted() for _ in range(1000)]
    for n, event in enumerate(events):
        sender.send(str(n), fill=False, stream=event)
    callers.clear()
    until(lambda: sender.ferry.poll() == [] and callers)
    assert threading.current_thread() not in callers
    events[500].finished = True
    sender.fill("500")
    done(rank().receive("500", sender))


@pytest.mark.parametrize(("staging_mb", "warns"), [(3, True), (4, False)])
def test_a_ring_of_fewer_than_four_chunks_warns(pair, caplog, staging_mb, warns):
    with caplog.at_level(logging.WARNING, "kvferry"):
        move(*pair("staged", chunk_mb=1, staging_mb=staging_mb))
    assert any("raise staging_mb to 4" in message for message in caplog.messages) == warns


def test_a_refused_advance_keeps_nothing(rank):
    sender, event = rank(), Event()
    sent, kept = sender.send("r", streaming=True), weakref.ref(event)
    with pytest.raises(kf.UsageError):
        sent.advance(tokens=8, blocks={"full": [1]}, stream=event)
    sent.cancel()
    del event, sent
    sender.ferry.poll()
    until(lambda: gc.collect() is not None and kept() is None)


def test_sends_whose_end_nobody_has_seen_stay_listed_however_large_their_aux(pair):
    sender, receiver = pair()
    requests = [f"r{n}" for n in range(20)]
    for request in requests:
        sender.send(request, aux={"state": bytes(900_000)})
        done(receiver.receive(request, sender))
    until(sender.idle)
    assert [sent.id for sent in sender.ferry.poll()] == requests
