"""Runs the cells that are not complete, round by round. It stores each as it grows, and shows the progress."""

import math
import time
from contextlib import closing, suppress

from msgspec.structs import replace

from kvferry.process import Interrupted, SignalTrap
from kvferry.tools.sweep.cell import Cell
from kvferry.tools.sweep.launch.commands import Launcher
from kvferry.tools.sweep.launch.rank_group import RankGroup
from kvferry.tools.sweep.launch.time_budget import TimeBudget
from kvferry.tools.sweep.plan import label
from kvferry.tools.sweep.report import text
from kvferry.tools.sweep.store import Store


class Runner:
    """A round launches each backend in each set once, for a share of each cell's requests.

    Where time is short there are fewer rounds, with larger shares, and at last fewer requests.
    A rerun goes on with new round numbers, so launches that have the same number ran close together.
    """

    def __init__(self, launcher: Launcher, store: Store, trap: SignalTrap, job_deadline: float = math.inf) -> None:
        """`job_deadline` is when Slurm ends the job, by `time.monotonic`."""
        self._plan, self._launcher, self._store, self._trap = launcher.plan, launcher, store, trap
        kept = store.settled()
        self._is_resuming = bool(kept)
        self._next_round = 1 + max((number for cell in kept.values() for number in cell.rounds), default=0)
        fresh = (Cell(*place, "NO_DATA", num_pending=self._plan.workload.requests) for place in self._plan.cells())
        self._cells = {cell.key: kept.get(cell.key, cell) for cell in fresh}
        self._budget = TimeBudget(self._plan, job_deadline)
        self._last_notice = ""

    def run(self) -> None:
        """Returns early, with every process ended, when interrupted."""
        if self._is_resuming:
            say(f"Resuming: {self._store.root} has {self._progress} cells. Another --work-dir starts afresh.")
        try:
            while pending := [cell for cell in self._cells.values() if cell.num_pending]:
                num_left = max(map(self._num_rounds_left, pending))
                if self._plan.rounds > 1:
                    say(f"Round {self._plan.rounds - num_left + 1} of {self._plan.rounds}.")
                self._run_round(self._next_round, pending)
                self._next_round += 1
        except Interrupted:
            say(f"Interrupted after {self._progress} cells. The same command resumes.")

    @property
    def _num_complete(self) -> int:
        return sum(1 for cell in self._cells.values() if not cell.num_pending)

    @property
    def _progress(self) -> str:
        return f"{self._num_complete} of {len(self._cells)}"

    def _num_rounds_left(self, cell: Cell) -> int:
        return max(1, self._plan.rounds - len(set(cell.rounds)))

    def _run_round(self, number: int, pending: list[Cell]) -> None:
        num_rounds = {}
        for name in dict.fromkeys(cell.set.name for cell in pending):
            wanted = max(self._num_rounds_left(cell) for cell in pending if cell.set.name == name)
            num_rounds[name] = self._budget.num_rounds(name, pending, wanted)
        for env_set, backend in self._plan.launches(number):
            cells = [cell for cell in pending if (cell.set, cell.backend) == (env_set, backend)]
            if not cells:
                continue
            has_run = all(cell.rounds for cell in cells)
            if has_run and not self._budget.allows_launch(cells, num_rounds[env_set.name]):
                self._end_early(cells)
            else:
                self._run_lengths(cells, number, num_rounds[env_set.name])

    def _run_lengths(self, cells: list[Cell], number: int, num_rounds: int) -> None:
        """Runs one round's share of the cells of one backend in one set."""
        env_set, backend = cells[0].set, cells[0].backend
        began, requests_s = time.monotonic(), 0.0
        deadline = began + self._budget.seconds_left(env_set.name)
        while cells and time.monotonic() < deadline:
            self._trap.check()
            say(f"Starting {label(backend)}, {env_set.name}: {text.variables(env_set)}")
            with closing(RankGroup(self._launcher, self._store, self._trap, env_set, backend, deadline)) as group:
                group.start()
                self._note_devices(list(group.devices.values()))
                cannot_start = bool(group.failures)  # Then every length gets this failure, with no further launch.
                requests_s += self._run_share(group, cells.pop(0), number, num_rounds)
                while cells and (cannot_start or not group.failures) and time.monotonic() < deadline:
                    requests_s += self._run_share(group, cells.pop(0), number, num_rounds)
        seconds = time.monotonic() - began
        self._budget.charge(env_set.name, backend, seconds, overhead_s=seconds - requests_s)
        self._end_early(cells)

    def _run_share(self, group: RankGroup, cell: Cell, number: int, num_rounds: int) -> float:
        """Returns the seconds that no later round spends again: those of the timed requests, or all of a failure's."""
        began = time.monotonic()
        if num_rounds < self._num_rounds_left(cell):
            cell = replace(cell, short_of_time=True)
        num_requests = math.ceil(cell.num_pending / min(num_rounds, self._num_rounds_left(cell)))
        share = group.run(cell.length, range(len(cell.rounds), len(cell.rounds) + num_requests), cell.timed_s)
        self._record(cell.extended(share, number, num_requests))
        return share.timed_s if share.status == "PASS" else time.monotonic() - began

    def _end_early(self, cells: list[Cell]) -> None:
        """There is no time for more. A cell that has passed so far keeps its figures."""
        reason = f"run.max_sweep_s ({self._plan.sweep_s:g} s) passed first"
        for cell in cells:
            self._record(replace(cell, num_pending=0, short_of_time=True, reason="" if cell.rounds else reason))

    def _record(self, cell: Cell) -> None:
        self._store.append(cell)
        self._cells[cell.key] = cell
        if not cell.num_pending:
            result = cell.reason or f"{text.number(cell.rate)} GB/s a rank"
            say(f"[{self._num_complete}/{len(self._cells)}] {text.cell_name(cell)}: {cell.status} {result}")

    def _note_devices(self, devices: list[str]) -> None:
        num_gpus = len(set(devices) - {"cpu"})
        notice = self._last_notice
        if "cpu" in devices and self._plan.workload.memory == "auto":
            notice = "found no GPU that torch can use, so pools are in host memory"
        elif not self._launcher.hosts and 0 < num_gpus < len(devices):
            notice = f"{len(devices)} ranks share {num_gpus} {'GPU' if num_gpus == 1 else 'GPUs'}"
        if notice != self._last_notice:
            say(f"note: {notice}")
        self._last_notice = notice


def say(line: str) -> None:
    """Prints, and carries on if the terminal has gone away."""
    with suppress(OSError):
        print(line, flush=True)
