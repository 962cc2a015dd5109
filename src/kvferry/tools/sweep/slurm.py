"""The commands of a Slurm sweep: the batch script, and the steps that the job runs on its two nodes."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from kvferry.tools.sweep.plan import ROLES, Cluster, EnvironmentSet, Plan
from kvferry.tools.sweep.site import Step, rank_command

LOG_NAME = "slurm-{job}.log"


def batch_script(plan: Plan, cluster: Cluster, root: Path, ask_for_gpus: bool) -> str:
    ranks = max(len(plan.workload.side(role).ranks) for role in ROLES)
    options = [
        ("--nodes=2",),
        (f"--ntasks-per-node={ranks}",),
        *[(f"--gpus-per-node={ranks}",)] * ask_for_gpus,
        (f"--chdir={root}",),
        (f"--output={str(root).replace('%', '%%')}/{LOG_NAME.format(job='%j')}",),
        *cluster.options,
    ]
    python = shlex.quote(cluster.python)
    advice = f"{cluster.python} cannot import kvferry on this node; set environment.python to a Python that can"
    lines = [
        "#!/bin/sh",
        *(f"#SBATCH {' '.join(map(_directive_word, words))}" for words in options),
        "",
        f"{python} -P -c 'import kvferry' || {{ printf 'error: %s\\n' {shlex.quote(advice)}; exit 1; }}",
        f"exec {python} -P -m kvferry.tools.sweep.job {shlex.quote(str(root))}",
    ]
    return "\n".join(lines) + "\n"


def _directive_word(word: str) -> str:
    """sbatch is no shell: it knows quotes, comments and backslashes, and the last even inside quotes."""
    if shlex.quote(word) == word:
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'


@dataclass(frozen=True)
class SlurmSite:
    plan: Plan
    cluster: Cluster
    root: Path
    job: str
    nodes: dict[str, str]
    hosts: dict[str, str]

    @property
    def wheels(self) -> Path:
        return self.root / f"job-{self.job}"

    def steps(self, chosen: EnvironmentSet) -> list[Step]:
        steps = []
        for role in ROLES:
            own = chosen
            if target := self._target(role):
                path = ":".join(filter(None, (target, chosen.env.get("PYTHONPATH"))))
                own = EnvironmentSet(chosen.name, chosen.env | {"PYTHONPATH": path})
            srun = self._srun(role, len(self.plan.workload.side(role).ranks), "--label", "--kill-on-bad-exit=1")
            steps.append(Step([*srun, *rank_command(self.plan, own, self._python, role)], role))
        return steps

    def build(self) -> list[str]:
        """Builds the wheel, on one node."""
        pip = (self._python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", str(self.wheels), self.cluster.repo)
        return [*self._srun("context", 1), *pip]

    def install(self, role: str, wheel: str) -> list[str]:
        """Into the node's container, or else into a folder of the node's own, leaving the interpreter as it is."""
        where = ("--no-deps", "--upgrade", "--target", target) if (target := self._target(role)) else ()
        command = [self._python, "-m", "pip", "install", *(where or ("--force-reinstall", "--no-deps")), wheel]
        if self.cluster.image:  # The image may hold this version number already, and may lack what it depends on.
            command = ["sh", "-c", f'"$@" && {self._python} -m pip install "$0"', wheel, *command]
        return [*self._srun(role, 1), *command]

    def probe(self, role: str) -> list[str]:
        """Also makes the container, so that no sweep's clock runs while the image is fetched."""
        path = [f"PYTHONPATH={target}"] if (target := self._target(role)) else []
        code = "import kvferry; print('kvferry is in', *kvferry.__path__)"
        return [*self._srun(role, 1), "env", *path, self._python, "-P", "-c", code]

    @property
    def _python(self) -> str:
        return "python3" if self.cluster.image else self.cluster.python

    def _target(self, role: str) -> str:
        installed = (self.cluster.repo or self.cluster.wheel) and not self.cluster.image
        return str(self.wheels / role) if installed else ""

    def _srun(self, role: str, tasks: int, *flags: str) -> list[str]:
        """Every rank sees all of the node's GPUs and takes its own, so that UCX can find the paths between them."""
        place = ("--nodes=1", f"--nodelist={self.nodes[role]}", f"--ntasks={tasks}", f"--ntasks-per-node={tasks}")
        return ["srun", f"--job-name={role}", *place, "--cpu-bind=none", "--mpi=none", *flags, *self._container(role)]

    def _container(self, role: str) -> list[str]:
        """The options are those of NVIDIA's pyxis. A named container lasts from step to step."""
        cluster = self.cluster
        if not cluster.image:
            return []
        shared = [cluster.repo, str(self.root)] if cluster.repo else [cluster.wheel]
        mounts = ",".join(filter(None, [cluster.mounts, *(f"{path}:{path}" for path in shared if path)]))
        return [
            f"--container-image={cluster.image}",
            f"--container-name=kvferry-{self.job}-{role}",
            "--container-writable",
            *[f"--container-mounts={mounts}"] * bool(mounts),
        ]
