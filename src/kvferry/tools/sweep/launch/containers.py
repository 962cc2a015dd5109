"""Removes a job's containers, which pyxis leaves unpacked on the nodes because they have names.

Slurm starts no step in a job that is cancelled or out of time. So a step on each node waits from the start, and
removes that node's container when its input ends or Slurm sends it SIGTERM.
"""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvferry.tools.sweep.launch.runner import say
from kvferry.tools.sweep.launch.slurm import SlurmLauncher


@contextmanager
def removing_containers(launcher: SlurmLauncher, log: Path) -> Iterator[None]:
    """Make the containers inside `with`. A removal that fails gets a warning, and does not fail the sweep."""
    pipe = subprocess.PIPE
    with log.open("ab") as out:
        steps = {
            role: subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=out, start_new_session=True)
            for role, argv in launcher.removals().items()
        }
    try:
        for step in steps.values():
            if step.stdout:
                step.stdout.readline()  # It is ready for SIGTERM, or has ended.
        yield
    finally:
        for role, step in steps.items():
            step.communicate()
            if step.returncode:
                say(
                    f"warning: the container {launcher.container_name(role)} may be left on {launcher.nodes[role]}; "
                    f"see {log}. There, `enroot list` shows it and `enroot remove` removes it."
                )
