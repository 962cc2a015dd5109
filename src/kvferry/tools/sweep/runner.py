"""Walks the matrix, journals each cell as it ends, and shows the progress."""

import time
from collections.abc import Generator
from contextlib import closing, suppress

from kvferry.tools.sweep import wording
from kvferry.tools.sweep.cell import Cell
from kvferry.tools.sweep.interrupt import Interrupt, Interrupted
from kvferry.tools.sweep.launch import Launch
from kvferry.tools.sweep.plan import EnvironmentSet, Plan, label
from kvferry.tools.sweep.site import Site
from kvferry.tools.sweep.store import Store


class Runner:
    def __init__(self, plan: Plan, site: Site, store: Store, interrupt: Interrupt) -> None:
        self._plan, self._site, self._store, self._interrupt = plan, site, store, interrupt
        self._told: set[str] = set()

    def run(self) -> None:
        """Returns early, with every process ended, when interrupted."""
        plan = self._plan
        kept = self._store.settled()
        total, done = len(list(plan.cells())), len(kept)
        if kept:
            say(f"Resuming: {self._store.root} has {done} of {total} cells. Another --work-dir starts afresh.")
        try:
            for chosen in plan.sets:
                cap = time.monotonic() + plan.sweep_s
                for backend in plan.backends:
                    lengths = [length for length in plan.lengths if (chosen.name, backend, length) not in kept]
                    with closing(self._cells(chosen, backend, lengths, cap)) as cells:
                        for cell in cells:
                            self._store.append(cell)
                            done += 1
                            result = cell.reason or f"{wording.number(cell.rate)} GB/s a rank"
                            say(f"[{done}/{total}] {wording.cell_name(cell)}: {cell.status} {result}")
        except Interrupted:
            say(f"Interrupted after {done} of {total} cells. The same command resumes.")

    def _cells(
        self, chosen: EnvironmentSet, backend: str, lengths: list[int], cap: float
    ) -> Generator[Cell, None, None]:
        while lengths and time.monotonic() < cap:
            self._interrupt.check()
            say(f"Starting {label(backend)}, {chosen.name}: {wording.variables(chosen)}")
            with closing(Launch(self._plan, chosen, backend, self._site, self._store, self._interrupt, cap)) as launch:
                launch.start()
                self._tell_devices(launch)
                hopeless = launch.failed  # It would fail to start for each length alike.
                yield launch.run(lengths.pop(0))
                while lengths and (hopeless or not launch.failed) and time.monotonic() < cap:
                    yield launch.run(lengths.pop(0))
        for length in lengths:
            yield Cell(chosen, backend, length, "NO_DATA", f"run.max_sweep_s ({self._plan.sweep_s:g} s) passed first")

    def _tell_devices(self, launch: Launch) -> None:
        devices = list(launch.devices.values())
        gpus = {device for device in devices if device != "cpu"}
        notices = {
            "found no GPU that torch can use, so pools are in host memory": (
                "cpu" in devices and self._plan.workload.memory == "auto"
            ),
            f"{len(devices)} ranks share {len(gpus)} GPU{'s' * (len(gpus) > 1)}": (
                self._site.hosts is None and 0 < len(gpus) < len(devices)
            ),
        }
        for notice, due in notices.items():
            if due and notice not in self._told:
                self._told.add(notice)
                say(f"note: {notice}")


def say(line: str) -> None:
    """The results matter more than a terminal that has gone away."""
    with suppress(OSError):
        print(line, flush=True)
