"""Runs a plan, on this host or under Slurm."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from kvferry.process import SignalTrap
from kvferry.tools.sweep.launch.commands import Launcher
from kvferry.tools.sweep.launch.runner import Runner
from kvferry.tools.sweep.launch.slurm import SlurmLauncher
from kvferry.tools.sweep.launch.submit import submit
from kvferry.tools.sweep.plan import ROLES, Plan, label
from kvferry.tools.sweep.report.text import describe_workload
from kvferry.tools.sweep.report.write import report
from kvferry.tools.sweep.store import Store


def run_sweep(plan: Plan, root: Path) -> int:
    """Returns the exit status: 0 if every cell passed, else 1, or 128 plus the signal that ended the sweep."""
    store = Store(root)
    with SignalTrap() as trap:
        complete = [cell for cell in store.settled().values() if not cell.num_pending]
        if plan.cluster and len(complete) < len(plan.cells()):
            passed = submit(plan, plan.cluster, store, trap)
        else:  # A Slurm sweep with nothing left to run needs no job.
            with store.claim(plan):
                Runner(Launcher(plan), store, trap).run()
                passed = report(root)
    if trap.caught:
        return 128 + trap.caught
    return 0 if passed else 1


def dry_run(plan: Plan, root: Path) -> Iterator[str]:
    """The lines that say what would run. It writes nothing, and asks Slurm nothing."""
    Store(root).check(plan)
    launcher = Launcher(plan)
    if plan.cluster:
        launcher = SlurmLauncher(plan, plan.cluster, root, "JOB", {role: f"{role.upper()}_NODE" for role in ROLES})
        yield from launcher.preview()
    for env_set in plan.sets:
        yield f"# Set {env_set.name!r}, all ranks at once, for each backend:"
        yield from (f"#   {shlex.join(step.argv)}" for step in launcher.steps(env_set))
    yield f"# {describe_workload(plan, plan.workload.memory)}"
    yield (
        f"# {len(plan.cells())} cells: {', '.join(map(label, plan.backends))} x {len(plan.sets)} sets x "
        f"{', '.join(map(str, plan.lengths))} tokens. Results go to {root}."
    )
    yield f"# Rounds, each of which launches every backend in every set: {plan.rounds}."
