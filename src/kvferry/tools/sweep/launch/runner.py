"""Runs the cells that have no settled result, stores each as it ends, and shows the progress."""

import time
from contextlib import closing, suppress

from kvferry.process import Interrupted, SignalTrap
from kvferry.tools.sweep.cell import Cell
from kvferry.tools.sweep.launch.commands import Launcher
from kvferry.tools.sweep.launch.rank_group import RankGroup
from kvferry.tools.sweep.plan import EnvironmentSet, label
from kvferry.tools.sweep.report import text
from kvferry.tools.sweep.store import Store


class Runner:
    def __init__(self, launcher: Launcher, store: Store, trap: SignalTrap) -> None:
        self._plan, self._launcher, self._store, self._trap = launcher.plan, launcher, store, trap
        self._settled = store.settled()
        self._num_done, self._num_cells = len(self._settled), len(self._plan.cells())
        self._last_notice = ""

    def run(self) -> None:
        """Returns early, with every process ended, when interrupted."""
        if self._settled:
            progress = f"{self._num_done} of {self._num_cells} cells"
            say(f"Resuming: {self._store.root} has {progress}. Another --work-dir starts afresh.")
        try:
            for env_set in self._plan.sets:
                deadline = time.monotonic() + self._plan.sweep_s
                for backend in self._plan.backends:
                    self._run_lengths(env_set, backend, deadline)
        except Interrupted:
            say(f"Interrupted after {self._num_done} of {self._num_cells} cells. The same command resumes.")

    def _run_lengths(self, env_set: EnvironmentSet, backend: str, deadline: float) -> None:
        lengths = [length for length in self._plan.lengths if (env_set.name, backend, length) not in self._settled]
        while lengths and time.monotonic() < deadline:
            self._trap.check()
            say(f"Starting {label(backend)}, {env_set.name}: {text.variables(env_set)}")
            with closing(RankGroup(self._launcher, self._store, self._trap, env_set, backend, deadline)) as group:
                group.start()
                self._note_devices(list(group.devices.values()))
                cannot_start = bool(group.failures)  # Then every length gets this failure, with no further launch.
                self._record(group.run(lengths.pop(0)))
                while lengths and (cannot_start or not group.failures) and time.monotonic() < deadline:
                    self._record(group.run(lengths.pop(0)))
        reason = f"run.max_sweep_s ({self._plan.sweep_s:g} s) passed first"
        for length in lengths:
            self._record(Cell(env_set, backend, length, "NO_DATA", reason))

    def _record(self, cell: Cell) -> None:
        self._store.append(cell)
        self._num_done += 1
        result = cell.reason or f"{text.number(cell.rate)} GB/s a rank"
        say(f"[{self._num_done}/{self._num_cells}] {text.cell_name(cell)}: {cell.status} {result}")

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
