"""Runs a checked config, here or under Slurm."""

import shlex
from collections.abc import Iterator

from kvferry.tools.sweep import wording
from kvferry.tools.sweep.config import Loaded
from kvferry.tools.sweep.interrupt import Interrupt
from kvferry.tools.sweep.plan import label
from kvferry.tools.sweep.report import report
from kvferry.tools.sweep.runner import Runner
from kvferry.tools.sweep.site import LocalSite
from kvferry.tools.sweep.store import Store
from kvferry.tools.sweep.submit import preview, submit


def run_sweep(loaded: Loaded) -> int:
    """The exit status: 0 if every cell passed, else 1, or 128 plus the signal that ended the sweep."""
    plan, store = loaded.plan, Store(loaded.root)
    with Interrupt() as interrupt:
        if plan.cluster and len(store.settled()) < len(list(plan.cells())):
            passed = submit(plan, plan.cluster, store, interrupt)
        else:  # A Slurm sweep with nothing left to run needs no job.
            with store.claim(plan):
                Runner(plan, LocalSite(plan), store, interrupt).run()
                passed = report(store.root)
    return 128 + interrupt.signal if interrupt.signal else int(not passed)


def dry_run(loaded: Loaded) -> Iterator[str]:
    """What would run. It writes nothing."""
    plan = loaded.plan
    Store(loaded.root).check(plan)
    if plan.cluster:
        yield from preview(plan, plan.cluster, loaded.root)
    for chosen in () if plan.cluster else plan.sets:
        yield f"# Set {chosen.name!r}, all ranks at once, for each backend:"
        yield from (f"#   {shlex.join(step.argv)}" for step in LocalSite(plan).steps(chosen))
    yield f"# {wording.workload(plan, plan.workload.memory)}"
    yield (
        f"# {len(list(plan.cells()))} cells: {', '.join(map(label, plan.backends))} x {len(plan.sets)} sets x "
        f"{', '.join(map(str, plan.lengths))} tokens. Results go to {loaded.root}."
    )
