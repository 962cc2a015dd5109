"""The batch job: `python -m kvferry.tools.sweep.job DIR` on the first of two allocated nodes."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from kvferry.errors import KVFerryError
from kvferry.tools.sweep.interrupt import Interrupt, Interrupted
from kvferry.tools.sweep.plan import ROLES
from kvferry.tools.sweep.report import report
from kvferry.tools.sweep.runner import Runner, say
from kvferry.tools.sweep.slurm import SlurmSite
from kvferry.tools.sweep.store import Store
from kvferry.tools.sweep.submit import slurm


def run_job(root: Path) -> bool:
    store = Store(root)
    plan = store.plan()
    if plan is None or plan.cluster is None or "SLURM_JOB_NODELIST" not in os.environ:
        raise KVFerryError(f"this runs only as the job that `kvferry sweep` submits. {'; '.join(store.problems)}")
    names = slurm("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    if len(names) < len(ROLES):
        raise KVFerryError(f"a sweep needs two nodes, but the job has only {', '.join(names)}")
    nodes = dict(zip(ROLES, names, strict=False))
    hosts = {role: _address(node) for role, node in nodes.items()}
    site = SlurmSite(plan, plan.cluster, root, os.environ["SLURM_JOB_ID"], nodes, hosts)
    say(f"Context runs on {nodes['context']}, generation on {nodes['generation']}.")
    with Interrupt() as interrupt, store.claim(plan):
        with suppress(Interrupted):
            _prepare(site, interrupt)
            Runner(plan, site, store, interrupt).run()
        return report(root)


def _address(node: str) -> str:
    found = re.search(r"\bNodeAddr=(\S+)", slurm("scontrol", "show", "node", node))
    return found[1] if found else node


def _prepare(site: SlurmSite, interrupt: Interrupt) -> None:
    def run(doing: str, commands: list[list[str]]) -> None:
        say(f"{doing.capitalize()}.")
        log = site.root / "logs" / f"job-{site.job}.log"
        with log.open("ab") as output:
            processes = [subprocess.Popen(c, stdin=subprocess.DEVNULL, stdout=output, stderr=output) for c in commands]
            codes = [process.wait() for process in processes]
        interrupt.check()
        if any(codes):
            tail = log.read_text(errors="replace").splitlines()[-10:]
            raise KVFerryError("\n".join([f"{doing} failed. The end of {log}:", *tail]))

    wheel = site.cluster.wheel
    if site.cluster.repo:
        run("building the wheel", [site.build()])
        wheel = str(next(site.wheels.glob("kvferry-*.whl"), ""))
        if not wheel:
            raise KVFerryError(f"building {site.cluster.repo} left no kvferry wheel in {site.wheels}")
    if wheel:
        run("installing the wheel on each node", [site.install(role, wheel) for role in ROLES])
    run("importing kvferry on each node", [site.probe(role) for role in ROLES])


if __name__ == "__main__":
    try:
        sys.exit(0 if run_job(Path(sys.argv[1])) else 1)
    except KVFerryError as error:
        sys.exit(f"error: {error}")
