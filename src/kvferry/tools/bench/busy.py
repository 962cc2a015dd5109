"""Whether a transfer needs the GIL: beside main threads that run Python, and beside one that never lets go of it."""

import ctypes
import os
import time
from collections.abc import Iterator
from statistics import median

from kvferry import Status, Transfer
from kvferry.tools.bench.cases import CASES
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.rig import MIB, Rig
from kvferry.tools.synthetic.pool import Request
from kvferry.tools.synthetic.rank_host import RankHost, outcome_of, require_done, spin
from kvferry.tools.synthetic.remote import remote

_SIZE_MB = 256
_FEW_CORES = 4
_HEAD_START_S = 0.002  # for the sender to get into its loop
_BETWEEN_LOOKS_S = 0.00001
_HOLDS, _HOLD_OVER_IDLE, _MIN_HOLD_S = 3, 5, 0.25


def busy(rig: Rig) -> Iterator[Figure]:
    case, size_mb, repeats = CASES["same"], rig.settings.size_mb or _SIZE_MB, rig.settings.repeats or 9
    request = case.request(size_mb * MIB)
    rig.open(case, request)
    rig.warm_up(request)
    idles, loops = [], []
    for _ in range(repeats):
        idles.append(_timed(rig, request, looping=False))
        loops.append(_timed(rig, request, looping=True))
    rig.verify(request)
    idle, looping = median(idles), median(loops)
    target = 1.25 if size_mb >= _SIZE_MB and len(os.sched_getaffinity(0)) > _FEW_CORES else None
    detail: dict[str, float | str] = {"busy_ms": looping * 1e3, "idle_ms": idle * 1e3, "mib": size_mb}
    yield Figure("Python loops, over idle", looping / idle, "x", at_most=target, detail=detail)

    hold_s = max(_MIN_HOLD_S, _HOLD_OVER_IDLE * idle)
    for side, hold in (("receiver", _receiver_holds), ("sender", _sender_holds)):
        rig.receiver.call(RankHost.clear)
        ended = [hold(rig, request, hold_s) for _ in range(min(repeats, _HOLDS))]
        rig.verify(request)
        share = 100 * sum(ended) / len(ended)
        detail = {"hold_ms": hold_s * 1e3, "samples": len(ended)}
        yield Figure(f"ended while the {side} held the GIL", share, "%", at_least=100, detail=detail)


def _timed(rig: Rig, request: Request, looping: bool) -> float:
    """The two kinds of round differ only in how the main threads wait, since a pause before the call has a cost."""
    id = rig.new_id()
    rig.sender.call(RankHost.send, id, request)
    sent = rig.sender.start(_until_sent, id, looping)
    seconds = rig.receiver.call(_until_received, id, request, rig.source, looping)
    sent()
    return seconds


def _receiver_holds(rig: Rig, request: Request, hold_s: float) -> bool:
    """Whether the sender saw DONE during the hold. The side that holds the GIL cannot look."""
    id = rig.new_id()
    rig.sender.call(RankHost.send, id, request)
    sent = rig.sender.start(RankHost.finish, id)
    held_until = rig.receiver.call(_post_and_hold, id, request, rig.source, hold_s)
    ended, outcomes = sent()
    require_done(outcomes)
    return ended < held_until


def _sender_holds(rig: Rig, request: Request, hold_s: float) -> bool:
    """Whether the receiver saw DONE during the hold."""
    id = rig.new_id()
    rig.receiver.call(RankHost.receive, id, rig.source, request)
    received = rig.receiver.start(RankHost.finish, id)
    held_until = rig.sender.call(_post_and_hold, id, request, None, hold_s)
    ended, outcomes = received()
    require_done(outcomes)
    return ended < held_until


@remote
def _until_sent(station: RankHost, id: str, looping: bool) -> None:
    transfer = station.transfers.pop(id)[0]
    _wait(transfer, looping)
    _collect(station, transfer)


@remote
def _until_received(station: RankHost, id: str, request: Request, source: str, looping: bool) -> float:
    ferry, blocks = station.only.ferry, station.only.pool.blocks(request)
    spin(_HEAD_START_S)
    began = time.perf_counter()
    transfer = ferry.receive(id, source=source, blocks=blocks, tokens=request.tokens)
    _wait(transfer, looping)
    seconds = time.perf_counter() - began
    _collect(station, transfer)
    return seconds


@remote
def _post_and_hold(station: RankHost, id: str, request: Request, source: str | None, hold_s: float) -> float:
    """Gives a moment, by `time.monotonic`, until which no other thread of this process ran Python."""
    ferry, blocks = station.only.ferry, station.only.pool.blocks(request)
    sleep_with_gil = ctypes.PyDLL(None).usleep
    if source is None:
        transfer = ferry.send(id, blocks=blocks, tokens=request.tokens)
    else:
        transfer = ferry.receive(id, source=source, blocks=blocks, tokens=request.tokens)
    began = time.monotonic()
    if sleep_with_gil(round(hold_s * 1e6)):
        raise InterruptedError("a signal cut the hold of the GIL short")
    transfer.wait()
    _collect(station, transfer)
    return began + hold_s  # a clock read after the hold would come after the threads that were waiting for the GIL


def _wait(transfer: Transfer, looping: bool) -> None:
    if not looping:
        transfer.wait()
    while transfer.status is Status.PENDING:
        spin(_BETWEEN_LOOKS_S)


def _collect(station: RankHost, transfer: Transfer) -> None:
    station.only.ferry.poll()
    require_done([outcome_of(0, transfer)])
