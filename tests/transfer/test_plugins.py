"""Backends, planners and describers of other packages, on the interface of the first release."""

import threading

import pytest

import kvferry as kf
from kvferry.planning import registry
from tests.transfer import plugins
from tests.transfer.rig import done, failed, move, pending, until

PULLING = ["pull", "own_rings", "pull_in_place", "unstaged"]
PUSHING = ["push", "push_from_pool"]
LARGE = {"dim": 1 << 13}  # a request is twice the ring


@pytest.fixture(autouse=True)
def valve(monkeypatch):
    monkeypatch.syspath_prepend(plugins.SITE)
    monkeypatch.setattr(plugins, "valve", plugins.Valve())
    return plugins.valve


@pytest.fixture
def planners(monkeypatch):
    monkeypatch.setattr(registry, "_planners", dict(registry._planners))


@pytest.mark.parametrize("checksums", [False, True])
@pytest.mark.parametrize("name", PULLING + PUSHING)
def test_each_shape_of_backend_moves_requests(pair, name, checksums):
    sender, receiver = pair(name, checksums=checksums, **LARGE)
    tables = {f"r{n}": ((2 * n, 2 * n + 1), (7 - 2 * n, 6 - 2 * n)) for n in range(3)}
    receives = [receiver.receive(request, sender, slots) for request, (_, slots) in tables.items()]
    done(*[sender.send(request, slots) for request, (slots, _) in tables.items()], *receives)
    assert all(receiver.holds(request, slots) for request, (_, slots) in tables.items())
    assert receiver.clean([0, 1])
    assert receives[0].stats.backend == name


@pytest.mark.parametrize("name", PULLING + PUSHING)
def test_each_shape_of_backend_reshards_and_streams(instance, rank, name):
    senders, receiver = instance(name), rank(name)
    got, sends = receiver.receive("r", senders[0]), [each.send("r", streaming=True) for each in senders]
    for step in ({"tokens": 4}, {"layers": 1}, {"layers": 2}):
        for send in sends:
            send.advance(**step)
    done(got, *sends)
    assert receiver.holds("r")
    assert receiver.clean_outside()


@pytest.mark.parametrize("side", ["sender", "receiver"])
@pytest.mark.parametrize("name", PULLING + PUSHING)
def test_a_cancel_at_any_time_leaves_the_link_in_step(pair, name, side):
    sender, receiver = pair(name, **LARGE)
    move(sender, receiver, "warm")
    for n in range(6):
        sent, got = sender.send(f"r{n}", (0, 4)), receiver.receive(f"r{n}", sender, (0, 4))
        got.wait(n / 2000)
        (sent if side == "sender" else got).cancel()
        assert got.wait(30) is not kf.Status.DONE or receiver.holds(f"r{n}", (0, 4))
        assert sent.wait(30) is not kf.Status.PENDING
        receiver.scribble((0, 4))
        move(sender, receiver, f"next{n}")
        assert receiver.clean_outside()


@pytest.mark.parametrize("name", PULLING)
def test_a_cancel_ends_at_once_and_nothing_is_written_later(pair, valve, name):
    sender, receiver = pair(name, **LARGE)
    valve.budget = 0
    sent, got = sender.send("r", (0, 4)), receiver.receive("r", sender, (0, 4))
    until(lambda: valve.reads)
    got.cancel()
    assert got.status is kf.Status.CANCELLED
    assert bool(valve.cancels) == (name in ("pull_in_place", "unstaged")), "a read into a ring is never cancelled"
    failed(sent, kf.PeerCancelledError)
    valve.budget = float("inf")
    move(sender, receiver)
    assert receiver.clean_outside()


@pytest.mark.parametrize("ending", ["cancel", "close", "the sender closes"])
def test_a_read_that_cannot_be_stopped_keeps_its_transfer_pending(pair, valve, ending):
    sender, receiver = pair("unstaged")
    valve.budget, valve.stoppable = 0, False
    sender.send("r")
    got = receiver.receive("r", sender)
    until(lambda: valve.reads)
    end = {"cancel": got.cancel, "close": receiver.ferry.close, "the sender closes": sender.ferry.close}[ending]
    (ender := threading.Thread(target=end)).start()
    until(lambda: valve.cancels)
    pending(got)
    assert ender.is_alive() or ending != "close"
    valve.budget = 1
    assert got.wait(30) is (kf.Status.FAILED if ending == "the sender closes" else kf.Status.CANCELLED)
    ender.join()


def test_chunks_that_nobody_wants_are_discarded(pair, valve, monkeypatch):
    sender, receiver = pair("pull_in_place", **LARGE)
    move(sender, receiver, "warm")
    for n in range(300):
        sender.send(f"r{n}", fill=False)
        got = receiver.receive(f"r{n}", sender)
        got.wait(n % 30 / 50_000)
        got.cancel()
        if valve.discards:
            break
    move(sender, receiver)
    assert valve.discards
    assert all(0 < nbytes <= 128 << 10 for nbytes in valve.discards)


def test_no_chunk_is_larger_than_a_slot_of_the_backends_own_rings(pair, valve):
    move(*pair("own_rings", **LARGE))
    assert max(copy.nbytes for copy in valve.reads) == 40 << 10


@pytest.mark.parametrize(
    ("name", "method"),
    [(name, method) for name in ("pull", "unstaged") for method in ("inlet", "outlet", "attach", "locate", "read")]
    + [("pull", "done"), ("unstaged", "done"), ("pull_in_place", "read"), ("push", "post"), ("push_from_pool", "post")],
)
def test_a_backend_that_raises_fails_that_request_and_the_next_works(pair, valve, name, method):
    sender, receiver = pair(name)
    valve.faults[method] = OSError("the cable is out")
    sent, got = sender.send("r"), receiver.receive("r", sender)
    failed(got, kf.KVFerryError, "the cable is out")
    failed(sent, kf.KVFerryError)
    move(sender, receiver)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("name", PULLING)
def test_an_inlet_is_closed_once(pair, valve, name, first):
    ranks = pair(name)
    move(*ranks)
    ranks[first].ferry.close()
    until(lambda: valve.closes)
    ranks[1 - first].ferry.close()
    assert len(valve.closes) == 1


def test_a_named_backend_is_made_on_the_callers_thread(rank, monkeypatch):
    threads = []
    monkeypatch.setattr(plugins.PullBackend, "__init__", lambda *_: threads.append(threading.current_thread()))
    rank("pull")
    assert threads == [threading.current_thread()]


def test_a_describer_decides_where_a_request_lies(rank, stack):
    class Mirrored(kf.DefaultCacheDescriber):
        describer_id = "tests.mirrored"

        def rows(self, page_table, blocks, excluded_views):
            return super().rows(page_table, {name: 7 - slots for name, slots in blocks.items()}, excluded_views)

    sender, receiver, plain = rank(), rank(), rank()
    for each in (sender, receiver):
        each.ferry = stack.enter_context(kf.Transceiver(each.table, model="m", describer=Mirrored()))
    sender.fill("r", (7, 6))
    done(sender.send("r", (0, 1), fill=False), receiver.receive("r", sender.ferry, (2, 3)))
    assert receiver.holds("r", (5, 4))
    assert receiver.clean_outside((5, 4))
    failed(plain.receive("other", sender.ferry), kf.PeerIncompatibleError, "describer_id")


@pytest.mark.parametrize("name", ["shm", "tcp"])
def test_a_planner_that_raises_fails_that_request_and_the_next_works(pair, planners, valve, name):
    @kf.register_planner
    class Flaky(kf.DefaultTransferPlanner):
        planner_id = "tests.flaky"

        def pair(self, *arguments):
            valve.check("pair")
            return super().pair(*arguments)

    sender, receiver = pair(name, planner="tests.flaky")
    valve.faults["pair"] = ZeroDivisionError("a slip")
    sent, got = sender.send("r"), receiver.receive("r", sender)
    failed(got, kf.KVFerryError, "a slip")
    failed(sent, kf.KVFerryError, "a slip")
    assert receiver.clean()
    assert move(sender, receiver).stats.planner == "tests.flaky"


@pytest.mark.parametrize("error", [ValueError, ZeroDivisionError])
@pytest.mark.parametrize("method", ["check_peer", "targets"])
def test_a_planner_that_raises_at_a_peer_says_why(pair, planners, method, error):
    def refuse(*_):
        raise error("not this one")

    @kf.register_planner
    class Picky(kf.DefaultTransferPlanner):
        planner_id = "tests.picky"

    setattr(Picky, method, refuse)
    sender, receiver = pair(planner="tests.picky")
    failed(receiver.receive("r", sender), kf.KVFerryError, "not this one")


def test_a_planner_that_returns_no_plan_fails_its_request(pair, planners):
    @kf.register_planner
    class Forgetful(kf.DefaultTransferPlanner):
        planner_id = "tests.forgetful"

        def pair(self, *arguments):
            return None

    sender, receiver = pair(planner="tests.forgetful")
    sender.send("r")
    failed(receiver.receive("r", sender), kf.KVFerryError)
