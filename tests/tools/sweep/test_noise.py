"""The verdicts on seeded, synthetic timings, taken in the order in which a sweep would launch."""

import math
import random

import pytest

from kvferry.tools.sweep.cell import Cell, Sample
from kvferry.tools.sweep.noise import critical_t, rounds_needed
from kvferry.tools.sweep.plan import EnvironmentSet, Plan
from kvferry.tools.sweep.report.series import Point, Series
from kvferry.tools.sweep.report.verdict import Outcome, judge

# Each gives the logarithm of the factor by which chance changes a launch's rate. `moment` counts the launches.
NOISES = {
    "normal": lambda rng, moment: rng.gauss(0, 0.15),
    "fast or slow": lambda rng, moment: rng.choice((0, -0.3)) + rng.gauss(0, 0.005),
    "rare stalls": lambda rng, moment: rng.gauss(0, 0.03) - (rng.expovariate(1) if rng.random() < 0.15 else 0),
    "steady drift": lambda rng, moment: -0.08 * moment + rng.gauss(0, 0.01),
    "a neighbour comes and goes": lambda rng, moment: 0.4 * math.sin(moment / 3) + rng.gauss(0, 0.02),
}


def simulate(rng, rates, noise):
    """The verdict on sets with these true rates, after the default number of rounds. A launch's requests agree."""
    sets = tuple(EnvironmentSet(str(index), {"UCX_TLS": str(index)}) for index in range(len(rates)))
    plan = Plan(None, ("nixl",), (16,), sets, 1, 2, None, None, rounds_needed(len(rates)) + 1)
    rounds = tuple(range(1, plan.rounds + 1))
    samples, moment = [[] for _ in sets], rng.randrange(20)
    for request, number in enumerate(rounds):
        for env_set, _ in plan.launches(number):
            moment += 1
            index = int(env_set.name)
            samples[index].append(Sample(request, 0, 10**9, math.exp(-noise(rng, moment)) / rates[index]))
    cells = [Cell(s, "nixl", 16, "PASS", "", tuple(samples[int(s.name)]), "nixl", rounds=rounds) for s in sets]
    return judge([Series(cell.set, (Point(cell, "", []),)) for cell in cells], len(sets))


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(("num_sets", "num_sweeps"), [(2, 500), (3, 300), (6, 200), (24, 100)])
def test_equal_sets_hardly_ever_get_any_lead(noise, num_sets, num_sweeps):
    rng = random.Random(num_sets)
    verdicts = [simulate(rng, [10] * num_sets, NOISES[noise]) for _ in range(num_sweeps)]
    assert len([verdict for verdict in verdicts if verdict.rivals(Outcome.SLOWER)]) <= 0.02 * num_sweeps


@pytest.mark.parametrize(("lead", "spread"), [(1.15, 0.02), (1.4, 0.05), (3, 0.15)])
@pytest.mark.parametrize("num_sets", [2, 6, 24])
def test_a_real_lead_is_found_through_noise_and_drift(lead, spread, num_sets):
    def noise(rng, moment):
        return rng.gauss(0, spread) - 0.05 * moment / num_sets

    rng = random.Random(num_sets)
    verdicts = [simulate(rng, [10] * (num_sets - 1) + [10 * lead], noise) for _ in range(40)]
    assert {verdict.best.set.name for verdict in verdicts} == {str(num_sets - 1)}
    outcomes = [other.outcome for verdict in verdicts for other in verdict.others]
    assert outcomes.count(Outcome.SLOWER) >= 0.8 * len(outcomes)


@pytest.mark.parametrize(
    ("chance", "degrees", "tabulated"), [(0.025, 1, 12.706), (0.005, 2, 9.925), (0.005, 4, 4.604), (0.0005, 7, 5.408)]
)
def test_critical_values_are_those_of_the_tables(chance, degrees, tabulated):
    assert critical_t(chance, degrees) == pytest.approx(tabulated, abs=0.002)
