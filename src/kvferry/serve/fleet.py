"""The workers of a running service, and the tasks that look after each."""

import asyncio
import logging
from contextlib import suppress

from kvferry.serve.kv_watch import KvWatch
from kvferry.serve.options import Options
from kvferry.serve.planned import Planned
from kvferry.serve.router import Router
from kvferry.serve.supervisor import supervise
from kvferry.serve.worker_client import WorkerClient

log = logging.getLogger(__name__)
_LOOK_S = 0.05


class Fleet:
    """Its tasks run in `tasks`, whose end stops the launched workers."""

    def __init__(self, options: Options, tasks: asyncio.TaskGroup) -> None:
        deployment = options.deployment
        self.routers = {
            "context": Router([], deployment.context),
            "generation": Router([], deployment.generation, deployment.service.conditional_disagg_config),
        }
        self.started = asyncio.Event()
        self._options, self._tasks = options, tasks
        self._kv_watch = KvWatch(
            proves_key=deployment.service.schedule_style == "generation_first",
            expects_turns=bool(deployment.generation.cache_transceiver_config.bidirectional_kv_xfer),
        )
        self._tasks_of: dict[WorkerClient, list[asyncio.Task[None]]] = {}
        self._removals: dict[WorkerClient, asyncio.Task[None]] = {}

    @property
    def workers(self) -> list[WorkerClient]:
        return list(self._tasks_of)

    def add(self, plan: Planned) -> WorkerClient:
        """It joins the rotation once it is healthy."""
        worker = WorkerClient(plan.role, plan.address, self._options.api_key, self._options.step_timeout_s)
        jobs = [worker.watch(), self._kv_watch.watch(worker)]
        if plan.command:
            jobs.append(supervise(plan, worker, self.started))
        self._tasks_of[worker] = [self._tasks.create_task(job) for job in jobs]
        self.routers[plan.role].add(worker)
        return worker

    async def remove(self, worker: WorkerClient) -> None:
        """Let its requests end, and stop it if it was launched here. That goes on even if the caller is cancelled."""
        if not worker.is_leaving:
            worker.is_leaving = True
            self._removals[worker] = self._tasks.create_task(self._remove(worker))
        await asyncio.shield(self._removals[worker])

    async def _remove(self, worker: WorkerClient) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._options.drain_timeout_s):
                while worker.num_requests:
                    await asyncio.sleep(_LOOK_S)
        if worker.num_requests:
            log.warning("--drain-timeout has passed, so the %s loses %d request(s)", worker, worker.num_requests)
        for task in self._tasks_of[worker]:
            task.cancel()
        await asyncio.wait(self._tasks_of[worker])
        self.routers[worker.role].remove(worker)
        del self._tasks_of[worker], self._removals[worker]
