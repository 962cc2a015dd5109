"""Which rows run, in what order, and what is reported."""

import importlib
import logging
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kvferry.errors import KVFerryError, UsageError
from kvferry.tools.bench import busy, faults, idle, load, matmul, planning, speed, streaming
from kvferry.tools.bench.cases import CASES
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.rig import Rig, Settings
from kvferry.tools.synthetic.memory import memory_on
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

log = logging.getLogger("kvferry")
FORMAT = 1


@dataclass(frozen=True)
class Row:
    run: Callable[..., Iterator[Figure]]
    by_case: bool = False
    by_backend: bool = True
    needs_gpu: bool = False
    needs_one_host: bool = False

    def obstacle(self, settings: Settings) -> str | None:
        if self.needs_gpu and not settings.on_gpu:
            return "needs --device cuda"
        return "needs both processes on one machine" if self.needs_one_host and settings.connect else None


def _compare(rig: Rig) -> Iterator[Figure]:
    yield from importlib.import_module("kvferry.tools.bench.compare").compare(rig)


# `idle` needs fresh processes and `faults` ends them, so in this order one pair serves a backend's rows.
ROWS = {
    "planning": Row(planning.planning, by_backend=False),
    "idle": Row(idle.idle),
    "bandwidth": Row(speed.bandwidth, by_case=True),
    "latency": Row(speed.latency),
    "calls": Row(speed.calls),
    "busy": Row(busy.busy, needs_one_host=True),
    "matmul": Row(matmul.matmul, needs_gpu=True),
    "rate": Row(load.rate),
    "streaming": Row(streaming.streaming, needs_one_host=True),
    "faults": Row(faults.faults, needs_one_host=True),
    "compare": Row(_compare, by_backend=False, needs_one_host=True),
}


def choose_rows(settings: Settings, names: Sequence[str]) -> list[str]:
    """The named rows, or all that can run, except the comparison."""
    for kind, given, known in (("row", names, ROWS), ("case", settings.cases, CASES)):
        if unknown := [name for name in given if name not in known]:
            raise UsageError(f"there is no {kind} {unknown[0]!r}; choose from {', '.join(known)}")
    for name in names:
        if obstacle := ROWS[name].obstacle(settings):
            raise UsageError(f"the row {name} {obstacle}")
    usual = [name for name, row in ROWS.items() if name != "compare" and not row.obstacle(settings)]
    return [name for name in ROWS if name in (names or usual)]


def run(settings: Settings, backends: Sequence[str], rows: Sequence[str], say: Callable[[str], None]) -> dict[str, Any]:
    """Says each line as soon as it is measured. A row that fails is recorded, and the rest run in new processes."""
    configs = {backend: replace(settings.config, backend=backend) for backend in backends}
    report: dict[str, Any] = {"format": FORMAT, "machine": _machine(), "results": [], "errors": []}
    report["direct"] = settings.config.direct
    rig, began = Rig(settings), time.monotonic()
    steps = [(backend, row) for backend in (None, *configs) for row in rows if ROWS[row].by_backend == bool(backend)]
    try:
        if settings.on_gpu or settings.connect:
            for answer in [worker.start(_device_name, settings.device) for worker in (rig.sender, rig.receiver)]:
                report["machine"]["device"] = answer()
        say(", ".join(f"{name} {value}" for name, value in report["machine"].items()))
        for backend, row in steps:
            rig.settings = replace(settings, config=configs[backend]) if backend else settings
            say(f"{row} ({backend})" if backend else row)
            for part in _parts(ROWS[row], rig):
                _measure(part, rig, {"row": row, "backend": backend}, report, say)
        rig.close()
    finally:
        rig.kill()
    return report | {"ok": not report["errors"], "seconds": time.monotonic() - began}


def _parts(row: Row, rig: Rig) -> list[Callable[[], Iterator[Figure]]]:
    return [partial(row.run, rig, case) for case in rig.settings.cases] if row.by_case else [partial(row.run, rig)]


def _measure(
    part: Callable[[], Iterator[Figure]],
    rig: Rig,
    labels: dict[str, str | None],
    report: dict[str, Any],
    say: Callable[[str], None],
) -> None:
    try:
        for figure in part():
            report["results"].append(labels | asdict(figure) | {"met": figure.met})
            say(f"  {figure}")
    except Exception as error:
        if not isinstance(error, KVFerryError):
            log.exception("the row %s failed", labels["row"])
        report["errors"].append(labels | {"error": str(error)})
        say(f"  FAILED: {error}")
        rig.kill()


def _machine() -> dict[str, object]:
    names = (line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    return {
        "kvferry": version("kvferry"),
        "python": platform.python_version(),
        "cpu": next(names, platform.machine()).split(":")[-1].strip(),
        "cores": len(os.sched_getaffinity(0)),
    }


@remote
def _device_name(station: RankHost, device: str) -> str:
    return memory_on(device).name
