"""Plans through a socket: short runs are packed, long ones move in place, and small jobs need no thread."""

import fcntl
import itertools
import os
import queue
import random
import resource
import socket
import struct

import numpy as np
import pytest

from kvferry.copy.copier import Copy
from kvferry.copy.crew import Crew, Task
from kvferry.planning.plan import Nest, Part, TransferPlan
from kvferry.reactor import Reactor
from tests.copy.test_loops import planned, random_parts

MIB = 1 << 20


class Wire:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            self.near = socket.create_connection(server.getsockname())
            self.far = server.accept()[0]
        self.near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.reactor, self._results = Reactor(), queue.Queue()
        self.sender = Crew(self.reactor, Task.SEND, socket=self.near.fileno())
        self.receiver = Crew(self.reactor, Task.RECEIVE, socket=self.far.fileno())
        self.reactor.start(lambda now: None)

    def start(self, crew, plan, begin=0, end=None):
        with self.reactor:
            return crew.start(Copy(plan, begin, end or plan.nbytes), self._results.put)

    def results(self, count):
        return [self._results.get(timeout=30) for _ in range(count)]


@pytest.fixture
def wire():
    wire = Wire()
    yield wire
    wire.reactor.stop()
    for resource_ in (wire.sender, wire.receiver, wire.reactor, wire.near, wire.far):
        resource_.close()


def whole(nbytes, run):
    """A plan, the random array that it reads, and the zeroed one that it fills."""
    source, target = np.random.default_rng(nbytes).integers(1, 256, nbytes, np.uint8), np.zeros(nbytes, np.uint8)
    offsets = np.arange(0, nbytes, run)
    nest = Nest([source.ctypes.data], [target.ctypes.data], (), run)
    return TransferPlan([Part(nest, offsets, offsets)]), source, target


@pytest.mark.parametrize("large", [False, True])
def test_any_plan_cut_anywhere(wire, large):
    for seed in range(30):
        rng = random.Random(seed)
        parts, size = random_parts(rng, large)
        source, target = np.random.default_rng(seed).integers(0, 256, 1 << 18, np.uint8), np.zeros(size, np.uint8)
        plan, _, expected = planned(parts, size, source, source.ctypes.data, target.ctypes.data)
        for crew in rng.sample([wire.sender, wire.receiver], 2):
            for begin, end in itertools.pairwise([0, *sorted(rng.sample(range(1, plan.nbytes), 2)), plan.nbytes]):
                wire.start(crew, plan, begin, end)
        assert wire.results(6) == [None] * 6
        assert np.array_equal(target, expected), seed


def test_small_jobs_go_on_where_a_full_socket_stopped_them(wire):
    plan, source, target = whole(48 * MIB, 256)
    spans = list(itertools.pairwise([*range(0, plan.nbytes, 60_001), plan.nbytes]))
    for crew in (wire.sender, wire.receiver):
        for span in spans:
            wire.start(crew, plan, *span)
    assert set(wire.results(2 * len(spans))) == {None}
    assert np.array_equal(target, source)


@pytest.mark.parametrize("run", [256, 8192])
@pytest.mark.parametrize("nbytes", [32 << 10, 8 * MIB])
def test_a_receive_cancelled_halfway_writes_no_more_and_keeps_the_stream_in_step(wire, run, nbytes):
    (plan, _source, target), (following, sent, got) = whole(nbytes, run), whole(MIB, run)
    wire.start(wire.sender, plan, 0, 1001)
    assert wire.results(1) == [None]
    cancel = wire.start(wire.receiver, plan)
    with wire.reactor:
        assert cancel()
    target[:] = 0
    wire.start(wire.sender, plan, 1001)
    wire.start(wire.sender, following)
    wire.start(wire.receiver, following)
    assert wire.results(3) == [None] * 3
    assert not target.any() and np.array_equal(got, sent)


@pytest.mark.parametrize("run", [256, 8192])
def test_a_send_that_nobody_reads_can_be_cancelled_and_its_memory_freed(wire, run):
    (plan, source, _target), (following, sent, got) = whole(64 * MIB, run), whole(MIB, run)
    cancel = wire.start(wire.sender, plan)
    wire.far.recv(1, socket.MSG_PEEK)
    with wire.reactor:
        assert cancel()
    del source
    wire.start(wire.sender, following)
    wire.receiver.drain(plan.nbytes)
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
    assert all(isinstance(error, ConnectionError) for error in wire.results(2))


@pytest.mark.parametrize("run", [256, 8192])
def test_no_byte_follows_a_send_that_failed_on_a_living_socket(wire, run):
    (plan, source, _target), (following, *_memory) = whole(64 * MIB, run), whole(32 << 10, run)
    wire.near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 20_000))
    wire.start(wire.sender, plan)
    assert isinstance(wire.results(1)[0], BlockingIOError)
    wire.far.settimeout(10)
    with wire.far.makefile("rb") as stream:
        arrived = stream.read(MIB)
        wire.start(wire.sender, following)
        arrived += stream.read()
    assert isinstance(wire.results(1)[0], OSError)
    assert arrived == source[: len(arrived)].tobytes()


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
