"""How rounds share out the requests, end and resume. The ranks are stand-ins, so that many launches are quick."""

import math
import signal
from types import SimpleNamespace

import pytest

from kvferry.process import SignalTrap
from kvferry.tools.sweep.cell import Cell, Sample
from kvferry.tools.sweep.config.load import load_sweep
from kvferry.tools.sweep.launch import runner, time_budget
from kvferry.tools.sweep.launch.commands import Launcher
from kvferry.tools.sweep.report.summary import summarize
from kvferry.tools.sweep.report.verdict import Outcome
from kvferry.tools.sweep.store import Store
from tests.tools.sweep.support import write_config


@pytest.fixture
def clock(monkeypatch):
    """The runner's time, which only the stand-ins advance."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in (runner, time_budget):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def sweep(tmp_path, monkeypatch, clock):
    """Runs sets with these rates, for 8 requests a cell. Returns the names of the sets launched, and the summary."""

    def run(rates, interrupt_in=None, fail_in=None, start_s=0, request_s=0, job_s=math.inf):
        launched, trap = [], SignalTrap()

        class Ranks:
            def __init__(self, launcher, store, trap, env_set, backend, deadline):
                self.env_set, self.failures, self.devices = env_set, [], {}

            def start(self):
                launched.append(self.env_set.name)
                clock.now += start_s

            def run(self, length, timed, spent_s):
                if len(launched) == fail_in:
                    self.failures.append("stuck")
                    return Cell(self.env_set, "tcp", length, "TIMEOUT", "stuck")
                samples = tuple(Sample(number, 0, 10**9, 1 / rates[self.env_set.name]) for number in timed)
                clock.now += request_s * len(timed)
                return Cell(self.env_set, "tcp", length, "PASS", "", samples, "tcp", timed_s=request_s * len(timed))

            def close(self):
                if len(launched) == interrupt_in:
                    trap.caught = signal.SIGINT

        monkeypatch.setattr(runner, "RankGroup", Ranks)
        sets = {name: {"NAME": name} for name in rates}
        config = write_config(tmp_path, lengths=[16], sets=sets, test_matrix={"num_requests_per_length": 8})
        plan, root, _ = load_sweep(config, local=True)
        with Store(root).claim(plan):
            runner.Runner(Launcher(plan), Store(root), trap, job_s).run()
        return "".join(launched), summarize(root)

    return run


def requests(summary):
    return [[sample.request for sample in series.longest.cell.samples] for series in summary.series]


def outcomes(summary):
    return {other.rival.set.name: other.outcome for other in summary.combinations[0].verdict.others}


def test_the_sets_take_turns_in_a_changing_order_and_get_all_of_their_requests(sweep):
    launched, summary = sweep({"a": 1, "b": 1, "c": 1.5})
    assert launched == "".join(["abc", "cba", "bca", "acb", "cab", "bac"])
    assert requests(summary) == [list(range(8))] * 3
    assert outcomes(summary) == {"a": Outcome.SLOWER, "b": Outcome.SLOWER}


def test_a_lone_set_is_launched_once(sweep):
    assert sweep({"a": 1})[0] == "a"


def test_a_sweep_that_is_interrupted_within_a_round_does_not_pass_and_resumes_to_a_verdict(sweep):
    _, summary = sweep({"a": 1.2, "b": 1}, interrupt_in=3)
    assert not summary.passed
    assert "the sweep has not finished: 2 of its cells have rounds still to run" in summary.problems
    launched, summary = sweep({"a": 1.2, "b": 1})
    assert len(launched) == 7
    assert summary.passed
    assert requests(summary) == [list(range(8))] * 2
    assert outcomes(summary) == {"b": Outcome.SLOWER}


def test_a_failure_in_a_later_round_fails_the_cell_until_a_rerun_starts_it_afresh(sweep):
    launched, summary = sweep({"a": 1, "b": 1}, fail_in=3)
    assert launched == "abbaaaa"
    assert [series.status for series in summary.series] == ["PASS", "TIMEOUT"]
    launched, summary = sweep({"a": 1, "b": 1})
    assert launched == "bbbbb"
    assert requests(summary) == [list(range(8))] * 2


def test_a_set_that_is_added_later_is_not_compared_with_the_earlier_ones(sweep):
    sweep({"a": 1, "b": 1})
    launched, summary = sweep({"a": 1, "b": 1, "c": 1.5})
    assert set(launched) == {"c"}
    assert outcomes(summary) == {"a": Outcome.UNDECIDED, "b": Outcome.UNDECIDED}


@pytest.mark.parametrize(("start_s", "request_s"), [(50, 0), (40, 5), (5, 20), (100, 5), (170, 1)])
def test_a_set_that_fits_max_sweep_s_in_one_launch_passes_within_it_in_rounds(sweep, clock, start_s, request_s):
    _, summary = sweep({"a": 1, "b": 1}, start_s=start_s, request_s=request_s)
    assert clock.now <= 2 * 180
    assert summary.passed


def test_slow_launches_mean_fewer_rounds_with_all_of_the_requests(sweep):
    _, summary = sweep({"a": 3, "b": 1}, start_s=45, request_s=1)
    assert requests(summary) == [list(range(8))] * 2
    assert summary.problems[0].startswith("set 'a' had time for only 3 of 5 rounds; for more, raise run.max_sweep_s")
    assert outcomes(summary) == {"b": Outcome.SLOWER}


def test_the_report_says_when_there_was_no_time_for_all_requests(sweep):
    _, summary = sweep({"a": 1, "b": 1}, start_s=100)
    assert summary.problems[0].startswith("set 'a' had time for only 2 of a cell's 8 requests")


def test_the_rounds_fit_the_time_of_the_job(sweep, clock):
    _, summary = sweep({"a": 1, "b": 1, "c": 1}, start_s=20, request_s=1, job_s=240)
    assert clock.now <= 240
    assert requests(summary) == [list(range(8))] * 3


def test_a_set_that_ran_alone_is_not_said_to_have_lacked_time(sweep):
    sweep({"a": 1})
    assert sweep({"a": 1, "b": 1})[1].problems == ()
