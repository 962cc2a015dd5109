"""The batch job: `python -m kvferry.tools.sweep.launch.job DIR` on the first of two allocated nodes."""

import math
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from kvferry.errors import KVFerryError
from kvferry.process import Interrupted, SignalTrap
from kvferry.tools.sweep.launch.containers import removing_containers
from kvferry.tools.sweep.launch.runner import Runner, say
from kvferry.tools.sweep.launch.slurm import SlurmLauncher, slurm
from kvferry.tools.sweep.plan import ROLES
from kvferry.tools.sweep.report.write import report
from kvferry.tools.sweep.store import Store


def run_job(root: Path) -> bool:
    store = Store(root)
    plan = store.plan()
    if plan is None or plan.cluster is None or "SLURM_JOB_NODELIST" not in os.environ:
        raise KVFerryError(f"this runs only as the job that `kvferry sweep` submits. {'; '.join(store.problems)}")
    deadline = time.monotonic() + (plan.cluster.job_s or math.inf)
    names = slurm("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    if len(names) < len(ROLES):
        raise KVFerryError(f"a sweep needs two nodes, but the job has only {', '.join(names)}")
    nodes = dict(zip(ROLES, names, strict=False))
    launcher = SlurmLauncher(plan, plan.cluster, root, os.environ["SLURM_JOB_ID"], nodes)
    launcher.hosts = {role: _address(node) for role, node in nodes.items()}
    say(f"Context runs on {nodes['context']}, generation on {nodes['generation']}.")
    log = store.logs / f"job-{launcher.job}.log"
    with SignalTrap() as trap, store.claim(plan), removing_containers(launcher, log):
        with suppress(Interrupted):
            _prepare_nodes(launcher, log, trap)
            Runner(launcher, store, trap, deadline).run()
        return report(root)


def _address(node: str) -> str:
    found = re.search(r"\bNodeAddr=(\S+)", slurm("scontrol", "show", "node", node))
    return found[1] if found else node


def _prepare_nodes(launcher: SlurmLauncher, log: Path, trap: SignalTrap) -> None:
    for doing, commands in launcher.preparations():
        trap.check()
        say(f"{doing.capitalize()}.")
        with log.open("ab") as out:
            processes = [subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=out, stderr=out) for argv in commands]
            codes = [process.wait() for process in processes]
        trap.check()
        if any(codes):
            tail = log.read_text(errors="replace").splitlines()[-10:]
            raise KVFerryError("\n".join([f"{doing} failed. The end of {log}:", *tail]))


if __name__ == "__main__":
    try:
        sys.exit(0 if run_job(Path(sys.argv[1])) else 1)
    except KVFerryError as error:
        sys.exit(f"error: {error}")
