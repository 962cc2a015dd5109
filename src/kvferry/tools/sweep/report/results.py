"""The files that scripts read: results.json, results.best.json and best.env.

The JSON has the fields of TensorRT-LLM's harness, with their meanings, and more beside them.
"""

import shlex
from typing import Any

from kvferry.tools.sweep.cell import median, p90
from kvferry.tools.sweep.plan import label, swept_variables
from kvferry.tools.sweep.report.summary import Combination, Point, Series, Summary
from kvferry.tools.sweep.store import FORMAT

Json = dict[str, Any]


def all_results(summary: Summary) -> Json:
    return {
        "format_version": FORMAT,
        "req_len": summary.lengths[-1],
        "by_combination": [
            {"combination": label(combination.backend), "sweeps": [_series(series) for series in combination.series]}
            for combination in summary.combinations
        ],
        "problems": list(summary.problems),
    }


def best_results(summary: Summary) -> Json:
    return {
        "format_version": FORMAT,
        "req_len": summary.lengths[-1],
        "best_per_combination": [_best(c, c.best) for c in summary.combinations if c.best],
    }


def best_env(summary: Summary) -> str:
    """Shell lines for the fastest combination's best set, preferring those over UCX. The others are comments."""
    winners = sorted((c.best for c in summary.combinations if c.best), key=lambda s: (not s.over_ucx, -s.rate))
    swept = swept_variables(series.set for series in summary.series)
    blocks = []
    for series in winners:
        name = label(series.longest.cell.backend)
        commands = [f"unset {variable}" for variable in sorted(swept - series.set.env.keys())]
        commands += [f"export {variable}={shlex.quote(value)}" for variable, value in series.set.env.items()]
        heading = f"# {name}: {series.set.name!r}, {series.rate:.3g} GB/s a rank at {summary.lengths[-1]} tokens"
        prefix = "" if series is winners[0] else "# "
        blocks.append("\n".join([heading, *(prefix + command for command in commands)]))
    return "\n\n".join(blocks or ["# No environment set passed."]) + "\n"


def figures(point: Point) -> Json:
    cell = point.cell
    by_rank = {rank: [sample.rate for sample in cell.samples if sample.rank == rank] for rank in cell.ranks}
    return {
        "req_len": cell.length,
        "status": cell.status,
        "selected_transport": point.transport,
        "flags": point.flags,
        "memory": cell.memory,
        "per_gpu_BW_GBps": _rounded(cell.rate),
        "p90_BW_GBps": _rounded(p90([sample.rate for sample in cell.samples])),
        "aggregate_BW_GBps": _rounded(cell.rate and cell.rate * len(by_rank)),
        "latency_ms": _rounded(median(cell.latencies_ms())),
        "p90_latency_ms": _rounded(p90(cell.latencies_ms())),
        "num_gpus": len(by_rank),
        "num_samples": len(cell.samples),
        "error_detail": cell.reason,
        "by_rank": [
            {"rank": rank, "per_gpu_BW_GBps": _rounded(median(rates)), "p90_BW_GBps": _rounded(p90(rates))}
            for rank, rates in by_rank.items()
        ],
    }


def _series(series: Series) -> Json:
    """The figures of the longest length, with the worst status of all lengths."""
    return {
        "sweep": series.set.name,
        "env": series.set.env,
        **figures(series.longest),
        "status": series.status,
        "error_detail": "; ".join(f"{cell.length} tokens: {cell.reason}" for cell in series.failures),
        "by_length": [figures(point) for point in series.points],
    }


def _best(combination: Combination, best: Series) -> Json:
    longest = figures(best.longest)
    return {
        "combination": label(combination.backend),
        "best_sweep": best.set.name,
        "env": best.set.env,
        **{key: longest[key] for key in ("per_gpu_BW_GBps", "aggregate_BW_GBps", "selected_transport", "flags")},
        "within_noise_of": [series.set.name for series in combination.ties],
    }


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")
