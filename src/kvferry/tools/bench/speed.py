"""Bandwidth, latency, and the time that a caller spends inside calls."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median

import numpy as np

from kvferry import Status
from kvferry.tools.bench.cases import SAME
from kvferry.tools.bench.ceilings import ceiling, free_buffers
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.pair import LULL_S, MIB, ProcessPair, finish, post
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.rank_host import POLL_S, RankHost
from kvferry.tools.synthetic.remote import remote

# (on a GPU, backend) -> `at_least` in percent of the ceiling: in general, and for fragments under 1 KiB
_MIN_SHARES = {(True, "cuda_ipc"): (80, 80), (False, "shm"): (80, 45), (False, "tcp"): (70, 40)}
_CALL_TOKENS = 8192


def bandwidth(pair: ProcessPair, name: str) -> Iterator[Figure]:
    settings, case = pair.settings, pair.settings.cases[name]
    pair.open(case, case.request(settings.nbytes))
    pair.transfer()
    outcome = pair.outcome
    fragment_bytes = outcome.nbytes / max(1, outcome.fragments)
    ceiling_name, time_ceiling = ceiling(pair, outcome.backend, outcome.nbytes)
    time_ceiling()
    pair.warm_up()
    ceiling_times, times = [], []
    for _ in range(settings.repeats or 15):
        ceiling_times.append(time_ceiling())
        times += pair.transfers(1, LULL_S) if settings.on_gpu else [pair.transfer()]
    pair.verify()
    if case.num_tokens:  # Its buffers can be far larger than any other case needs.
        pair.call_both(free_buffers)

    def figure(mode: str, seconds: float, at_least: float | None) -> Figure:
        detail = {
            "gb_s": outcome.nbytes / seconds / 1e9,
            "ceiling_gb_s": outcome.nbytes / median(ceiling_times) / 1e9,
            "ceiling": ceiling_name,
            "ms": seconds * 1e3,
            "mib": outcome.nbytes / MIB,
            "tokens": pair.request.tokens,
            "fragment_bytes": fragment_bytes,
            "via": "/".join(dict.fromkeys(filter(None, (outcome.backend, outcome.transport)))),
        }
        return Figure(f"{name}, {mode}", 100 * median(ceiling_times) / seconds, "%", at_least, detail=detail)

    min_share = None
    if case.has_bounds and settings.nbytes == settings.default_mb * MIB and not settings.connect:
        general, tiny = _MIN_SHARES.get((settings.on_gpu, settings.config.backend), (None, None))
        min_share = tiny if fragment_bytes < 1024 else general
    yield figure("share of the ceiling", median(times), min_share)
    if settings.on_gpu:  # a host copy is too long for a cold start to show
        pair.warm_up()
        times = pair.transfers(len(times))
        pair.verify()
        yield figure("back to back", median(times), 85 if min_share else None)


def latency(pair: ProcessPair) -> Iterator[Figure]:
    pair.open(SAME, SAME.request(16 * MIB))
    repeats = pair.settings.repeats or 100
    modes: list[tuple[str, float, Callable[[], list[float]]]] = [
        ("idle main threads", 0.5, lambda: [pair.transfer() for _ in range(repeats)]),
        ("after a lull", 0.4, lambda: [pair.transfers(1, LULL_S)[0] for _ in range(repeats)]),
        ("back to back", 0.15, lambda: pair.transfers(repeats)),
        ("busy main threads", 3.0, lambda: [pair.transfer(busy=True) for _ in range(repeats)]),
    ]
    for name, limit_ms, run in modes:
        pair.warm_up()
        times = run()
        pair.verify()
        yield _percentiles(f"16 MiB, {name}", times, limit_ms if pair.settings.config.backend == "cuda_ipc" else None)


def calls(pair: ProcessPair) -> Iterator[Figure]:
    size_mb, repeats = pair.settings.size_mb, pair.settings.repeats or 15
    pair.open(SAME, SAME.request(size_mb * MIB) if size_mb else Request(_CALL_TOKENS))
    pair.warm_up()
    times = defaultdict(list)
    for _ in range(repeats):
        id = next(pair.ids)
        times["send"].append(pair.sender.call(post, id))
        sender_polls = pair.sender.start(_time_polls, id)
        receive_s, receiver_polls = pair.receiver.call(_time_receive_and_polls, id)
        times["receive"].append(receive_s)
        times["the receiver's poll"] += receiver_polls
        times["the sender's poll"] += sender_polls()
    ids = [next(pair.ids) for _ in range(repeats)]
    times["send, back to back"] = pair.sender.call(_time_posts, ids)
    times["receive, back to back"] = pair.receiver.call(_time_posts, ids)
    pair.call_both(finish, ids)
    for name, worker in (("send", pair.sender), ("receive", pair.receiver)):
        times[f"{name}, after a lull"] = [pair.call_during(next(pair.ids), worker, _time_post)[0] for _ in ids]
    for _ in range(repeats):
        id = pair.post_send(streaming=True)
        times["advance, after a lull"].append(pair.call_during(id, pair.sender, _time_advance)[0])
    pair.verify()
    limit_ms = 0.1 if pair.request.tokens == _CALL_TOKENS else None
    for name, samples in times.items():
        yield _percentiles(f"inside {name}", samples, limit_ms, tokens=pair.request.tokens)


def _percentiles(name: str, seconds: list[float], at_most: float | None, **detail: float) -> Figure:
    p50, p90, p99, longest = (np.percentile(seconds, (50, 90, 99, 100)) * 1e3).tolist()
    detail.update(p90_ms=p90, p99_ms=p99, max_ms=longest, samples=len(seconds))
    return Figure(name, p50, "ms", at_most=at_most, detail=detail)


@remote
def _time_post(host: RankHost, id: str) -> float:
    seconds = post(host, id, LULL_S)
    finish(host, [id])
    return seconds


@remote
def _time_advance(host: RankHost, id: str) -> float:
    transfer, num_tokens = host.transfers[id][0], host.scratch["request"].tokens
    time.sleep(LULL_S)
    began = time.perf_counter()
    transfer.advance(tokens=num_tokens)
    seconds = time.perf_counter() - began
    finish(host, [id])
    return seconds


@remote
def _time_posts(host: RankHost, ids: list[str]) -> list[float]:
    return [post(host, id) for id in ids]


@remote
def _time_polls(host: RankHost, id: str) -> list[float]:
    ferry, transfer = host.only.ferry, host.transfers[id][0]
    times: list[float] = []
    while not times or transfer.status is Status.PENDING:
        time.sleep(POLL_S)
        began = time.perf_counter()
        ferry.poll()
        times.append(time.perf_counter() - began)
    finish(host, [id])
    return times


@remote
def _time_receive_and_polls(host: RankHost, id: str) -> tuple[float, list[float]]:
    return post(host, id), _time_polls(host, id)
