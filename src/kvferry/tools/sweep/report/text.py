"""The words and table rows that the terminal and the web page share."""

import shlex

from kvferry.tools.sweep.cell import Cell
from kvferry.tools.sweep.plan import ROLES, EnvironmentSet, Plan, label
from kvferry.tools.sweep.report.results import figures
from kvferry.tools.sweep.report.summary import Combination, Point, Summary

COLUMNS = ("set", "tokens", "status", "GB/s", "p90", "total", "ms", "n", "transport")
NUMERIC = frozenset(COLUMNS) - {"set", "status", "transport"}
LEGEND = "GB/s and p90: one rank's median and 90th percentile. total: all ranks. ms: median latency. n: samples."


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
    rates = [number(known[key]) for key in ("per_gpu_BW_GBps", "p90_BW_GBps", "aggregate_BW_GBps", "latency_ms")]
    return [cell.set.name, str(cell.length), cell.status, *rates, str(len(cell.samples)), point.transport or "-"]


def verdict(combination: Combination) -> list[str]:
    """The best set, its variables, and how sure its lead is."""
    best, ranking, ties = combination.best, combination.ranking, combination.ties
    if best is None:
        return ["No environment set passed at every length."]
    point = best.longest
    lines = [
        f"Best: {best.set.name}, {number(best.rate)} GB/s a rank at {point.cell.length} tokens "
        f"over {point.transport or 'an unknown transport'}",
        f"  {variables(best.set)}",
    ]
    if ties:
        lines.append(f"  Its lead over {', '.join(series.set.name for series in ties)} is within the noise.")
    slower = [series for series in ranking[1:] if series not in ties and series.rate]
    if slower:
        lines.append(f"  It is {best.rate / slower[0].rate:.2f}x as fast as {slower[0].set.name}.")
    return lines


def warnings(combination: Combination) -> list[str]:
    flagged = {s.set.name: dict.fromkeys(flag for p in s.points for flag in p.flags) for s in combination.series}
    return [f"{name}: {', '.join(flags)}" for name, flags in flagged.items() if flags]


def failures(combination: Combination) -> list[str]:
    """One line for all lengths that failed alike."""
    lengths: dict[tuple[str, str, str], list[str]] = {}
    for series in combination.series:
        for cell in series.failures:
            lengths.setdefault((cell.status, cell.set.name, cell.reason), []).append(str(cell.length))
    return [f"{status} {name} at {', '.join(at)} tokens: {reason}" for (status, name, reason), at in lengths.items()]
