"""The verdicts in words: the recommendation that leads every report, and each combination's best set."""

from collections.abc import Iterator

from kvferry.tools.sweep import noise
from kvferry.tools.sweep.plan import label
from kvferry.tools.sweep.report import text
from kvferry.tools.sweep.report.series import Series
from kvferry.tools.sweep.report.summary import Summary
from kvferry.tools.sweep.report.verdict import Comparison, Outcome, Verdict

_NOTHING_PASSED = "No environment set passed at every length."
_WIDE_BOUND = 1.25


def recommendation(summary: Summary) -> list[str]:
    """A headline, and then the reasons."""
    among_backends = summary.verdict
    if among_backends is None:
        return [f"No recommendation. {_NOTHING_PASSED}"]
    best = among_backends.best
    among_sets = summary.verdict_on_sets(best)
    backend, env_set = label(best.backend), best.set.name
    lines = [_headline(among_backends, among_sets), f"  {env_set}: {_rate(best)}, with {text.variables(best.set)}"]
    lines += [_compared(backend, label(other.rival.backend), other) for other in among_backends.others]
    return [*lines, *_sets_compared(among_sets), *_caveats(summary, best)]


def best_set(verdict: Verdict | None) -> list[str]:
    """For one combination: a headline, and then the reasons."""
    if verdict is None:
        return [_NOTHING_PASSED]
    best = verdict.best
    if verdict.is_clear:
        headline = f"Best: {best.set.name}"
    elif verdict.rivals(Outcome.UNDECIDED):
        headline = f"No verdict. The highest rate: {best.set.name}"
    else:
        headline = f"A tie: {', '.join(_tied_sets(verdict))}. The highest rate: {best.set.name}"
    lines = [f"{headline}, {_rate(best)}", f"  {text.variables(best.set)}"]
    return [*lines, *_sets_compared(verdict)]


def _headline(among_backends: Verdict, among_sets: Verdict) -> str:
    backend, env_set = label(among_sets.best.backend), among_sets.best.set.name
    if among_backends.rivals(Outcome.UNDECIDED):
        return f"No verdict. {backend} with set {env_set} had the highest rate, which may be luck."
    if among_sets.rivals(Outcome.UNDECIDED):
        headline = f"Use {backend}, with no verdict on its sets. The rate of {env_set} was highest, which may be luck."
    elif len(among_sets.others) > 1 and not among_sets.rivals(Outcome.SLOWER):
        headline = f"Use {backend} with any set that passed: they tie."
    elif tied_sets := _tied_sets(among_sets):
        headline = f"Use {backend} with set {' or '.join(tied_sets)}: they tie."
    else:
        headline = f"Use {backend} with set {env_set}."
    if tied_backends := [label(series.backend) for series in among_backends.rivals(Outcome.TIED)]:
        return f"{headline} {' or '.join(tied_backends)} would do as well."
    return headline


def _tied_sets(verdict: Verdict) -> list[str]:
    """The best set and those that tie with it, if any do. They are in the order of their names, which is no ranking."""
    tied = verdict.rivals(Outcome.TIED)
    return sorted(series.set.name for series in (verdict.best, *tied)) if tied else []


def _rate(series: Series) -> str:
    transport = series.longest.transport or "an unknown transport"
    return f"{text.number(series.rate)} GB/s a rank at {series.longest.cell.length} tokens over {transport}"


def _sets_compared(verdict: Verdict) -> Iterator[str]:
    """A line for each rival, but one for all those that run like the best."""
    best = verdict.best
    alike = [other for other in verdict.others if best.runs_like(other.rival)]
    if alike:
        yield _compared(best.set.name, ", ".join(other.rival.set.name for other in alike), alike[0])
    for other in verdict.others:
        if other not in alike:
            yield _compared(best.set.name, other.rival.set.name, other)


def _compared(best: str, rival: str, comparison: Comparison) -> str:
    lead = comparison.lead
    if comparison.outcome is Outcome.UNDECIDED:
        return f"  {best} and {rival} ran in too few of the same rounds to tell a lead from noise."
    if lead is None:
        return f"  {best} ties with {rival}: they differ in nothing that the backend reads."
    bounds = f"{text.number(lead.low)}x to {text.number(lead.high)}x"
    if comparison.outcome is Outcome.SLOWER:
        return f"  {best} is {text.number(lead.ratio)}x as fast as {rival} (with the noise, {bounds})."
    if lead.low > 1:
        return f"  {best} ties with {rival}: its lead is too small to matter ({bounds})."
    return f"  {best} ties with {rival}: its lead is within the noise ({bounds})."


def _caveats(summary: Summary, best: Series) -> Iterator[str]:
    if flags := text.flags(best):
        yield f"  Mind its flags: {flags}."
    if any(series.failures for series in summary.series):
        yield "  Sets with a cell that failed or did not run are left out."
    verdicts = [summary.verdict, *(combination.verdict for combination in summary.combinations)]
    comparisons = [other for verdict in verdicts if verdict for other in verdict.others]
    if any(other.outcome is Outcome.TIED and other.lead and other.lead.high > _WIDE_BOUND for other in comparisons):
        yield "  The noise is large enough to hide a real lead. More run.rounds, or quieter nodes, would reduce it."
    if all(other.outcome is not Outcome.UNDECIDED for other in comparisons):
        return
    if any(series.status == "PASS" and not series.longest.cell.rounds for series in summary.series):
        yield "  Some of these results have no rounds: each set was launched only once, and launches differ by chance."
    num_rounds = noise.rounds_needed(len(summary.series))
    yield (
        f"  A verdict takes {num_rounds} shared rounds. Finish the sweep, or else run it in another --work-dir, "
        f"with num_requests_per_length and any run.rounds at {num_rounds} or more, "
        "and a run.max_sweep_s that leaves time for them."
    )
