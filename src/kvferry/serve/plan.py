"""Where each worker listens, which GPUs and how many threads it gets, and the command that starts it."""

import os
import shlex
import shutil
import socket
from dataclasses import dataclass, field, replace

from kvferry.config import VARIABLES, environment_settings
from kvferry.cores import num_cores
from kvferry.errors import KVFerryError, UsageError
from kvferry.host_port import join_host_port, split_host_port
from kvferry.native.gpus import num_gpus
from kvferry.serve import sglang_engine, transformers_engine, vllm_engine
from kvferry.serve.http import bind
from kvferry.serve.options import Options

ENGINES = {"transformers": transformers_engine, "vllm": vllm_engine, "sglang": sglang_engine}
_MEMORY_FLAGS = {"vllm": "--gpu-memory-utilization", "sglang": "--mem-fraction-static"}


@dataclass(frozen=True)
class Planned:
    """One worker. As text, it is the line that starts it in a shell."""

    role: str
    address: str
    command: list[str] = field(default_factory=list)
    """Empty for a worker that somebody else runs."""
    variables: dict[str, str] = field(default_factory=dict)
    reservations: list[socket.socket] = field(default_factory=list)
    """Keep others off its ports while the worker starts, or is down."""

    def __str__(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*variables, shlex.join(self.command)])


def plan(options: Options, notices: list[str], dry_run: bool = False) -> list[Planned]:
    """Every worker. It adds to `notices`, and reserves ports, but in a dry run not those that the user named."""
    if options.attach:
        return [Planned(role, url) for role, servers in options.sections.items() for url in servers.urls]
    if options.engine == "sglang" and _has_bootstrap_port(options) and options.deployment.context.num_instances > 1:
        raise UsageError(
            f"context workers cannot share one {sglang_engine.PORT_FLAG}: leave it out, or start each with --role"
        )
    sides = options.deployment.running_sides
    num_ranks = sum(side.num_ranks * side.servers.num_instances for side in sides)
    gpus = _gpus() if options.device in ("auto", "cuda") else []
    if gpus and num_ranks > len(gpus):
        advice = (
            f": give each its share with -- {_MEMORY_FLAGS[options.engine]}" if options.engine in _MEMORY_FLAGS else ""
        )
        notices.append(f"{num_ranks} ranks share {len(gpus)} GPU(s){advice}")
    shared = {}
    if "OMP_NUM_THREADS" not in os.environ and options.engine == "transformers":
        shared["OMP_NUM_THREADS"] = str(max(1, num_cores() // (num_ranks + 1)))
    _check_kv_ports(options, num_ranks)
    name = environment_settings().get("name")
    workers: list[Planned] = []
    for side in sides:
        for url in side.servers.urls or ["127.0.0.1:0"] * side.servers.num_instances:
            host, port = split_host_port(url)
            reservations = []
            if not (dry_run and port):
                reservations = [bind(host, port, ". For a worker on another host, start it there and use --attach")]
                host, port = reservations[0].getsockname()[:2]
            worker = plan_worker(options, side.role, host, port, dry_run)
            if options.kv_port:
                options = replace(options, kv_port=options.kv_port + side.num_ranks)
            variables = shared | worker.variables
            if name:
                variables[VARIABLES["name"]] = f"{name}-{side.role}-{len(workers)}"
            if gpus:  # its own come first; the others stay visible, so that it can read from them
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
                turn = side.num_ranks % len(gpus)
                gpus = gpus[turn:] + gpus[:turn]
            workers.append(replace(worker, variables=variables, reservations=reservations + worker.reservations))
    return workers


def plan_worker(options: Options, role: str, host: str, port: int, dry_run: bool) -> Planned:
    """One worker at that address. A dry run's command has neither the executable's path nor the API key."""
    variables, command = ENGINES[options.engine].command(options, role, host, port)
    reservations = []
    if options.engine == "sglang" and role == "context" and not _has_bootstrap_port(options):
        reservations = [] if options.kv_port else [bind("127.0.0.1" if dry_run else host, 0)]
        command += [sglang_engine.PORT_FLAG, str(options.kv_port or reservations[0].getsockname()[1])]
    if options.engine != "transformers" and not dry_run:
        command[0] = _executable(options.engine)
    if options.api_key and not dry_run:
        variables |= {"KVFERRY_API_KEY": options.api_key, "VLLM_API_KEY": options.api_key}
        if options.engine == "sglang":
            command.append(f"--api-key={options.api_key}")
    return Planned(role, join_host_port(host, port), command, variables, reservations)


def _check_kv_ports(options: Options, num_ranks: int) -> None:
    if options.disaggregated and "advertise_port" in environment_settings():
        raise UsageError(f"workers cannot share one {VARIABLES['advertise_port']}: start each with --role")
    if options.kv_port and options.kv_port + num_ranks > 1 << 16:
        raise UsageError(f"--kv-port {options.kv_port} leaves no room for the ports of {num_ranks} ranks")


def _has_bootstrap_port(options: Options) -> bool:
    return any(word.startswith(sglang_engine.PORT_FLAG) for word in options.engine_arguments)


def _executable(engine: str) -> str:
    variable = f"KVFERRY_{engine.upper()}"
    named = os.environ.get(variable)
    if path := shutil.which(named or engine):
        return path
    if named:
        raise KVFerryError(f"{variable} is {named!r}, which is not an executable")
    raise KVFerryError(
        f"--engine {engine} needs the {engine} command on PATH or in {variable}, with kvferry installed beside it"
    )


def _gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in visible.split(",") if gpu not in ("", "-1")]
    return [str(index) for index in range(num_gpus())]
