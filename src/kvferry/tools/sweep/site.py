"""Where the ranks run: on this host here, and on two nodes in `slurm`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from kvferry.tools.sweep.messages import PROTOCOL
from kvferry.tools.sweep.plan import EnvironmentSet, Plan


@dataclass(frozen=True)
class Step:
    """A process to start: one rank, or, without `rank`, an `srun --label` that stands for all ranks of a role."""

    argv: Sequence[str]
    role: str
    rank: int | None = None


class Site(Protocol):
    @property
    def hosts(self) -> dict[str, str] | None:
        """Each role's address, or None where all ranks share one host."""

    def steps(self, chosen: EnvironmentSet) -> list[Step]: ...


@dataclass(frozen=True)
class LocalSite:
    plan: Plan
    hosts = None

    def steps(self, chosen: EnvironmentSet) -> list[Step]:
        return [
            Step([*rank_command(self.plan, chosen, sys.executable, role), str(rank)], role, rank)
            for role, rank in self.plan.workload.ranks
        ]


def rank_command(plan: Plan, chosen: EnvironmentSet, python: str, role: str) -> list[str]:
    """`env` runs last, so its variables beat those of the shell, of Slurm and of a container image."""
    variables = {"UCX_PROTO_INFO": plan.proto_info, **chosen.env} if plan.proto_info else chosen.env
    return [
        "env",
        *(word for name in plan.unset(chosen) for word in ("-u", name)),
        *(f"{name}={value}" for name, value in variables.items()),
        *(python, "-P", "-m", "kvferry.tools.sweep.rank", PROTOCOL, role),
    ]
