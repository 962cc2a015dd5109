"""Runs the service: starts the workers and the front end, and stops them all."""

import asyncio
import socket
import sys
import time
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from kvferry.deployment.engines.sglang import MODES
from kvferry.engines.ticket import TicketIssuer
from kvferry.errors import KVFerryError, UsageError
from kvferry.host_port import join_host_port
from kvferry.keys import Keys
from kvferry.serve import mixed_engines
from kvferry.serve.admin import Admin
from kvferry.serve.dispatcher import Dispatcher
from kvferry.serve.drain import Drain
from kvferry.serve.fleet import Fleet
from kvferry.serve.http import serving
from kvferry.serve.metrics import FrontEndMetrics
from kvferry.serve.options import Options
from kvferry.serve.planned import Planned
from kvferry.serve.worker_client import WorkerClient
from kvferry.sglang_settings import BACKEND

if TYPE_CHECKING:
    from kvferry.serve.frontend import FrontEnd

_FIRST_REMINDER_S = 15.0


async def run_service(
    options: Options, planned: list[Planned], listener: socket.socket, max_requests: int, drain: Drain
) -> None:
    """Serve until cancelled. Raises KVFerryError if a worker ends before all have started."""
    try:
        async with asyncio.TaskGroup() as tasks:
            fleet = Fleet(options, tasks)
            for plan in planned:
                fleet.add(plan)
            metrics = FrontEndMetrics()
            front_end = await asyncio.to_thread(_build_front_end, options, fleet, metrics, max_requests)
            routes = front_end.routes + Admin(options, fleet, front_end, metrics).routes
            async with serving(routes, listener, options.api_key, drain):
                await _wait_until_ready(options, fleet)
                if options.attach:
                    for notice in _attach_notices(options, [worker for worker in fleet.workers if worker.answers]):
                        print(f"notice: {notice}", file=sys.stderr)
                front_end.started = True
                fleet.started.set()
                address = join_host_port(*listener.getsockname()[:2])
                print(f"serving {options.served_name} at http://{address}/v1", flush=True)
                await asyncio.Future()
    except* KVFerryError as errors:
        raise errors.exceptions[0] from None


async def _wait_until_ready(options: Options, fleet: Fleet) -> None:
    """Wait for every launched worker, or for one attached worker of each role."""

    def is_ready(role: str) -> bool:
        healthy = [worker.healthy for worker in fleet.routers[role].workers]
        return any(healthy) if options.attach else all(healthy)

    if waiting := [worker.address for worker in fleet.workers if not worker.healthy]:
        print(f"waiting for the workers at {', '.join(waiting)}", file=sys.stderr)
    began, reminder_s = time.monotonic(), _FIRST_REMINDER_S
    while not all(is_ready(role) for role in options.sections):
        if time.monotonic() - began >= reminder_s:
            reminder_s *= 2
            for worker in fleet.workers:
                if not worker.healthy:
                    print(f"still waiting for the {worker}: {worker.problem}", file=sys.stderr)
        await asyncio.sleep(0.05)


def _attach_notices(options: Options, workers: list[WorkerClient]) -> Iterator[str]:
    for worker in workers:
        if worker.model.id != options.model:
            yield f"the {worker} calls its model {worker.model.id!r}, and gets the tokens of {options.model!r}"
        if worker.sglang:
            mode = MODES[worker.role] if options.disaggregated else "null"
            if worker.sglang.disaggregation_mode != mode:
                yield f"the {worker} has --disaggregation-mode {worker.sglang.disaggregation_mode}, and needs {mode}"
            elif options.disaggregated and worker.sglang.disaggregation_transfer_backend != BACKEND:
                yield f"the {worker} moves caches by {worker.sglang.disaggregation_transfer_backend}, not by kvferry"
    if options.disaggregated and mixed_engines.are_mixed(workers) and (obstacle := _mixing_obstacle(options)):
        yield f"requests will be refused: {obstacle}"
    can_stream = all(worker.runs_transformers for worker in workers) or all(worker.runs_vllm for worker in workers)
    if not can_stream and options.deployment.service.schedule_style == "generation_first":
        yield "schedule_style is not applied: with SGLang or two engines, the context worker's engine sets the order"


def _mixing_obstacle(options: Options) -> str | None:
    if not options.attach:
        return None
    return mixed_engines.obstacle(options.model_of(options.deployment.sides["generation"]))


def _build_front_end(options: Options, fleet: Fleet, metrics: FrontEndMetrics, max_requests: int) -> "FrontEnd":
    """Run it in a thread while the workers start: it imports transformers, which takes seconds."""
    from kvferry.engines.transformers.text import Tokenizer
    from kvferry.serve.frontend import FrontEnd

    deployment = options.deployment
    timeout_s = deployment.context.cache_transceiver_config.kv_transfer_timeout_ms / 1000
    dispatcher = Dispatcher(
        context=fleet.routers["context"],
        generation=fleet.routers["generation"],
        generation_first=deployment.service.schedule_style == "generation_first",
        metrics=metrics,
        tickets=cache(lambda: TicketIssuer(Keys(), timeout_s)),
        mixing_obstacle=_mixing_obstacle(options),
    )
    try:
        tokenizer = Tokenizer(options.source("generation"))
    except UsageError as error:
        if options.engine == "transformers" and not options.attach:
            raise
        print(f"notice: the workers must all run vLLM, or all SGLang, since here {error}", file=sys.stderr)
        tokenizer = None
    return FrontEnd(options.served_name, tokenizer, dispatcher, deployment.service.max_retries, max_requests)
