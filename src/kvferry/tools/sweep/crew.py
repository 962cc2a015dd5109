"""The processes of one launch: their pipes, their logs and their end."""

import os
import re
import selectors
import signal
import subprocess
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import msgspec

from kvferry.errors import KVFerryError
from kvferry.tools.sweep.messages import MARK, Command, Reply
from kvferry.tools.sweep.site import Step

Rank = tuple[str, int | None]
"""A role and a rank, or None for what `srun` itself says."""
_LABEL = re.compile(rb" *(\d+): ")
_SRUN_END_S = 15.0


class Crew:
    def __init__(self, steps: list[Step], logs: Path, prefix: str) -> None:
        self.replies: dict[Rank, list[Reply]] = defaultdict(list)
        self._logs, self._prefix = logs, prefix
        self._processes: list[tuple[Step, subprocess.Popen[bytes]]] = []
        self._selector = selectors.DefaultSelector()
        self._last_words: dict[Rank, str] = {}
        try:
            for step in steps:
                self._start(step)
        except OSError as error:
            self.end(0)
            raise KVFerryError(f"cannot start {step.argv[0]}: {error.strerror}") from None

    def log_name(self, rank: Rank) -> str:
        role, number = rank
        return f"{self._prefix}_{role}_{'srun' if number is None else f'rank{number}'}.log"

    def tell(self, command: Command) -> None:
        line = msgspec.json.encode(command) + b"\n"
        for _, process in self._processes:
            with suppress(BrokenPipeError):  # `deaths` reports it.
                if process.stdin:
                    process.stdin.write(line)

    def listen(self, timeout: float) -> bool:
        """Takes in what the processes have written. Whether there was anything."""
        events = self._selector.select(timeout)
        for key, _ in events:
            step, pending = key.data
            data = os.read(key.fd, 1 << 16)
            *lines, pending[:] = (bytes(pending) + (data or b"\n" * bool(pending))).split(b"\n")
            for line in lines:
                self._take(step, line)
            if not data:
                self._selector.unregister(key.fd)
        return bool(events)

    def deaths(self) -> list[str]:
        found = []
        for step, process in self._processes:
            if (code := process.poll()) is None:
                continue
            how = f"exited with status {code}" if code >= 0 else f"was ended by {signal.Signals(-code).name}"
            ranks = [rank for rank in self._last_words if rank[0] == step.role and step.rank in (None, rank[1])]
            words = "".join(f" [{self.log_name(rank)}: {self._last_words[rank]}]" for rank in ranks[-2:])
            found.append(f"{step.role} {'step' if step.rank is None else f'rank {step.rank}'} {how}{words}")
        return found

    def end(self, patience: float) -> None:
        """A rank leaves when its input closes. After `patience` seconds it is killed, by process id."""
        for _, process in self._processes:
            if process.stdin:
                process.stdin.close()
        self._await_exit(patience)
        # On SIGTERM srun kills its tasks on the node, and waits for them. SIGKILL would leave them to be found later.
        self._signal(srun=signal.SIGTERM)
        self._await_exit(_SRUN_END_S)
        self._signal(srun=signal.SIGKILL)
        deadline = time.monotonic() + 1
        while self._selector.get_map() and self.listen(0) and time.monotonic() < deadline:
            pass
        self._selector.close()
        for _, process in self._processes:
            for pipe in filter(None, (process.stdout, process.stderr)):
                pipe.close()

    def _start(self, step: Step) -> None:
        pipe = subprocess.PIPE
        process = subprocess.Popen(step.argv, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
        self._processes.append((step, process))
        for output in filter(None, (process.stdout, process.stderr)):
            self._selector.register(output.fileno(), selectors.EVENT_READ, (step, bytearray()))

    def _take(self, step: Step, line: bytes) -> None:
        rank: Rank = step.role, step.rank
        if step.rank is None and (label := _LABEL.match(line)):
            rank, line = (step.role, int(label[1])), line[label.end() :]
        _, marked, reply = line.partition(MARK)
        if marked:
            with suppress(msgspec.DecodeError):
                return self.replies[rank].append(msgspec.json.decode(reply, type=Reply))
        try:
            with (self._logs / self.log_name(rank)).open("ab") as log:
                log.write(line + b"\n")
        except OSError as error:
            raise KVFerryError(f"cannot write in {self._logs}: {error.strerror}") from None
        if (text := line.decode(errors="replace").strip()) and not text.endswith(("|", "-+")):
            self._last_words.pop(rank, None)
            self._last_words[rank] = text[:200]

    def _signal(self, srun: signal.Signals) -> None:
        for step, process in self._processes:
            if process.poll() is None:
                os.killpg(process.pid, srun if step.rank is None else signal.SIGKILL)

    def _await_exit(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(process.poll() is None for _, process in self._processes) and time.monotonic() < deadline:
            with suppress(KVFerryError):  # A full disk must not keep the processes alive.
                self.listen(0.02)
