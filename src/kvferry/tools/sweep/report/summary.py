"""A work directory's results: each cell with its transport, and each combination's best environment set."""

import math
import statistics
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from kvferry.errors import UsageError
from kvferry.tools.sweep.cell import UCX_INITIATORS, Cell, Status, worst
from kvferry.tools.sweep.plan import EnvironmentSet, Plan
from kvferry.tools.sweep.report.transport import read_log, transport_and_flags
from kvferry.tools.sweep.store import Store

MIN_LEAD = 0.05
"""Two launches of the same settings differ by more than one launch's samples show, so a smaller lead is noise."""


@dataclass(frozen=True)
class Point:
    cell: Cell
    transport: str
    flags: list[str]


@dataclass(frozen=True)
class Series:
    """One backend in one environment set, from the shortest length to the longest."""

    set: EnvironmentSet
    points: tuple[Point, ...]

    @property
    def status(self) -> Status:
        return worst(point.cell.status for point in self.points)

    @property
    def longest(self) -> Point:
        return self.points[-1]

    @property
    def rate(self) -> float:
        return self.longest.cell.rate or 0.0

    @property
    def over_ucx(self) -> bool:
        return self.longest.cell.used in UCX_INITIATORS

    @property
    def relevant_env(self) -> dict[str, str]:
        """The variables that can have made a difference."""
        return {name: value for name, value in self.set.env.items() if self.over_ucx or not name.startswith("UCX_")}

    @property
    def failures(self) -> list[Cell]:
        return [point.cell for point in self.points if point.cell.status != "PASS"]


@dataclass(frozen=True)
class Combination:
    backend: str
    series: tuple[Series, ...]

    @property
    def ranking(self) -> list[Series]:
        """The sets that pass at every length, by their rate at the longest."""
        return sorted((series for series in self.series if series.status == "PASS"), key=lambda series: -series.rate)

    @property
    def best(self) -> Series | None:
        return next(iter(self.ranking), None)

    @property
    def ties(self) -> list[Series]:
        """The sets that the best one leads by no more than the noise."""
        return [other for other in self.ranking[1:] if _within_noise(self.ranking[0], other)]


@dataclass(frozen=True)
class Summary:
    plan: Plan | None
    combinations: tuple[Combination, ...]
    lengths: tuple[int, ...]
    problems: tuple[str, ...]

    @property
    def series(self) -> list[Series]:
        return [series for combination in self.combinations for series in combination.series]

    @property
    def passed(self) -> bool:
        """False without the plan, since cells may then be missing."""
        return self.plan is not None and all(series.status == "PASS" for series in self.series)


def summarize(root: Path) -> Summary:
    store = Store(root)
    plan, cells = store.plan(), store.cells()
    if plan is None and not cells:
        raise UsageError(f"{root} holds no sweep: {'; '.join(store.problems)}")
    if plan:  # A failure is forgotten once the config has corrected or dropped what failed.
        planned = plan.cells()
        cells = {key: c for key, c in cells.items() if c.settled or (c.set, c.backend, c.length) in planned}
    matrix = plan.cells() if plan else []
    matrix += [(cell.set, cell.backend, cell.length) for cell in cells.values()]
    sets = {env_set.name: env_set for env_set, _, _ in matrix}
    lengths = tuple(sorted({length for _, _, length in matrix}))
    log = cache(partial(read_log, store))

    def series(env_set: EnvironmentSet, backend: str) -> Series:
        points = []
        for length in lengths:
            absent = Cell(env_set, backend, length, "NO_DATA", "cells.jsonl has no record of it")
            cell = cells.get(absent.key, absent)
            points.append(Point(cell, *transport_and_flags(cell, [log(name) for name in cell.logs])))
        return Series(env_set, tuple(points))

    combinations = tuple(
        Combination(backend, tuple(series(env_set, backend) for env_set in sets.values()))
        for backend in dict.fromkeys(backend for _, backend, _ in matrix)
    )
    return Summary(plan, combinations, lengths, tuple(store.problems))


def _within_noise(first: Series, second: Series) -> bool:
    if (first.over_ucx, first.relevant_env) == (second.over_ucx, second.relevant_env):
        return True
    margin = _uncertainty(first.longest.cell) + _uncertainty(second.longest.cell)
    return first.rate - second.rate <= max(margin, MIN_LEAD * second.rate)


def _uncertainty(cell: Cell) -> float:
    """Half a box plot's notch: two medians whose notches do not overlap differ at about 95% confidence.

    The ranks of one request are not independent, so each request counts once.
    """
    rates = [statistics.median(sample.rate for sample in request) for request in cell.requests()]
    if len(rates) < 3:
        return math.inf
    low, _, high = statistics.quantiles(rates, n=4, method="inclusive")
    return 1.58 * (high - low) / math.sqrt(len(rates))
