"""A torch gather, one NIXL write and a torch scatter for each chunk: what staging in SGLang does.

It has as much staging memory as kvferry, and runs with the size of chunk that suits it best. Its indexes are on the
device before the timing begins.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

import numpy as np

from kvferry.tools.bench.compare.fragments import Ranges, Result, address_of, median_seconds
from kvferry.tools.bench.compare.stock_nixl import agent_of, connected, free
from kvferry.tools.bench.pair import MIB, ProcessPair, is_sender
from kvferry.tools.synthetic.memory import memory_on
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

_CHUNKS_A_RING = (64, 16, 4, 2, 1)
_MAX_SLOTS = 4  # one for each step and one to spare; more would only leave the cache


class _Staging:
    """One process's ring, and the pool, the row indexes and the slot of each chunk.

    Pools and slots are viewed as rows of one size, the largest that divides every fragment and offset.
    """

    def __init__(self, host: RankHost, device: str, chunk_bytes: int, num_slots: int) -> None:
        import torch

        ranks, sources, destinations, sizes = host.scratch["fragments"].T
        row_bytes = int(np.gcd.reduce(np.concatenate([sources, destinations, sizes, [chunk_bytes]])))
        first_rows = (sources if is_sender(host) else destinations) // row_bytes
        row_counts = sizes // row_bytes
        rows_before = np.cumsum(row_counts) - row_counts
        rows = np.repeat(first_rows - rows_before, row_counts) + np.arange(row_counts.sum())

        def as_rows(storage: Any) -> Any:
            widest = torch.complex128 if row_bytes % 16 == 0 else torch.uint8
            whole_rows = torch.as_tensor(storage)[: len(storage) // row_bytes * row_bytes]
            return whole_rows.view(-1, row_bytes).view(widest)

        self.ring = torch.zeros(num_slots, chunk_bytes, dtype=torch.uint8, device=device)
        self.chunks: list[tuple[Any, Any, Any]] = []
        for rank in np.unique(ranks).tolist():
            pool = as_rows(host.ranks[rank if is_sender(host) else 0].pool.storage)
            rows_of_rank = torch.tensor(rows[np.repeat(ranks, row_counts) == rank])
            for index in rows_of_rank.split(chunk_bytes // row_bytes):
                slot = as_rows(self.ring[len(self.chunks) % num_slots])[: len(index)]
                self.chunks.append((pool, index.to(device), slot))
        self.synchronize = memory_on(device).synchronize
        self.synchronize()


def nixl_gather(pair: ProcessPair) -> Result:
    staging_bytes = pair.settings.config.staging_mb * MIB
    tried = []
    for count in _CHUNKS_A_RING:
        shape = staging_bytes // count, min(count, _MAX_SLOTS)
        with _staged(pair, *shape) as run:
            tried.append((median(run() for _ in range(3)), shape))
    _, (chunk_bytes, num_slots) = min(tried)
    with _staged(pair, chunk_bytes, num_slots) as run:
        seconds = median_seconds(pair, run)
    return Result("gather + NIXL + scatter", seconds, f"WRITE,chunk={chunk_bytes / MIB:g}MiB,slots={num_slots}")


@contextmanager
def _staged(pair: ProcessPair, chunk_bytes: int, num_slots: int) -> Iterator[Callable[[], float]]:
    """Gives a function that moves the request once, and returns the seconds. It has run once already."""
    rings = pair.call_both(_create_staging, pair.settings.device, chunk_bytes, num_slots)
    ((receiver_ring, _),) = rings[1]

    def run() -> float:
        scattered = pair.receiver.start(_scatter)
        seconds = pair.sender.call(_gather)
        scattered()
        return seconds

    with connected(pair, rings):
        pair.sender.call(_prepare, receiver_ring)
        run()
        yield run
    pair.call_both(free, "staging")


@remote
def _create_staging(host: RankHost, device: str, chunk_bytes: int, num_slots: int) -> Ranges:
    staging = host.scratch["staging"] = _Staging(host, device, chunk_bytes, num_slots)
    return [(address_of(staging.ring), staging.ring.numel())]


@remote
def _prepare(host: RankHost, their_ring: int) -> None:
    staging = host.scratch["staging"]
    ours, sizes = np.array([(address_of(slot), slot.nbytes) for _, _, slot in staging.chunks]).T
    agent_of(host).prepare(ours, ours - address_of(staging.ring) + their_ring, sizes)


@remote
def _gather(host: RankHost) -> float:
    """The seconds until the receiver has confirmed its last scatter. It confirms with one byte for each chunk."""
    import torch

    agent, staging = agent_of(host), host.scratch["staging"]
    num_confirmed = 0
    began = time.perf_counter()
    for number, (pool, index, slot) in enumerate(staging.chunks):
        torch.index_select(pool, 0, index, out=slot)
        while number - num_confirmed >= len(staging.ring):
            num_confirmed += sum(map(len, agent.await_notifications()))
        staging.synchronize()
        agent.move("WRITE", number, number + 1, b".")
    while num_confirmed < len(staging.chunks):
        num_confirmed += sum(map(len, agent.await_notifications()))
    return time.perf_counter() - began


@remote
def _scatter(host: RankHost) -> None:
    agent, staging = agent_of(host), host.scratch["staging"]
    num_done = 0
    while num_done < len(staging.chunks):
        num_arrived = len(agent.await_notifications())
        for pool, index, slot in staging.chunks[num_done : num_done + num_arrived]:
            pool.index_copy_(0, index, slot)
        staging.synchronize()
        agent.nixl.send_notif(agent.peer, b"." * num_arrived)
        num_done += num_arrived
