"""Plans through a socket: short runs are packed, long ones move in place, and small jobs need no thread."""

import ctypes
import fcntl
import itertools
import mmap
import os
import queue
import random
import resource
import socket
import struct

import numpy as np
import pytest

import kvferry as kf
from kvferry.backends.copier import Copy
from kvferry.planning.plan import Nest, Part, TransferPlan
from tests.native.test_copy_loops import copier_of, open_transceiver, planned, random_parts

MIB = 1 << 20
PROT_NONE = 0


class Wire:
    """`sender` and `receiver` are the core's numbers for the two ends of one connection."""

    def __init__(self, copier):
        with socket.create_server(("127.0.0.1", 0)) as server:
            self.near = socket.create_connection(server.getsockname())
            self.far = server.accept()[0]
        self.near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.copier, self.reactor, self._results = copier, copier.reactor, queue.Queue()
        self.sender, self.receiver = copier.core.add_stream(True), copier.core.add_stream(False)
        copier.core.attach_stream(self.sender, self.near.fileno())
        copier.core.attach_stream(self.receiver, self.far.fileno())

    def start(self, stream, plan, begin=0, end=None, **dense):
        with self.reactor:
            return self.copier.start(Copy(plan, begin, end or plan.nbytes, **dense), self._results.put, stream)

    def results(self, count):
        return [self._results.get(timeout=30) for _ in range(count)]


@pytest.fixture
def wire():
    with open_transceiver() as ferry:
        wire = Wire(copier_of(ferry))
        yield wire
    wire.near.close()
    wire.far.close()


def label(nbytes):
    """What precedes the bytes of a copy that belongs to no read."""
    return struct.pack("<3q", 0, 0, nbytes)


def whole(nbytes, run):
    """A plan, the random array that it reads, and the zeroed one that it fills."""
    source, target = np.random.default_rng(nbytes).integers(1, 256, nbytes, np.uint8), np.zeros(nbytes, np.uint8)
    offsets = np.arange(0, nbytes, run)
    nest = Nest([source.ctypes.data], [target.ctypes.data], (), run)
    return TransferPlan([Part(nest, offsets, offsets)]), source, target


@pytest.mark.parametrize("large", [False, True])
def test_any_plan_arrives_wherever_it_is_cut(wire, large):
    for seed in range(30):
        rng = random.Random(seed)
        parts, size = random_parts(rng, large)
        source, target = np.random.default_rng(seed).integers(0, 256, 1 << 18, np.uint8), np.zeros(size, np.uint8)
        plan, _, expected = planned(parts, size, source, source.ctypes.data, target.ctypes.data)
        cuts = [0, *sorted(rng.sample(range(1, plan.nbytes), 2)), plan.nbytes]
        for stream in rng.sample([wire.sender, wire.receiver], 2):
            for begin, end in itertools.pairwise(cuts):
                wire.start(stream, plan, begin, end)
        assert wire.results(6) == [None] * 6
        assert np.array_equal(target, expected), seed


def test_small_jobs_go_on_where_a_full_socket_stopped_them(wire):
    plan, source, target = whole(48 * MIB, 256)
    spans = list(itertools.pairwise([*range(0, plan.nbytes, 60_001), plan.nbytes]))
    for stream in (wire.sender, wire.receiver):
        for span in spans:
            wire.start(stream, plan, *span)
    assert set(wire.results(2 * len(spans))) == {None}
    assert np.array_equal(target, source)


@pytest.mark.parametrize("run", [256, 8192])
@pytest.mark.parametrize("nbytes", [32 << 10, 8 * MIB])
def test_a_receive_cancelled_halfway_writes_no_more_and_keeps_the_stream_in_step(wire, run, nbytes):
    (plan, source, target), (following, sent, got) = whole(nbytes, run), whole(MIB, run)
    wire.near.sendall(label(nbytes) + source[:1001].tobytes())
    cancel = wire.start(wire.receiver, plan)
    with wire.reactor:
        assert cancel()
    target[:] = 0
    wire.near.sendall(source[1001:])
    wire.start(wire.sender, following)
    wire.start(wire.receiver, following)
    assert wire.results(2) == [None] * 2
    assert not target.any()
    assert np.array_equal(got, sent)


@pytest.mark.parametrize("run", [256, 8192])
def test_a_send_that_nobody_reads_can_be_cancelled_and_its_memory_freed(wire, run):
    (plan, source, _target), (following, sent, got) = whole(64 * MIB, run), whole(MIB, run)
    cancel = wire.start(wire.sender, plan)
    wire.far.recv(1, socket.MSG_PEEK)
    with wire.reactor:
        assert cancel()
    del source
    with wire.reactor:
        assert wire.start(wire.receiver, plan)()  # a cancelled receive drains its bytes
    wire.start(wire.sender, following)
    wire.start(wire.receiver, following)
    assert wire.results(2) == [None] * 2
    assert np.array_equal(got, sent)


@pytest.mark.parametrize("run", [256, 8192])
@pytest.mark.parametrize("nbytes", [32 << 10, 8 * MIB])
def test_a_closed_socket_is_an_error_on_both_sides(wire, run, nbytes):
    plan, *_memory = whole(nbytes, run)
    wire.near.shutdown(socket.SHUT_WR)
    wire.start(wire.sender, plan)
    wire.start(wire.receiver, plan)
    assert all(isinstance(error, kf.PeerLostError) for error in wire.results(2))


@pytest.mark.parametrize("run", [256, 8192])
@pytest.mark.parametrize("nbytes", [32 << 10, 8 * MIB])
def test_a_chunk_with_another_label_is_refused_and_never_lands(wire, run, nbytes):
    (longer, *_memory), (plan, _source, target) = whole(2 * nbytes, run), whole(nbytes, run)
    wire.start(wire.receiver, plan)
    with wire.reactor:
        wire.copier.start(Copy(longer, 0, longer.nbytes), lambda _: None, wire.sender)
    assert isinstance(wire.results(1)[0], kf.ProtocolError)
    assert not target.any()
    wire.copier.core.close_mover(wire.sender)


def test_no_byte_follows_a_send_that_failed_on_a_living_socket(wire):
    """The kernel refuses the second half of the slot."""
    (plan, *_memory), (following, *_more_memory) = whole(2 * MIB, 256), whole(32 << 10, 256)
    slot = np.frombuffer(mmap.mmap(-1, 2 * MIB), np.uint8)
    slot[:MIB] = np.random.default_rng(0).integers(1, 256, MIB, np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(slot.ctypes.data + MIB), ctypes.c_size_t(MIB), PROT_NONE) == 0
    wire.start(wire.sender, plan, src=slot.ctypes.data)
    wire.start(wire.sender, following)
    wire.far.settimeout(10)
    with wire.far.makefile("rb") as stream:
        arrived = stream.read()
    wire.start(wire.sender, following)
    assert all(isinstance(error, kf.BackendError) for error in wire.results(3))
    assert arrived == label(2 * MIB) + slot[:MIB].tobytes()


@pytest.mark.parametrize("refused", ["pipe", "splice"])
def test_long_runs_are_packed_with_one_warning_where_the_kernel_refuses(wire, caplog, refused):
    plan, source, target = whole(8 * MIB, 8192)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if refused == "pipe":
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    else:
        fcntl.fcntl(wire.near, fcntl.F_SETFL, os.O_APPEND)  # which send ignores
    try:
        for _ in range(2):
            wire.start(wire.sender, plan)
            wire.start(wire.receiver, plan)
            assert wire.results(2) == [None] * 2
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert np.array_equal(target, source)
    assert caplog.text.count("tcp packs what it could send in place") == 1
