"""Who is served when a link is slow, and while other peers are frozen."""

import time

import pytest

import kvferry as kf
from tests.backends.support import needs_nixl
from tests.transfer import plugins
from tests.transfer.remote import start_remote
from tests.transfer.rig import done, move, until

LARGE, SMALL = 16, 1  # blocks, of 128 KiB
POOL = {"dim": 1 << 10, "slots": LARGE + 2}


@pytest.fixture
def valve(monkeypatch):
    monkeypatch.syspath_prepend(plugins.SITE)
    monkeypatch.setattr(plugins, "valve", plugins.Valve())
    return plugins.valve


class Queue:
    """Requests on one link that brings in only as many chunks as it is told to."""

    def __init__(self, sender, receiver, valve):
        self.sender, self.receiver, self.valve = sender, receiver, valve
        move(sender, receiver, "warm")
        receiver.ferry.poll()
        valve.budget, self.sends, self.ended = 0, [], []

    def add(self, request, num_blocks):
        self.sends.append(self.sender.send(request, range(num_blocks), fill=False))
        got = self.receiver.receive(request, self.sender, range(num_blocks))
        until(lambda: "its copies" in self.receiver.waiting_for(request) or got.status is not kf.Status.PENDING)

    def step(self, num_chunks=1):
        self.valve.budget = num_chunks
        deadline = time.monotonic() + 0.2
        while self.valve.budget and time.monotonic() < deadline:
            time.sleep(0.0005)
        for transfer in self.receiver.ferry.poll():
            done(transfer)
            self.ended.append(transfer.id)


@pytest.mark.parametrize("backend", ["pull", pytest.param("pull_in_place", marks=pytest.mark.slow)])
def test_a_backlog_ends_in_order_and_does_not_time_out(pair, valve, backend):
    queue, requests = Queue(*pair(backend, timeout_s=0.8, **POOL), valve), [f"r{n}" for n in range(6)]
    for request in requests:
        queue.add(request, LARGE)
    while len(queue.ended) < len(requests):
        time.sleep(0.02)  # 96 chunks, so the last request waits for twice `timeout_s`
        queue.step()
    assert queue.ended == requests
    done(*queue.sends)


def test_a_small_request_overtakes_a_backlog(pair, valve):
    queue = Queue(*pair("pull", **POOL), valve)
    for request, num_blocks in (("first", LARGE), ("second", LARGE), ("small", SMALL)):
        queue.add(request, num_blocks)
    while len(queue.ended) < 3:
        queue.step()
    assert queue.ended == ["small", "first", "second"]


def test_small_requests_do_not_starve_a_large_one(pair, valve):
    queue = Queue(*pair("pull", **POOL), valve)
    for n in range(8):
        queue.add(f"early{n}", SMALL)
    queue.add("large", LARGE)
    for n in range(10 * LARGE):
        queue.add(f"small{n}", SMALL)
        queue.step()
        if "large" in queue.ended:
            break
    valve.budget = float("inf")
    assert "large" in queue.ended


NUM_FROZEN = 20  # a ring has 8 slots
BIG = {"dim": 1 << 12}  # a request is 8 chunks


def freeze_with_chunks_out(near, far, post):
    """The two take turns, so that each request of `far` stops with its chunks announced and not yet read."""
    near.freeze()
    post()
    for running, frozen in ((near, far), (far, near), (near, far)):
        time.sleep(0.1)
        frozen.freeze()
        running.thaw()
    time.sleep(0.1)


@pytest.mark.parametrize(
    "backend",
    [
        "staged",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("tcp", "push")),
        pytest.param("nixl", marks=[pytest.mark.slow, needs_nixl]),
    ],
)
def test_frozen_receivers_stall_no_healthy_one_and_get_their_bytes_later(rank, stack, valve, backend):
    options = {"backend": backend, "slots": 2 * NUM_FROZEN, **BIG}
    sender, receivers = start_remote(stack, **options), start_remote(stack, backend=backend, **BIG)
    healthy = rank(backend, **BIG)
    receivers.do("grow", NUM_FROZEN, {"backend": backend, **BIG})
    for n in range(NUM_FROZEN):
        sender.do("send", f"warm{n}")
        receivers.start(("use", n), ("receive", f"warm{n}", sender.address), ("outcome", f"warm{n}"))
        assert receivers.result() == "DONE"
    sender.do("send", "warm")
    done(healthy.receive("warm", sender))
    sender.do("send", "healthy", {"slots": (0, 1)})
    for n in range(1, NUM_FROZEN):
        sender.do("send", f"r{n}", {"slots": (2 * n, 2 * n + 1)})

    def post():
        for n in range(1, NUM_FROZEN):
            receivers.do("use", n)
            receivers.do("receive", f"r{n}", sender.address)

    freeze_with_chunks_out(sender, receivers, post)
    done(healthy.receive("healthy", sender))
    assert healthy.holds("healthy")
    receivers.thaw()
    for n in range(1, NUM_FROZEN):
        receivers.do("use", n)
        assert receivers.do("outcome", f"r{n}") == "DONE"
        assert receivers.do("holds", f"r{n}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "environment"),
    [
        ("staged", {}),
        ("tcp", {}),
        pytest.param("nixl", {}, marks=needs_nixl),
        pytest.param("nixl", {"UCX_TLS": "tcp"}, marks=needs_nixl),
        ("push", {}),
    ],
)
def test_frozen_senders_stall_no_healthy_one(stack, monkeypatch, valve, backend, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    num_frozen, options = 10, {"backend": backend, **BIG}
    senders, receiver = start_remote(stack, **options), start_remote(stack, slots=2 * NUM_FROZEN, **options)
    healthy, addresses = start_remote(stack, **options), senders.do("grow", num_frozen, options)
    for n, address in enumerate(addresses):
        senders.start(("use", n), ("send", f"warm{n}"), ("send", f"r{n}"))
        senders.result()
        receiver.start(("receive", f"warm{n}", address), ("outcome", f"warm{n}"))
        assert receiver.result() == "DONE"
    senders.freeze()
    for n, address in enumerate(addresses):
        receiver.do("receive", f"r{n}", address, {"slots": (2 * n + 8, 2 * n + 9)})
    for running, frozen in ((senders, receiver), (receiver, senders)) * 2:
        time.sleep(0.1)
        frozen.freeze()
        running.thaw()
    time.sleep(0.1)
    healthy.do("send", "healthy")
    receiver.do("receive", "healthy", healthy.address)
    assert receiver.do("outcome", "healthy") == "DONE"
    assert receiver.do("holds", "healthy")
    senders.thaw()
    for n in range(num_frozen):
        assert receiver.do("outcome", f"r{n}") == "DONE"
        assert receiver.do("holds", f"r{n}", (2 * n + 8, 2 * n + 9))


def test_a_backlog_of_unstaged_reads_does_not_time_out(pair, valve):
    queue, requests = Queue(*pair("unstaged", timeout_s=0.8, **POOL), valve), [f"r{n}" for n in range(12)]
    for request in requests:
        queue.add(request, SMALL)
    while len(queue.ended) < len(requests):
        time.sleep(0.1)
        queue.step()
    assert queue.ended == requests
