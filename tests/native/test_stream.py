"""Plans through sockets: short runs are packed, long ones move in place, and small jobs need no thread."""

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
import time

import numpy as np
import pytest

import kvferry as kf
from kvferry.backends.copier import Copy
from kvferry.native import events
from kvferry.planning.plan import Nest, Part, TransferPlan
from tests.native.test_copy_loops import copier_of, open_transceiver, planned, random_parts
from tests.native.test_simulator import run as run_program
from tests.transfer.rig import until

MIB = 1 << 20
HEADER_BYTES = 32
PROT_NONE = 0


def socket_pair():
    with socket.create_server(("127.0.0.1", 0)) as server:
        near = socket.create_connection(server.getsockname())
        far = server.accept()[0]
    near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return near, far


class Wire:
    """`sender` and `receiver` are the core's numbers for a stream's ends; `near` and `far` are its first socket's."""

    def __init__(self, copier):
        self.copier, self.reactor, self.ended = copier, copier.reactor, queue.Queue()
        self.sender, self.receiver = copier.core.add_stream(True), copier.core.add_stream(False)
        self.pairs = []
        self.near, self.far = self.add_socket(self.sender, self.receiver)

    def add_socket(self, *streams):
        """The test itself holds the end of a stream that is not named."""
        near, far = socket_pair()
        self.pairs.append((near, far))
        for stream in streams:
            self.copier.core.attach_stream(stream, (near if stream == self.sender else far).fileno())
        return near, far

    def widen(self):
        """Returns once both ends have taken three further sockets."""
        for _ in range(3):
            near, far = self.add_socket(self.sender, self.receiver)
            until(lambda: bytes_received(near) and bytes_received(far))  # noqa: B023

    def start(self, stream, plan, begin=0, end=None, **dense):
        with self.reactor:
            return self.copier.start(Copy(plan, begin, end or plan.nbytes, **dense), self.ended.put, stream)

    def results(self, count):
        return [self.ended.get(timeout=30) for _ in range(count)]


@pytest.fixture
def wire():
    with open_transceiver() as ferry:
        ferry._runtime._events.subscribe(events.NeedSockets, lambda event: None)
        wire = Wire(copier_of(ferry))
        yield wire
    for end in itertools.chain(*wire.pairs):
        end.close()


@pytest.fixture(params=["one socket", "four sockets"])
def any_wire(request, wire):
    if request.param == "four sockets":
        wire.widen()
    return wire


def bytes_received(connection):
    return struct.unpack_from("Q", connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136), 128)[0]


def stripes(source, first=0):
    """What crosses for a job that belongs to no read: each MiB behind its header, numbered from `first`."""
    return [
        struct.pack("<4q", 0, 0, len(source), number) + source[at : at + MIB].tobytes()
        for number, at in enumerate(range(0, len(source), MIB), first)
    ]


def hand_fed_socket(wire):
    """A further socket of the receiver, into which the test writes."""
    near, _ = wire.add_socket(wire.receiver)
    near.sendall(near.recv(1))
    return near


def whole(nbytes, run):
    """A plan, the random array that it reads, and the zeroed one that it fills."""
    source, target = np.random.default_rng(nbytes).integers(1, 256, nbytes, np.uint8), np.zeros(nbytes, np.uint8)
    offsets = np.arange(0, nbytes, run)
    nest = Nest([source.ctypes.data], [target.ctypes.data], (), run)
    return TransferPlan([Part(nest, offsets, offsets)]), source, target


@pytest.mark.parametrize("large", [False, True])
def test_any_plan_arrives_wherever_it_is_cut(any_wire, large):
    for seed in range(30):
        rng = random.Random(seed)
        parts, size = random_parts(rng, large)
        source, target = np.random.default_rng(seed).integers(0, 256, 1 << 18, np.uint8), np.zeros(size, np.uint8)
        plan, _, expected = planned(parts, size, source, source.ctypes.data, target.ctypes.data)
        cuts = [0, *sorted(rng.sample(range(1, plan.nbytes), 2)), plan.nbytes]
        for stream in rng.sample([any_wire.sender, any_wire.receiver], 2):
            for begin, end in itertools.pairwise(cuts):
                any_wire.start(stream, plan, begin, end)
        assert any_wire.results(6) == [None] * 6
        assert np.array_equal(target, expected), seed


@pytest.mark.slow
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
    sent_bytes = b"".join(stripes(source))
    wire.near.sendall(sent_bytes[:1001])
    cancel = wire.start(wire.receiver, plan)
    with wire.reactor:
        assert cancel()
    target[:] = 0
    wire.near.sendall(sent_bytes[1001:])
    wire.start(wire.receiver, following)
    wire.near.sendall(*stripes(sent, first=len(stripes(source))))
    assert wire.results(1) == [None]
    assert not target.any()
    assert np.array_equal(got, sent)


@pytest.mark.parametrize("run", [256, 8192])
def test_a_send_that_nobody_reads_can_be_cancelled_and_its_memory_freed(any_wire, run):
    (plan, source, _target), (following, sent, got) = whole(64 * MIB, run), whole(MIB, run)
    cancel = any_wire.start(any_wire.sender, plan)
    until(lambda: any(bytes_received(far) > 1 for _, far in any_wire.pairs))
    with any_wire.reactor:
        assert cancel()
    del source
    with any_wire.reactor:
        assert any_wire.start(any_wire.receiver, plan)()  # a cancelled receive drains its bytes
    any_wire.start(any_wire.sender, following)
    any_wire.start(any_wire.receiver, following)
    assert any_wire.results(2) == [None] * 2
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
def test_a_chunk_with_another_label_is_refused_and_never_lands(any_wire, run, nbytes):
    (longer, *_memory), (plan, _source, target) = whole(2 * nbytes, run), whole(nbytes, run)
    any_wire.start(any_wire.receiver, plan)
    with any_wire.reactor:
        any_wire.copier.start(Copy(longer, 0, longer.nbytes), lambda _: None, any_wire.sender)
    assert isinstance(any_wire.results(1)[0], kf.ProtocolError)
    assert not target.any()
    any_wire.copier.core.close_mover(any_wire.sender)


def test_no_byte_follows_a_send_that_failed_on_a_living_socket(wire):
    """The kernel refuses the second half of the slot."""
    (plan, *_memory), (following, *_more_memory) = whole(2 * MIB, 256), whole(32 << 10, 256)
    slot = np.frombuffer(mmap.mmap(-1, 2 * MIB), np.uint8)
    slot[:MIB] = np.random.default_rng(0).integers(1, 256, MIB, np.uint8)
    readable = slot.copy()
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(slot.ctypes.data + MIB), ctypes.c_size_t(MIB), PROT_NONE) == 0
    wire.start(wire.sender, plan, src=slot.ctypes.data)
    wire.start(wire.sender, following)
    wire.far.settimeout(10)
    with wire.far.makefile("rb") as stream:
        arrived = stream.read()
    wire.start(wire.sender, following)
    assert all(isinstance(error, kf.BackendError) for error in wire.results(3))
    assert arrived == stripes(readable)[0] + stripes(readable)[1][:HEADER_BYTES]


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


@pytest.mark.parametrize("through", ["short runs", "long runs", "slots"])
def test_a_large_job_crosses_on_every_socket(wire, through):
    plan, source, target = whole(48 * MIB + 8192, 256 if through == "short runs" else 8192)
    slots = ({"src": source.ctypes.data}, {"dst": target.ctypes.data}) if through == "slots" else ({}, {})
    wire.widen()
    wire.start(wire.sender, plan, **slots[0])
    until(lambda: all(bytes_received(far) > 1 for _, far in wire.pairs))
    wire.start(wire.receiver, plan, **slots[1])
    assert wire.results(2) == [None] * 2
    assert np.array_equal(target, source)


def test_jobs_of_any_size_land_or_are_cancelled_while_sockets_are_added(wire):
    rng, (plan, source, target) = random.Random(0), whole(64 * MIB, 8192)
    sizes = [rng.choice([100, 60_000, 70_000, MIB, 3 * MIB + 1]) for _ in range(60)]
    spans = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))
    expected, num_results = np.zeros_like(source), 0
    for number, (begin, end) in enumerate(spans):
        if number % 10 == 5:
            wire.add_socket(*rng.sample([wire.sender, wire.receiver], 2))
        wire.start(wire.sender, plan, begin, end)
        with wire.reactor:  # so that no `done` comes before the cancel
            cancel = wire.start(wire.receiver, plan, begin, end)
            if rng.random() < 0.3:
                time.sleep(rng.random() / 2000)
                assert cancel()
                target[begin:end] = 0
                num_results += 1
            else:
                expected[begin:end] = source[begin:end]
                num_results += 2
    assert set(wire.results(num_results)) == {None}
    assert np.array_equal(target, expected)


def test_small_jobs_keep_to_the_first_socket(wire):
    plan, *_memory = whole(16 * MIB, 8192)
    wire.widen()
    for stream in (wire.sender, wire.receiver):
        for at in range(0, plan.nbytes, 1 << 16):
            wire.start(stream, plan, at, at + (1 << 16))
    assert set(wire.results(512)) == {None}
    assert [bytes_received(far) for _, far in wire.pairs[1:]] == [1] * 3


def test_a_job_does_not_end_before_an_older_one(wire):
    (older, first, _), (newer, second, landed) = whole(MIB, 8192), whole(2 * MIB, 8192)
    further = hand_fed_socket(wire)
    wire.start(wire.receiver, older)
    wire.start(wire.receiver, newer)
    further.sendall(b"".join(stripes(second, first=1)))
    until(lambda: np.array_equal(landed, second))
    with pytest.raises(queue.Empty):
        wire.ended.get(timeout=0.05)
    wire.near.sendall(*stripes(first))
    assert wire.results(2) == [None] * 2


def test_a_stripe_that_comes_twice_does_not_stand_in_for_another(wire):
    plan, source, _target = whole(2 * MIB, 8192)
    further = hand_fed_socket(wire)
    wire.start(wire.receiver, plan)
    for connection in (wire.near, further):
        connection.sendall(stripes(source)[0][:1000])
    assert isinstance(wire.results(1)[0], kf.ProtocolError)


@pytest.mark.parametrize("number", [-1, 1 << 62])
def test_a_stripe_with_an_impossible_number_is_refused(wire, number):
    plan, source, _target = whole(MIB, 8192)
    wire.start(wire.receiver, plan)
    wire.near.sendall(stripes(source, first=number)[0][:1000])
    assert isinstance(wire.results(1)[0], kf.ProtocolError)


@pytest.mark.parametrize("run", [256, 8192])
@pytest.mark.parametrize("dying", [0, 2])
def test_one_dead_socket_of_several_ends_both_sides_and_all_writing(wire, run, dying):
    plan, _source, target = whole(64 * MIB, run)
    wire.widen()
    wire.start(wire.sender, plan)
    until(lambda: all(bytes_received(far) > 1 for _, far in wire.pairs))
    wire.pairs[dying][0].shutdown(socket.SHUT_RDWR)
    wire.start(wire.receiver, plan)
    errors = wire.results(2)
    target[:] = 0
    wire.copier.core.close_mover(wire.receiver)
    assert all(isinstance(error, kf.PeerLostError) for error in errors)
    assert not target.any()


@pytest.mark.parametrize("taker", ["sender", "receiver"])
def test_a_socket_that_the_other_end_declines_or_ignores_costs_no_byte(wire, taker):
    plan, source, target = whole(32 * MIB, 8192)
    wire.add_socket(getattr(wire, taker))
    near, far = wire.add_socket(getattr(wire, taker))
    (far if taker == "sender" else near).close()
    wire.start(wire.sender, plan)
    wire.start(wire.receiver, plan)
    assert wire.results(2) == [None] * 2
    assert np.array_equal(target, source)


def test_the_count_of_sockets_doubles_only_while_that_pays(tmp_path):
    flags = ["-std=c++17", "-Icsrc", "-Itests/native"]
    run_program(os.environ.get("CXX", "g++"), *flags, "tests/native/socket_count.cpp", "-o", tmp_path / "socket_count")
    run_program(tmp_path / "socket_count")
