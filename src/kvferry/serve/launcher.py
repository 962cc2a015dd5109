"""Runs the service: starts the workers and the front end, starts again a worker that dies, and stops them all."""

import asyncio
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from kvferry.errors import KVFerryError
from kvferry.host_port import join_host_port
from kvferry.process import die_with
from kvferry.serve.dispatcher import Dispatcher
from kvferry.serve.http import serving
from kvferry.serve.link import Link
from kvferry.serve.metrics import Metrics
from kvferry.serve.options import ROLES, Options
from kvferry.serve.plan import Planned
from kvferry.serve.router import Router

if TYPE_CHECKING:
    from kvferry.serve.frontend import FrontEnd

log = logging.getLogger(__name__)
LAUNCHED = "_KVFERRY_LAUNCHED"
"""In a worker's environment when a launcher has already printed the notices."""

_GRACE_S = 10.0
_LONGEST_PAUSE_S = 30.0


async def run_service(options: Options, workers: list[Planned], listener: socket.socket, max_requests: int) -> None:
    links = [Link(worker.role, worker.address, options.api_key) for worker in workers]
    started = asyncio.Event()
    try:
        async with asyncio.TaskGroup() as tasks:
            for worker, link in zip(workers, links, strict=True):
                tasks.create_task(link.watch())
                if worker.command:
                    tasks.create_task(_supervise(worker, link, options.api_key, started.is_set))
            front = await asyncio.to_thread(_front_end, options, links, max_requests)
            async with serving(front.routes, listener, options.api_key):
                enough = any if options.attach else all
                if waiting := [link.address for link in links if not link.healthy]:
                    print(f"waiting for the workers at {', '.join(waiting)}", file=sys.stderr)
                while not all(enough(link.healthy for link in links if link.role == role) for role in options.sections):
                    await asyncio.sleep(0.05)
                for notice in _surprises(options, [link for link in links if link.healthy and options.attach]):
                    print(f"notice: {notice}", file=sys.stderr)
                front.started = True
                started.set()
                print(
                    f"serving {options.served_name} at http://{join_host_port(*listener.getsockname()[:2])}/v1",
                    flush=True,
                )
                await asyncio.Future()
    except* KVFerryError as errors:
        raise errors.exceptions[0] from None


def _surprises(options: Options, attached: list[Link]) -> Iterator[str]:
    for link in attached:
        if link.card.id != options.model:
            yield f"the {link} calls its model {link.card.id!r}, and gets the tokens of {options.model!r}"
    if options.deployment.service.schedule_style == "generation_first" and not all(link.embedded for link in attached):
        yield "schedule_style is not applied: with a vLLM worker, context goes first"


def _front_end(options: Options, links: list[Link], max_requests: int) -> "FrontEnd":
    """Imports transformers, which takes seconds, while the workers start."""
    from kvferry.engines.transformers.text import Tokenizer
    from kvferry.serve.frontend import FrontEnd

    deployment = options.deployment
    context, generation = (
        Router([link for link in links if link.role == role], servers.router)
        for role, servers in zip(ROLES, (deployment.context, deployment.generation), strict=True)
    )
    dispatcher = Dispatcher(context, generation, deployment.service.schedule_style == "generation_first", Metrics())
    tokenizer = Tokenizer(options.source("generation"))
    return FrontEnd(options.served_name, tokenizer, dispatcher, deployment.service.max_retries, max_requests)


async def _supervise(worker: Planned, link: Link, api_key: str | None, started: Callable[[], bool]) -> None:
    keys = {"KVFERRY_API_KEY": api_key, "VLLM_API_KEY": api_key} if api_key else {}
    pause = 0.25
    while True:
        began = time.monotonic()
        process = await asyncio.create_subprocess_exec(
            *worker.command,
            env=os.environ | worker.variables | keys | {LAUNCHED: "1"},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,
            preexec_fn=partial(die_with, os.getpid(), signal.SIGTERM),
        )
        link.pid = process.pid
        try:
            status = await process.wait()
        finally:
            link.pid = None
            await _stop(process)
        if not started():
            raise KVFerryError(f"the {link} ended with status {status} while starting; its own error is above")
        pause = min(2 * pause, _LONGEST_PAUSE_S) if time.monotonic() - began < 10 * _LONGEST_PAUSE_S else 0.5
        log.warning("the %s ended with status %d; it starts again in %.1f s", link, status, pause)
        await asyncio.sleep(pause)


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
