"""Which of some rivals is the fastest, and what the measurements show about each of the others."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from kvferry.tools.sweep import noise
from kvferry.tools.sweep.report.series import Series


class Outcome(StrEnum):
    SLOWER = "slower"
    TIED = "tied"
    UNDECIDED = "undecided"
    """The two share too few rounds for a verdict."""


@dataclass(frozen=True)
class Comparison:
    """Of the fastest rival with another. `lead` is None where it cannot be measured, or cannot exist."""

    rival: Series
    outcome: Outcome
    lead: noise.Lead | None = None


@dataclass(frozen=True)
class Verdict:
    best: Series
    """The one with the highest median. That may be luck, unless it is `is_clear`."""
    others: tuple[Comparison, ...]

    @property
    def is_clear(self) -> bool:
        return all(other.outcome is Outcome.SLOWER for other in self.others)

    def rivals(self, *outcomes: Outcome) -> list[Series]:
        return [other.rival for other in self.others if other.outcome in outcomes]


def judge(rivals: Iterable[Series], num_rivals: int) -> Verdict | None:
    """Among those that pass at every length, by their rate at the longest. `num_rivals` counts the whole sweep's."""
    ranking = sorted((series for series in rivals if series.status == "PASS"), key=lambda series: -series.rate)
    if not ranking:
        return None
    best, *others = ranking
    return Verdict(best, tuple(_compare(best, other, num_rivals) for other in others))


def _compare(best: Series, rival: Series, num_rivals: int) -> Comparison:
    if best.runs_like(rival):
        return Comparison(rival, Outcome.TIED)
    lead = noise.lead(best.longest.cell.rates_by_round(), rival.longest.cell.rates_by_round(), num_rivals)
    if lead and lead.is_real:
        return Comparison(rival, Outcome.SLOWER, lead)
    if lead and lead.has_enough_rounds:
        return Comparison(rival, Outcome.TIED, lead)
    return Comparison(rival, Outcome.UNDECIDED)
