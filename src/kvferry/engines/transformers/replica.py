"""The ranks that run one copy of the model, and the bookkeeping of their seats and pool."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from kvferry.engines.transformers.pool import STATE_SLOTS, Place
from kvferry.engines.transformers.process import RankProcess
from kvferry.engines.transformers.settings import Settings


class Replica:
    def __init__(self, ranks: Sequence[RankProcess], settings: Settings, has_state: bool) -> None:
        self._ranks = ranks
        self._tokens_per_block = settings.tokens_per_block
        self._block_count = -(-settings.pool_tokens // settings.tokens_per_block)
        self._free_blocks = list(range(self._block_count))
        self._free_slots = list(range(STATE_SLOTS if has_state else settings.max_batch_size))
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()
        self.seats = asyncio.Semaphore(settings.max_batch_size)
        self.prefilling = asyncio.Lock()
        self.requests = 0

    @property
    def blocks_held(self) -> int:
        return self._block_count - len(self._free_blocks)

    async def call(self, method: str, *arguments: Any) -> list[Any]:
        """Every rank's result. All ranks get all calls in one order, which keeps their collectives in step."""
        return await asyncio.gather(*[rank.call(method, *arguments) for rank in self._ranks])

    def post(self, method: str, *arguments: Any) -> None:
        for rank in self._ranks:
            rank.post(method, *arguments)

    @asynccontextmanager
    async def place(self, id: str, tokens: int) -> AsyncIterator[Place]:
        """Room in the pool for request `id`, first come first served. Leaving ends the request's transfer."""
        count = -(-tokens // self._tokens_per_block)
        async with self._queue:
            while len(self._free_blocks) < count or not self._free_slots:
                self._freed.clear()
                await self._freed.wait()
            place = Place(tokens, self._free_blocks[:count], self._free_slots.pop())
            del self._free_blocks[:count]
        try:
            yield place
        finally:
            self.post("release", id)  # a rank runs this before any call of the place's next owner
            self._free_blocks[:0] = place.blocks
            self._free_slots.append(place.state_slot)
            self._freed.set()
