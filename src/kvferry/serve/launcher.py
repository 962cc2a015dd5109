"""Runs the service: starts the workers and the front end, restarts a worker that dies, and stops them all."""

import asyncio
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING

from kvferry.deployment.engines.sglang import MODES
from kvferry.engines.ticket import TicketIssuer
from kvferry.errors import KVFerryError
from kvferry.host_port import join_host_port
from kvferry.keys import Keys
from kvferry.process import die_with
from kvferry.serve import mixed_engines
from kvferry.serve.admin import Admin
from kvferry.serve.dispatcher import Dispatcher
from kvferry.serve.drain import Drain
from kvferry.serve.http import serving
from kvferry.serve.metrics import FrontEndMetrics
from kvferry.serve.options import Options
from kvferry.serve.plan import Planned
from kvferry.serve.router import Router
from kvferry.serve.worker_client import WorkerClient
from kvferry.sglang_settings import BACKEND

if TYPE_CHECKING:
    from kvferry.serve.frontend import FrontEnd

log = logging.getLogger(__name__)
LAUNCHED = "_KVFERRY_LAUNCHED"
"""In a worker's environment when a launcher has already printed the notices."""

_GRACE_S = 10.0
_MIN_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 30.0
_STABLE_AFTER_S = 300.0
"""A worker that ran for this long restarts after the shortest back-off."""


async def run_service(
    options: Options, planned: list[Planned], listener: socket.socket, max_requests: int, drain: Drain
) -> None:
    """Serve until cancelled. Raises KVFerryError if a worker ends before all have started."""
    workers = [WorkerClient(plan.role, plan.address, options.api_key) for plan in planned]
    started = asyncio.Event()
    try:
        async with asyncio.TaskGroup() as tasks:
            for plan, worker in zip(planned, workers, strict=True):
                tasks.create_task(worker.watch())
                if plan.command:
                    tasks.create_task(_supervise(plan, worker, started))
            front_end = await asyncio.to_thread(_build_front_end, options, workers, max_requests)
            admin = Admin(options.served_name, front_end._dispatcher, front_end.max_model_len)
            async with serving(front_end.routes + admin.routes, listener, options.api_key, drain):
                await _wait_until_ready(options, workers)
                if options.attach:
                    for notice in _attach_notices(options, [worker for worker in workers if worker.healthy]):
                        print(f"notice: {notice}", file=sys.stderr)
                front_end.started = True
                started.set()
                address = join_host_port(*listener.getsockname()[:2])
                print(f"serving {options.served_name} at http://{address}/v1", flush=True)
                await asyncio.Future()
    except* KVFerryError as errors:
        raise errors.exceptions[0] from None


async def _wait_until_ready(options: Options, workers: list[WorkerClient]) -> None:
    """Wait for every launched worker, or for one attached worker of each role."""

    def is_ready(role: str) -> bool:
        healthy = [worker.healthy for worker in workers if worker.role == role]
        return any(healthy) if options.attach else all(healthy)

    if waiting := [worker.address for worker in workers if not worker.healthy]:
        print(f"waiting for the workers at {', '.join(waiting)}", file=sys.stderr)
    while not all(is_ready(role) for role in options.sections):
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
    all_transformers = all(worker.runs_transformers for worker in workers)
    if not all_transformers and options.deployment.service.schedule_style == "generation_first":
        yield "schedule_style is not applied: with a vLLM or SGLang worker, the context worker's engine sets the order"


def _mixing_obstacle(options: Options) -> str | None:
    if not options.attach:
        return None
    return mixed_engines.obstacle(options.model_of(options.deployment.sides["generation"]))


def _build_front_end(options: Options, workers: list[WorkerClient], max_requests: int) -> "FrontEnd":
    """Run it in a thread while the workers start: it imports transformers, which takes seconds."""
    from kvferry.engines.transformers.text import Tokenizer
    from kvferry.serve.frontend import FrontEnd

    deployment = options.deployment
    timeout_s = deployment.context.cache_transceiver_config.kv_transfer_timeout_ms / 1000
    dispatcher = Dispatcher(
        context=Router([worker for worker in workers if worker.role == "context"], deployment.context.router),
        generation=Router([worker for worker in workers if worker.role == "generation"], deployment.generation.router),
        generation_first=deployment.service.schedule_style == "generation_first",
        metrics=FrontEndMetrics(),
        tickets=cache(lambda: TicketIssuer(Keys(), timeout_s)),
        mixing_obstacle=_mixing_obstacle(options),
    )
    tokenizer = Tokenizer(options.source("generation"))
    return FrontEnd(options.served_name, tokenizer, dispatcher, deployment.service.max_retries, max_requests)


async def _supervise(plan: Planned, worker: WorkerClient, started: asyncio.Event) -> None:
    """Keep a worker's process running until cancelled, and stop it then."""
    backoff_s = _MIN_BACKOFF_S / 2
    while True:
        began = time.monotonic()
        process = await asyncio.create_subprocess_exec(
            *plan.command,
            env=os.environ | plan.variables | {LAUNCHED: "1"},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,
            preexec_fn=partial(die_with, os.getpid(), signal.SIGTERM),
        )
        worker.pid = process.pid
        try:
            status = await process.wait()
        finally:
            worker.pid = None
            await _stop(process)
        if not started.is_set():
            raise KVFerryError(f"the {worker} ended with status {status} while starting; its own error is above")
        was_stable = time.monotonic() - began >= _STABLE_AFTER_S
        backoff_s = _MIN_BACKOFF_S if was_stable else min(2 * backoff_s, _MAX_BACKOFF_S)
        log.warning("the %s ended with status %d; it starts again in %.1f s", worker, status, backoff_s)
        await asyncio.sleep(backoff_s)


async def _stop(process: asyncio.subprocess.Process) -> None:
    """Ask the worker to stop, then kill whatever is left of its process group."""
    try:
        with suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), _GRACE_S)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
