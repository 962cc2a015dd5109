"""Reads a config file into a Plan, or raises one UsageError that lists all of the file's problems."""

import os
import re
from pathlib import Path
from typing import NamedTuple, cast

from kvferry.deployment.schema import Reader, same
from kvferry.deployment.yaml_file import load_yaml
from kvferry.errors import UsageError
from kvferry.tools.sweep.config.cluster import read_cluster
from kvferry.tools.sweep.config.keys import Environment, File, Matrix, Run
from kvferry.tools.sweep.config.workload import read_workload
from kvferry.tools.sweep.plan import EnvironmentSet, Plan, Workload, swept_variables
from kvferry.tools.synthetic.rank_host import check_backend

_DEFAULT_WORK_DIR = "sweep-results"
_PLACEHOLDER = re.compile(r"<[A-Za-z][\w -]*>")
_CONTROL = re.compile(r"[\x00-\x08\n-\x1f\x7f]")


class SweepConfig(NamedTuple):
    plan: Plan
    root: Path
    notices: list[str]


def load_sweep(path: Path, local: bool, work_dir: Path | None = None) -> SweepConfig:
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
    backends, lengths = _read_matrix(file.test_matrix, reader, notices) if file.test_matrix else ((), ())
    workload = read_workload(file, max(lengths, default=0), local, reader, notices)
    sets, run = file.ucx_env_sweep, file.run
    proto_info = _proto_info(run)
    _check_sets(sets or (), proto_info, reader, notices)
    _require_entries("ucx_env_sweep", sets, reader)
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
    plan = Plan(
        cast(Workload, workload), backends, lengths, sets, run.timeout_per_cell_s, run.max_sweep_s, proto_info, cluster
    )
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


def _read_matrix(matrix: Matrix, reader: Reader, notices: list[str]) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The backends and the request lengths."""
    _require_entries("test_matrix.combinations", matrix.combinations, reader)
    _require_entries("test_matrix.request_lengths", matrix.request_lengths, reader)
    backends = []
    for index, combination in enumerate(matrix.combinations or ()):
        if combination.runtime == "CPP":
            notices.append("runtime CPP: kvferry has one runtime, so each backend runs once, labelled kvferry")
        if combination.backend is None:
            continue
        name = combination.backend.lower()
        if name == "default":
            notices.append("backend DEFAULT is NIXL, as in TensorRT-LLM")
            name = "nixl"
        try:
            backends.append(check_backend(name))
        except UsageError as error:
            reader.error(f"test_matrix.combinations[{index}].backend", str(error))
    return tuple(dict.fromkeys(backends)), tuple(sorted(set(matrix.request_lengths or ())))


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
