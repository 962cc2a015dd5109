"""A torch gather, one NIXL write and a torch scatter for each chunk: what staging in SGLang does.

It has as much staging memory as kvferry, and runs with the chunks and indexes that suit it best. The indexes are on
the device before the timing begins.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from math import gcd
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from kvferry.cache.blocks import Int64s
from kvferry.tools.bench.compare.fragments import Ranges, Result, address_of, median_seconds
from kvferry.tools.bench.compare.stock_nixl import agent_of, connected, free
from kvferry.tools.bench.pair import MIB, ProcessPair, is_sender
from kvferry.tools.synthetic.memory import memory_on
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

_CHUNKS_A_RING = (64, 16, 4, 2, 1)
_MAX_SLOTS = 4  # one for each step and one to spare; more would only leave the cache


class Shape(NamedTuple):
    chunk_bytes: int
    num_slots: int
    by_size: bool
    """Whether each size of fragment has its own index. That gives wider rows, but more chunks."""


class _Staging:
    """One process's ring, and the pool, the row indexes and the slot of each chunk."""

    def __init__(self, host: RankHost, device: str, shape: Shape) -> None:
        import torch

        self.ring = torch.zeros(shape.num_slots, shape.chunk_bytes, dtype=torch.uint8, device=device)
        self.chunks: list[tuple[Any, Any, Any]] = []
        for rank, row_bytes, source_rows, destination_rows in row_indexes(host.scratch["fragments"], shape):
            pool = _as_rows(host.ranks[rank if is_sender(host) else 0].pool.storage, row_bytes)
            rows = torch.tensor(source_rows if is_sender(host) else destination_rows)
            for index in rows.split(shape.chunk_bytes // row_bytes):
                slot = _as_rows(self.ring[len(self.chunks) % shape.num_slots], row_bytes)[: len(index)]
                self.chunks.append((pool, index.to(device), slot))
        self.synchronize = memory_on(device).synchronize
        self.synchronize()


def row_indexes(fragments: Int64s, shape: Shape) -> Iterator[tuple[int, int, Int64s, Int64s]]:
    """For each index: the sending rank, the size of a row, and the rows in the sender's and the receiver's pool.

    A row has the largest size that divides every fragment and offset of its index, and that fits a chunk.
    """
    for rank in np.unique(fragments[:, 0]).tolist():
        of_rank = fragments[fragments[:, 0] == rank, 1:]
        groups = [of_rank]
        if shape.by_size:
            groups = [of_rank[of_rank[:, -1] == size] for size in np.unique(of_rank[:, -1])]
        for group in groups:
            row_bytes = int(np.gcd.reduce(group, axis=None))
            if row_bytes > shape.chunk_bytes:
                row_bytes = gcd(row_bytes, shape.chunk_bytes)
            sources, destinations, counts = group.T // row_bytes
            within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
            yield rank, row_bytes, np.repeat(sources, counts) + within, np.repeat(destinations, counts) + within


def _as_rows(storage: Any, row_bytes: int) -> Any:
    import torch

    widest = torch.complex128 if row_bytes % 16 == 0 else torch.uint8
    whole_rows = torch.as_tensor(storage)[: len(storage) // row_bytes * row_bytes]
    return whole_rows.view(-1, row_bytes).view(widest)


def nixl_gather(pair: ProcessPair) -> Result:
    staging_bytes = pair.settings.config.staging_mb * MIB
    groupings = (False, True) if pair.sender.call(_sizes_differ) else (False,)
    tried = []
    for count, by_size in product(_CHUNKS_A_RING, groupings):
        shape = Shape(staging_bytes // count, min(count, _MAX_SLOTS), by_size)
        with _staged(pair, shape) as run:
            tried.append((median(run() for _ in range(3)), shape))
    _, best = min(tried)
    with _staged(pair, best) as run:
        seconds = median_seconds(pair, run)
    settings = f"WRITE,chunk={best.chunk_bytes / MIB:g}MiB,slots={best.num_slots}"
    return Result("gather + NIXL + scatter", seconds, f"{settings},by_size" if best.by_size else settings)


@contextmanager
def _staged(pair: ProcessPair, shape: Shape) -> Iterator[Callable[[], float]]:
    """Gives a function that moves the request once, and returns the seconds. It has run once already."""
    rings = pair.call_both(_create_staging, pair.settings.device, shape)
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
def _sizes_differ(host: RankHost) -> bool:
    return len(np.unique(host.scratch["fragments"][:, -1])) > 1


@remote
def _create_staging(host: RankHost, device: str, shape: Shape) -> Ranges:
    staging = host.scratch["staging"] = _Staging(host, device, shape)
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
