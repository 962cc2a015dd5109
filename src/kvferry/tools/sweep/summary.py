"""What a work directory amounts to: each cell with its transport, and each combination's best environment set."""

import math
import statistics
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kvferry.errors import UsageError
from kvferry.tools.sweep.cell import UCX_INITIATORS, Cell, Status, worst
from kvferry.tools.sweep.plan import EnvironmentSet, Plan
from kvferry.tools.sweep.protocols import Table, chosen, ignored_settings, read_tables
from kvferry.tools.sweep.store import Store

LEAST_LEAD = 0.05
"""Two launches of the same settings differ by more than one launch's samples show, so a smaller lead is noise."""


@dataclass(frozen=True)
class Point:
    cell: Cell
    transport: str
    flags: tuple[str, ...]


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
    def effective(self) -> dict[str, str]:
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
        ranking = self.ranking
        return [other for other in ranking[1:] if _within_noise(ranking[0], other)]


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
        """Without the plan, nobody can tell that no cell is missing."""
        return self.plan is not None and all(series.status == "PASS" for series in self.series)


def summarize(root: Path) -> Summary:
    store = Store(root)
    plan, cells = store.plan(), store.cells()
    if plan is None and not cells:
        raise UsageError(f"{root} holds no sweep: {'; '.join(store.problems)}")
    if plan:  # A failure is forgotten once the config has corrected or dropped what failed.
        planned = list(plan.cells())
        cells = {key: c for key, c in cells.items() if c.settled or (c.set, c.backend, c.length) in planned}
    matrix = [*(plan.cells() if plan else ()), *((cell.set, cell.backend, cell.length) for cell in cells.values())]
    sets = {chosen.name: chosen for chosen, _, _ in matrix}
    lengths = tuple(sorted({length for _, _, length in matrix}))

    @cache
    def log(name: str) -> tuple[list[Table], list[str]]:
        raw = store.read(store.logs / name) or b""
        if raw and not raw.endswith(b"\n"):
            store.problems.append(f"logs/{name} is truncated")
        text = raw.decode(errors="replace")
        return read_tables(text), ignored_settings(text)

    def point(chosen: EnvironmentSet, backend: str, length: int) -> Point:
        cell = cells.get((chosen.name, backend, length)) or Cell(
            chosen, backend, length, "NO_DATA", "cells.jsonl has no record of it"
        )
        if cell.used not in UCX_INITIATORS:
            return Point(cell, cell.used, ("TCP fallback",) if (backend, cell.used) == ("auto", "tcp") else ())
        return _attribute(cell, [log(name) for name in cell.logs])

    combinations = tuple(
        Combination(backend, tuple(Series(s, tuple(point(s, backend, n) for n in lengths)) for s in sets.values()))
        for backend in dict.fromkeys(backend for _, backend, _ in matrix)
    )
    return Summary(plan, combinations, lengths, tuple(store.problems))


def _attribute(cell: Cell, logs: list[tuple[list[Table], list[str]]]) -> Point:
    tables = [table for found, _ in logs for table in found]
    protocols = chosen(tables, cell.memory, max((sample.nbytes for sample in cell.samples), default=2**30))
    flags = {
        "software emulation": any(protocol.emulated for protocol in protocols),
        "TCP fallback": any("tcp" in protocol.lanes for protocol in protocols),
        "no UCX protocol table in the logs": not protocols,
    } | {f"UCX says: {warning}": True for _, warnings in logs for warning in warnings}
    names = sorted({name for protocol in protocols for name in protocol.names})
    return Point(cell, ",".join(names), tuple(flag for flag, raised in flags.items() if raised))


def _within_noise(first: Series, second: Series) -> bool:
    if (first.over_ucx, first.effective) == (second.over_ucx, second.effective):
        return True
    margin = _uncertainty(first.longest.cell) + _uncertainty(second.longest.cell)
    return first.rate - second.rate <= max(margin, LEAST_LEAD * second.rate)


def _uncertainty(cell: Cell) -> float:
    """Half a box plot's notch: two medians whose notches do not overlap differ at about 95% confidence.

    The ranks of one request share its luck, so each request counts once.
    """
    rates = [statistics.median(sample.rate for sample in request) for request in cell.requests()]
    if len(rates) < 3:
        return math.inf
    low, _, high = statistics.quantiles(rates, n=4, method="inclusive")
    return 1.58 * (high - low) / math.sqrt(len(rates))
