"""Where each worker listens, which GPUs and how many threads it gets, and the command that starts it."""

import os
import shlex
import socket
from dataclasses import dataclass, field

from kvferry.host_port import join_host_port, split_host_port
from kvferry.native.gpus import num_gpus
from kvferry.serve import transformers_engine, vllm_engine
from kvferry.serve.http import bind
from kvferry.serve.options import Options


@dataclass(frozen=True)
class Planned:
    """One worker. As text, it is the line that starts it in a shell."""

    role: str
    address: str
    command: list[str] = field(default_factory=list)
    """Empty for a worker that somebody else runs."""
    variables: dict[str, str] = field(default_factory=dict)
    reservation: socket.socket | None = None
    """Keeps others off the port while the worker starts, or is down."""

    def __str__(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*variables, shlex.join(self.command)])


def plan(options: Options, notices: list[str], dry_run: bool = False) -> list[Planned]:
    """Every worker. It adds to `notices`, and reserves ports, but in a dry run not those that the user named."""
    if options.attach:
        return [Planned(role, url) for role, servers in options.sections.items() for url in servers.urls]
    engine = vllm_engine if options.engine == "vllm" else transformers_engine
    sides = options.deployment.running_sides
    num_ranks = sum(side.num_ranks * side.servers.num_instances for side in sides)
    gpus = _gpus() if options.device in ("auto", "cuda") else []
    if gpus and num_ranks > len(gpus):
        advice = ": give each its share with -- --gpu-memory-utilization" if options.engine == "vllm" else ""
        notices.append(f"{num_ranks} ranks share {len(gpus)} GPU(s){advice}")
    shared = {}
    if "OMP_NUM_THREADS" not in os.environ and options.engine == "transformers":
        shared["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // (num_ranks + 1)))
    workers = []
    for side in sides:
        for url in side.servers.urls or ["127.0.0.1:0"] * side.servers.num_instances:
            host, port = split_host_port(url)
            reservation = None
            if not (dry_run and port):
                reservation = bind(host, port, ". For a worker on another host, start it there and use --attach")
                host, port = reservation.getsockname()[:2]
            variables, command = engine.command(options, side.role, host, port)
            if gpus:  # its own come first; the others stay visible, so that it can read from them
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
                turn = side.num_ranks % len(gpus)
                gpus = gpus[turn:] + gpus[:turn]
            workers.append(Planned(side.role, join_host_port(host, port), command, shared | variables, reservation))
    return workers


def _gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in visible.split(",") if gpu not in ("", "-1")]
    return [str(index) for index in range(num_gpus())]
