"""The commands of a Slurm sweep: the batch script, and the steps that the job runs on its two nodes."""

import re
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

from kvferry.errors import KVFerryError
from kvferry.tools.sweep.launch.commands import Launcher, Step
from kvferry.tools.sweep.plan import ROLES, Cluster, EnvironmentSet, Plan

# The arguments are the container's possible names. pyxis hides the user's paths from enroot, so both places are tried.
_REMOVE_CONTAINER = """
trap : TERM INT; echo ready; read -r _; trap '' TERM INT PIPE;
remove() {
  listed=$(enroot list) || return;
  for name; do
    if printf '%s\\n' "$listed" | grep -qxF "$name"; then enroot remove --force "$name" || return; fi;
  done;
};
persist() { remove "$@" || { sleep 2; remove "$@"; }; };
persist "$@"; failed=$?;
unset ENROOT_DATA_PATH XDG_DATA_HOME; persist "$@" && exit $failed
"""


def slurm(*argv: str) -> str:
    """Runs one of Slurm's commands, and returns its output."""
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, start_new_session=True)
    except FileNotFoundError:
        raise KVFerryError(f"{argv[0]} is not on the PATH") from None
    if done.returncode:
        raise KVFerryError(f"{argv[0]} failed: {done.stderr.strip()}")
    return done.stdout


def batch_script(plan: Plan, cluster: Cluster, root: Path, needs_gpus: bool) -> str:
    num_ranks = max(len(plan.workload.side(role).ranks) for role in ROLES)
    ours = ["--nodes=2", f"--ntasks-per-node={num_ranks}"]
    if needs_gpus and not asks_for_gpus(cluster):
        ours.append(f"--gpus-per-node={num_ranks}")
    ours += [f"--chdir={root}", f"--output={str(root).replace('%', '%%')}/slurm-%j.log"]
    python = shlex.quote(cluster.python)
    advice = f"{cluster.python} cannot import kvferry on this node; set environment.python to a Python that can"
    lines = [
        "#!/bin/sh",
        *(f"#SBATCH {_quote_for_sbatch(word)}" for word in ours),
        *(f"#SBATCH {' '.join(map(_quote_for_sbatch, words))}" for words in cluster.options),
        "",
        *(["export SLURM_OVERLAP=1"] if cluster.image else []),  # Steps run beside those that remove the containers.
        f"{python} -P -c 'import kvferry' || {{ printf 'error: %s\\n' {shlex.quote(advice)}; exit 1; }}",
        f"exec {python} -P -m kvferry.tools.sweep.launch.job {shlex.quote(str(root))}",
    ]
    return "\n".join(lines) + "\n"


def asks_for_gpus(cluster: Cluster) -> bool:
    return any(re.search(r"(^| )(--gres[= ]\S*gpu|--gpus|-G)", " ".join(words)) for words in cluster.options)


def _quote_for_sbatch(word: str) -> str:
    """Unlike a shell, sbatch reads a backslash as an escape inside either kind of quotes."""
    if shlex.quote(word) == word:
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'


class SlurmLauncher(Launcher):
    """Runs each role on its node of a job."""

    def __init__(self, plan: Plan, cluster: Cluster, root: Path, job: str, nodes: dict[str, str]) -> None:
        super().__init__(plan)
        self.cluster, self.root, self.job, self.nodes = cluster, root, job, nodes
        self.python = "python3" if cluster.image else cluster.python
        self.wheel_dir = root / f"job-{job}"

    def steps(self, env_set: EnvironmentSet) -> list[Step]:
        steps = []
        for role in ROLES:
            env = dict(env_set.env)
            if target := self._install_dir(role):
                env["PYTHONPATH"] = ":".join(filter(None, (target, env.get("PYTHONPATH"))))
            srun = self._srun(role, len(self.plan.workload.side(role).ranks), "--label", "--kill-on-bad-exit=1")
            steps.append(Step([*srun, *self.rank_command(env, role)], role))
        return steps

    def preview(self) -> Iterator[str]:
        """The batch script and, as comments, what the job runs before its cells."""
        memory = self.plan.workload.memory
        yield batch_script(self.plan, self.cluster, self.root, needs_gpus=memory == "gpu")
        if memory == "auto" and not asks_for_gpus(self.cluster):
            yield "# --gpus-per-node is added if the partition has GPUs."
        yield "# The job first runs:"
        yield from (f"#   {shlex.join(command)}" for command in self.removals().values())
        for _, commands in self.preparations(dry_run=True):
            yield from (f"#   {shlex.join(command)}" for command in commands)

    def preparations(self, dry_run: bool = False) -> Iterator[tuple[str, list[list[str]]]]:
        """Each stage's description, with commands that may run at once. Run one stage before taking the next."""
        wheel = self.cluster.wheel
        if self.cluster.repo:
            build = [self.python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", str(self.wheel_dir)]
            yield "building the wheel", [[*self._srun("context", 1), *build, self.cluster.repo]]
            wheel = str(self.wheel_dir / "kvferry-VERSION.whl") if dry_run else self._built_wheel()
        if wheel:
            yield "installing the wheel on each node", [self._install(role, wheel) for role in ROLES]
        yield "importing this version of kvferry on each node", [self._probe(role) for role in ROLES]

    def removals(self) -> dict[str, list[str]]:
        """For each role with a container, a step that prints a line, waits for its input to end, and removes that."""
        if not self.cluster.image:
            return {}
        steps = {}
        for role in ROLES:
            name = self.container_name(role)
            by_scope = f"pyxis_{name}", f"pyxis_{self.job}_{name}"  # pyxis's container_scope is global or job
            script = " ".join(_REMOVE_CONTAINER.split())
            steps[role] = [*self._srun_on_host(role, 1), "--mem=0", "sh", "-c", script, "remove-container", *by_scope]
        return steps

    def container_name(self, role: str) -> str:
        return f"kvferry-{self.job}-{role}"

    def _built_wheel(self) -> str:
        wheel = next(self.wheel_dir.glob("kvferry-*.whl"), None)
        if wheel is None:
            raise KVFerryError(f"building {self.cluster.repo} left no kvferry wheel in {self.wheel_dir}")
        return str(wheel)

    def _install(self, role: str, wheel: str) -> list[str]:
        pip = [self.python, "-m", "pip", "install", "--no-deps"]
        if target := self._install_dir(role):
            return [*self._srun(role, 1), *pip, "--upgrade", "--target", target, wheel]
        # The image may hold this version number already, and may lack what it depends on.
        then_dependencies = f'"$@" && {self.python} -m pip install "$0"'
        return [*self._srun(role, 1), "sh", "-c", then_dependencies, wheel, *pip, "--force-reinstall", wheel]

    def _probe(self, role: str) -> list[str]:
        """This also makes the container, so that no time limit runs while the image is fetched."""
        target = self._install_dir(role)
        env = ["env", f"PYTHONPATH={target}"] if target else []
        code = "import kvferry; print('kvferry is in', *kvferry.__path__); import kvferry.tools.sweep.launch"
        return [*self._srun(role, 1), *env, self.python, "-P", "-c", code]

    def _install_dir(self, role: str) -> str:
        """Outside a container a wheel goes into a folder for each node, which leaves the interpreter as it is."""
        has_wheel = self.cluster.repo or self.cluster.wheel
        return str(self.wheel_dir / role) if has_wheel and not self.cluster.image else ""

    def _srun(self, role: str, tasks: int, *flags: str) -> list[str]:
        return [*self._srun_on_host(role, tasks), *flags, *self._container(role)]

    def _srun_on_host(self, role: str, tasks: int) -> list[str]:
        """Every rank sees all of the node's GPUs and takes its own, so that UCX can find the paths between them."""
        place = ("--nodes=1", f"--nodelist={self.nodes[role]}", f"--ntasks={tasks}", f"--ntasks-per-node={tasks}")
        return ["srun", f"--job-name={role}", *place, "--cpu-bind=none", "--mpi=none"]

    def _container(self, role: str) -> list[str]:
        """The options of NVIDIA's pyxis. A named container lasts from step to step."""
        cluster = self.cluster
        if not cluster.image:
            return []
        name = self.container_name(role)
        options = [f"--container-image={cluster.image}", f"--container-name={name}", "--container-writable"]
        shared = [cluster.repo, str(self.root)] if cluster.repo else [cluster.wheel]
        mounts = ",".join(filter(None, [cluster.mounts, *(f"{path}:{path}" for path in shared if path)]))
        return [*options, f"--container-mounts={mounts}"] if mounts else options
