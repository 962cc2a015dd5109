"""How rounds share out the requests, end and resume. The ranks are stand-ins, so that many launches are quick."""

import signal

import pytest

from kvferry.process import SignalTrap
from kvferry.tools.sweep.cell import Cell, Sample
from kvferry.tools.sweep.config.load import load_sweep
from kvferry.tools.sweep.launch import runner
from kvferry.tools.sweep.launch.commands import Launcher
from kvferry.tools.sweep.report.summary import summarize
from kvferry.tools.sweep.report.verdict import Outcome
from kvferry.tools.sweep.store import Store
from tests.tools.sweep.support import write_config


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Runs sets with these rates, for 8 requests a cell. Returns the names of the sets launched, and the summary."""

    def run(rates, interrupt_in=None, fail_in=None):
        launched, trap = [], SignalTrap()

        class Ranks:
            def __init__(self, launcher, store, trap, env_set, backend, deadline):
                self.env_set, self.failures, self.devices = env_set, [], {}

            def start(self):
                launched.append(self.env_set.name)

            def run(self, length, timed):
                if len(launched) == fail_in:
                    self.failures.append("stuck")
                    return Cell(self.env_set, "tcp", length, "TIMEOUT", "stuck")
                samples = tuple(Sample(number, 0, 10**9, 1 / rates[self.env_set.name]) for number in timed)
                return Cell(self.env_set, "tcp", length, "PASS", "", samples, "tcp")

            def close(self):
                if len(launched) == interrupt_in:
                    trap.caught = signal.SIGINT

        monkeypatch.setattr(runner, "RankGroup", Ranks)
        sets = {name: {"NAME": name} for name in rates}
        config = write_config(tmp_path, lengths=[16], sets=sets, test_matrix={"num_requests_per_length": 8})
        plan, root, _ = load_sweep(config, local=True)
        with Store(root).claim(plan):
            runner.Runner(Launcher(plan), Store(root), trap).run()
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
