"""Whether a transfer needs the GIL: beside main threads that run Python, and beside one that never lets go of it."""

import ctypes
import os
import time
from collections.abc import Iterator
from statistics import median

from kvferry import Status
from kvferry.tools.bench.cases import SAME
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.pair import MIB, ProcessPair, finish, post, prepare_post
from kvferry.tools.synthetic.rank_host import RankHost, spin
from kvferry.tools.synthetic.remote import remote

_SIZE_MB = 256
_HEAD_START_S = 0.002  # for the sender to get into its loop
_STATUS_INTERVAL_S = 0.00001


def busy(pair: ProcessPair) -> Iterator[Figure]:
    size_mb, repeats = pair.settings.size_mb or _SIZE_MB, pair.settings.repeats or 9
    pair.open(SAME, SAME.request(size_mb * MIB))
    pair.warm_up()
    rounds = [(_time_transfer(pair, spinning=False), _time_transfer(pair, spinning=True)) for _ in range(repeats)]
    pair.verify()
    idle_s, busy_s = map(median, zip(*rounds, strict=True))
    has_spare_cores = len(os.sched_getaffinity(0)) > 4
    limit = 1.25 if size_mb >= _SIZE_MB and has_spare_cores else None
    detail = {"busy_ms": busy_s * 1e3, "idle_ms": idle_s * 1e3, "mib": size_mb}
    yield Figure("Python loops, over idle", busy_s / idle_s, "x", at_most=limit, detail=detail)

    hold_s = max(0.25, 5 * idle_s)
    for holder in (pair.receiver, pair.sender):
        pair.receiver.call(RankHost.clear)
        holds = [pair.call_during(next(pair.ids), holder, _post_and_hold, hold_s) for _ in range(min(repeats, 3))]
        pair.verify()
        ended = [done < held_until for held_until, done in holds]
        share = 100 * ended.count(True) / len(ended)
        detail = {"hold_ms": hold_s * 1e3, "samples": len(ended)}
        yield Figure(f"ended while the {holder.name} held the GIL", share, "%", at_least=100, detail=detail)


def _time_transfer(pair: ProcessPair, spinning: bool) -> float:
    """Both kinds of round take this path, so that they differ only in how the main threads wait."""
    id = pair.post_send()
    sent = pair.sender.start(_wait, id, spinning)
    seconds = pair.receiver.call(_time_receive, id, spinning)
    sent()
    return seconds


@remote
def _wait(host: RankHost, id: str, spinning: bool) -> float:
    transfer = host.transfers[id][0]
    if not spinning:
        transfer.wait()
    while transfer.status is Status.PENDING:
        spin(_STATUS_INTERVAL_S)
    ended = time.perf_counter()
    finish(host, [id])
    return ended


@remote
def _time_receive(host: RankHost, id: str, spinning: bool) -> float:
    receive = prepare_post(host)
    spin(_HEAD_START_S)
    began = time.perf_counter()
    host.transfers[id] = {0: receive(id)}
    return _wait(host, id, spinning) - began


@remote
def _post_and_hold(host: RankHost, id: str, hold_s: float) -> float:
    """Returns a moment, by `time.monotonic`, until which no other thread of this process ran Python."""
    sleep_with_gil = ctypes.PyDLL(None).usleep
    post(host, id)
    began = time.monotonic()
    if sleep_with_gil(round(hold_s * 1e6)):
        raise InterruptedError("a signal cut the hold of the GIL short")
    finish(host, [id])
    return began + hold_s  # a clock read after the hold would come after the threads that were waiting for the GIL
