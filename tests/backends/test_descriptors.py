"""Descriptors from a courier to a mailbox, and `shm` where they cannot travel."""

import os
from contextlib import closing, contextmanager

import pytest

import kvferry as kf
from kvferry.backends import descriptors
from kvferry.backends.descriptors import Courier, Mailbox
from tests.transfer.rig import move, resources, until


@pytest.fixture
def context(rank):
    return rank(timeout_s=0.3).ferry._runtime._backends.context


@pytest.fixture
def mailbox(context):
    with closing(Mailbox(context)) as mailbox:
        yield mailbox


@contextmanager
def file_of(size):
    fd = os.memfd_create("test")
    os.ftruncate(fd, size)
    try:
        yield fd
    finally:
        os.close(fd)


def send(context, address, sizes):
    with closing(Courier(context, address)) as courier:
        courier.send([file_of(size) for size in sizes])


def take(fds, count):
    return [os.fstat(next(fds)).st_size for _ in range(count)]


@pytest.mark.parametrize("count", [1, 32, 33, 3000])
def test_any_number_arrive_in_order_and_none_stays_open(context, mailbox, count):
    before = resources()["fds"]
    send(context, mailbox.address, range(count))
    with closing(mailbox.receive()) as fds:
        assert take(fds, count) == list(range(count))
    until(lambda: resources()["fds"] <= before)


def test_callers_without_the_token_are_ignored(context, mailbox):
    with descriptors._unix_socket() as silent:
        silent.connect(descriptors._socket_name(mailbox.address))
        send(context, mailbox.address._replace(token=bytes(16)), [1])
        send(context, mailbox.address, [2])
        with closing(mailbox.receive()) as fds:
            assert take(fds, 1) == [2]


@pytest.mark.parametrize(("gone", "text"), [(True, "stopped sending"), (False, "stalled")])
def test_a_receiver_gives_up_on_a_sender_that_has_died_or_frozen(context, mailbox, gone, text):
    with closing(Courier(context, mailbox.address)) as courier, closing(mailbox.receive()) as fds:
        courier.send([file_of(1)])
        if gone:
            courier.close()
        with pytest.raises(kf.BackendError, match=text):
            take(fds, 2)


def test_a_sender_gives_up_on_a_receiver_that_takes_nothing(context, mailbox):
    before = resources()
    send(context, mailbox.address, range(100))
    until(lambda: resources() == before)


def test_shm_makes_no_ring_for_a_peer_in_another_network_namespace(rank, monkeypatch, caplog):
    monkeypatch.setattr(descriptors, "_socket_name", lambda _: b"\0kvferry-test-" + os.urandom(8).hex().encode())
    monkeypatch.setattr("kvferry.backends.registry._HOST_BACKENDS", ("shm", "tcp"))
    sender = rank("auto")
    assert move(sender, rank("auto")).stats.backend == "tcp"
    assert not sender.ferry._runtime._backends.context._rings
    assert caplog.messages[-1].endswith("passed over shm: the peer is in another network namespace")
