"""Submits the batch job, and shows its log until it ends."""

import re
import shutil
import signal
import sys
import time
from contextlib import suppress

from kvferry.errors import KVFerryError, UsageError
from kvferry.process import SignalTrap
from kvferry.tools.sweep.launch.runner import say
from kvferry.tools.sweep.launch.slurm import asks_for_gpus, batch_script, slurm
from kvferry.tools.sweep.plan import Cluster, Plan
from kvferry.tools.sweep.report.summary import summarize
from kvferry.tools.sweep.store import Store

_LOG_POLL_S = 0.1
_QUEUE_POLL_S = 2.0
_ENDED = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
)


def submit(plan: Plan, cluster: Cluster, store: Store, trap: SignalTrap) -> bool:
    """Returns whether the job succeeded. Ctrl-C cancels it; a lost terminal leaves it running."""
    if not shutil.which("sbatch"):
        raise UsageError("sbatch is not on the PATH; --local runs a sweep without Slurm")
    script = batch_script(plan, cluster, store.root, needs_gpus(plan, cluster))
    with store.claim(plan):
        store.write("job.sh", script)
    job = slurm("sbatch", "--parsable", str(store.root / "job.sh")).strip().splitlines()[-1].partition(";")[0]
    log = store.root / f"slurm-{job}.log"
    say(f"Submitted job {job}; its log is {log}. Ctrl-C cancels it.")
    state, cancelled = "", False
    bytes_shown, next_poll = 0, 0.0
    while state not in _ENDED and state != "UNKNOWN" and trap.caught != signal.SIGHUP:
        time.sleep(_LOG_POLL_S)
        if trap.caught in (signal.SIGINT, signal.SIGTERM) and not cancelled:
            slurm("scancel", job)
            cancelled = True
        if time.monotonic() >= next_poll:
            was_pending = state == "PENDING"
            state = _job_state(job) or state
            next_poll = time.monotonic() + _QUEUE_POLL_S
            if state == "PENDING" and not was_pending:
                say(f"Job {job} is waiting for two nodes.")
        with suppress(OSError), log.open("rb") as file:
            file.seek(bytes_shown)
            bytes_shown += sys.stdout.buffer.write(file.read())
            sys.stdout.flush()
    say(f"Job {job} is {state}.")
    return state == "COMPLETED" or (state == "UNKNOWN" and summarize(store.root).passed)


def _job_state(job: str) -> str:
    """Empty while the controller does not answer, and UNKNOWN once it has forgotten the job."""
    try:
        return slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T").strip() or "UNKNOWN"
    except KVFerryError as error:
        return "UNKNOWN" if "Invalid job id" in str(error) else ""


def needs_gpus(plan: Plan, cluster: Cluster) -> bool:
    """For `auto`, whether Slurm hands out GPUs in the job's partition. Where it does not, asking is an error."""
    if plan.workload.memory != "auto":
        return plan.workload.memory == "gpu"
    if asks_for_gpus(cluster):
        return True
    options = " ".join(word for words in cluster.options for word in words)
    named = re.findall(r" (?:--partition[= ]|-p ?)(\S+)", options)
    if named:
        return "gpu" in slurm("sinfo", "--noheader", "--format=%G", f"--partition={named[-1]}")
    partitions = slurm("sinfo", "--noheader", "--format=%P %G")
    return re.search(r"\* .*gpu", partitions) is not None  # A star marks the default partition.
