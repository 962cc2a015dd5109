"""Submits the batch job, and shows its log until it ends."""

import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kvferry.errors import KVFerryError, UsageError
from kvferry.tools.sweep.interrupt import TICK_S, Interrupt
from kvferry.tools.sweep.plan import ROLES, Cluster, Plan
from kvferry.tools.sweep.runner import say
from kvferry.tools.sweep.slurm import LOG_NAME, SlurmSite, batch_script
from kvferry.tools.sweep.store import Store
from kvferry.tools.sweep.summary import summarize

POLL_S = 2.0
_ENDED = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
)


def slurm(*argv: str) -> str:
    """The output of one of Slurm's commands."""
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, start_new_session=True)
    except FileNotFoundError:
        raise KVFerryError(f"{argv[0]} is not on the PATH") from None
    if done.returncode:
        raise KVFerryError(f"{argv[0]} failed: {done.stderr.strip()}")
    return done.stdout


def preview(plan: Plan, cluster: Cluster, root: Path) -> Iterator[str]:
    """The batch script, and as comments the steps that the job would run. Slurm is not asked anything."""
    yield batch_script(plan, cluster, root, plan.workload.memory == "gpu" and not _names_gpus(cluster))
    if plan.workload.memory == "auto" and not _names_gpus(cluster):
        yield "# --gpus-per-node is added if the partition has GPUs."
    nodes = {role: f"{role.upper()}_NODE" for role in ROLES}
    site = SlurmSite(plan, cluster, root, "JOB", nodes, nodes)
    wheel = str(site.wheels / "WHEEL") if cluster.repo else cluster.wheel
    commands = [site.build()] * bool(cluster.repo) + [site.install(role, wheel) for role in ROLES if wheel]
    yield "# The job first runs:"
    yield from (f"#   {shlex.join(command)}" for command in [*commands, *map(site.probe, ROLES)])
    for chosen in plan.sets:
        yield f"# Set {chosen.name!r}, both steps at once, for each backend:"
        yield from (f"#   {shlex.join(step.argv)}" for step in site.steps(chosen))


def submit(plan: Plan, cluster: Cluster, store: Store, interrupt: Interrupt) -> bool:
    """Whether the job succeeded. Ctrl-C cancels it; a lost terminal leaves it running."""
    if not shutil.which("sbatch"):
        raise UsageError("sbatch is not on the PATH; --local runs a sweep without Slurm")
    script = batch_script(plan, cluster, store.root, asks_for_gpus(plan, cluster))
    with store.claim(plan):
        store.write("job.sh", script)
    job = slurm("sbatch", "--parsable", str(store.root / "job.sh")).strip().splitlines()[-1].partition(";")[0]
    log = store.root / LOG_NAME.format(job=job)
    say(f"Submitted job {job}; its log is {log}. Ctrl-C cancels it.")
    shown, state, cancelled, next_poll = 0, "", False, 0.0
    while state not in _ENDED and state != "UNKNOWN" and interrupt.signal != signal.SIGHUP:
        time.sleep(TICK_S)
        if interrupt.signal in (signal.SIGINT, signal.SIGTERM) and not cancelled:
            slurm("scancel", job)
            cancelled = True
        if time.monotonic() >= next_poll:
            before, state, next_poll = state, _state(job) or state, time.monotonic() + POLL_S
            if state == "PENDING" != before:
                say(f"Job {job} is waiting for two nodes.")
        with suppress(OSError), log.open("rb") as file:
            file.seek(shown)
            shown += sys.stdout.buffer.write(file.read())
            sys.stdout.flush()
    say(f"Job {job} is {state}.")
    return state == "COMPLETED" or (state == "UNKNOWN" and summarize(store.root).passed)


def _state(job: str) -> str:
    """Empty while the controller does not answer, and UNKNOWN once it has forgotten the job."""
    try:
        return slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T").strip() or "UNKNOWN"
    except KVFerryError as error:
        return "UNKNOWN" if "Invalid job id" in str(error) else ""


def asks_for_gpus(plan: Plan, cluster: Cluster) -> bool:
    memory = plan.workload.memory
    return not _names_gpus(cluster) and (memory == "gpu" or (memory == "auto" and _has_gpus(cluster)))


def _names_gpus(cluster: Cluster) -> bool:
    return any(re.search(r"(^| )(--gres[= ]\S*gpu|--gpus|-G)", " ".join(words)) for words in cluster.options)


def _has_gpus(cluster: Cluster) -> bool:
    """Whether Slurm hands out the GPUs of the job's partition. Where it does not, asking for some is an error."""
    options = " ".join(word for words in cluster.options for word in words)
    named = [f"--partition={name}" for name in re.findall(r" (?:--partition[= ]|-p ?)(\S+)", options)[-1:]]
    lines = slurm("sinfo", "--noheader", "--format=%P %G", *named).splitlines()
    return any("gpu" in gres and (named or name.endswith("*")) for name, _, gres in (s.partition(" ") for s in lines))
