"""Reads a config file into a Plan, or raises one UsageError that lists all of the file's problems."""

import os
import re
from pathlib import Path
from typing import NamedTuple, cast

from kvferry.deployment.schema import Reader, same
from kvferry.deployment.yaml_file import load_yaml
from kvferry.errors import UsageError
from kvferry.tools.sweep.config.backends import read_backends
from kvferry.tools.sweep.config.cluster import read_cluster
from kvferry.tools.sweep.config.keys import Environment, File, Run
from kvferry.tools.sweep.config.workload import read_workload
from kvferry.tools.sweep.noise import rounds_needed
from kvferry.tools.sweep.plan import EnvironmentSet, Plan, Workload, swept_variables

_DEFAULT_WORK_DIR = "sweep-results"
_PLACEHOLDER = re.compile(r"<[A-Za-z][\w -]*>")
_CONTROL = re.compile(r"[\x00-\x08\n-\x1f\x7f]")


class SweepConfig(NamedTuple):
    plan: Plan
    root: Path
    notices: list[str]


def load_sweep(path: Path, local: bool, work_dir: Path | None = None, nixl_plugin: str | None = None) -> SweepConfig:
    reader, notices = Reader(), list[str]()
    document = reader.fold(load_yaml(path), "", {})
    if "generation_servers" in document and "test_matrix" not in document:
        raise UsageError(f"{path} is a serving file, for `kvferry check`; `kvferry sweep --init` writes a sweep's")
    if local:
        document.pop("slurm", None)
    file = reader.read(File, document)
    environment = file.environment or Environment()
    _check_texts(reader, environment, local, work_dir is not None)
    named = str(work_dir or environment.work_dir or _DEFAULT_WORK_DIR)
    root = Path(os.path.abspath(os.path.expanduser(named)))
    if _CONTROL.search(named) or os.path.isfile(root):
        reader.error("--work-dir" if work_dir else "environment.work_dir", f"{named!r} cannot be a directory")
    cluster = None if local else read_cluster(file, root, reader, notices)
    backends: tuple[str, ...] = ()
    lengths: tuple[int, ...] = ()
    if matrix := file.test_matrix:
        _require_entries("test_matrix.combinations", matrix.combinations, reader)
        _require_entries("test_matrix.request_lengths", matrix.request_lengths, reader)
        backends = read_backends(matrix.combinations or (), file.ucx_env_sweep or (), nixl_plugin, reader, notices)
        lengths = tuple(sorted(set(matrix.request_lengths or ())))
    workload = read_workload(file, max(lengths, default=0), local, reader, notices)
    sets, run = file.ucx_env_sweep, file.run
    proto_info = _proto_info(run)
    _check_sets(sets or (), proto_info, reader, notices)
    _require_entries("ucx_env_sweep", sets, reader)
    rounds = _rounds(file, len(backends) * len(sets or ()), reader, notices) if matrix else 1
    if run.max_sweep_s <= run.timeout_per_cell_s and "run.timeout_per_cell_s" not in reader.errors:
        text = f"must exceed timeout_per_cell_s ({run.timeout_per_cell_s:g}), but is {run.max_sweep_s:g}"
        reader.error("run.max_sweep_s", text)
    if "cuda_ipc" in backends and file.hardware.memory == "host":
        reader.error("test_matrix.combinations", "CUDA_IPC needs GPU memory, but hardware.memory is host")
    if not local:
        notices += [f"{name.upper()} works only within one host" for name in backends if name in ("shm", "cuda_ipc")]
    if environment.build_wheel is not None and not environment.kvferry_repo:
        reader.inert["environment.build_wheel"] = environment.build_wheel
    if reader.inert:
        notices.append(f"these keys concern only TensorRT-LLM, and have no effect: {', '.join(reader.inert)}")
    reader.finish(path)
    cell_s, sweep_s = run.timeout_per_cell_s, run.max_sweep_s
    plan = Plan(cast(Workload, workload), backends, lengths, sets, cell_s, sweep_s, proto_info, cluster, rounds)
    return SweepConfig(plan, root, list(dict.fromkeys(notices)))


def _check_texts(reader: Reader, environment: Environment, local: bool, has_work_dir: bool) -> None:
    """No value that is in use may hold a placeholder or a control character."""
    for key, value in reader.given.items():
        in_use, remedy = not (local and key.startswith("environment.")), "remove the key"
        if key == "environment.work_dir":
            in_use, remedy = not has_work_dir, "pass --work-dir"
        elif key == "environment.container_mount" and not environment.container_image:
            in_use = False
        if not in_use or not isinstance(value, str):
            continue
        placeholder = _PLACEHOLDER.fullmatch(value) if key.endswith("].name") else _PLACEHOLDER.search(value)
        if placeholder:
            reader.error(key, f"still holds the placeholder {placeholder[0]}; fill it in or {remedy}")
        elif _CONTROL.search(value):
            reader.error(key, "must be one line of text, with no control characters")


def _require_entries(key: str, entries: tuple[object, ...], reader: Reader) -> None:
    if entries == () and not any(failed.startswith(key) for failed in reader.errors):
        reader.error(key, "must not be empty")


def _rounds(file: File, num_rivals: int, reader: Reader, notices: list[str]) -> int:
    """By default one more than a verdict needs, since an interruption splits one."""
    num_requests, needed = file.test_matrix.num_requests_per_length, rounds_needed(num_rivals)
    if file.run.rounds and file.run.rounds > num_requests:
        text = f"{file.run.rounds} rounds need a request each, but num_requests_per_length is {num_requests}"
        reader.error("run.rounds", text)
    if num_rivals <= 1:
        return file.run.rounds or 1
    rounds = file.run.rounds or min(needed + 1, num_requests)
    if rounds < needed:
        key = "run.rounds" if file.run.rounds else "num_requests_per_length"
        notices.append(f"{key} is {rounds}, but it takes {needed} rounds to tell a tie from a lead in this sweep")
    if rounds > 1 and not file.test_matrix.warmup_requests:
        notices.append("warmup_requests is 0, so each round's first timed request includes making the connection")
    return rounds


def _check_sets(sets: tuple[EnvironmentSet, ...], proto_info: str | None, reader: Reader, notices: list[str]) -> None:
    for index, env_set in enumerate(sets):
        path = f"ucx_env_sweep[{index}]"
        if env_set.name == "" or any(env_set.name == earlier.name for earlier in sets[:index]):
            reader.error(f"{path}.name", f"must be a name that no other set has, but is {env_set.name!r}")
        for variable in env_set.env:
            if not re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII):
                reader.error(f"{path}.env", f"{variable!r} cannot be the name of an environment variable")
            elif variable == "KVFERRY_KEY":
                reader.error(f"{path}.env.{variable}", "has no place here: the sweep makes a key for each launch")
    swept = swept_variables(sets) | ({"UCX_PROTO_INFO"} if proto_info else set())
    if inherited := sorted(name for name in os.environ if name.startswith("UCX_") and name not in swept):
        notices.append(f"every set inherits {', '.join(f'{name}={os.environ[name]}' for name in inherited)}")
    if dropped := sorted(swept & os.environ.keys()):
        notices.append(f"no set inherits {', '.join(dropped)} from this shell")


def _proto_info(run: Run) -> str | None:
    """The value for UCX_PROTO_INFO. The default is not `used`, which needs UCX 1.21 and a clean exit."""
    if not run.capture_proto_info or same(run.capture_proto_info, "false"):
        return None
    return "y" if same(run.capture_proto_info, "true") else run.capture_proto_info
