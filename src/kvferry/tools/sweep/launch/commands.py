"""The commands that start a sweep's ranks on this host."""

import sys
from typing import NamedTuple

from kvferry.tools.sweep.plan import EnvironmentSet, Plan, swept_variables


class Step(NamedTuple):
    """A process to start: one rank or, where `rank` is None, an `srun --label` for all ranks of a role."""

    argv: list[str]
    role: str
    rank: int | None = None


class Launcher:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.python = sys.executable
        self.hosts: dict[str, str] = {}
        """The address of each role's node. It is empty where all ranks share this host."""

    def steps(self, env_set: EnvironmentSet) -> list[Step]:
        ranks = self.plan.workload.ranks
        return [Step([*self.rank_command(env_set.env, role), str(rank)], role, rank) for role, rank in ranks]

    def rank_command(self, env: dict[str, str], role: str) -> list[str]:
        """It goes through `env`, so that the set's variables beat those of the shell, of Slurm and of an image."""
        argv = ["env"]
        for name in sorted(swept_variables(self.plan.sets) - env.keys()):
            argv += ["-u", name]
        if self.plan.proto_info:
            env = {"UCX_PROTO_INFO": self.plan.proto_info, **env}
        argv += [f"{name}={value}" for name, value in env.items()]
        return [*argv, self.python, "-P", "-m", "kvferry.tools.sweep.launch.rank", role]
