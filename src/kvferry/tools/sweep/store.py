"""A sweep's work directory: its plan, a journal of its cells, and the ranks' logs."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from kvferry.errors import KVFerryError, UsageError
from kvferry.tools.sweep.cell import Cell
from kvferry.tools.sweep.plan import Plan

FORMAT = 1
T = TypeVar("T")


class _Version(msgspec.Struct):
    format_version: int


class _Stored(_Version, Generic[T]):
    data: T


class Store:
    """Reading survives missing and damaged files, and says which in `problems`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.plan_path = root / "sweep.json"
        self.journal_path = root / "cells.jsonl"
        self.logs = root / "logs"
        self.problems: list[str] = []

    def plan(self) -> Plan | None:
        raw = self.read(self.plan_path)
        return None if raw is None else self._decode(raw, _Stored[Plan], self.plan_path.name)

    def cells(self) -> dict[tuple[str, str, int], Cell]:
        """The latest outcome of each cell."""
        lines = enumerate((self.read(self.journal_path) or b"").split(b"\n"), 1)
        name = self.journal_path.name
        cells = (self._decode(line, _Stored[Cell], f"{name}, line {n},") for n, line in lines if line.strip())
        return {cell.key: cell for cell in cells if cell is not None}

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
        """Makes the directory `plan`'s, and keeps other sweeps out of it meanwhile."""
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
            if not self.settled() and (earlier := self.plan()) and plan.conflicts(earlier):
                with self._writing():
                    journal.truncate(0)  # It holds only the failures of settings that have been corrected since.
            self.write(self.plan_path.name, msgspec.json.format(_encode(plan)).decode() + "\n")
            yield

    def check(self, plan: Plan) -> None:
        """Refuses to mix the results of two different sweeps. What has no settled cell may change or go."""
        if not (cells := self.settled().values()):
            return
        if earlier := self.plan():
            earlier = msgspec.structs.replace(
                earlier,
                sets=tuple(old for old in earlier.sets if any(cell.set == old for cell in cells)),
                backends=tuple(old for old in earlier.backends if any(cell.backend == old for cell in cells)),
                lengths=tuple(old for old in earlier.lengths if any(cell.length == old for cell in cells)),
            )
        reasons = plan.conflicts(earlier) if earlier else self.problems[-1:]
        if reasons:
            raise UsageError(
                f"{self.root} holds the results of another sweep ({'; '.join(reasons)}); choose another --work-dir"
            )

    def append(self, cell: Cell) -> None:
        with self._writing(), self.journal_path.open("a+b") as journal:
            size = journal.seek(0, os.SEEK_END)
            torn = size > 0 and os.pread(journal.fileno(), 1, size - 1) != b"\n"
            journal.write(b"\n" * torn + _encode(cell) + b"\n")

    def write(self, name: str, text: str) -> None:
        """Replaces a file whole or not at all."""
        partial = self.root / f".{name}.{os.getpid()}"
        with self._writing():
            partial.write_text(text, encoding="utf-8")
            partial.replace(self.root / name)

    def next_launch(self) -> int:
        """A number that starts no log's name yet."""
        numbers = (path.name.partition("_")[0] for path in self.logs.iterdir())
        return 1 + max((int(number) for number in numbers if number.isdecimal()), default=0)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise KVFerryError(f"cannot write in {self.root}: {error.strerror}") from None

    def _decode(self, raw: bytes, kind: type[_Stored[T]], where: str) -> T | None:
        try:
            version = msgspec.json.decode(raw, type=_Version).format_version
            if version != FORMAT:
                raise UsageError(f"{self.root} holds results of format {version}; this kvferry reads format {FORMAT}")
            return msgspec.json.decode(raw, type=kind).data
        except (msgspec.DecodeError, UnicodeDecodeError):
            self.problems.append(f"{where} is truncated or damaged, and was left out")
            return None


def _encode(data: object) -> bytes:
    return msgspec.json.encode(_Stored(FORMAT, data))
