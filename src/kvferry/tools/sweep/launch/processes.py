"""The processes of one launch: their pipes, their logs and their end."""

import os
import re
import selectors
import signal
import subprocess
import time
from collections import defaultdict
from contextlib import suppress

from kvferry.errors import KVFerryError
from kvferry.tools.sweep.launch.commands import Step
from kvferry.tools.sweep.store import Store
from kvferry.tools.synthetic.remote import Call, CallResult, Inbox, frame

RankId = tuple[str, int | None]
"""A role and a rank. The rank is None for what `srun` itself prints."""
_SRUN_LABEL = re.compile(rb" *(\d+): ")
_SRUN_EXIT_S = 15.0


class RankProcesses:
    """Starts the steps. A rank's answers go to its inbox, and its other output to its log. `stop` must be called."""

    def __init__(self, steps: list[Step], store: Store, log_prefix: str) -> None:
        self.inboxes: dict[RankId, Inbox[CallResult]] = defaultdict(lambda: Inbox(CallResult))
        self._store, self._log_prefix = store, log_prefix
        self._processes: list[tuple[Step, subprocess.Popen[bytes]]] = []
        self._selector = selectors.DefaultSelector()
        self._last_lines: dict[RankId, str] = {}
        try:
            for step in steps:
                self._start(step)
        except OSError as error:
            self.stop(0)
            raise KVFerryError(f"cannot start {step.argv[0]}: {error.strerror}") from None

    def log_name(self, rank: RankId) -> str:
        role, number = rank
        writer = "srun" if number is None else f"rank{number}"
        return f"{self._log_prefix}_{role}_{writer}.log"

    def broadcast(self, call: Call) -> None:
        lines = frame(call)
        for _, process in self._processes:
            with suppress(BrokenPipeError):  # `exits` reports it.
                if process.stdin:
                    process.stdin.write(lines)

    def read_output(self, timeout_s: float) -> bool:
        """Returns whether there was any."""
        events = self._selector.select(timeout_s)
        for key, _ in events:
            step, unfinished = key.data
            data = os.read(key.fd, 1 << 16)
            *lines, rest = (bytes(unfinished) + data).split(b"\n")
            unfinished[:] = rest
            if not data:
                self._selector.unregister(key.fd)
                lines = [rest] if rest else []
            for line in lines:
                self._route(step, line)
        return bool(events)

    def exits(self) -> list[str]:
        """Describes each process that has ended, with the last line that it printed."""
        found = []
        for step, process in self._processes:
            code = process.poll()
            if code is None:
                continue
            who = "step" if step.rank is None else f"rank {step.rank}"
            how = f"exited with status {code}" if code >= 0 else f"was ended by {signal.Signals(-code).name}"
            ranks = [rank for rank in self._last_lines if rank[0] == step.role and step.rank in (None, rank[1])]
            quotes = "".join(f" [{self.log_name(rank)}: {self._last_lines[rank]}]" for rank in ranks[-2:])
            found.append(f"{step.role} {who} {how}{quotes}")
        return found

    def stop(self, grace_s: float) -> None:
        """Closes the ranks' input, on which they exit, and kills those that are left after `grace_s`."""
        for _, process in self._processes:
            if process.stdin:
                process.stdin.close()
        self._wait_for_exit(grace_s)
        # On SIGTERM srun kills its tasks on the node, and waits for them. SIGKILL would leave them running.
        self._kill(srun_signal=signal.SIGTERM)
        self._wait_for_exit(_SRUN_EXIT_S)
        self._kill(srun_signal=signal.SIGKILL)
        deadline = time.monotonic() + 1
        while self.read_output(0) and time.monotonic() < deadline:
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

    def _route(self, step: Step, line: bytes) -> None:
        rank: RankId = step.role, step.rank
        if step.rank is None and (label := _SRUN_LABEL.match(line)):
            rank = step.role, int(label[1])
            line = line[label.end() :]
        if self.inboxes[rank].feed(line):
            return
        self._store.log(self.log_name(rank), line)
        text = line.decode(errors="replace").strip()
        if text and not text.endswith(("|", "-+")):  # UCX's tables do not explain an exit.
            self._last_lines.pop(rank, None)
            self._last_lines[rank] = text[:200]

    def _kill(self, srun_signal: signal.Signals) -> None:
        for step, process in self._processes:
            if process.poll() is None:
                os.killpg(process.pid, srun_signal if step.rank is None else signal.SIGKILL)

    def _wait_for_exit(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(process.poll() is None for _, process in self._processes) and time.monotonic() < deadline:
            with suppress(KVFerryError):  # A full disk must not keep the processes alive.
                self.read_output(0.02)
