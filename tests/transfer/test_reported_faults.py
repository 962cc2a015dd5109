"""Faults of a request's life cycle that operators have reported of other KV transfer systems."""

import gc
import os
import socket
import sys
import time
from collections import Counter

import msgspec
import numpy as np
import pytest

import kvferry as kf
from kvferry.backends import registry, tcp
from kvferry.engines.ticket import TicketIssuer
from kvferry.keys import Keys
from kvferry.transfer.control.handshake import opening
from kvferry.transfer.control.messages import Open, Opened
from tests import world
from tests.transfer.frames import Abort, Ask, Blocks, Bye, Commit, Failed, Fault, Gather, Held, Offer, Part, Renew
from tests.transfer.in_process import InProcessBackend, InProcessInlet, InProcessOutlet
from tests.transfer.rig import RECEIVED, SENT, Event, Rank, done, failed, move, no_more, pending, resources, until
from tests.transfer.test_addresses import needs_ipv6
from tests.transfer.wire import Wire, profile_of

ATTENTION = {role: (2, {"head": 2, "dim": 4}) for role in ("key", "value")}


def fail_once(monkeypatch, owner, name, when=lambda *_: True):
    real, failures = getattr(owner, name), []

    def stand_in(*arguments):
        if not failures and when(*arguments):
            failures.append(arguments)
            raise OSError("the queue pair is in error")
        return real(*arguments)

    monkeypatch.setattr(owner, name, stand_in)


@pytest.fixture
def in_process(monkeypatch):
    """The name of a backend whose steps can be patched."""
    monkeypatch.setattr(registry, "_load", {"in_process": InProcessBackend, "tcp": tcp.TcpBackend}.get)
    return "in_process"


def data_socket(sender):
    [receiver] = sender.ferry._runtime.sending.receivers
    return receiver._close_outlet.__self__._sockets.attached[0]


def test_a_block_evicted_before_the_send_fails_the_receiver_at_once(pair):
    sender, receiver = pair()
    inc = receiver.receive("evicted", sender)
    out = sender.send("evicted", blocks={"full": [3, -1]})
    for transfer in (inc, out):
        failed(transfer, kf.MissingDataError, "no slot for block 1")
    inc = receiver.receive("given up", sender)
    sender.ferry.send("given up", blocks={}, tokens=8, streaming=True).cancel()  # an engine with no table at all
    failed(inc, kf.PeerCancelledError)
    move(sender, receiver)


def test_a_sender_that_cannot_post_ends_the_request_on_every_rank(instance, rank, in_process, monkeypatch):
    senders, receiver = instance(in_process, dim=4096), rank(in_process, dim=4096)
    fail_once(monkeypatch, InProcessOutlet, "post", lambda outlet, *_: outlet.table is senders[1].table)
    outs, inc = [sender.send("r") for sender in senders], receiver.receive("r", senders[0])
    failed(inc, kf.BackendError, "queue pair")
    receiver.scribble(RECEIVED)
    assert kf.Status.PENDING not in {out.wait(30) for out in outs}
    done(*[sender.send("next", [0]) for sender in senders], receiver.receive("next", senders[0], [0]))
    assert receiver.clean(RECEIVED)
    assert [transfer.id for transfer in receiver.ferry.poll()] == ["r", "next"]


@pytest.mark.parametrize("last", [Commit, Held])
def test_a_lost_last_message_times_out_on_a_healthy_link(rank, tap, last):
    sender, receiver = rank(), rank(timeout_s=1.0)
    tap.rewrite = lambda message: [] if type(message) is last else [message]
    out, inc = sender.send("r"), receiver.receive("r", sender)
    failed(inc, kf.TransferTimeoutError, "confirm")
    assert out.wait(30) is (kf.Status.DONE if last is Held else kf.Status.FAILED)
    tap.rewrite = lambda message: [message]
    move(sender, receiver)


def test_a_dead_data_path_is_replaced_under_healthy_heartbeats(rank, stack):
    sender, receiver = rank("tcp"), rank("tcp", timeout_s=1.0)
    move(sender, receiver, "first")
    void, _unread = map(stack.enter_context, socket.socketpair())
    stack.enter_context(data_socket(sender).dup())  # the connection stays open
    os.dup2(void.fileno(), data_socket(sender).fileno(), inheritable=False)  # as a firewall that has forgotten it
    outcomes = []
    while kf.Status.DONE not in outcomes:
        assert len(outcomes) < 6, "the dead link is never replaced"
        sender.send(f"r{len(outcomes)}")
        outcomes.append(receiver.receive(f"r{len(outcomes)}", sender).wait(30))
    assert outcomes[0] is kf.Status.FAILED
    assert receiver.holds(f"r{len(outcomes) - 1}")


def test_a_full_pool_of_unfetched_offers_frees_itself(rank):
    """test_cancel.py has the other half: a cancel at each step."""
    sender, free = rank(timeout_s=0.2), []
    slots = {sender.send(f"r{n}", [n, n + 4]): [n, n + 4] for n in range(4)}
    until(lambda: free.extend(slot for out in sender.ferry.poll() for slot in slots[out]) or len(free) >= 8)
    assert sorted(free) == list(range(8))
    assert sender.idle()


def test_a_cancelled_receive_does_not_wait_for_a_sender_that_dies(rank, process):
    child, receiver = process(backend="tcp"), rank("tcp")
    inc = receiver.receive("r", child)
    until(lambda: child.call("receivers_waiting", "r"))
    child.freeze()
    inc.cancel()
    assert receiver.ferry.poll() == [inc]
    child.kill()
    until(lambda: not receiver.ferry.dump()["senders"])
    assert receiver.ferry.poll() == []
    assert inc.status is kf.Status.CANCELLED
    assert receiver.clean()


def test_renewing_one_lease_does_not_shield_a_later_one(rank):
    sender, receiver = rank(timeout_s=1.0), rank()
    receiver.ferry.hold("a", sender.address)
    until(lambda: sender.waiting_for("a"))
    held, later = sender.send("a"), sender.send("b", [0])
    failed(later, kf.TransferTimeoutError)
    pending(held)


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
@pytest.mark.parametrize("backend", ["staged", "tcp"])
def test_bytes_of_an_abandoned_request_never_land_in_its_successors_blocks(rank, tap, backend, ending):
    slow, other, receiver = rank(backend, dim=2048), rank(backend, dim=2048), rank(backend, dim=2048, timeout_s=1.0)
    chunks = Counter()
    tap.rule = lambda message, _: type(message).__name__ == "Packed" and (chunks.update("c") or chunks["c"] == 2)
    slow.send("a")
    inc = receiver.receive("a", slow)
    until(lambda: chunks["c"] >= 2 and not receiver.clean())
    inc.cancel() if ending == "cancel" else failed(inc, kf.TransferTimeoutError)
    move(other, receiver, "b")
    tap.release()
    done(slow.send("c", [0]), receiver.receive("c", slow, [0]))  # it follows the stale chunks down the link
    assert receiver.holds("b")
    assert receiver.holds("c", [0])


def test_stale_and_bad_references_each_fail_alone_and_are_counted():
    model = [world.Kind("full", ATTENTION, [0]), world.Kind("state", {"ssm": (4, {"head": 2})}, [1], state=True)]
    request, side = world.Request(20), world.Side()
    with world.instance(model, side) as [sender], world.instance(model, side) as [first]:
        world.transfer([sender], [first], request, name="used")
        sender.ferry.send("reused", blocks=sender.blocks(request, False), tokens=20).cancel()
        with world.instance(model, side, timeout_s=1.0) as [receiver]:
            options = {"source": sender.ferry.address, "blocks": receiver.blocks(request, True), "tokens": 20}
            failed(receiver.ferry.receive("used", **options), kf.OfferTakenError)
            failed(receiver.ferry.receive("reused", **options), kf.PeerCancelledError)
            failed(receiver.ferry.receive("unknown", **options), kf.TransferTimeoutError)
            with pytest.raises(kf.UsageError, match="slot 120"):
                sender.ferry.send("beyond", blocks=sender.blocks(request, False) | {"state": [120]}, tokens=20)
            lines = receiver.ferry.metrics().splitlines()
            failures = [line for line in lines if line.startswith("kvferry_transfers_total") and '"failed"' in line]
            assert [line.split()[-1] for line in failures if not line.endswith(" 0")] == ["1"] * 3
            assert (receiver.load() == world.POISON).all()
            world.transfer([sender], [receiver], request)


def test_no_reading_of_a_clock_crosses_the_wire(rank, tap, monkeypatch):
    def floats(tree):
        if isinstance(tree, list | tuple | dict):
            return [n for item in (tree.values() if isinstance(tree, dict) else tree) for n in floats(item)]
        return [tree] * (isinstance(tree, float) and tree < float("inf"))

    for name in ("monotonic", "perf_counter"):  # the core's clock counts from boot, so it is past 60 too
        real = getattr(time, name)
        monkeypatch.setattr(time, name, lambda real=real: real() + 86400)
    told, sender, receiver = [], rank("tcp", timeout_s=2.0), rank("tcp")
    tap.rewrite = lambda message: told.append(message) or [message]
    receiver.ferry.hold("r", sender.address)
    until(lambda: tap.count("Renew"))
    move(sender, receiver, "r")
    assert 0 < max(floats(msgspec.to_builtins(told))) <= 60


def test_a_late_pipeline_stage_holds_up_its_own_request_and_spoils_no_others_aux():
    model = [world.Kind("full", ATTENTION, [0, 1])]
    stages = world.Side(kf.Topology(pp=2), (1,))
    with world.instance(model, stages) as (first, last), world.instance(model, world.Side()) as [receiver]:

        def send(rank, name, aux):
            return rank.ferry.send(name, blocks={"full": [0]}, tokens=8, aux=aux)

        a, b = (
            receiver.ferry.receive(name, source=last.ferry.address, blocks={"full": [slot]}, tokens=8)
            for slot, name in enumerate("ab")
        )
        outs = [send(last, "a", {"first_token": 1}), send(last, "b", {"first_token": 2}), send(first, "b", None)]
        done(b)
        pending(a)
        done(send(first, "a", {"stage": 0}), a, *outs)
        assert (a.aux, b.aux) == ({"stage": 0, "first_token": 1}, {"first_token": 2})


@pytest.mark.parametrize(
    ("backend", "victim"),
    [
        ("in_process", (InProcessOutlet, "post")),
        ("in_process", (InProcessInlet, "read")),
        ("tcp", (tcp._TcpInlet, "attach")),
    ],
)
def test_one_failure_does_not_blacklist_a_peer(pair, in_process, monkeypatch, backend, victim):
    sender, receiver = pair(backend)
    fail_once(monkeypatch, *victim)
    for transfer in (sender.send("r"), receiver.receive("r", sender)):
        failed(transfer, kf.BackendError, "queue pair")
    move(sender, receiver)


def test_a_broken_data_connection_does_not_blacklist_a_peer(pair):
    sender, receiver = pair("tcp")
    move(sender, receiver, "first")
    data_socket(sender).shutdown(socket.SHUT_RDWR)
    for transfer in (sender.send("r"), receiver.receive("r", sender)):
        failed(transfer, kf.PeerLostError, "the data connection broke")
    move(sender, receiver)


def test_a_hundred_senders_come_and_go_and_nothing_stays_mapped(rank):
    """test_processes.py has the same for a sender that is killed."""
    receiver, before = rank(), None
    for _ in range(100):
        before = before or resources()
        sender = Rank()
        with sender.ferry:
            move(sender, receiver)
    del sender
    until(lambda: gc.collect() is not None and no_more(resources(), before))
    until(lambda: not receiver.ferry._runtime.receiving.instances)
    assert not receiver.ferry._runtime.identity.planners["kvferry.default"]._sources


def test_a_slow_path_is_reported_on_both_sides_or_refused(rank, log, monkeypatch):
    def no_library(self, route):
        raise kf.BackendError("switched off by the test")

    monkeypatch.setattr("kvferry.backends.shm.ShmBackend.inlet", no_library)
    monkeypatch.setitem(sys.modules, "kvferry.backends.nixl", None)
    sender, receiver = rank("auto"), rank("auto")
    done(out := sender.send("r"), inc := receiver.receive("r", sender))
    assert (inc.stats.backend, inc.stats.transport) == (out.stats.backend, out.stats.transport) == ("tcp", "tcp")
    assert any(r.levelname == "WARNING" and "switched off" in r.getMessage() for r in log.records)
    for number, strict in enumerate((rank("auto", allow_tcp_fallback=False), rank("shm"))):
        for transfer in (sender.send(f"r{number}"), strict.receive(f"r{number}", sender)):
            failed(transfer, kf.BackendError, "switched off")


def test_a_transport_that_is_absent_fails_at_start_up(rank, monkeypatch):
    monkeypatch.setitem(sys.modules, "kvferry.backends.nixl", None)
    with pytest.raises(kf.BackendError, match="'nixl' cannot be loaded"):
        rank("nixl")
    with pytest.raises(kf.BackendError, match="needs the cache in GPU memory"):
        rank("cuda_ipc")
    with pytest.raises(kf.UsageError, match="unknown backend 'rdma'"):
        rank("rdma")
    alone = rank("tcp")
    move(alone, alone)  # one rank can try its transport on itself


def test_values_that_a_queued_kernel_has_yet_to_write_are_the_ones_that_arrive(pair, backend):
    (sender, receiver), kernel = pair(backend), Event()
    sender.fill("half written")
    out, inc = sender.send("r", fill=False, stream=kernel), receiver.receive("r", sender)
    until(lambda: sender.ferry.receivers_waiting("r"))
    pending(inc)
    sender.fill("r")
    kernel.finished = True
    done(inc, out)
    assert receiver.holds("r")


def test_a_queued_zero_fill_cannot_wipe_what_was_received(pair, backend, tap):
    (sender, receiver), zeroing = pair(backend), Event()
    out, inc = sender.send("r"), receiver.receive("r", sender, stream=zeroing)
    until(lambda: "holds" in sender.waiting_for("r"))
    assert not tap.count("Offer")
    receiver.pool[:, RECEIVED] = 0
    zeroing.finished = True
    done(inc, out)
    assert receiver.holds("r")


def test_repeated_late_and_unknown_messages_change_nothing(pair, tap):
    sender, receiver = pair()
    move(sender, receiver, "first")
    fault, told = Fault("KVFerryError", "stale"), []
    strays = {
        Ask: [Commit("unknown", 0, True), Abort("unknown", fault), Renew(["unknown"])],
        Offer: [Held(99), Failed(99, fault), Blocks(99, 0, 0, [0]), Offer(99, 1, True)],
    }
    tap.rewrite = lambda message: told.append(message) or [message, message, *strays.get(type(message), ())]
    move(sender, receiver, "twice")
    out, inc = sender.send("cancelled", streaming=True), receiver.receive("cancelled", sender, [6, 7])
    failed(receiver.receive("cancelled", sender), kf.OfferTakenError)
    until(lambda: sender.ferry.receivers_waiting("cancelled"))
    inc.cancel()
    failed(out, kf.PeerCancelledError)
    late = {Ask: (Ask, Commit, Abort), Offer: (Blocks, Offer, Held, Failed)}
    tap.rewrite = lambda message: [*(old for old in told if isinstance(old, late.get(type(message), ()))), message]
    move(sender, receiver, "last")
    assert [out.id for out in sender.ferry.poll()] == ["first", "twice", "cancelled", "last"]
    assert [inc.id for inc in receiver.ferry.poll()] == ["first", "twice", "cancelled", "cancelled", "last"]


def test_a_caller_can_name_no_address_outside_the_pool(pair, rank):
    sender, receiver = pair("tcp")
    secret = np.full(64, 0x5A, np.uint8)
    outside = Part(64, src_bases=[secret.ctypes.data], src_offsets=[0])
    failed(rank("tcp", key="wrong").receive("r", sender), kf.AuthenticationError)
    for frame in (bytes(4), b"\xff" * 4):
        with Wire.to(sender).shake() as wire:
            wire.write(frame)
            assert wire.expect(Bye).fault.kind == "ProtocolError"
    sender.send("r")
    with Wire.welcomed(sender, profile_of(receiver)) as wire, Wire.to(sender) as data:
        wire.tell(Open("tcp", "ring", b"", 1024))
        data.write(opening(wire.expect(Opened).reply, is_ticket=True))
        data.read(1)
        wire.tell(Ask("r", 0, False), Gather("r", parts=[outside]))
        assert wire.expect(Bye).fault.kind == "ProtocolError"
        assert data.rest() == b""
    assert (secret == 0x5A).all()
    assert sender.clean_outside(SENT)
    move(sender, receiver)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", pytest.param("::1", marks=needs_ipv6)])
def test_every_form_of_address_survives_a_ticket(pair, host):
    (sender, receiver), office = pair("tcp", host=host), TicketIssuer(Keys("key"), 60)
    ticket = office.redeem(office.issue("r", sender.address, 8, b""))
    done(sender.send("r"), receiver.receive(ticket.id, ticket.source))
    assert receiver.holds("r")
    with pytest.raises(kf.UsageError, match="advertise_host"):
        kf.TransceiverConfig(host="::")
