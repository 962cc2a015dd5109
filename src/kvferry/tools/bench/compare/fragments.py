"""The fragments that every library moves, and how a library is timed."""

import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import numpy as np

from kvferry.cache.blocks import Int64s
from kvferry.planning.plan import merged_fragments
from kvferry.tools.bench.cases import Case
from kvferry.tools.bench.pair import ProcessPair, is_sender
from kvferry.tools.synthetic.dry_plan import DryPlan
from kvferry.tools.synthetic.memory import Array
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

Ranges = list[tuple[int, int]]
"""The address and the size of each of some buffers."""
TUNING_FRAGMENTS = 8192
"""A library's settings are tried on this many fragments. The best setting then moves them all."""


class Result(NamedTuple):
    name: str
    seconds: float
    settings: str


def median_seconds(pair: ProcessPair, run: Callable[[], float]) -> float:
    """Times a library that is warm, and verifies every byte. Without `--repeats`, it stops after about 2 s."""
    repeats = pair.settings.repeats
    pair.receiver.call(RankHost.clear)
    times = [run()]
    deadline = time.monotonic() + 2.0
    while len(times) < (repeats or 15):
        if not repeats and time.monotonic() + times[0] >= deadline:
            break
        times.append(run())
    pair.verify()
    return median(times)


def plan_fragments(case: Case, request: Request) -> Int64s:
    """Rows of (sending rank, offset in its pool, offset in the receiver's pool, size), with neighbours merged."""
    senders, receiver = case.dry_ranks(request)
    parts = []
    for rank, plan in DryPlan(senders, receiver).plans(request).items():
        bases = [address_of(senders[rank].pool.storage), address_of(receiver.pool.storage), 0]
        offsets = merged_fragments(*plan.fragments()) - bases
        parts.append(np.insert(offsets, 0, rank, axis=1))
    return np.concatenate(parts)


@remote
def load_fragments(host: RankHost, case: Case, request: Request) -> tuple[int, int]:
    """Keeps the fragments in `host.scratch`. Returns their total size, and the size of the smallest."""
    host.scratch["fragments"] = plan_fragments(case, request)
    sizes = host.scratch["fragments"][:, -1]
    return int(sizes.sum()), int(sizes.min())


def addresses(host: RankHost, pools: list[Ranges], count: int | None) -> tuple[Int64s, Int64s, Int64s]:
    """The first `count` fragments: their addresses here, those in the other process, and their sizes."""
    ranks, sources, destinations, sizes = host.scratch["fragments"][:count].T
    sender_bases, receiver_bases = (np.array(ranges)[:, 0] for ranges in pools)
    sources = sources + sender_bases[ranks]
    destinations = destinations + receiver_bases[0]
    return (sources, destinations, sizes) if is_sender(host) else (destinations, sources, sizes)


def address_of(array: Array) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())


@remote
def pools_of(host: RankHost) -> Ranges:
    return [(address_of(rank.pool.storage), len(rank.pool.storage)) for rank in host.ranks.values()]
