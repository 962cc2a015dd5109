"""The words and table rows that the terminal and the web page share."""

import shlex

from kvferry.tools.sweep.cell import Cell
from kvferry.tools.sweep.plan import ROLES, EnvironmentSet, Plan, label
from kvferry.tools.sweep.report.figures import figures
from kvferry.tools.sweep.report.series import Point, Series
from kvferry.tools.sweep.report.summary import Combination, Summary

COLUMNS = ("set", "tokens", "status", "GB/s", "p10", "p90", "total", "ms", "n", "transport")
NUMERIC = frozenset(COLUMNS) - {"set", "status", "transport"}
LEGEND = (
    "GB/s: one rank's median rate. p10: its slow tail. p90: its fast tail. total: all ranks. ms: median latency. "
    "n: samples."
)
_FIGURES = ("per_gpu_BW_GBps", "p10_BW_GBps", "p90_BW_GBps", "aggregate_BW_GBps", "latency_ms")


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def variables(env_set: EnvironmentSet) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in env_set.env.items()) or "no variables"


def cell_name(cell: Cell) -> str:
    return f"{label(cell.backend)}, {cell.set.name}, {cell.length} tokens"


def describe_workload(plan: Plan, memory: str) -> str:
    place = "two Slurm nodes" if plan.cluster else "one host"
    line = f"{plan.workload.geometry.name} on {place}, {memory} memory."
    for role in ROLES:
        side = plan.workload.side(role)
        line += f" {role.capitalize()}: TP{side.tp} PP{side.pp} {side.layout}, {side.block} tokens a block."
    return line


def subtitle(summary: Summary) -> str:
    if summary.plan is None:
        return ""
    memories = sorted({point.cell.memory for series in summary.series for point in series.points} - {""})
    return describe_workload(summary.plan, " and ".join(memories) or summary.plan.workload.memory)


def row(point: Point) -> list[str]:
    cell, known = point.cell, figures(point)
    rates = [number(known[key]) for key in _FIGURES]
    return [cell.set.name, str(cell.length), cell.status, *rates, str(len(cell.samples)), point.transport or "-"]


def flags(series: Series) -> str:
    return ", ".join(dict.fromkeys(flag for point in series.points for flag in point.flags))


def warnings(combination: Combination) -> list[str]:
    return [f"{series.set.name}: {flags(series)}" for series in combination.series if flags(series)]


def failures(combination: Combination) -> list[str]:
    """One line for all lengths that failed alike."""
    lengths: dict[tuple[str, str, str], list[str]] = {}
    for series in combination.series:
        for cell in series.failures:
            lengths.setdefault((cell.status, cell.set.name, cell.reason), []).append(str(cell.length))
    return [f"{status} {name} at {', '.join(at)} tokens: {reason}" for (status, name, reason), at in lengths.items()]
