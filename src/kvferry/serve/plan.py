"""Where each worker listens, which GPUs and how many threads it gets, and the command that starts it."""

import os
from dataclasses import replace

from kvferry.config import VARIABLES, environment_settings
from kvferry.cores import num_cores
from kvferry.errors import UsageError
from kvferry.host_port import split_host_port
from kvferry.native.gpus import num_gpus
from kvferry.serve import sglang_engine, transformers_engine, vllm_engine
from kvferry.serve.http import bind
from kvferry.serve.options import Options
from kvferry.serve.planned import Planned

ENGINES = {"transformers": transformers_engine, "vllm": vllm_engine, "sglang": sglang_engine}
_MEMORY_FLAGS = {"vllm": "--gpu-memory-utilization", "sglang": "--mem-fraction-static"}


def plan(options: Options, notices: list[str], dry_run: bool = False) -> list[Planned]:
    """Every worker. It adds to `notices`, and reserves ports, but in a dry run not those that the user named."""
    if options.attach:
        return [Planned(role, url) for role, servers in options.sections.items() for url in servers.urls]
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
    worker: Planned = ENGINES[options.engine].plan_worker(options, role, host, port, dry_run)
    return worker


def _check_kv_ports(options: Options, num_ranks: int) -> None:
    if options.disaggregated and "advertise_port" in environment_settings():
        raise UsageError(f"workers cannot share one {VARIABLES['advertise_port']}: start each with --role")
    if options.kv_port and options.kv_port + num_ranks > 1 << 16:
        raise UsageError(f"--kv-port {options.kv_port} leaves no room for the ports of {num_ranks} ranks")


def _gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in visible.split(",") if gpu not in ("", "-1")]
    return [str(index) for index in range(num_gpus())]
