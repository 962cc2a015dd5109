"""Whole tcp links: when they get further sockets, what becomes of those, and when a ring is made."""

import os
import socket
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

import kvferry as kf
from kvferry.transfer.control.network import Network
from tests.transfer.rig import done, failed, move, no_more, resources, until

MIB = 1 << 20
LARGE = {"dim": 8192, "slots": 16, "staging_mb": 32}  # a block is 1 MiB, and a chunk 4
SLOTS = range(16)


def context_of(rank):
    return rank.ferry._runtime._backends.context


def inlet_of(receiver):
    [inlet] = receiver.ferry._runtime._backends._started["tcp"].inlets.values()
    return inlet


def sockets_of(receiver):
    return inlet_of(receiver)._sockets.attached


def stage_as_for_a_gpu(rank):
    context_of(rank).table = SimpleNamespace(device=0)


def ask_for_sockets(receiver, count):
    with context_of(receiver).reactor:
        inlet_of(receiver).add_sockets(count)


def widen(receiver, count):
    ask_for_sockets(receiver, count)
    until(lambda: len(sockets_of(receiver)) == count)


def move_large(sender, receiver, request):
    done(sender.send(request, SLOTS), receiver.receive(request, sender, SLOTS))
    assert receiver.holds(request, SLOTS)


@pytest.fixture
def slow_sockets(monkeypatch, stack):
    """Each data connection passes through a relay that carries at most 200 MB/s."""
    enter = Network.enter

    def relay(source, target):
        with suppress(OSError):
            while data := source.recv(MIB):
                target.sendall(data)
                time.sleep(len(data) / 200e6)

    def enter_by_relay(network, peer, ticket):
        outer = stack.enter_context(enter(network, peer, ticket))
        inner, given = socket.socketpair()
        stack.enter_context(inner)
        for ends in ((outer, inner), (inner, outer)):
            threading.Thread(target=relay, args=ends, daemon=True).start()
        return given

    monkeypatch.setattr(Network, "enter", enter_by_relay)


def test_a_link_that_one_socket_holds_back_gets_more(slow_sockets, pair):
    sender, receiver = pair("tcp", **LARGE)
    move_large(sender, receiver, "first")
    for burst in range(50):
        requests = [f"{burst}.{n}" for n in range(3)]
        sends = [sender.send(request, SLOTS, fill=False) for request in requests]
        done(*sends, *(receiver.receive(request, sender, SLOTS) for request in requests))
        if len(sockets_of(receiver)) >= 4:
            break
    move_large(sender, receiver, "last")
    assert len(sockets_of(receiver)) >= 4


def test_a_link_whose_socket_keeps_up_gets_no_other(pair):
    sender, receiver = pair("tcp", **LARGE)
    sender.fill("r")
    for n in range(40):
        done(sender.send(f"r{n}", fill=False), receiver.receive(f"r{n}", sender))
    assert len(sockets_of(receiver)) == 1


@pytest.mark.parametrize("rings", [[], [0], [1], [0, 1]], ids=["no ring", "sender's", "receiver's", "both rings"])
def test_requests_arrive_over_eight_sockets_beside_a_cancelled_one(pair, rings):
    ranks = sender, receiver = pair("tcp", **LARGE)
    for side in rings:
        stage_as_for_a_gpu(ranks[side])
    move(sender, receiver, "first")
    widen(receiver, 8)
    sender.send("dropped", SLOTS, fill=False)
    dropped = receiver.receive("dropped", sender, SLOTS)
    dropped.wait(0.002)
    dropped.cancel()
    dropped.wait()
    move_large(sender, receiver, "large")
    assert [bool(context_of(rank)._rings) for rank in ranks] == [0 in rings, 1 in rings]


def test_one_dead_socket_of_several_ends_the_link_and_the_next_request_gets_a_new_one(pair):
    sender, receiver = pair("tcp", **LARGE)
    move(sender, receiver, "first")
    widen(receiver, 2)
    move_large(sender, receiver, "wide")
    sockets_of(receiver)[1].shutdown(socket.SHUT_RDWR)
    for transfer in (sender.send("r", SLOTS), receiver.receive("r", sender, SLOTS)):
        failed(transfer, kf.PeerLostError, "the data connection broke")
    move_large(sender, receiver, "next")


def test_one_frozen_socket_ends_the_link_while_the_other_still_moves(rank, stack):
    sender, receiver = rank("tcp", **LARGE), rank("tcp", timeout_s=0.5, **LARGE)
    move(sender, receiver, "first")
    widen(receiver, 2)
    move_large(sender, receiver, "wide")
    [connection] = sender.ferry._runtime.sending.receivers
    further = connection._close_outlet.__self__._sockets.attached[1]
    void, _unread = map(stack.enter_context, socket.socketpair())
    stack.enter_context(further.dup())  # the connection stays open
    os.dup2(void.fileno(), further.fileno(), inheritable=False)  # as a firewall that has forgotten it
    inlet = inlet_of(receiver)
    for n in range(1000):
        sender.send(f"r{n}", SLOTS, fill=False)
        transfer = receiver.receive(f"r{n}", sender, SLOTS)
        transfer.wait(0.02)
        transfer.cancel()  # which makes room in the window, so that the healthy socket never rests
        transfer.wait()
        if inlet._sockets.closed:
            break
    assert inlet._sockets.closed
    move_large(sender, receiver, "next")


@pytest.mark.parametrize("short", [0, 1], ids=["sender", "receiver"])
def test_a_rank_keeps_to_its_quota_of_further_sockets_and_says_so_once(pair, caplog, short):
    ranks = sender, receiver = pair("tcp", **LARGE)
    quota = ranks[short].ferry._runtime._backends._started["tcp"].socket_quota = threading.Semaphore(1)
    move(sender, receiver, "first")
    ask_for_sockets(receiver, 4)
    until(lambda: "further sockets" in caplog.text)
    move_large(sender, receiver, "large")
    assert caplog.text.count("gets no further socket") == 1
    assert not quota.acquire(blocking=False)
    ranks[1 - short].ferry.close()
    assert quota.acquire(timeout=30)


def test_a_link_goes_on_where_no_further_connection_gets_through(pair, monkeypatch, caplog):
    def refuse(*_):
        raise ConnectionRefusedError("no more")

    sender, receiver = pair("tcp", **LARGE)
    move(sender, receiver, "first")
    monkeypatch.setattr(Network, "enter", refuse)
    ask_for_sockets(receiver, 2)
    until(lambda: "gets no further socket" in caplog.text)
    move_large(sender, receiver, "large")


def test_further_sockets_and_their_threads_end_with_their_link(rank):
    sender = rank("tcp", **LARGE)
    before = resources()
    receiver = rank("tcp", shareable=False, **LARGE)
    move(sender, receiver, "first")
    widen(receiver, 8)
    move_large(sender, receiver, "large")
    receiver.ferry.close()
    until(lambda: no_more(resources(), before))
    assert not sender.ferry._runtime.network._tickets


def test_no_ring_is_made_for_a_sender_that_refuses_tcp(rank):
    sender, receiver = rank("auto", allow_tcp_fallback=False), rank("tcp")
    stage_as_for_a_gpu(receiver)
    sender.send("r")
    failed(receiver.receive("r", sender), kf.BackendError, "allow_tcp_fallback is off")
    assert not context_of(receiver)._rings
