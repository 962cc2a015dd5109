"""A delay that is planted shows in the right part of a transfer's time, and a slow transfer says so in the log."""

import re
import time

import pytest
from msgspec import structs

import kvferry as kf
from kvferry.planning import registry
from kvferry.transfer import reporting
from kvferry.transfer.transfer import Stats
from tests.transfer import frames, plugins
from tests.transfer.rig import BLOCK, Event, done, failed, move, until
from tests.transfer.test_observability import value, warnings

DELAY_S = 0.04


def spent_in(phase, *transfers):
    """The phases add up, so a delay that is here is nowhere else."""
    for stats in (transfer.stats for transfer in transfers):
        assert stats.phases[phase] >= DELAY_S, stats
        assert min(stats.phases.values()) >= 0, stats
        assert sum(stats.phases.values()) == pytest.approx(stats.total_s, abs=1e-6)


@pytest.fixture
def met(pair):
    def make(*arguments, **options):
        ranks = pair(*arguments, **options)
        move(*ranks, "first")
        return ranks

    return make


@pytest.fixture
def valve(monkeypatch):
    monkeypatch.syspath_prepend(plugins.SITE)
    monkeypatch.setattr(plugins, "valve", plugins.Valve())
    return plugins.valve


def test_stats_take_their_released_fields_by_position():
    stats = Stats("shm", "t", "p", 1, 2, {0: 1}, 0.1, 0.2, 0.3, 0.6)
    assert (stats.total_s, list(stats.phases)) == (0.6, ["peer", "stream", "staging", "plan", "copy"])


def test_waiting_for_the_peer(met):
    sender, receiver = met()
    out, inc = sender.send("a"), receiver.receive("b", sender)
    time.sleep(DELAY_S)
    done(receiver.receive("a", sender, (6, 7)), sender.send("b", fill=False), out, inc)
    spent_in("peer", out, inc)
    assert value(sender, "kvferry_phase_seconds_total", kind="send", phase="peer") >= DELAY_S
    assert value(receiver, "kvferry_phase_seconds_total", kind="receive", phase="stream") == 0


@pytest.mark.parametrize("side", [0, 1])
def test_waiting_for_a_stream_is_the_other_sides_wait_for_its_peer(met, side):
    sender, receiver = met()
    event = Event()
    streams = (event, None) if side == 0 else (None, event)
    transfers = sender.send("r", stream=streams[0]), receiver.receive("r", sender, stream=streams[1])
    time.sleep(DELAY_S)
    event.finished = True
    done(*transfers)
    spent_in("stream", transfers[side])
    spent_in("peer", transfers[1 - side])


def test_waiting_for_an_advance_makes_neither_side_slow(met, log):
    sender, receiver = met(slow_s=0.4)
    out, inc = sender.send("r", streaming=True), receiver.receive("r", sender)
    out.advance(tokens=BLOCK)
    until(lambda: not receiver.clean())
    time.sleep(0.4)
    out.advance(tokens=2 * BLOCK)
    done(out, inc)
    spent_in("stream", out, inc)
    until(lambda: "send 'r' done" in log.text and "receive 'r' done" in log.text)
    for kind, stats in (("send", out.stats), ("receive", inc.stats)):
        assert stats.total_s > 0.4
        assert (f"{kind} 'r' done, but slow" in log.text) == (stats.total_s - stats.phases["stream"] > 0.4)


def test_waiting_for_staging_and_copying(met, valve):
    """The first request's chunks are held up on their way, and take all of the ring from the second."""
    sender, receiver = met("pull", dim=1 << 13)
    valve.budget, valve.reads = 0, []
    first = sender.send("a"), receiver.receive("a", sender)
    until(lambda: valve.reads)
    second = sender.send("b", (4, 5)), receiver.receive("b", sender, (6, 7))
    until(lambda: receiver.waiting_for("b") == "its copies")
    time.sleep(DELAY_S)
    valve.budget = float("inf")
    done(*first, *second)
    spent_in("copy", *first)
    spent_in("staging", *second)
    assert second[1].stats.copy_s >= DELAY_S


def test_copying_straight_into_the_pool(met, valve):
    sender, receiver = met("unstaged")
    valve.budget, valve.reads = 0, []
    transfers = sender.send("r"), receiver.receive("r", sender)
    until(lambda: valve.reads)
    time.sleep(DELAY_S)
    valve.budget = 1
    done(*transfers)
    spent_in("copy", *transfers)


@pytest.mark.slow
def test_waiting_in_the_queue_of_the_copy_threads(met):
    sender, receiver = met(dim=1 << 16, copy_threads=1)  # 16 MiB a request
    sends = [sender.send(str(n), fill=False) for n in range(40)]
    receives = [receiver.receive(send.id, sender) for send in sends]
    done(*sends, *receives)
    copy_s = sum(each.stats.phases["copy"] for each in receives)
    assert sum(each.stats.phases["staging"] for each in receives) > 2 * copy_s > 0


def test_planning(pair, monkeypatch):
    monkeypatch.setattr(registry, "_planners", dict(registry._planners))

    @kf.register_planner
    class Slow(kf.DefaultTransferPlanner):
        planner_id = "tests.slow"

        def pair(self, *arguments, **options):
            time.sleep(DELAY_S)
            return super().pair(*arguments, **options)

    sender, receiver = pair(planner="tests.slow")
    transfers = sender.send("r"), receiver.receive("r", sender)
    done(*transfers)
    spent_in("plan", *transfers)


def test_a_failed_receive_has_its_split_too(tap, met):
    sender, receiver = met("tcp")
    tap.dam("Gather")
    out, inc = sender.send("r"), receiver.receive("r", sender)
    tap.caught()
    time.sleep(DELAY_S)
    out.cancel()
    failed(inc, kf.PeerCancelledError)
    spent_in("staging", inc)
    spent_in("peer", out)


@pytest.mark.parametrize("seconds", [float("nan"), float("inf"), -1.0])
def test_a_receivers_false_times_spoil_no_figure(tap, pair, seconds):
    def rewrite(message):
        if not isinstance(message, frames.Commit):
            return [message]
        report = structs.replace(message.report, plan_s=seconds, copy_s=seconds, staging_s=seconds)
        return [structs.replace(message, report=report)]

    tap.rewrite = rewrite
    sender, receiver = pair()
    out = sender.send("r")
    time.sleep(DELAY_S)
    done(receiver.receive("r", sender), out)
    spent_in("peer", out)
    assert 0 <= value(sender, "kvferry_peer_copy_seconds_total") <= out.stats.total_s


def test_a_slow_transfer_logs_its_split_once(rank, caplog):
    sender, receiver = rank(name="p0", slow_s=DELAY_S / 2), rank(name="d0", slow_s=60)
    out = sender.send("r", request_id="chat-1")
    time.sleep(DELAY_S)
    done(receiver.receive("r", sender), out)
    assert (value(sender, "kvferry_slow_transfers_total"), value(receiver, "kvferry_slow_transfers_total")) == (1, 0)
    sender.ferry.close()
    [line] = warnings(caplog)
    facts = "request_id 'chat-1', on p0, to d0, 8 tokens, 2048 bytes by shm"
    times = r"(\S+) s: peer (\S+), stream \S+, staging \S+, plan \S+, copy \S+"
    total_s, peer_s = re.fullmatch(rf"send 'r' done, but slow \({facts}; {times}\)", line).groups()
    assert float(total_s) >= float(peer_s) >= DELAY_S


def test_slow_transfers_do_not_flood_the_log(rank, caplog):
    sender = rank(slow_s=1e-9)
    for n in range(25):
        sender.send(str(n)).cancel()
    sender.ferry.close()
    *lines, summary = warnings(caplog)
    assert [line.split(":")[0] for line in lines] == [f"send '{n}' cancelled, but slow" for n in range(10)]
    assert summary == "15 more transfers took longer than slow_s (1e-09 s)"


def test_the_next_window_logs_slow_transfers_again(rank, caplog, monkeypatch):
    monkeypatch.setattr(reporting, "_SLOW_LINES", 1)
    monkeypatch.setattr(reporting, "_SLOW_WINDOW_S", 0.01)
    sender, numbers = rank(slow_s=1e-9), iter(range(1 << 20))
    until(lambda: sender.send(str(next(numbers))).cancel() or caplog.text.count("but slow") > 1)
    assert caplog.text.count("but slow") > 1
