"""The ranks that run one copy of the model, and the allocator of their transfer pool."""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from kvferry.engines.transformers.pool import NUM_STATE_SLOTS, Allocation
from kvferry.engines.transformers.process import RunnerProcess
from kvferry.engines.transformers.settings import EngineSettings


class Replica:
    def __init__(self, ranks: Sequence[RunnerProcess], settings: EngineSettings, has_state: bool) -> None:
        self._ranks = ranks
        self._settings = settings
        self._free_blocks = list(range(settings.num_pool_blocks))
        self._free_state_slots = list(range(NUM_STATE_SLOTS if has_state else settings.max_batch_size))
        self._allocation_lock = asyncio.Lock()
        self._freed = asyncio.Event()
        self.batch_slots = asyncio.Semaphore(settings.max_batch_size)
        self.prefill_lock = asyncio.Lock()
        self.num_requests = 0

    @property
    def num_blocks_held(self) -> int:
        return self._settings.num_pool_blocks - len(self._free_blocks)

    async def call(self, method: str, *arguments: Any) -> list[Any]:
        """Every rank's result. All ranks get all calls in one order, which keeps their collectives in step."""
        return await asyncio.gather(*[rank.call(method, *arguments) for rank in self._ranks])

    def post(self, method: str, *arguments: Any) -> None:
        for rank in self._ranks:
            rank.post(method, *arguments)

    @asynccontextmanager
    async def allocate(self, id: str, num_tokens: int) -> AsyncIterator[Allocation]:
        """Wait for room in the pool, first come first served. Leaving ends the request's transfer, and frees it."""
        num_blocks = math.ceil(num_tokens / self._settings.tokens_per_block)
        async with self._allocation_lock:
            while len(self._free_blocks) < num_blocks or not self._free_state_slots:
                self._freed.clear()
                await self._freed.wait()
            allocation = Allocation(num_tokens, self._free_blocks[:num_blocks], self._free_state_slots.pop())
            del self._free_blocks[:num_blocks]
        try:
            yield allocation
        finally:
            self.post("end_transfer", id)  # a rank runs this before any call of the blocks' next owner
            self._free_blocks[:0] = allocation.blocks
            self._free_state_slots.append(allocation.state_slot)
            self._freed.set()
