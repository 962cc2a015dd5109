"""A work directory's results: each cell with its transport, each combination's best set, and the best of those."""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from kvferry.errors import UsageError
from kvferry.tools.sweep.cell import Cell
from kvferry.tools.sweep.plan import EnvironmentSet, Plan
from kvferry.tools.sweep.report.series import Point, Series
from kvferry.tools.sweep.report.transport import read_log, transport_and_flags
from kvferry.tools.sweep.report.verdict import Verdict, judge
from kvferry.tools.sweep.store import Store


@dataclass(frozen=True)
class Combination:
    backend: str
    series: tuple[Series, ...]
    verdict: Verdict | None
    """Among its sets. None if none passes at every length."""


@dataclass(frozen=True)
class Summary:
    plan: Plan | None
    combinations: tuple[Combination, ...]
    lengths: tuple[int, ...]
    problems: tuple[str, ...]
    is_complete: bool
    """False if a cell has requests still to run. So it is without the plan, since cells may then be missing."""

    @property
    def series(self) -> list[Series]:
        return [series for combination in self.combinations for series in combination.series]

    @property
    def passed(self) -> bool:
        return self.is_complete and all(series.status == "PASS" for series in self.series)

    @property
    def verdict(self) -> Verdict | None:
        """Among the backends, each with its best set."""
        return judge((c.verdict.best for c in self.combinations if c.verdict), len(self.series))

    def verdict_on_sets(self, best: Series) -> Verdict:
        """The verdict from which a backend's best set came."""
        return next(c.verdict for c in self.combinations if c.verdict and c.verdict.best is best)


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

    backends = dict.fromkeys(backend for _, backend, _ in matrix)
    combinations = []
    for backend in backends:
        rivals = tuple(series(env_set, backend) for env_set in sets.values())
        combinations.append(Combination(backend, rivals, judge(rivals, len(backends) * len(sets))))
    unfinished = [cell for cell in cells.values() if cell.num_pending]
    if unfinished:
        store.problems.append(f"the sweep has not finished: {len(unfinished)} of its cells have rounds still to run")
    store.problems += _shortfalls(plan, list(cells.values())) if plan else []
    return Summary(plan, tuple(combinations), lengths, tuple(store.problems), plan is not None and not unfinished)


def _shortfalls(plan: Plan, cells: list[Cell]) -> list[str]:
    """What the sweep left out in order to keep its time limits."""
    passed = [cell for cell in cells if cell.status == "PASS" and cell.short_of_time and not cell.num_pending]
    limits = "run.max_sweep_s or slurm.job_time" if plan.cluster else "run.max_sweep_s"
    problems = []
    for name in dict.fromkeys(cell.set.name for cell in passed):
        of_set = [cell.rounds for cell in passed if cell.set.name == name]
        num_rounds, num_requests = min(len(set(rounds)) for rounds in of_set), min(map(len, of_set))
        if num_requests < plan.workload.requests:
            done = f"{num_requests} of a cell's {plan.workload.requests} requests"
        else:
            done = f"{num_rounds} of {plan.rounds} rounds"
        problems.append(f"set {name!r} had time for only {done}; for more, raise {limits} and use another --work-dir")
    return problems
