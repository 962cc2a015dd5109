"""The time that is left to each set and to the job, and how many more rounds fit in it."""

import time
from collections.abc import Sequence

from kvferry.tools.sweep.cell import Cell
from kvferry.tools.sweep.plan import Plan

_MARGIN = 0.5
"""Room is left for the last launches to take this much longer than the earlier ones suggest."""


class TimeBudget:
    """All rounds of a set share its `max_sweep_s`. Times are foreseen from the launches so far, and start at zero."""

    def __init__(self, plan: Plan, job_deadline: float) -> None:
        self._job_deadline = job_deadline
        self._seconds_left = {env_set.name: plan.sweep_s for env_set in plan.sets}
        self._overheads: dict[tuple[str, str], float] = {}

    def seconds_left(self, set_name: str) -> float:
        return self._seconds_left[set_name]

    def charge(self, set_name: str, backend: str, seconds: float, overhead_s: float) -> None:
        """Counts a launch. `overhead_s` of its seconds recur in every round: starting, warming up and ending."""
        self._seconds_left[set_name] -= seconds
        self._overheads[set_name, backend] = overhead_s

    def num_rounds(self, set_name: str, pending: Sequence[Cell], wanted: int) -> int:
        """The most rounds, up to `wanted`, in which the set and the job can run all that is pending.

        If not even one can, fewer rounds would not help, so it is `wanted`.
        """
        of_set = [cell for cell in pending if cell.set.name == set_name]
        for count in range(wanted, 0, -1):
            fits_set = (count + _MARGIN) * self._round_s(of_set, count) <= self.seconds_left(set_name)
            fits_job = (count + _MARGIN) * self._round_s(pending, count) <= self._job_deadline - time.monotonic()
            if fits_set and fits_job:
                return count
        return wanted

    def allows_launch(self, cells: Sequence[Cell], num_rounds: int) -> bool:
        """Whether there is time for the next of `num_rounds` launches, for these cells of one backend in one set."""
        seconds_left = min(self.seconds_left(cells[0].set.name), self._job_deadline - time.monotonic())
        return (1 + _MARGIN) * self._round_s(cells, num_rounds) < seconds_left

    def _round_s(self, cells: Sequence[Cell], num_rounds: int) -> float:
        launches = {(cell.set.name, cell.backend) for cell in cells}
        overhead_s = sum(self._overheads.get(launch, 0.0) for launch in launches)
        pending_s = sum(cell.num_pending * cell.timed_s / len(cell.rounds) for cell in cells if cell.rounds)
        return overhead_s + pending_s / num_rounds
