"""The files that scripts read: results.json, results.best.json and best.env.

The JSON has the fields of TensorRT-LLM's harness, with their meanings, and more beside them.
"""

import shlex

from kvferry.deployment.nixl_plugin import PLUGIN_VARIABLE
from kvferry.tools.sweep.plan import label, split_backend, swept_variables
from kvferry.tools.sweep.report.advice import recommendation
from kvferry.tools.sweep.report.figures import Json, figures, rounded
from kvferry.tools.sweep.report.series import Series
from kvferry.tools.sweep.report.summary import Summary
from kvferry.tools.sweep.report.verdict import Comparison, Outcome, Verdict
from kvferry.tools.sweep.store import FORMAT


def all_results(summary: Summary) -> Json:
    return {
        "format_version": FORMAT,
        "recommendation": _recommendation(summary),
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
        "recommendation": _recommendation(summary),
        "req_len": summary.lengths[-1],
        "best_per_combination": [_best(c.verdict) for c in summary.combinations if c.verdict],
    }


def best_env(summary: Summary) -> str:
    """The recommendation, and shell lines for the fastest combination's best set. The others' are comments.

    A combination on which its set's variables have no effect comes last.
    """
    winners = [combination.verdict.best for combination in summary.combinations if combination.verdict]
    winners.sort(key=lambda series: (not _has_variables_to_set(series), -series.rate))
    swept = swept_variables(series.set for series in summary.series)
    if any(split_backend(series.backend)[1] for series in summary.series):
        swept.add(PLUGIN_VARIABLE)
    blocks = ["\n".join(f"# {line}" for line in "\n".join(recommendation(summary)).splitlines())]
    for series in winners:
        env = _env(series)
        commands = [f"unset {variable}" for variable in sorted(swept - env.keys())]
        commands += [f"export {variable}={shlex.quote(value)}" for variable, value in env.items()]
        rate = f"{series.rate:.3g} GB/s a rank at {summary.lengths[-1]} tokens"
        heading = f"# {label(series.backend)}: {series.set.name!r}, {rate}"
        prefix = "" if series is winners[0] else "# "
        blocks.append("\n".join([heading, *(prefix + command for command in commands)]))
    return "\n\n".join(blocks) + "\n"


def _has_variables_to_set(series: Series) -> bool:
    return series.longest.cell.used in ("nixl", "ucx") or bool(series.relevant_env)


def _env(series: Series) -> dict[str, str]:
    """The set's variables, and the one that chooses the combination's own plugin."""
    _, plugin = split_backend(series.backend)
    return series.set.env | {PLUGIN_VARIABLE: plugin} if plugin else series.set.env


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


def _recommendation(summary: Summary) -> Json | None:
    among_backends = summary.verdict
    if among_backends is None:
        return None
    among_sets = summary.verdict_on_sets(among_backends.best)
    both = Verdict(among_backends.best, among_backends.others + among_sets.others)
    return {"text": recommendation(summary)[0], **_described(both)}


def _best(verdict: Verdict) -> Json:
    not_slower = verdict.rivals(Outcome.TIED, Outcome.UNDECIDED)
    return {**_described(verdict), "within_noise_of": [series.set.name for series in not_slower]}


def _described(verdict: Verdict) -> Json:
    best, longest = verdict.best, figures(verdict.best.longest)
    return {
        "combination": label(best.backend),
        "best_sweep": best.set.name,
        "env": _env(best),
        **{key: longest[key] for key in ("per_gpu_BW_GBps", "aggregate_BW_GBps", "selected_transport", "flags")},
        "compared_with": [_comparison(other) for other in verdict.others],
    }


def _comparison(comparison: Comparison) -> Json:
    lead = comparison.lead
    return {
        "combination": label(comparison.rival.backend),
        "sweep": comparison.rival.set.name,
        "outcome": comparison.outcome.value,
        "lead": lead and {"ratio": rounded(lead.ratio), "low": rounded(lead.low), "high": rounded(lead.high)},
    }
