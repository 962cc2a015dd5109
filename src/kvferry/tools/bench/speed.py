"""Bandwidth, latency, and the time that a caller spends inside calls."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median

import numpy as np

from kvferry import Status
from kvferry.tools.bench.cases import CASES
from kvferry.tools.bench.ceilings import ceiling
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.rig import LULL_S, MIB, Rig, finish_all
from kvferry.tools.synthetic.pool import Request
from kvferry.tools.synthetic.rank_host import POLL_S, RankHost, outcome_of, require_done
from kvferry.tools.synthetic.remote import remote

# (on a GPU, backend) -> the percentage of the ceiling to reach, and the same at 256-byte fragments
_SHARES = {(True, "cuda_ipc"): (80, 80), (False, "shm"): (80, 45), (False, "tcp"): (70, 40)}
_BACK_TO_BACK_SHARE = 85
_LATENCY_MB = 16
_CALL_TOKENS = 8192


def bandwidth(rig: Rig, name: str) -> Iterator[Figure]:
    settings, case = rig.settings, CASES[name]
    request = case.request(settings.nbytes)
    rig.open(case, request)
    (outcome,) = rig.transfer(request)[1]
    kind, run_ceiling = ceiling(rig, outcome.backend or "", outcome.nbytes)
    run_ceiling()
    rig.warm_up(request)
    rounds = [
        (run_ceiling(), rig.after_lull(request) if settings.on_gpu else rig.transfer(request)[0])
        for _ in range(settings.repeats or 15)
    ]
    rig.verify(request)
    plain, ours = (median(column) for column in zip(*rounds, strict=True))
    shares = _SHARES.get((settings.on_gpu, settings.config.backend))
    comparable = settings.nbytes == settings.target_mb * MIB and not settings.connect
    detail: dict[str, float | str] = {
        "gb_s": outcome.nbytes / ours / 1e9,
        "ceiling_gb_s": outcome.nbytes / plain / 1e9,
        "ceiling": kind,
        "ms": ours * 1e3,
        "mib": outcome.nbytes / MIB,
        "fragment_bytes": outcome.nbytes / max(1, outcome.fragments),
        "via": "/".join(dict.fromkeys(filter(None, (outcome.backend, outcome.transport)))),
    }
    target = shares[case.tiny_fragments] if shares and comparable else None
    yield Figure(f"{name}, share of the ceiling", 100 * plain / ours, "%", at_least=target, detail=detail)
    if settings.on_gpu:  # a host copy is too long for a cold start to show
        rig.warm_up(request)
        ours = median(rig.back_to_back(request, len(rounds)))
        rig.verify(request)
        detail = detail | {"gb_s": outcome.nbytes / ours / 1e9, "ms": ours * 1e3}
        target = _BACK_TO_BACK_SHARE if target else None
        yield Figure(f"{name}, back to back", 100 * plain / ours, "%", at_least=target, detail=detail)


def latency(rig: Rig) -> Iterator[Figure]:
    case = CASES["same"]
    request = case.request(_LATENCY_MB * MIB)
    rig.open(case, request)
    repeats = rig.settings.repeats or 100
    modes: list[tuple[str, float, Callable[[], list[float]]]] = [
        ("idle main threads", 0.5, lambda: [rig.transfer(request)[0] for _ in range(repeats)]),
        ("after a lull", 0.4, lambda: [rig.after_lull(request) for _ in range(repeats)]),
        ("back to back", 0.15, lambda: rig.back_to_back(request, repeats)),
        ("busy main threads", 3.0, lambda: [rig.transfer(request, busy=True)[0] for _ in range(repeats)]),
    ]
    for name, limit_ms, run in modes:
        rig.warm_up(request)
        times = [seconds * 1e3 for seconds in run()]
        rig.verify(request)
        target = limit_ms if rig.settings.config.backend == "cuda_ipc" else None
        yield Figure(f"16 MiB, {name}", median(times), "ms", at_most=target, detail=_spread(times))


def calls(rig: Rig) -> Iterator[Figure]:
    case, size_mb = CASES["same"], rig.settings.size_mb
    request = case.request(size_mb * MIB) if size_mb else Request(_CALL_TOKENS)
    rig.open(case, request)
    rig.warm_up(request)
    times = defaultdict(list)
    for _ in range(rig.settings.repeats or 15):
        id = rig.new_id()
        times["send"].append(rig.sender.call(_timed_post, id, request, None))
        polled = rig.sender.start(_timed_polls, id)
        posted, polls = rig.receiver.call(_timed_receive, id, request, rig.source)
        times["receive"].append(posted)
        times["the receiver's poll"] += polls
        times["the sender's poll"] += polled()
    ids = [rig.new_id() for _ in times["send"]]
    times["send, back to back"] = rig.sender.call(_timed_posts, ids, request, None)
    times["receive, back to back"] = rig.receiver.call(_timed_posts, ids, request, rig.source)
    for worker in (rig.receiver, rig.sender):
        worker.call(finish_all, ids)
    for name, call in (("send", _send_after_lull), ("receive", _receive_after_lull), ("advance", _advance_after_lull)):
        times[f"{name}, after a lull"] = [call(rig, request) for _ in ids]
    rig.verify(request)
    for name, samples in times.items():
        target = 0.1 if request.tokens == _CALL_TOKENS else None
        detail = _spread(samples) | {"tokens": request.tokens}
        yield Figure(f"inside {name}", median(samples), "ms", at_most=target, detail=detail)


def _send_after_lull(rig: Rig, request: Request) -> float:
    id = rig.new_id()
    rig.receiver.call(RankHost.receive, id, rig.source, request)
    received = rig.receiver.start(finish_all, [id])
    elapsed = rig.sender.call(_timed_post, id, request, None, LULL_S)
    rig.sender.call(finish_all, [id])
    received()
    return elapsed


def _receive_after_lull(rig: Rig, request: Request) -> float:
    id = rig.new_id()
    rig.sender.call(RankHost.send, id, request)
    sent = rig.sender.start(finish_all, [id])
    elapsed = rig.receiver.call(_timed_post, id, request, rig.source, LULL_S)
    rig.receiver.call(finish_all, [id])
    sent()
    return elapsed


def _advance_after_lull(rig: Rig, request: Request) -> float:
    id = rig.new_id()
    rig.sender.call(RankHost.send, id, request, streaming=True)
    rig.receiver.call(RankHost.receive, id, rig.source, request)
    received = rig.receiver.start(finish_all, [id])
    elapsed = rig.sender.call(_timed_advance, id, request.tokens, LULL_S)
    rig.sender.call(finish_all, [id])
    received()
    return elapsed


def _spread(times_ms: list[float]) -> dict[str, float | str]:
    p90, p99 = np.percentile(times_ms, (90, 99)).tolist()
    return {"p90_ms": p90, "p99_ms": p99, "max_ms": max(times_ms), "samples": len(times_ms)}


@remote
def _timed_post(station: RankHost, id: str, request: Request, source: str | None, lull_s: float = 0.0) -> float:
    ferry, blocks = station.only.ferry, station.only.pool.blocks(request)
    if lull_s:
        time.sleep(lull_s)
    began = time.perf_counter()
    if source is None:
        transfer = ferry.send(id, blocks=blocks, tokens=request.tokens)
    else:
        transfer = ferry.receive(id, source=source, blocks=blocks, tokens=request.tokens)
    elapsed = time.perf_counter() - began
    station.transfers[id] = {0: transfer}
    return elapsed * 1e3


@remote
def _timed_advance(station: RankHost, id: str, tokens: int, lull_s: float) -> float:
    transfer = station.transfers[id][0]
    time.sleep(lull_s)
    began = time.perf_counter()
    transfer.advance(tokens=tokens)
    return (time.perf_counter() - began) * 1e3


@remote
def _timed_posts(station: RankHost, ids: list[str], request: Request, source: str | None) -> list[float]:
    return [_timed_post(station, id, request, source) for id in ids]


@remote
def _timed_polls(station: RankHost, id: str) -> list[float]:
    ferry, transfer, times = station.only.ferry, station.transfers.pop(id)[0], list[float]()
    while not times or transfer.status is Status.PENDING:
        time.sleep(POLL_S)
        began = time.perf_counter()
        ferry.poll()
        times.append((time.perf_counter() - began) * 1e3)
    require_done([outcome_of(0, transfer)])
    return times


@remote
def _timed_receive(station: RankHost, id: str, request: Request, source: str) -> tuple[float, list[float]]:
    return _timed_post(station, id, request, source), _timed_polls(station, id)
