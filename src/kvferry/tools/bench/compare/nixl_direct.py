"""NIXL with one descriptor a merged fragment, from prepared lists: the direct paths of vLLM and TensorRT-LLM."""

import os
import time

from kvferry.tools.bench.compare.fragments import TUNING_FRAGMENTS, Ranges, Result, addresses, median_seconds, pools_of
from kvferry.tools.bench.compare.stock_nixl import agent_of, connected
from kvferry.tools.bench.pair import ProcessPair
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

_BATCH = 1 << 16  # descriptors a request; it bounds UCX's memory


def nixl_direct(pair: ProcessPair, tcp: bool = False) -> Result:
    """The best of reads and writes with each number of threads. Preparing the lists is not timed."""
    pools = pair.call_both(pools_of)
    num_cores = min(16, len(os.sched_getaffinity(0)))
    active = {"READ": pair.receiver, "WRITE": pair.sender}
    passive = {"READ": pair.sender, "WRITE": pair.receiver}

    def run(operation: str) -> float:
        served = passive[operation].start(_serve, tcp)
        seconds = active[operation].call(_move, operation)
        served()
        return seconds

    tried = []
    for threads in sorted({0, num_cores // 2, num_cores} - {1}):
        with connected(pair, pools, threads, tcp):
            for operation in ("READ", "WRITE"):
                active[operation].call(_prepare, pools, TUNING_FRAGMENTS)
                tried += [(run(operation), threads, operation) for _ in range(3)]
    _, threads, operation = min(tried)
    with connected(pair, pools, threads, tcp):
        active[operation].call(_prepare, pools, TUNING_FRAGMENTS)
        run(operation)
        active[operation].call(_prepare, pools, None)
        seconds = median_seconds(pair, lambda: run(operation))
    return Result("NIXL over TCP" if tcp else "NIXL direct", seconds, f"{operation},threads={threads}")


@remote
def _prepare(host: RankHost, pools: list[Ranges], count: int | None) -> None:
    agent_of(host).prepare(*addresses(host, pools, count))


@remote
def _move(host: RankHost, operation: str) -> float:
    agent = agent_of(host)
    began = time.perf_counter()
    for first in range(0, agent.num_descriptors, _BATCH):
        stop = min(first + _BATCH, agent.num_descriptors)
        agent.move(operation, first, stop, b"done" if stop == agent.num_descriptors else b"")
    return time.perf_counter() - began


@remote
def _serve(host: RankHost, tcp: bool) -> None:
    """Over TCP the passive side does half of the work, so it spins. Otherwise it leaves its core to the active one."""
    agent_of(host).await_notifications(0.0 if tcp else 0.0002)
