"""A sweep's work directory: its plan, a journal of its cells, and the ranks' logs."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from kvferry.errors import KVFerryError, UsageError
from kvferry.tools.sweep.cell import Cell
from kvferry.tools.sweep.plan import Plan

FORMAT = 1
T = TypeVar("T")


class _Record(msgspec.Struct):
    format_version: int
    data: msgspec.Raw = msgspec.Raw()


class Store:
    """Reading survives missing and damaged files, and lists them in `problems`. Writing raises KVFerryError."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.plan_path = root / "sweep.json"
        self.journal_path = root / "cells.jsonl"
        self.logs = root / "logs"
        self.problems: list[str] = []

    def plan(self) -> Plan | None:
        raw = self.read(self.plan_path)
        return None if raw is None else self._decode(raw, Plan, self.plan_path.name)

    def cells(self) -> dict[tuple[str, str, int], Cell]:
        """The latest outcome of each cell."""
        cells = {}
        for number, line in enumerate((self.read(self.journal_path) or b"").split(b"\n"), 1):
            if line.strip() and (cell := self._decode(line, Cell, f"{self.journal_path.name}, line {number},")):
                cells[cell.key] = cell
        return cells

    def settled(self) -> dict[tuple[str, str, int], Cell]:
        return {key: cell for key, cell in self.cells().items() if cell.settled}

    def read(self, path: Path) -> bytes | None:
        name = path.relative_to(self.root)
        try:
            return path.read_bytes()
        except FileNotFoundError:
            self.problems.append(f"{name} is missing")
        except OSError as error:
            self.problems.append(f"{name} cannot be read: {error.strerror}")
        return None

    @contextmanager
    def claim(self, plan: Plan) -> Iterator[None]:
        """Checks and stores the plan, and locks other sweeps out of the directory meanwhile."""
        with self._writing():
            self.logs.mkdir(parents=True, exist_ok=True)
            journal = self.journal_path.open("ab")
        with journal:
            try:
                fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"another sweep is running in {self.root}") from None
            except OSError:
                pass  # Some cluster file systems have no locks.
            self.check(plan)
            earlier = self.plan()
            if earlier and plan.differences(earlier):
                with self._writing():
                    journal.truncate(0)  # It holds only the failures of settings that have been corrected since.
            self.write(self.plan_path.name, msgspec.json.format(_encode(plan)).decode() + "\n")
            yield

    def check(self, plan: Plan) -> None:
        """Raises UsageError unless the plan can carry on from the settled cells. It may add to them."""
        cells = self.settled().values()
        if not cells:
            return
        earlier = self.plan()
        reasons = plan.differences(earlier) if earlier else self.problems[-1:]
        reasons += [f"set {cell.set.name!r} is changed or gone" for cell in cells if cell.set not in plan.sets]
        reasons += [f"backend {cell.backend} is gone" for cell in cells if cell.backend not in plan.backends]
        reasons += [f"length {cell.length} is gone" for cell in cells if cell.length not in plan.lengths]
        if reasons:
            why = "; ".join(dict.fromkeys(reasons))
            raise UsageError(f"{self.root} holds the results of another sweep ({why}); choose another --work-dir")

    def append(self, cell: Cell) -> None:
        with self._writing(), self.journal_path.open("a+b") as journal:
            size = journal.seek(0, os.SEEK_END)
            if size > 0 and os.pread(journal.fileno(), 1, size - 1) != b"\n":
                journal.write(b"\n")  # The last line was cut short.
            journal.write(_encode(cell) + b"\n")

    def log(self, name: str, line: bytes) -> None:
        with self._writing(), (self.logs / name).open("ab") as log:
            log.write(line + b"\n")

    def write(self, name: str, text: str) -> None:
        """Replaces a file whole or not at all."""
        partial = self.root / f".{name}.{os.getpid()}"
        with self._writing():
            partial.write_text(text, encoding="utf-8")
            partial.replace(self.root / name)

    def next_launch(self) -> int:
        """The next unused number for the start of a log's name."""
        numbers = (path.name.partition("_")[0] for path in self.logs.iterdir())
        return 1 + max((int(number) for number in numbers if number.isdecimal()), default=0)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise KVFerryError(f"cannot write in {self.root}: {error.strerror}") from None

    def _decode(self, raw: bytes, kind: type[T], where: str) -> T | None:
        try:
            record = msgspec.json.decode(raw, type=_Record)
            if record.format_version != FORMAT:
                found = f"{self.root} holds results of format {record.format_version}"
                raise UsageError(f"{found}; this kvferry reads format {FORMAT}")
            return msgspec.json.decode(record.data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError):
            self.problems.append(f"{where} is truncated or damaged, and was left out")
            return None


def _encode(data: object) -> bytes:
    return msgspec.json.encode({"format_version": FORMAT, "data": data})
