"""Tells a real difference in rate from noise.

The requests of one launch share its processes, their memory and their moment, so a launch counts as one measurement.
Two rivals are compared by the ratio of their rates in each round that they share, which cancels slow drift.
"""

import math
import statistics
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

FALSE_LEAD_CHANCE = 0.01
"""The chance that noise gives any lead at all in a sweep of equal rivals."""
MIN_LEAD = 1.05
MIN_LEAD_IN_FEW_ROUNDS = 2.0
MIN_ROUNDS = 3


@dataclass(frozen=True)
class Lead:
    """How many times as fast one rival is as another."""

    ratio: float
    """The geometric mean over their shared rounds."""
    low: float
    high: float
    """`low` and `high` bound the true ratio, in all of a sweep's comparisons at once."""
    has_enough_rounds: bool

    @property
    def is_real(self) -> bool:
        return self.low > 1 and self.ratio > (MIN_LEAD if self.has_enough_rounds else MIN_LEAD_IN_FEW_ROUNDS)


def rounds_needed(num_rivals: int) -> int:
    """The rounds in which luck hardly ever gives one rival a steady lead over an equal one.

    A launch is often either fast or slow, with little between. If a coin decides which, one rival is fast and the
    other slow in one round of four. A run of such rounds looks exact to a t-test.
    """
    return math.ceil(math.log(_num_ordered_pairs(num_rivals) / FALSE_LEAD_CHANCE, 4))


def lead(first: Mapping[int, float], second: Mapping[int, float], num_rivals: int) -> Lead | None:
    """A paired t-test on rates by round, with Bonferroni's correction. None if too few rounds have both rivals."""
    logs = [math.log(first[number] / second[number]) for number in first.keys() & second.keys()]
    if len(logs) < MIN_ROUNDS:
        return None
    mean = statistics.fmean(logs)
    t = critical_t(FALSE_LEAD_CHANCE / _num_ordered_pairs(num_rivals), len(logs) - 1)
    margin = min(t * statistics.stdev(logs) / math.sqrt(len(logs)), 100)  # beyond it, `exp` may overflow
    has_enough_rounds = len(logs) >= rounds_needed(num_rivals)
    return Lead(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin), has_enough_rounds)


@cache
def critical_t(chance: float, degrees: int) -> float:
    """The value that Student's t exceeds with this chance, rounded up to a thousandth."""
    return bisect_left(range(10**9), -chance, key=lambda thousandths: -_tail(thousandths / 1000, degrees)) / 1000


def _tail(t: float, degrees: int) -> float:
    """The chance that Student's t exceeds `t`, by its finite series for whole degrees of freedom."""
    angle = math.atan(t / math.sqrt(degrees))
    first_power = degrees % 2
    term, total = math.cos(angle) ** first_power, 0.0
    for power in range(first_power, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    within = math.sin(angle) * total
    if degrees % 2:
        within = (angle + within) * 2 / math.pi
    return (1 - within) / 2


def _num_ordered_pairs(num_rivals: int) -> int:
    return max(1, num_rivals * (num_rivals - 1))
