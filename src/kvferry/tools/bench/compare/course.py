"""What every contender moves, and how it is timed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import numpy as np

from kvferry.cache.blocks import Int64s
from kvferry.planning import TransferPlan
from kvferry.tools.bench.cases import Case
from kvferry.tools.bench.rig import Rig
from kvferry.tools.synthetic.dry_plan import DryPlan, DryRank
from kvferry.tools.synthetic.memory import Array
from kvferry.tools.synthetic.pool import Request
from kvferry.tools.synthetic.rank_host import Instance, RankHost
from kvferry.tools.synthetic.remote import remote

SAMPLE = 8192
"""A peer's settings are tried on this many fragments. The best one then moves them all."""
_ROUNDS, _ENOUGH_S = 15, 2.0


@dataclass(frozen=True)
class Course:
    case: Case
    request: Request
    device: str

    def fragments(self) -> Int64s:
        """Rows of (sending rank, offset in its pool, offset in the receiver's pool, size), with neighbours merged."""
        if (key := repr(self)) not in _planned:
            _planned.clear()
            _planned[key] = self._plan()
        return _planned[key]

    def addresses(self, sources: list[int], destination: int) -> Int64s:
        """Rows of (source, destination, size), given where the pools begin."""
        rank, source, target, size = self.fragments().T
        return np.column_stack([np.array(sources)[rank] + source, destination + target, size])

    def _plan(self) -> Int64s:
        case, request = self.case, self.request
        sending = Instance(case.geometry, case.sender, request.tokens)
        senders = [DryRank(sending, rank, request) for rank in case.sender.ranks]
        receiver = DryRank(Instance(case.geometry, case.receiver, request.tokens, salt=1), 0, request)
        parts = []
        for rank, plan in DryPlan(senders, receiver).plans(request).items():
            bases = [address_of(senders[rank].pool.storage), address_of(receiver.pool.storage), 0]
            parts.append(np.insert(_joined_fragments(plan) - bases, 0, rank, axis=1))
        return np.concatenate(parts)


_planned: dict[str, Int64s] = {}


@dataclass(frozen=True)
class Result:
    name: str
    seconds: float
    settings: str


def race(rig: Rig, course: Course, run: Callable[[], float]) -> float:
    """The median seconds of a contender that is warm. Slow ones run fewer rounds. Every byte is checked."""
    rig.receiver.call(RankHost.clear)
    times, until = [run()], time.monotonic() + _ENOUGH_S
    while len(times) < (rig.settings.repeats or _ROUNDS) and (
        rig.settings.repeats or time.monotonic() + times[0] < until
    ):
        times.append(run())
    rig.verify(course.request)
    return median(times)


def address_of(array: Array) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())


def storages(station: RankHost) -> list[Array]:
    return [rank.pool.storage for rank in station.ranks.values()]


@remote
def pools(station: RankHost) -> list[tuple[int, int]]:
    return [(address_of(storage), len(storage)) for storage in storages(station)]


def _joined_fragments(plan: TransferPlan) -> Int64s:
    """Rows of (source, destination, size), with those that follow each other on both sides as one."""
    source, destination, size = plan.fragments()
    begins = np.ones(len(size), bool)
    begins[1:] = (np.diff(source) != size[:-1]) | (np.diff(destination) != size[:-1])
    first = np.flatnonzero(begins)
    return np.column_stack([source[first], destination[first], np.add.reduceat(size, first)])
