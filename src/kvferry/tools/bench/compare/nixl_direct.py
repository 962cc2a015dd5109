"""NIXL with one descriptor a merged fragment, from prepared lists: the direct paths of vLLM and TensorRT-LLM."""

import os
import time
from functools import partial

import numpy as np

from kvferry.tools.bench.compare.course import SAMPLE, Course, Result, pools, race
from kvferry.tools.bench.compare.stock_nixl import agent_of, connected
from kvferry.tools.bench.rig import Rig
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

_BATCH = 1 << 16  # descriptors a request; it bounds UCX's memory


def nixl_direct(rig: Rig, course: Course, tcp: bool = False) -> Result:
    """Tries reads and writes with each number of threads. Preparing the lists is not timed."""
    sending, receiving = rig.sender.call(pools), rig.receiver.call(pools)
    bases = [address for address, _ in sending], receiving[0][0]
    cores = min(16, len(os.sched_getaffinity(0)))

    def run(operation: str) -> float:
        active, passive = (rig.receiver, rig.sender) if operation == "READ" else (rig.sender, rig.receiver)
        served = passive.start(_serve, tcp)
        seconds = active.call(_move, operation)
        served()
        return seconds

    def prepare(operation: str, count: int | None) -> None:
        (rig.receiver if operation == "READ" else rig.sender).call(_prepare, course, *bases, operation, count)

    tried = []
    for threads in sorted({0, cores // 2, cores} - {1}):
        with connected(rig, sending, receiving, threads, tcp):
            for operation in ("READ", "WRITE"):
                prepare(operation, SAMPLE)
                tried.append((min(run(operation) for _ in range(3)), threads, operation))
    _, threads, operation = min(tried)
    with connected(rig, sending, receiving, threads, tcp):
        prepare(operation, SAMPLE)
        run(operation)
        prepare(operation, None)
        seconds = race(rig, course, partial(run, operation))
    return Result("NIXL over TCP" if tcp else "NIXL direct", seconds, f"{operation},threads={threads}")


@remote
def _prepare(
    station: RankHost, course: Course, sources: list[int], destination: int, operation: str, count: int | None
) -> None:
    agent, (source, target, size) = agent_of(station), course.addresses(sources, destination)[:count].T
    local, their = (target, source) if operation == "READ" else (source, target)
    station.scratch["nixl"]["lists"] = agent.prepare(local, size, False), agent.prepare(their, size, True), len(size)


@remote
def _move(station: RankHost, operation: str) -> float:
    agent, (local, their, count) = agent_of(station), station.scratch["nixl"]["lists"]
    began = time.perf_counter()
    for first in range(0, count, _BATCH):
        last = min(first + _BATCH, count)
        agent.move(operation, local, their, np.arange(first, last), b"done" * (last == count))
    return time.perf_counter() - began


@remote
def _serve(station: RankHost, spin: bool) -> None:
    """Over TCP the passive side does half of the work. Otherwise it leaves its core to the active one."""
    agent_of(station).notes(0.0 if spin else 0.0002)
