"""Out of threads, descriptors or memory, a request ends or its call raises a KVFerryError. The next one works."""

import os
import threading
from functools import partial

import pytest

import kvferry as kf
from tests.backends.support import needs_nixl, needs_ucx
from tests.transfer import plugins
from tests.transfer.remote import start_remote
from tests.transfer.rig import done, move, no_more, resources, until

SETTINGS = {"dim": 1 << 13, "heartbeat_s": 1}  # a rank that cannot accept a connection looks frozen
PROMPT_S = 10  # far below `timeout_s`
SPARES = {"threads": [0, 1], "descriptors": [0, 1, 2, 3], "memory": [0, 4, 140, 170, 400]}

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can take a user whose threads it may limit")
RESOURCES = [pytest.param("threads", marks=needs_root), "descriptors", "memory"]


@pytest.fixture(autouse=True)
def one_arena(monkeypatch):
    """In a child. Each further arena of malloc reserves 64 MiB, which a limit on address space cannot take back."""
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")


def request(near, far, far_sends, name, **options):
    """Whether it was DONE. Either way it has ended on both sides."""
    refused = far.do("attempt", "send", name, {"fill": False} | options) if far_sends else None
    ours = near.receive(name, far.address, **options) if far_sends else near.send(name, **options)
    refused = refused or (None if far_sends else far.do("attempt", "receive", name, near.address, options))
    if not refused and not far_sends:
        far.start(("outcome", name))
        assert far.pipe.poll(PROMPT_S), "the receive does not end"
        refused = far.result() != "DONE"
    if refused:
        ours.cancel()
    assert ours.wait(PROMPT_S) is not kf.Status.PENDING, near.waiting_for(name)
    if far_sends and not refused:
        far.do("cancel", name)
    return ours.status is kf.Status.DONE


def run_short(rank, far, backend, what, far_sends):
    for warm in (False, True):
        for spare in SPARES[what]:
            near, name = rank(backend, **SETTINGS), f"{warm} {spare}"
            assert not warm or request(near, far, far_sends, f"{name} first")
            for each, short in ((name, True), (f"{name} next", False)):
                if far_sends:
                    far.do("fill", each)
                if short:
                    far.do("exhaust", what, spare)
                ended_well = request(near, far, far_sends, each)
                far.do("relieve")
                assert ended_well or short, each
                assert not ended_well or (near.holds(each) if far_sends else far.do("holds", each))
            near.ferry.close()
    until(partial(far.do, "idle"))


@pytest.mark.parametrize("side", ["sender", "receiver"])
@pytest.mark.parametrize("what", RESOURCES)
@pytest.mark.parametrize(
    "backend",
    [
        "tcp",
        pytest.param("staged", marks=pytest.mark.slow),
        pytest.param("push", marks=pytest.mark.slow),
        pytest.param("nixl", marks=[pytest.mark.slow, needs_nixl]),
    ],
)
def test_a_request_ends_and_the_next_works(rank, stack, monkeypatch, backend, what, side):
    monkeypatch.syspath_prepend(plugins.SITE)
    run_short(rank, start_remote(stack, backend=backend, **SETTINGS), backend, what, side == "sender")


@pytest.mark.slow
@needs_ucx
@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_ucx_works_again_after_descriptors_have_run_out(rank, stack, side):
    run_short(rank, start_remote(stack, backend="ucx", **SETTINGS), "ucx", "descriptors", side == "sender")


@pytest.mark.parametrize("what", RESOURCES)
def test_the_constructor_raises_and_keeps_nothing(stack, what):
    far = start_remote(stack, backend="tcp")
    far.do("construct", "tcp")
    before, errors = resources(far.pid), set()
    for spare in (0, 1, 2, 3, 4, 5, 6, 8, 20, 140, 170, 300):
        far.do("exhaust", what, spare)
        errors.add(far.do("attempt", "construct", "tcp"))
        far.do("relieve")
        until(lambda: no_more(resources(far.pid), before))
    assert errors - {None} == {"BusyError"}
    far.do("construct", "tcp")


@pytest.mark.slow
@pytest.mark.parametrize("side", ["sender", "receiver"])
@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_a_request_whose_tables_exceed_the_memory_fails_alone(rank, stack, backend, side):
    """The more memory is left, the further it gets: through its call, the core, and then the link."""
    options, slots = {"backend": backend, "dim": 1, "slots": 200_000}, {"slots": range(200_000)}
    near, far, far_sends = rank(**options), start_remote(stack, **options), side == "sender"
    outcomes = set()
    for spare in (0, 30, 60, 90, 120, 160, 200, 260, 4000):
        assert request(near, far, far_sends, f"warm {spare}")
        far.do("exhaust", "memory", spare)
        outcomes.add(request(near, far, far_sends, str(spare), **slots))
        far.do("relieve")
    assert outcomes == {False, True}
    assert request(near, far, far_sends, "last")


@pytest.mark.parametrize("backend", ["shm", "staged", "tcp"])
def test_each_thread_of_first_contact_may_fail_to_start(pair, monkeypatch, backend):
    start = threading.Thread.start
    for num_allowed in range(10):
        sender, receiver = pair(backend)
        allowed = list(range(num_allowed))

        def start_or_fail(thread, allowed=allowed):
            if not allowed:
                raise RuntimeError("can't start new thread")
            allowed.pop()
            start(thread)

        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", start_or_fail)
            sent, got = sender.send("r"), receiver.receive("r", sender)
            assert got.wait(PROMPT_S) is not kf.Status.PENDING
        sent.cancel()
        move(sender, receiver)
    done(got)
