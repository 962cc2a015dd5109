"""Fresh processes for one backend in one environment set, driven through their cells in lock step."""

import re
import secrets
import time
from itertools import count

from kvferry.tools.sweep.cell import UCX_INITIATORS, Cell, Sample, Status, worst
from kvferry.tools.sweep.crew import Crew, Rank
from kvferry.tools.sweep.interrupt import TICK_S, Interrupt
from kvferry.tools.sweep.messages import Command, Join, Move, Prepare, Reply, Start, Verify
from kvferry.tools.sweep.plan import ROLES, EnvironmentSet, Plan
from kvferry.tools.sweep.site import Site
from kvferry.tools.sweep.store import Store

LEAST_START_S = 60.0
GRACE_S = 1.0
"""Once a cell has failed, how long the other ranks get to report something worse."""


class Launch:
    """After a failure the processes are in an unknown state: `close` it, and make another."""

    def __init__(
        self,
        plan: Plan,
        chosen: EnvironmentSet,
        backend: str,
        site: Site,
        store: Store,
        interrupt: Interrupt,
        cap: float,
    ) -> None:
        self._plan, self._set, self._backend, self._site = plan, chosen, backend, site
        self._interrupt, self._cap = interrupt, cap
        self._ranks: list[Rank] = [*plan.workload.ranks]
        self._receivers = [rank for rank in self._ranks if rank[0] == "generation"]
        self._faults: list[tuple[Status, str]] = []
        self._commands = 0
        self._requests = count()
        self._idle = False
        self.devices: dict[Rank, str] = {}
        name = re.sub(r"[^\w.-]+", "-", f"{chosen.name[:40]}_{backend}", flags=re.ASCII)
        self._crew = Crew(site.steps(chosen), store.logs, f"{store.next_launch():03}_{name}")

    @property
    def failed(self) -> bool:
        return bool(self._faults)

    def start(self) -> None:
        plan = self._plan
        self._limit(max(plan.cell_s, LEAST_START_S), "the limit for starting")
        # The ranks' own time-outs come later than the driver's, so that whatever is stuck is called TIMEOUT.
        timeout_s = 2 * plan.sweep_s
        start = Start(plan.workload, self._backend, plan.lengths[-1], secrets.token_hex(), timeout_s, self._site.hosts)
        replies = self._ask(start, "starting")
        if not self.failed:
            self.devices = {rank: reply.device for rank, reply in replies.items()}
            self._ask(Join({role: replies[role, 0].address for role in ROLES}), "starting")

    def run(self, length: int) -> Cell:
        workload = self._plan.workload
        self._limit(self._plan.cell_s, "run.timeout_per_cell_s")
        samples: list[Sample] = []
        used = ""
        for number in range(-workload.warmups, workload.requests):
            if self.failed:
                break
            doing = f"in request {number + 1}" if number >= 0 else f"in warm-up {number + workload.warmups + 1}"
            self._ask(Prepare(next(self._requests), length), doing)
            if self.failed:
                break
            moved = self._ask(Move(), doing)
            self._ask(Verify(), doing)
            received = [(index, moved[rank]) for index, rank in enumerate(self._receivers) if rank in moved]
            used = next((reply.backend for _, reply in received if reply.backend), used)
            if number >= 0 and not self.failed:
                samples += [Sample(number, rank, got.nbytes, got.seconds) for rank, got in received if got.nbytes]
        status = worst(status for status, _ in self._faults) if self.failed else "PASS" if samples else "NO_DATA"
        reasons = [reason for fault, reason in self._faults if fault == status]
        more = f" (and {len(reasons) - 1} more in the logs)" * (len(reasons) > 1)
        reason = reasons[0] + more if reasons else "" if samples else "a request of this length holds no bytes"
        memory = self.devices.get(self._receivers[0], "").partition(":")[0].replace("cpu", "host")
        logs = tuple(self._crew.log_name(rank) for rank in self._ranks if rank[0] == UCX_INITIATORS.get(used))
        return Cell(self._set, self._backend, length, status, reason, tuple(samples), used, memory, logs)

    def close(self) -> None:
        """UCX prints its tables of `used` protocols only at a clean exit, so healthy ranks get the time for one."""
        self._crew.end(10.0 if self._idle and not self.failed else 0.0)

    def _limit(self, seconds: float, name: str) -> None:
        own = time.monotonic() + seconds, f"{name} ({seconds:g} s)"
        self._deadline, self._deadline_name = min(own, (self._cap, f"run.max_sweep_s ({self._plan.sweep_s:g} s)"))

    def _ask(self, command: Command, doing: str) -> dict[Rank, Reply]:
        """Every rank's reply, or those that came before a fault was noted."""
        crew, index = self._crew, self._commands
        self._commands += 1
        self._idle = False
        crew.tell(command)
        failed_before = self.failed
        deadline = time.monotonic() + GRACE_S if failed_before else self._deadline
        while True:
            self._interrupt.check()
            replies = {rank: crew.replies[rank][index] for rank in self._ranks if len(crew.replies[rank]) > index}
            troubled = any(reply.status != "PASS" for reply in replies.values()) or bool(crew.deaths())
            if troubled:
                deadline = min(deadline, time.monotonic() + GRACE_S)
            if len(replies) == len(self._ranks) or time.monotonic() >= deadline:
                break
            crew.listen(TICK_S)
        silent = ", ".join(f"{role} rank {rank}" for role, rank in self._ranks if (role, rank) not in replies)
        self._idle = not silent
        if silent and not failed_before:
            self._faults += [("TRANSFER_ERROR", f"{death}, {doing}") for death in crew.deaths()]
            if not troubled:
                self._faults.append(("TIMEOUT", f"{self._deadline_name} passed {doing}; no answer from {silent}"))
        self._faults += [
            (reply.status, f"{role} rank {rank}, {doing}: {reply.reason}")
            for (role, rank), reply in replies.items()
            if reply.status != "PASS"
        ]
        return replies
