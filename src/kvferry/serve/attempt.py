"""One attempt at a request: its calls to workers, and their place in those workers' loads."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from kvferry.serve.router import Router
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_events import WorkerError, WorkerEvent
from kvferry.serve.worker_request import WorkerRequest


class WorkerCall:
    """A request to one worker, which is sent by the first read. Closing `stack` aborts it."""

    def __init__(self, stack: AsyncExitStack, worker: WorkerClient, events: AsyncGenerator[WorkerEvent, None]) -> None:
        self.worker = worker
        self.events = events
        self._prefetched: asyncio.Task[WorkerEvent] | None = None
        stack.push_async_callback(self._close)

    async def next_event(self) -> WorkerEvent:
        event = self._prefetched or self._read()
        self._prefetched = None
        return await event

    def prefetch(self) -> asyncio.Task[WorkerEvent]:
        """Start reading the event that `next_event` will return."""
        self._prefetched = asyncio.create_task(self._read())
        return self._prefetched

    async def _read(self) -> WorkerEvent:
        event = await anext(self.events, None)
        if event is None:
            raise WorkerError(f"the {self.worker} ended the request early")
        return event

    async def _close(self) -> None:
        if self._prefetched:
            self._prefetched.cancel()
            await asyncio.gather(self._prefetched, return_exceptions=True)
        await self.events.aclose()


@dataclass(frozen=True)
class Attempt:
    """Closing a stack aborts that side's request, and takes it off its worker's load."""

    request: WorkerRequest
    tried: set[WorkerClient]
    prefill_stack: AsyncExitStack
    decode_stack: AsyncExitStack
    turn_params: dict[str, str] = field(default_factory=dict)
    """By which prefill loads what a decode has kept of the turn before."""

    def choose(self, stack: AsyncExitStack, router: Router, source: WorkerClient | None = None) -> WorkerClient:
        request = self.request
        worker = stack.enter_context(router.choose(request.turn, request.num_tokens, self.tried, source=source))
        request.check_worker(worker)
        return worker

    def start_prefill(
        self,
        worker: WorkerClient,
        params: dict[str, Any],
        may_end: bool = True,
        engine: int | None = None,
        fields: dict[str, Any] | None = None,
    ) -> WorkerCall:
        """Only prefill gets `fields`, beside the client's."""
        request = replace(self.request, body=self.request.body | fields) if fields else self.request
        return WorkerCall(
            self.prefill_stack, worker, request.prefill(worker, params | self.turn_params, may_end, engine)
        )

    def start_decode(self, worker: WorkerClient, params: dict[str, Any] | None = None) -> WorkerCall:
        return WorkerCall(self.decode_stack, worker, self.request.decode(worker, params or {}))
