"""Peers in processes of their own, which are killed, frozen and restarted."""

import gc
import os
import signal

import pytest

import kvferry as kf
from tests.transfer.rig import BLOCK, RECEIVED, done, failed, move, no_more, pending, port, resources, until

DONE = ("DONE", None)


def fetch(child, receiver, request, slots=RECEIVED):
    child.call("send", request)
    done(receiver.receive(request, child, slots))
    assert receiver.holds(request, slots)
    assert child.call("outcome", request) == DONE


def serve(sender, child, request):
    child.call("receive", request, sender.address)
    done(sender.send(request))
    assert child.call("outcome", request) == DONE
    assert child.call("holds", request)


def test_a_killed_sender_fails_its_transfers_and_its_successor_on_the_port_works(rank, process, backend):
    child, receiver = process(backend=backend), rank(backend)
    fetch(child, receiver, "first")
    child.call("send", "half done", streaming=True)
    transfers = [receiver.receive("half done", child), receiver.receive("not yet sent", child, [6, 7])]
    receiver.ferry.hold("held", child.address)
    until(lambda: child.call("waiting_for", "held"))
    child.kill()
    for transfer in transfers:
        failed(transfer, kf.PeerLostError, child.address)  # long before any heartbeat or timeout
    until(receiver.idle)
    failed(receiver.receive("held", child), kf.PeerLostError)
    failed(receiver.receive("too late", child), kf.PeerLostError, "cannot reach")

    successor = process(backend=backend, port=port(child.address))
    successor.call("send", "stale")
    failed(receiver.receive("stale", child), kf.PeerLostError, "restarted")
    fetch(successor, receiver, "first")
    assert list(receiver.ferry.dump()["senders"]) == [successor.address]


def test_a_fork_that_outlives_a_sender_keeps_neither_its_connections_nor_its_port(rank, process):
    child, receiver = process(backend="tcp"), rank("tcp")
    fetch(child, receiver, "first")
    inc = receiver.receive("r", child)
    child.call("fork")
    os.kill(child.pid, signal.SIGKILL)
    failed(inc, kf.PeerLostError)
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    move(rank("tcp", port=port(child.address)), receiver)


def test_a_killed_receiver_frees_the_senders_blocks(rank, process, backend):
    child, sender = process(backend=backend), rank(backend)
    serve(sender, child, "first")
    reading, held, unclaimed = sender.send("reading", streaming=True), sender.send("held"), sender.send("other")
    child.call("receive", "reading", sender.address)
    child.call("hold", "held", sender.address)
    until(lambda: "holds" in sender.waiting_for("held"))
    child.kill()
    failed(reading, kf.PeerLostError)
    failed(held, kf.PeerLostError)
    done(rank(backend).receive("other", sender), unclaimed)


def test_a_frozen_sender_delays_no_cancel_and_is_dropped_until_it_thaws(rank, process, backend):
    child, receiver = process(backend=backend), rank(backend, heartbeat_s=1.5)
    fetch(child, receiver, "first")
    child.call("send", "cancelled")
    child.call("send", "stuck")
    child.freeze()
    cancelled, stuck = receiver.receive("cancelled", child), receiver.receive("stuck", child, [6, 7])
    cancelled.cancel()
    assert cancelled.status is kf.Status.CANCELLED
    failed(stuck, kf.PeerLostError, "frozen")
    receiver.scribble(range(8))
    child.thaw()
    assert child.call("outcome", "cancelled") == ("FAILED", "PeerCancelledError")
    assert child.call("outcome", "stuck") == ("FAILED", "PeerLostError")
    fetch(child, receiver, "after", [0, 1])
    assert receiver.clean_outside([0, 1])


def test_a_frozen_receiver_never_reports_blocks_that_were_reused_meanwhile(rank, process, backend):
    child, sender = process(backend=backend), rank(backend, heartbeat_s=1.5)
    serve(sender, child, "first")
    child.call("receive", "r", sender.address)
    until(lambda: sender.ferry.receivers_waiting("r"))
    child.freeze()
    out = sender.send("r")  # its offer waits in the frozen rank's socket
    failed(out, kf.PeerLostError, "frozen")
    sender.fill("another request")
    child.thaw()
    assert child.call("outcome", "r") == ("FAILED", "PeerLostError")
    serve(sender, child, "after")


def test_a_rank_that_its_peer_gave_up_on_is_told_who_said_so(pair, tap):
    sender, receiver = pair(heartbeat_s=1.0)
    out, inc = sender.send("r", streaming=True), receiver.receive("r", sender)
    until(lambda: sender.ferry.receivers_waiting("r"))
    tap.mute(sender.ferry)  # as good as frozen
    failed(inc, kf.PeerLostError, f"{sender.address} is frozen")
    failed(out, kf.PeerLostError, f"{receiver.address} has hung up, saying: {sender.address} is frozen")


def test_a_short_freeze_loses_nothing(rank, process):
    child, receiver = process(backend="tcp"), rank("tcp")
    child.call("send", "r")
    child.freeze()
    inc = receiver.receive("r", child)
    pending(inc)
    child.thaw()
    done(inc)
    assert receiver.holds("r")


def test_a_rank_other_than_0_restarts(rank, process, backend):
    topology = kf.Topology(tp=2)
    leader, receiver = rank(backend, topology), rank(backend)
    options = {"backend": backend, "topology": topology, "rank": 1, "leader": leader.address}
    child = process(**options)
    leader.send("first")
    fetch(child, receiver, "first")
    out, inc = leader.send("broken"), receiver.receive("broken", leader)
    until(lambda: child.call("receivers_waiting", "broken"))
    child.kill()
    for transfer in (inc, out, leader.send("meanwhile"), receiver.receive("meanwhile", leader)):
        failed(transfer, kf.PeerLostError)
    successor = process(**options, port=port(child.address) if backend != "staged" else 0)
    until(lambda: leader.ferry.dump()["ranks"][1] == successor.address)
    successor.call("send", "after")
    done(leader.send("after"), receiver.receive("after", leader))
    assert receiver.holds("after")


def test_a_receiving_rank_other_than_0_restarts(rank, process):
    topology = kf.Topology(tp=2)
    sender, leader = rank(), rank(topology=topology)
    for generation in ("first", "second"):
        child = process(topology=topology, rank=1, leader=leader.address)
        inc = leader.receive(generation, sender)
        serve(sender, child, generation)
        done(inc)
        out, inc = sender.send(f"{generation} broken", streaming=True), leader.receive(f"{generation} broken", sender)
        out.advance(tokens=BLOCK)
        until(lambda out=out: leader.holds(out.id, RECEIVED[:1]))
        child.kill()
        failed(out, kf.PeerLostError)
        failed(inc, kf.PeerLostError)


@pytest.mark.parametrize("backend", ["shm", "staged"])
def test_a_dead_senders_memory_is_unmapped(rank, process, backend):
    child, receiver = process(backend=backend), rank(backend)
    gc.collect()
    before = resources()
    fetch(child, receiver, "r")
    assert resources()["mappings"] == before["mappings"] + 1
    child.kill()
    until(lambda: no_more(resources(), before))
