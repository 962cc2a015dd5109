"""Checks a config's `slurm` and `environment` sections."""

import os
import re
import shlex
import sys
from pathlib import Path

from kvferry.deployment.schema import Reader
from kvferry.tools.sweep.config.keys import Environment, File, Slurm
from kvferry.tools.sweep.plan import Cluster

_TIME = re.compile(r"(?:(\d{1,9})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?")
_RESERVED_OPTION = re.compile(r"-[oeNDaW]|--(output|error|nodes|chdir|array|wait|wrap)(=|$)")


def read_cluster(file: File, root: Path, reader: Reader, notices: list[str]) -> Cluster | None:
    for name in ("slurm", "environment"):
        if getattr(file, name) is None:
            reader.error(name, "is missing; only --local runs without it")
    options = _options(file.slurm, reader) if file.slurm else ()
    job_s = _job_seconds(file, file.slurm, reader, notices) if file.slurm else 0
    if "\\" in str(root):
        reader.error("environment.work_dir", f"{root} has a backslash in it, and Slurm cannot write a log there")
    given = file.environment
    if given is None:
        return None
    repo, wheel = _source(given, reader)
    if given.container_image:
        for mount in filter(None, given.container_mount.split(",")):
            if not re.fullmatch(r"[^:]+(:[^:]+){0,2}", mount):
                reader.error("environment.container_mount", f"must be SRC:DST[,SRC:DST...], but holds {mount!r}")
        for path in (repo, str(root)) if repo else (wheel,):
            if re.search("[,:]", path):
                reader.error("environment.container_image", f"cannot mount {path}: its name holds a comma or a colon")
    elif given.container_mount:
        notices.append("environment.container_mount has no effect without a container_image")
    if (repo or wheel) and not given.container_image and ":" in str(root):
        reader.error("environment.work_dir", f"cannot hold the installed wheel: {root} has a colon in it")
    python = os.path.expanduser(given.python) or sys.executable
    return Cluster(options, python, given.container_image, given.container_mount, repo, wheel, job_s)


def _source(given: Environment, reader: Reader) -> tuple[str, str]:
    """The checkout to build and the wheel to install. At most one is set."""
    repo = given.kvferry_repo and os.path.abspath(os.path.expanduser(given.kvferry_repo))
    wheel = given.kvferry_wheel_path and os.path.abspath(os.path.expanduser(given.kvferry_wheel_path))
    if repo and wheel:
        reader.error("environment.kvferry_repo", "contradicts kvferry_wheel_path; give one of them")
    elif repo and given.build_wheel is False:
        reader.error("environment.build_wheel", "is false, but kvferry_repo asks for a build")
    elif repo and not os.path.isfile(f"{repo}/pyproject.toml"):
        reader.error("environment.kvferry_repo", f"must be a checkout of kvferry, but {repo} has no pyproject.toml")
    elif wheel and not (wheel.endswith(".whl") and os.path.isfile(wheel)):
        reader.error("environment.kvferry_wheel_path", f"{wheel} is not a wheel file")
    return repo, wheel


def _options(slurm: Slurm, reader: Reader) -> tuple[tuple[str, ...], ...]:
    named = {"job-name": slurm.job_name, "time": slurm.job_time, "partition": slurm.partition, "account": slurm.account}
    options: list[tuple[str, ...]] = [(f"--{name}={value}",) for name, value in named.items() if value]
    extras = {f"slurm.extra_sbatch[{index}]": entry for index, entry in enumerate(slurm.extra_sbatch)}
    for path, entry in (extras | {"slurm.extra_args": slurm.extra_args}).items():
        try:
            words = _words(entry)
        except ValueError as error:
            reader.error(path, f"cannot be split into words: {str(error).lower()}")
            continue
        if words and not words[0].startswith("-"):
            reader.error(path, f"must start with an sbatch option, but starts with {words[0]!r}")
        for word in filter(_RESERVED_OPTION.match, words):
            reader.error(path, f"sets {word}, which the sweep has to control itself")
        if words:
            options.append(tuple(words))
    return tuple(options)


def _words(entry: str) -> list[str]:
    """Split as a shell would, except that the bare words after `--option=value` belong to the value."""
    words: list[str] = []
    for word in shlex.split(entry.strip().removeprefix("#SBATCH")):
        if words and not word.startswith("-") and re.match(r"--[\w-]+=", words[-1]):
            words[-1] += f" {word}"
        else:
            words.append(word)
    return words


def _job_seconds(file: File, slurm: Slurm, reader: Reader, notices: list[str]) -> int:
    """0 if the job has no time limit."""
    if slurm.job_time is None or slurm.job_time.upper() in ("UNLIMITED", "INFINITE"):
        return 0
    match = _TIME.fullmatch(slurm.job_time)
    if match is None:
        reader.error("slurm.job_time", f"must be a Slurm time such as 00:30:00, but is {slurm.job_time!r}")
        return 0
    days, *parts = match.groups()
    units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)  # `2` and `2:03` start with minutes
    seconds = 86400 * int(days or 0) + sum(unit * int(part or 0) for unit, part in zip(units, parts, strict=True))
    cap, sets = file.run.max_sweep_s, len(file.ucx_env_sweep or ())
    if 0 < seconds < cap and "run.max_sweep_s" not in reader.errors:
        reader.error("slurm.job_time", f"is {seconds} s, less than the {cap:g} s that run.max_sweep_s gives one set")
    elif 0 < seconds < cap * sets:
        notices.append(f"slurm.job_time is {seconds} s, but {sets} sets may take {cap * sets:g} s; a rerun resumes")
    return seconds
