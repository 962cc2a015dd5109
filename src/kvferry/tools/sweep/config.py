"""From a config file to a Plan, or to one error that lists all of the file's problems."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from kvferry.deployment.schema import Reader, same
from kvferry.deployment.yaml_file import load_yaml
from kvferry.errors import UsageError
from kvferry.tools.sweep.cluster_config import read_cluster
from kvferry.tools.sweep.keys import File, Matrix, Run
from kvferry.tools.sweep.plan import EnvironmentSet, Plan, Workload, swept_variables
from kvferry.tools.sweep.workload_config import read_workload
from kvferry.tools.synthetic.rank_host import check_backend

DEFAULT_WORK_DIR = "sweep-results"
_PLACEHOLDER = re.compile(r"<[A-Za-z][\w -]*>")
_CONTROL = re.compile(r"[\x00-\x08\n-\x1f\x7f]")
_ONE_HOST = ("shm", "cuda_ipc")


@dataclass(frozen=True)
class Loaded:
    plan: Plan
    root: Path
    notices: tuple[str, ...]


def load_sweep(path: Path, local: bool, work_dir: Path | None = None) -> Loaded:
    reader, notices = Reader(), list[str]()
    document = reader.fold(load_yaml(path), "", {})
    if "generation_servers" in document and "test_matrix" not in document:
        raise UsageError(f"{path} is a serving file, for `kvferry check`; `kvferry sweep --init` writes a sweep's")
    if local:
        document.pop("slurm", None)
    file = reader.read(File, document)
    _check_texts(file, reader, local, work_dir is not None)
    named = str(work_dir or (file.environment and file.environment.work_dir) or DEFAULT_WORK_DIR)
    root = Path(os.path.abspath(os.path.expanduser(named)))
    if _CONTROL.search(named) or os.path.isfile(root):
        reader.error("--work-dir" if work_dir else "environment.work_dir", f"{named!r} cannot be a directory")
    cluster = None if local else read_cluster(file, root, reader, notices)
    backends = _backends(file.test_matrix, reader, notices) if file.test_matrix else ()
    lengths = tuple(sorted(set((file.test_matrix and file.test_matrix.request_lengths) or ())))
    workload = read_workload(file, max(lengths, default=0), local, reader, notices)
    sets, proto_info = _sets(file, reader), _run(file.run, reader)
    notices += _inheritance(sets, proto_info)
    for key in ("test_matrix.combinations", "test_matrix.request_lengths", "ucx_env_sweep"):
        if _lookup(file, key) == () and not any(failed.startswith(key) for failed in reader.errors):
            reader.error(key, "must not be empty")
    if "cuda_ipc" in backends and file.hardware.memory == "host":
        reader.error("test_matrix.combinations", "CUDA_IPC needs GPU memory, but hardware.memory is host")
    if not local:
        notices += [f"{name.upper()} works only within one host" for name in backends if name in _ONE_HOST]
    if file.environment and file.environment.build_wheel is not None and not file.environment.kvferry_repo:
        reader.inert["environment.build_wheel"] = file.environment.build_wheel
    if reader.inert:
        notices.append(f"these keys concern only TensorRT-LLM, and have no effect: {', '.join(reader.inert)}")
    reader.finish(path)
    run = file.run
    plan = Plan(
        cast(Workload, workload), backends, lengths, sets, run.timeout_per_cell_s, run.max_sweep_s, proto_info, cluster
    )
    return Loaded(plan, root, tuple(dict.fromkeys(notices)))


def _lookup(value: object, key: str) -> object:
    for name in key.split("."):
        value = getattr(value, name, None)
    return value


def _check_texts(file: File, reader: Reader, local: bool, has_work_dir: bool) -> None:
    for key, value in reader.given.items():
        if key == "environment.work_dir":
            in_use = not has_work_dir
        elif key == "environment.container_mount":
            in_use = not local and bool(_lookup(file, "environment.container_image"))
        else:
            in_use = not (local and key.startswith("environment."))
        if not in_use or not isinstance(value, str):
            continue
        if found := (_PLACEHOLDER.fullmatch if key.endswith("].name") else _PLACEHOLDER.search)(value):
            advice = (
                "fill it in or pass --work-dir" if key == "environment.work_dir" else "fill it in or remove the key"
            )
            reader.error(key, f"still holds the placeholder {found[0]}; {advice}")
        elif _CONTROL.search(value):
            reader.error(key, "must be one line of text, with no control characters")


def _backends(matrix: Matrix, reader: Reader, notices: list[str]) -> tuple[str, ...]:
    found = []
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
            found.append(check_backend(name))
        except UsageError as error:
            reader.error(f"test_matrix.combinations[{index}].backend", str(error))
    return tuple(dict.fromkeys(found))


def _sets(file: File, reader: Reader) -> tuple[EnvironmentSet, ...]:
    sets = tuple(EnvironmentSet(entry.name, entry.env) for entry in file.ucx_env_sweep or ())
    for index, chosen in enumerate(sets):
        path = f"ucx_env_sweep[{index}]"
        if chosen.name == "" or any(chosen.name == earlier.name for earlier in sets[:index]):
            reader.error(f"{path}.name", f"must be a name that no other set has, but is {chosen.name!r}")
        for variable in chosen.env:
            if not re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII):
                reader.error(f"{path}.env", f"{variable!r} cannot be the name of an environment variable")
            elif variable == "KVFERRY_KEY":
                reader.error(f"{path}.env.{variable}", "has no place here: the sweep makes a key for each launch")
    return sets


def _inheritance(sets: tuple[EnvironmentSet, ...], proto_info: str | None) -> Iterator[str]:
    swept = swept_variables(sets) | ({"UCX_PROTO_INFO"} if proto_info else set())
    if inherited := sorted(name for name in os.environ if name.startswith("UCX_") and name not in swept):
        yield f"every set inherits {', '.join(f'{name}={os.environ[name]}' for name in inherited)}"
    if dropped := sorted(swept & os.environ.keys()):
        yield f"no set inherits {', '.join(dropped)} from this shell"


def _run(run: Run, reader: Reader) -> str | None:
    """The value for UCX_PROTO_INFO. Not `used`: that prints at a clean exit only, and needs UCX 1.21."""
    if run.max_sweep_s <= run.timeout_per_cell_s and not {"run.max_sweep_s", "run.timeout_per_cell_s"} & {
        *reader.errors
    }:
        reader.error(
            "run.max_sweep_s",
            f"must exceed timeout_per_cell_s ({run.timeout_per_cell_s:g}), but is {run.max_sweep_s:g}",
        )
    text = run.capture_proto_info
    return "y" if same(text, "true") else None if same(text, "false") or not text else text
