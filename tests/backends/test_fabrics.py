"""What nixl and ucx have in common."""

import ctypes
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import kvferry as kf
from kvferry.backends.context import Context
from kvferry.backends.nixl.agent import PACKAGES
from kvferry.backends.ucx import listeners
from kvferry.backends.ucx.environment import copies
from tests import world
from tests.backends.support import LARGE, fabrics, hide, needs_nixl, needs_ucx, receiver_link, stall
from tests.transfer.rig import RECEIVED, done, failed, move, until


@pytest.fixture
def over_tcp(monkeypatch):
    """Unlike reads within a host, these need the sender's help, and so stall while it is frozen."""
    monkeypatch.setenv("UCX_TLS", "tcp")


@pytest.fixture
def no_shm(monkeypatch):
    monkeypatch.setattr("kvferry.backends.shm.machine", lambda: os.urandom(8))


@fabrics
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_a_random_deployment_moves_exactly(backend, seed):
    model, sending, receiving, request = world.random_world(seed + 300)
    with (
        world.instance(model, sending, backend=backend, shareable=False) as senders,
        world.instance(model, receiving, backend=backend, checksums=bool(seed % 2)) as receivers,
    ):
        assert {t.stats.backend for t in world.transfer(senders, receivers, request) if t.stats.nbytes} == {backend}


@fabrics
def test_a_request_larger_than_the_ring_moves_in_both_directions_and_to_its_own_rank(backend, pair, caplog):
    caplog.set_level(logging.INFO, "kvferry")
    before = dict(os.environ)
    one, other = pair(backend, **LARGE)
    for number, (sender, receiver) in enumerate([(one, other), (other, one), (one, one)]):
        stats = move(sender, receiver, f"r{number}").stats
        assert (stats.backend, stats.nbytes) == (backend, 2 << 20)
        assert "/" in stats.transport
        assert f"from {sender.address} by {backend} ({stats.transport})" in caplog.text
    assert os.environ == before


@fabrics
def test_tcp_under_the_backend_is_named_and_can_be_refused(backend, over_tcp, rank, caplog):
    sender = rank(backend, **LARGE)
    assert move(sender, rank(backend, **LARGE)).stats.transport == "tcp/lo"
    assert "only by tcp/lo" in caplog.text
    strict, sent = rank(backend, allow_tcp_fallback=False, **LARGE), sender.send("r")
    failed(strict.receive("r", sender), kf.BackendError, "only by tcp/lo, and allow_tcp_fallback is off")
    failed(sent, kf.BackendError, "allow_tcp_fallback")
    assert strict.clean()


def rings(rank):
    return {purpose for purpose, _ in rank.ferry._runtime._backends.context._rings}


@fabrics
def test_a_route_that_is_refused_gets_no_ring(backend, over_tcp, rank):
    sender, receiver = rank(backend), rank(backend, allow_tcp_fallback=False)
    failed(receiver.receive("r", sender), kf.BackendError, "allow_tcp_fallback")
    assert rings(sender) == rings(receiver) == {"probe"}


@fabrics
@pytest.mark.parametrize("side", ["send", "receive"])
def test_a_ring_that_cannot_be_made_fails_only_that_attempt(backend, side, pair, monkeypatch):
    sender, receiver = pair(backend)
    ring = Context.ring

    def ring_or_fail(context, purpose, on_gpu=False):
        if purpose == side:
            raise kf.BackendError("no room for a ring")
        return ring(context, purpose, on_gpu)

    with monkeypatch.context() as patch:
        patch.setattr(Context, "ring", ring_or_fail)
        failed(receiver.receive("r", sender), kf.BackendError, "no room for a ring")
    move(sender, receiver)


def ucx_listeners():
    libraries = [ctypes.CDLL(file) for file in copies()]
    return {each for each in listeners._listening() if any(listeners._is_watched(one, each.fd) for one in libraries)}


@fabrics
@pytest.mark.parametrize("transports", ["all", "tcp"])
def test_a_rank_whose_listeners_are_lost_makes_new_links_and_keeps_its_old(backend, transports, rank, monkeypatch):
    monkeypatch.setenv("UCX_TLS", transports)
    before = ucx_listeners()
    own, old = rank(backend), rank(backend)
    move(own, old, "out")
    move(old, own, "in")
    link = receiver_link(old)
    for listener in ucx_listeners() - before:
        ctypes.CDLL(None).shutdown(listener.fd, socket.SHUT_RDWR)  # `accept` fails, as when descriptors have run out
        until(lambda listener=listener: listeners._inode(listener.fd) != listener.inode)
    for number, (sender, receiver) in enumerate([(own, own), (own, old), (old, own)]):
        move(sender, receiver, f"r{number}")
    assert receiver_link(old) is link


@fabrics
def test_ucx_listens_only_on_loopback_by_default(backend, pair):
    move(*pair(backend))
    mine = {os.path.realpath(link).rpartition("/")[2] for link in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()[1:]]
    listening = [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in mine]
    assert len(listening) >= 4
    assert {address.partition(":")[0] for address in listening} == {"0100007F"}


@fabrics
def test_a_missing_library_fails_at_start_up_with_the_fix(backend, rank, monkeypatch):
    hide(monkeypatch, *PACKAGES, "ucxx._lib.libucxx")
    with pytest.raises(kf.BackendError, match=rf"pip install 'kvferry\[{backend}\]'"):
        rank(backend)


@fabrics
def test_a_missing_device_fails_at_start_up_with_the_fix(backend, over_tcp, rank, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "absent0")
    with pytest.raises(kf.BackendError, match="UCX_NET_DEVICES"):
        rank(backend)


@needs_nixl
def test_auto_takes_nixl_where_shm_does_not_reach(no_shm, pair):
    assert move(*pair("auto")).stats.backend == "nixl"


@needs_nixl
def test_auto_passes_over_a_nixl_that_has_only_tcp_unless_the_peer_names_it(no_shm, over_tcp, rank, caplog):
    receiver = rank("auto")
    assert move(sender := rank("auto"), receiver).stats.backend == "tcp"
    assert rings(sender) == rings(receiver) == {"probe"}
    assert "only by tcp/lo (software emulation)" in caplog.text
    assert move(rank("nixl"), receiver, "named").stats.backend == "nixl"


def test_auto_passes_over_a_missing_nixl(no_shm, pair, monkeypatch, caplog):
    hide(monkeypatch, *PACKAGES)
    assert move(*pair("auto")).stats.backend == "tcp"
    assert "NIXL is not installed" in caplog.text


@needs_ucx
def test_a_ucx_receiver_on_loopback_is_told_why_another_machine_cannot_answer(pair, monkeypatch):
    monkeypatch.setattr("kvferry.backends.ucx.backend.machine", lambda: os.urandom(8))
    sender, receiver = pair("ucx")
    failed(receiver.receive("r", sender), kf.BackendError, "set its `host`")


@fabrics
def test_a_process_that_never_closes_exits_0_and_prints_nothing(backend):
    script = f"from tests.transfer.rig import *; a, b = Rank({backend!r}), Rank({backend!r}); move(a, b); b.send('r')"
    env = {name: value for name, value in os.environ.items() if not name.startswith(("UCX_", "NIXL_"))}
    ended = subprocess.run([sys.executable, "-c", script], env=env, cwd=Path(__file__).parents[2], capture_output=True)
    assert (ended.returncode, ended.stdout) == (0, b""), ended.stderr


@pytest.mark.slow
@fabrics
@pytest.mark.parametrize("fate", ["thaws", "dies", "outlasts the receiver"])
def test_a_read_from_a_frozen_sender_is_cancelled_at_once_and_never_lands(backend, fate, over_tcp, process, rank, tap):
    sender, receiver = process(backend=backend, **LARGE), rank(backend, **LARGE)
    got = stall(sender, receiver, "r", tap)
    ring = receiver_link(receiver).inlet.ring
    assert ring.slots_in_use or backend == "nixl"  # over TCP, NIXL sends a chunk before it announces it
    got.cancel()
    assert got.status is kf.Status.CANCELLED
    move(rank(backend, **LARGE), receiver, "another peer")
    receiver.scribble(RECEIVED)
    if fate == "outlasts the receiver":
        receiver.ferry.close()
    sender.kill() if fate == "dies" else sender.thaw()
    if fate != "dies":
        assert sender.call("outcome", "r")[0] == "FAILED"
    until(lambda: fate == "outlasts the receiver" or not ring.slots_in_use)
    assert receiver.clean()


@pytest.mark.slow
@fabrics
def test_a_sender_that_was_given_up_is_read_again_once_it_thaws(backend, over_tcp, process, rank, tap):
    sender, receiver = process(backend=backend, **LARGE), rank(backend, heartbeat_s=3, **LARGE)
    failed(stall(sender, receiver, "r", tap), kf.PeerLostError, "frozen")
    sender.thaw()
    sender.call("send", "again")
    done(receiver.receive("again", sender))
    assert receiver.holds("again")


@pytest.mark.slow
@fabrics
def test_a_sender_outlives_receivers_that_are_killed_while_bytes_flow(backend, over_tcp, process):
    size = {"slots": 8, "dim": 1 << 15, "staging_mb": 8}
    sender, receivers = process(backend=backend, **size), [process(backend=backend, **size) for _ in range(3)]
    for number, receiver in enumerate(receivers):
        requests = [f"r{number}-{n}" for n in range(60)]
        for request in requests:
            sender.call("send", request, fill=False)
        sender.freeze()  # so that all start together, oldest first
        for request in requests:
            receiver.call("receive", request, sender.address)
        sender.thaw()
        assert receiver.call("outcome", requests[0]) == ("DONE", None)
        receiver.kill()
        assert sender.call("outcome", requests[-1]) == ("FAILED", "PeerLostError")
