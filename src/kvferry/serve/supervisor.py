"""Keeps the process of a launched worker running."""

import asyncio
import logging
import os
import signal
import sys
import time
from contextlib import suppress
from functools import partial

from kvferry.errors import KVFerryError
from kvferry.process import die_with
from kvferry.serve.planned import Planned
from kvferry.serve.worker_client import WorkerClient

log = logging.getLogger(__name__)
LAUNCHED = "_KVFERRY_LAUNCHED"
"""In a worker's environment when a launcher has already printed the notices."""

_GRACE_S = 10.0
_MIN_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 30.0
_STABLE_AFTER_S = 300.0
"""A worker that ran for this long restarts after the shortest back-off."""


async def supervise(plan: Planned, worker: WorkerClient, started: asyncio.Event) -> None:
    """Start it again whenever it ends or hangs, and stop it when cancelled. Before `started`, an end is an error."""
    backoff_s = _MIN_BACKOFF_S / 2
    while True:
        began = time.monotonic()
        ending = await _run(plan, worker)
        if not started.is_set():
            raise KVFerryError(f"the {worker} {ending} while starting; its own error is above")
        was_stable = time.monotonic() - began >= _STABLE_AFTER_S
        backoff_s = _MIN_BACKOFF_S if was_stable else min(2 * backoff_s, _MAX_BACKOFF_S)
        log.warning("the %s %s; it starts again in %.1f s", worker, ending, backoff_s)
        await asyncio.sleep(backoff_s)


async def _run(plan: Planned, worker: WorkerClient) -> str:
    """Run the process once, and say how it ended."""
    try:
        process = await asyncio.create_subprocess_exec(
            *plan.command,
            env=os.environ | plan.variables | {LAUNCHED: "1"},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,
            preexec_fn=partial(die_with, os.getpid(), signal.SIGTERM),
        )
    except OSError as error:  # as while its engine is being upgraded, or memory is short
        log.warning("cannot run %s: %s", plan.command[0], error.strerror)
        return "could not be run"
    worker.pid = process.pid
    worker.hung.clear()
    ends = [asyncio.create_task(process.wait()), asyncio.create_task(worker.hung.wait())]
    try:
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for end in ends:
            end.cancel()
        worker.pid = None
        await _stop(process, 0 if worker.hung.is_set() else _GRACE_S)
    return f"ended with status {process.returncode}"


async def _stop(process: asyncio.subprocess.Process, grace_s: float) -> None:
    """Ask the worker to stop, then kill whatever is left of its process group."""
    try:
        with suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), grace_s)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
