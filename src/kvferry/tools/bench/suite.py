"""Which rows run, in what order, and what is reported."""

import logging
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kvferry.errors import KVFerryError, UsageError
from kvferry.tools.bench import busy, faults, idle, matmul, planning, rate, speed, streaming
from kvferry.tools.bench.compare.run import compare
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.pair import ProcessPair, Settings, device_name
from kvferry.tools.bench.table import Table

log = logging.getLogger("kvferry")
FORMAT = 1


@dataclass(frozen=True)
class Row:
    """`run` takes the ProcessPair and, if `per_case`, the name of a case."""

    run: Callable[..., Iterator[Figure]]
    per_case: bool = False
    per_backend: bool = True
    needs_gpu: bool = False
    needs_one_host: bool = False
    uses_cases: bool = False

    def unmet_need(self, settings: Settings) -> str | None:
        if self.needs_gpu and not settings.on_gpu:
            return "--device cuda"
        if self.needs_one_host and settings.connect:
            return "both processes on one machine"
        if settings.model and not self.uses_cases:
            return "its own model: --model has an effect only on --row bandwidth and --compare"
        return None


# `idle` needs fresh processes and `faults` ends them, so in this order one pair serves a backend's rows.
ROWS = {
    "planning": Row(planning.planning, per_backend=False),
    "idle": Row(idle.idle),
    "bandwidth": Row(speed.bandwidth, per_case=True, uses_cases=True),
    "latency": Row(speed.latency),
    "calls": Row(speed.calls),
    "busy": Row(busy.busy, needs_one_host=True),
    "matmul": Row(matmul.matmul, needs_gpu=True),
    "rate": Row(rate.rate),
    "streaming": Row(streaming.streaming, needs_one_host=True),
    "faults": Row(faults.faults, needs_one_host=True),
    "compare": Row(compare, per_backend=False, needs_one_host=True, uses_cases=True),
}


def choose_rows(settings: Settings, names: Sequence[str]) -> list[str]:
    """The named rows in running order. Without names, all that can run, except `compare`."""
    if not names:
        return [name for name, row in ROWS.items() if name != "compare" and not row.unmet_need(settings)]
    for name in names:
        if name not in ROWS:
            raise UsageError(f"there is no row {name!r}; choose from {', '.join(ROWS)}")
        if need := ROWS[name].unmet_need(settings):
            raise UsageError(f"the row {name} needs {need}")
    return [name for name in ROWS if name in names]


def run(settings: Settings, backends: Sequence[str], rows: Sequence[str], say: Callable[[str], None]) -> dict[str, Any]:
    """Runs the rows, gives the table's lines to `say`, and returns the report that `--json` prints."""
    configs = {backend: replace(settings.config, backend=backend) for backend in backends}
    steps: list[tuple[str, str | None]] = [(row, None) for row in rows if not ROWS[row].per_backend]
    steps += [(row, backend) for backend in configs for row in rows if ROWS[row].per_backend]
    report: dict[str, Any] = {"format": FORMAT, "machine": _machine(), "model": settings.model}
    report |= {"results": [], "errors": []}
    pair, table = ProcessPair(settings), Table(say)
    began = time.monotonic()
    try:
        if settings.on_gpu or settings.connect:
            _, report["machine"]["device"] = pair.call_both(device_name, settings.device)
        table.write(", ".join(f"{name} {value}" for name, value in report["machine"].items()))
        if settings.model:
            table.write(f"model {settings.model}")
        for row, backend in steps:
            pair.settings = replace(settings, config=configs[backend]) if backend else settings
            _run_row(row, backend, pair, table, report)
        pair.close()
    finally:
        pair.kill()
    return report | {"direct": settings.config.direct, "ok": not report["errors"], "seconds": time.monotonic() - began}


def _run_row(row: str, backend: str | None, pair: ProcessPair, table: Table, report: dict[str, Any]) -> None:
    """A failure is recorded and ends both processes. The next case or row starts new ones."""
    labels = {"row": row, "backend": backend}
    table.begin_row(row, backend)
    runs = [[pair, case] for case in pair.settings.cases] if ROWS[row].per_case else [[pair]]
    for arguments in runs:
        try:
            for figure in ROWS[row].run(*arguments):
                report["results"].append(labels | asdict(figure) | {"met": figure.met})
                table.add(figure)
        except Exception as error:
            if not isinstance(error, KVFerryError):
                log.exception("the row %s failed", row)
            report["errors"].append(labels | {"error": str(error)})
            table.write(f"  FAILED: {error}")
            pair.kill()


def _machine() -> dict[str, object]:
    names = (line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    return {
        "kvferry": version("kvferry"),
        "python": platform.python_version(),
        "cpu": next(names, platform.machine()).split(":")[-1].strip(),
        "cores": len(os.sched_getaffinity(0)),
    }
