"""Fresh processes for one backend in one environment set, which run their cells in lock step."""

import re
import secrets
import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from msgspec.structs import replace

from kvferry.deployment.nixl_plugin import DEFAULT_PLUGIN
from kvferry.process import SignalTrap
from kvferry.tools.sweep.cell import Cell, Sample, Status, worst
from kvferry.tools.sweep.launch.commands import Launcher
from kvferry.tools.sweep.launch.processes import RankId, RankProcesses
from kvferry.tools.sweep.launch.rank import SweepRank
from kvferry.tools.sweep.plan import ROLES, EnvironmentSet, plugin_of, split_backend
from kvferry.tools.sweep.store import Store
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.remote import Call, CallResult

P = ParamSpec("P")
R = TypeVar("R")
_MIN_START_S = 60.0
_POLL_S = 0.1
_GRACE_S = 1.0
"""Once a cell has failed, how long the other ranks get to report something worse."""


class RankGroup:
    """After a failure the processes are in an unknown state: `close` it, and make another."""

    def __init__(
        self, launcher: Launcher, store: Store, trap: SignalTrap, env_set: EnvironmentSet, backend: str, deadline: float
    ) -> None:
        """`deadline` is that of the whole set, by `time.monotonic`."""
        self._plan, self._hosts, self._store, self._trap = launcher.plan, launcher.hosts, store, trap
        self._set, self._backend, self._set_deadline = env_set, backend, deadline
        self._plugin = plugin_of(backend, env_set)
        self._ranks = self._plan.workload.ranks
        self._num_calls = self._num_requests = 0
        self._idle = False
        self.failures: list[tuple[Status, str]] = []
        self.devices: dict[RankId, str] = {}
        name = re.sub(r"[^\w.-]+", "-", f"{env_set.name[:40]}_{backend}", flags=re.ASCII)
        self._processes = RankProcesses(launcher.steps(env_set), store, f"{store.next_launch():03}_{name}")

    def start(self) -> None:
        self._limit_time(max(self._plan.cell_s, _MIN_START_S), "the limit for starting")
        self._doing = "starting"
        backend, _ = split_backend(self._backend)
        started = self._call(SweepRank.start, self._plan, backend, self._plugin, secrets.token_hex(), self._hosts)
        if not self.failures:
            self.devices = {rank: device for rank, (device, _) in started.items()}
            self._call(SweepRank.join, {role: started[role, 0][1] for role in ROLES})

    def run(self, length: int, timed: range, spent_s: float) -> Cell:
        """Runs the warm-ups, and then the cell's timed requests that have these numbers.

        `spent_s` is what its earlier ones have taken of its time limit.
        """
        workload = self._plan.workload
        self._limit_time(self._plan.cell_s, "run.timeout_per_cell_s", spent_s)
        samples: list[Sample] = []
        used, timed_s = "", 0.0
        for number in (*range(-workload.warmups, 0), *timed):
            self._doing = f"in request {number + 1}" if number >= 0 else f"in warm-up {number + workload.warmups + 1}"
            began = time.monotonic()
            request = Request(length, seed=self._num_requests)
            self._num_requests += 1
            if not self.failures:
                self._call(SweepRank.prepare, request)
            if self.failures:
                break
            moved = self._call(SweepRank.move, request)
            for (role, rank), faults in self._call(SweepRank.verify, request).items():
                for fault in faults:
                    self._fail_rank((role, rank), "MISMATCH", fault.removeprefix(f"rank {rank}, "))
            for rank in workload.generation.ranks:
                if received := moved.get(("generation", rank)):
                    used = received.backend or used
                    if number >= 0 and received.nbytes and not self.failures:
                        samples.append(Sample(number, rank, received.nbytes, received.seconds))
            if number >= 0:
                timed_s += time.monotonic() - began
        status, reason = self._status(samples)
        memory = self.devices.get(("generation", 0), "").partition(":")[0].replace("cpu", "host")
        plugin = self._plugin if used == "nixl" else DEFAULT_PLUGIN
        cell = Cell(self._set, self._backend, length, status, reason, tuple(samples), used, memory, nixl_plugin=plugin)
        logs = (self._processes.log_name(rank) for rank in self._ranks if rank[0] == cell.ucx_initiator)
        return replace(cell, logs=tuple(logs), timed_s=timed_s)

    def close(self) -> None:
        """UCX prints its tables of `used` protocols only at a clean exit, so healthy ranks get the time for one."""
        self._processes.stop(10.0 if self._idle and not self.failures else 0.0)

    def _status(self, samples: list[Sample]) -> tuple[Status, str]:
        if not self.failures:
            return ("PASS", "") if samples else ("NO_DATA", "a request of this length holds no bytes")
        status = worst(status for status, _ in self.failures)
        first, *others = (reason for kind, reason in self.failures if kind == status)
        return status, f"{first} (and {len(others)} more in the logs)" if others else first

    def _limit_time(self, seconds: float, name: str, spent_s: float = 0.0) -> None:
        own = time.monotonic() + seconds - spent_s, f"{name} ({seconds:g} s)"
        of_set = self._set_deadline, f"run.max_sweep_s ({self._plan.sweep_s:g} s)"
        self._deadline, self._deadline_name = min(own, of_set)

    def _call(
        self, function: Callable[Concatenate[SweepRank, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> dict[RankId, R]:
        """Runs the function on every rank, and returns the results that came. Why others did not goes to `failures`."""
        self._idle = False
        self._processes.broadcast(Call.of(function, *args, **kwargs))
        self._num_calls += 1
        answers = self._wait_for_answers()
        errors = {rank: answer.error for rank, answer in answers.items() if answer.error is not None}
        silent = ", ".join(f"{role} rank {rank}" for role, rank in self._ranks if (role, rank) not in answers)
        self._idle = not silent
        if silent and not self.failures:
            self.failures += [("TRANSFER_ERROR", f"{ended}, {self._doing}") for ended in self._processes.exits()]
            if not self.failures and not errors:
                reason = f"{self._deadline_name} passed {self._doing}; no answer from {silent}"
                self.failures.append(("TIMEOUT", reason))
        for rank, error in errors.items():
            self._fail_rank(rank, "TRANSFER_ERROR", error)
        return {rank: answer.decode(function) for rank, answer in answers.items() if rank not in errors}

    def _wait_for_answers(self) -> dict[RankId, CallResult]:
        deadline = time.monotonic() + _GRACE_S if self.failures else self._deadline
        while True:
            self._trap.check()
            answers: dict[RankId, CallResult] = {}
            for rank in self._ranks:
                messages = self._processes.inboxes[rank].messages
                if len(messages) == self._num_calls:
                    answers[rank] = messages[-1]
            if any(answer.error is not None for answer in answers.values()) or self._processes.exits():
                deadline = min(deadline, time.monotonic() + _GRACE_S)
            if len(answers) == len(self._ranks) or time.monotonic() >= deadline:
                return answers
            self._processes.read_output(_POLL_S)

    def _fail_rank(self, rank: RankId, status: Status, reason: str) -> None:
        self._store.log(self._processes.log_name(rank), f"{status}: {reason}".encode())
        self.failures.append((status, f"{rank[0]} rank {rank[1]}, {self._doing}: {' '.join(reason.split())}"))
