"""A signal handler may interrupt any call, and then close or raise."""

import asyncio
import gc
import itertools
import logging
import os
import random
import signal
import threading
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import pytest

import kvferry as kf
from tests.transfer import plugins
from tests.transfer.rig import Event, Rank, done, failed, no_more, until
from tests.transfer.signals import KINDS, Timer, on_signal, points

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

AUX = {"first": np.int64(7), "logits": np.arange(3)}


class Link:
    """Two ranks that have met."""

    def __init__(self, stack, backend):
        self.sender, self.receiver = Rank(backend), Rank(backend)
        for rank in (self.sender, self.receiver):
            stack.enter_context(rank.ferry)
        self.ids = map(str, itertools.count())
        self.check()

    def post(self, **options):
        request = next(self.ids)
        return self.sender.send(request, **options), self.receiver.receive(request, self.sender)

    def check(self, *ended):
        """Nothing is in flight, `poll` lists just `ended`, and a new request gets its own bytes."""
        until(lambda: self.sender.idle() and self.receiver.idle())
        listed = self.sender.ferry.poll() + self.receiver.ferry.poll()
        assert sorted(listed, key=id) == sorted(ended, key=id)
        sent, got = self.post()
        done(sent, got)
        assert self.receiver.holds(got.id)
        assert self.receiver.clean_outside()
        assert (self.sender.ferry.poll(), self.receiver.ferry.poll()) == ([sent], [got])


@pytest.fixture
def link(request):
    with ExitStack() as stack:
        yield Link(stack, getattr(request, "param", "tcp"))


@pytest.fixture(autouse=True)
def no_leak():
    gc.collect()
    before = held()
    yield
    until(lambda: held()["threads"] <= before["threads"])


def cases(step=1):
    """Each point with each kind of exception, as a function that makes an interrupted call."""
    for kind in KINDS:
        for point in points(step):
            yield partial(point.interrupt, kind=kind)


@pytest.mark.parametrize("fenced", [False, True])
def test_an_interrupted_send_happens_whole_or_not_at_all(link, fenced):
    for interrupt in cases():
        request, event = next(link.ids), Event() if fenced else None
        options = {"blocks": {"full": np.array([3, 1])}, "tokens": np.int64(8), "aux": AUX, "stream": event}
        sent = interrupt(partial(link.sender.ferry.send, request, **options))
        if sent:
            sent.cancel()
        link.check(*filter(None, [sent]))


@pytest.mark.parametrize("link", ["shm", "tcp"], indirect=True)
def test_an_interrupted_receive_happens_whole_or_not_at_all(link):
    for interrupt in cases():
        sent = link.sender.send(next(link.ids))
        options = {"source": link.sender.address, "blocks": {"full": (2, 5)}, "tokens": 8}
        got = interrupt(partial(link.receiver.ferry.receive, sent.id, **options))
        if got:
            done(got)
        assert link.receiver.idle()
        sent.cancel()
        link.check(*filter(None, [sent, got]))


def test_an_interrupt_leaves_logging_to_other_threads(link):
    log = logging.getLogger("kvferry")
    for point in points():
        log.setLevel(log.level)  # which empties the logger's cache
        point.interrupt(partial(link.sender.send, next(link.ids), fill=False), KeyboardInterrupt)
        (other := threading.Thread(target=logging.getLogger, args=["kvferry"], daemon=True)).start()
        other.join(5)
        assert not other.is_alive(), point.where


def test_an_interrupted_advance_can_be_continued(link):
    for interrupt in cases():
        sent, got = link.post(streaming=True)
        step = partial(sent.advance, tokens=4, layers=[0, 1], blocks={"full": [3, 1]}, aux=AUX)
        interrupt(step)
        sent.advance(tokens=8, aux={"last": 1})
        done(sent, got)
        assert link.receiver.holds(got.id)
        assert got.aux.keys() == sent.aux.keys()
        link.check(sent, got)


def test_the_advance_that_completes_a_send(link):
    for interrupt in cases():
        sent, got = link.post(streaming=True)
        step = partial(sent.advance, tokens=8, aux={"last": 1})
        interrupt(step)
        got.wait(0.002)
        step()
        done(sent, got)
        assert link.receiver.holds(got.id)
        assert got.aux == sent.aux == {"last": 1}
        link.check(sent, got)


@pytest.mark.parametrize("side", [0, 1])
def test_an_interrupted_cancel_can_be_repeated(link, side):
    for interrupt in cases():
        transfers = link.post(streaming=True)
        interrupt(transfers[side].cancel)
        transfers[side].cancel()
        assert transfers[side].status is kf.Status.CANCELLED
        failed(transfers[1 - side], kf.PeerCancelledError)
        link.check(*transfers)


def test_wait_and_what_is_read_afterwards(link):
    for interrupt in cases():
        sent, got = link.post(aux={"a": 1})
        interrupt(lambda got=got: (got.wait(30), got.aux, got.stats, got.error))
        done(sent, got)
        assert link.receiver.holds(got.id)
        assert got.aux == {"a": 1}
        assert got.stats.nbytes == sent.stats.nbytes > 0
        link.check(sent, got)


def test_an_interrupted_poll_loses_no_transfer(link):
    for interrupt in cases():
        transfers = [*link.post(), *link.post()]
        done(*transfers)
        listed = interrupt(link.receiver.ferry.poll) or []
        link.check(*(transfer for transfer in transfers if transfer not in listed))


@pytest.mark.parametrize("method", ["hold", "decline"])
def test_an_interrupted_hold_or_decline_can_be_followed_by_a_decline(link, method):
    for interrupt in cases():
        sent = link.sender.send(next(link.ids))
        interrupt(partial(getattr(link.receiver.ferry, method), sent.id, link.sender.address))
        link.receiver.ferry.decline(sent.id, link.sender.address)
        failed(sent, kf.PeerCancelledError)
        link.check(sent)


@pytest.mark.parametrize("method", ["dump", "metrics"])
def test_an_interrupted_dump_or_metrics_harms_no_transfer(link, method):
    sent, got = link.post(streaming=True)
    for interrupt in cases(step=5 if method == "metrics" else 1):
        interrupt(getattr(link.receiver.ferry, method))
    sent.advance(tokens=8)
    done(sent, got)
    link.check(sent, got)


def test_an_interrupted_drain_can_be_repeated(link):
    sent, got = link.post(streaming=True)
    for interrupt in cases():
        assert not interrupt(partial(link.sender.ferry.drain, 0))
    for point in itertools.islice(points(), 20):
        assert not point.run(partial(link.sender.ferry.drain, 0.001), partial(link.sender.ferry.drain, 0))
    sent.advance(tokens=8)
    assert link.sender.ferry.drain(30)
    done(sent, got)
    assert link.receiver.holds(got.id)


def test_an_interrupted_await_can_be_repeated(link):
    async def attempt(interrupt):
        sent, got = link.post(streaming=True)
        interrupt(partial(next, got.__await__()))
        asyncio.get_running_loop().call_soon(partial(sent.advance, tokens=8))
        assert await asyncio.wait_for(got, 30) is kf.Status.DONE
        done(sent)
        link.check(sent, got)

    async def attempts():
        for interrupt in cases():
            await attempt(interrupt)

    asyncio.run(attempts())


def held():
    """Threads and descriptors."""
    return {"threads": len(os.listdir("/proc/self/task")), "fds": len(os.listdir("/proc/self/fd"))}


def test_an_interrupted_close_leaks_nothing():
    with (sender := Rank("tcp")).ferry:
        table, config = plain_table(), kf.TransceiverConfig(backend="tcp")
        before = held()
        for point, kind in zip(points(), itertools.cycle(KINDS)):
            ferry = kf.Transceiver(table, model="m", config=config)
            got = ferry.receive(str(point.number), source=sender.address, blocks={"full": [0]}, tokens=4)
            point.interrupt(ferry.close, kind)
            ferry.close()
            assert got.status is kf.Status.CANCELLED
            until(lambda: no_more(held(), before))
            if point.number > 30:  # it only sleeps from here on
                break


def plain_table():
    with (rank := Rank("staged")).ferry:
        return rank.table


@pytest.mark.parametrize(
    "kinds",
    [[TimeoutError], *(pytest.param([kind], marks=pytest.mark.slow) for kind in KINDS if kind is not TimeoutError)],
)
def test_an_interrupted_constructor_leaks_nothing(kinds):
    make = partial(kf.Transceiver, plain_table(), model="m", facts=AUX, config=kf.TransceiverConfig(backend="tcp"))
    make().close()
    before, threads = held(), threading.enumerate()
    for point in points():
        if ferry := point.interrupt(make, kinds[0]):
            ferry.close()
        until(lambda: no_more(held(), before) and threading.enumerate() == threads)


@pytest.mark.parametrize("method", ["send", "receive", "advance", "cancel", "wait", "poll", "close"])
def test_a_handler_may_close_in_the_middle_of_a_call(method):
    table = plain_table()
    with (peer := Rank()).ferry:
        for point in itertools.islice(points(), 30):
            ferry = kf.Transceiver(table, model="m")
            request = {"blocks": {"full": [0]}, "tokens": 4}
            transfers = [sent := ferry.send("r", streaming=True, **request)]
            calls = {
                "send": lambda: transfers.append(ferry.send("s", **request)),  # noqa: B023
                "receive": lambda: transfers.append(ferry.receive("s", source=peer.address, **request)),  # noqa: B023
                "advance": partial(sent.advance, tokens=4),
                "cancel": sent.cancel,
                "wait": partial(sent.wait, 0.001),
                "poll": ferry.poll,
                "close": ferry.close,
            }
            with ferry, suppress(kf.UsageError):
                point.run(calls[method], ferry.close)
            assert {transfer.status for transfer in transfers} == {kf.Status.CANCELLED}


def test_close_from_a_handler_while_a_python_backend_cancels(monkeypatch):
    monkeypatch.syspath_prepend(plugins.SITE)
    with (sender := Rank("unstaged")).ferry:
        for point in itertools.islice(points(), 20):
            monkeypatch.setattr(plugins, "valve", valve := plugins.Valve())
            valve.budget = 0
            with (receiver := Rank("unstaged")).ferry:
                sender.send(str(point.number))
                got = receiver.receive(str(point.number), sender)
                until(lambda valve=valve: valve.reads)
                point.run(got.cancel, receiver.ferry.close)
            assert got.status is kf.Status.CANCELLED


def test_a_signal_ends_a_long_wait():
    def throw():
        raise TimeoutError

    with kf.Transceiver(kf.PageTable([]), model="m") as ferry:
        sent = ferry.send("r", blocks={}, tokens=1)
        ring = partial(threading.Timer, 0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
        with on_signal(throw), pytest.raises(TimeoutError):
            ring().start()
            sent.wait()
        with on_signal(ferry.close):
            ring().start()
            assert sent.wait() is kf.Status.CANCELLED


@pytest.mark.timeout(120, method="thread")  # the other method needs the alarm
@pytest.mark.parametrize("link", ["shm", "staged", "tcp"], indirect=True)
def test_a_timer_that_fires_at_random(link):
    timer, num_interrupts = Timer(random.Random(0)), 0

    def request(transfers):
        transfers.append(link.sender.send(name := next(link.ids), streaming=True))
        transfers.append(link.receiver.receive(name, link.sender))
        transfers[0].advance(tokens=8, aux=AUX)
        transfers[1].wait(30)

    before = signal.signal(signal.SIGALRM, timer)
    try:
        for n in range(400):
            transfers = []
            num_interrupts += timer.interrupts(partial(request, transfers), 0.0001 * 2 ** (n % 5))
            for transfer in transfers:
                transfer.cancel()
            link.check(*transfers)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert num_interrupts
