"""The scheduler's side of the transfers that vLLM does not know of: notices, streams and turn offers.

vLLM follows one transfer a request, from its end on. These may begin sooner, or be several, so they go by number.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvferry.engines.vllm import versions
from kvferry.engines.vllm.commands import SideEnd, SideStart, StepCommands

POLL_S = 1.0
"""How often an idle engine steps for transfers whose end is not near."""


@dataclass
class _Open:
    on_end: Callable[[SideEnd], None]
    ends: list[SideEnd] = field(default_factory=list)
    pinned: list[Any] = field(default_factory=list)
    is_cancelled: bool = False


class SideTransfers:
    num_workers = 1

    def __init__(self, commands: StepCommands) -> None:
        self._commands = commands
        self._numbers = itertools.count(1)
        self._open: dict[int, _Open] = {}
        self._awaited: set[int] = set()
        self._num_pinned = 0
        self._last_step = time.monotonic()

    def bind(self, cache_manager: Any) -> None:
        self._block_pool = cache_manager.block_pool
        versions.wrap_common_prefix(cache_manager, self._num_common_prefix_blocks)

    @property
    def needs_step(self) -> bool:
        """Workers report only in a step. Another thread may ask."""
        return bool(self._awaited) or (bool(self._open) and time.monotonic() - self._last_step >= POLL_S)

    def start(self, start: SideStart, on_end: Callable[[SideEnd], None] = lambda end: None) -> int:
        """`on_end` is called once it has ended on all workers, with the first end that is not done, if there is one."""
        number = next(self._numbers)
        self._open[number] = _Open(on_end)
        self._commands.side_starts[number] = start
        return number

    def pin(self, number: int, block_ids: Iterable[int]) -> None:
        """Keep these blocks until the transfer has ended. vLLM may write to a freed one before a cancel arrives."""
        blocks = self._open[number].pinned = [self._block_pool.blocks[block_id] for block_id in block_ids]
        self._block_pool.touch(blocks)
        self._num_pinned += len(blocks)

    def unpin(self, number: int) -> None:
        self._free(self._open[number])

    def expect_end(self, number: int) -> None:
        """From now on the engine steps until the transfer has ended."""
        self._awaited.add(number)

    def cancel(self, number: int | None) -> None:
        """It does nothing to a transfer that has ended."""
        if number is None or number not in self._open or self._open[number].is_cancelled:
            return
        self._open[number].is_cancelled = True
        self._commands.side_cancels.append(number)
        self.expect_end(number)

    def step(self) -> None:
        if self._open:
            self._last_step = time.monotonic()

    def ended(self, ends: Sequence[SideEnd]) -> None:
        """Each of `ends` is one worker's."""
        for end in ends:
            transfer = self._open[end.number]
            transfer.ends.append(end)
            if len(transfer.ends) == self.num_workers:
                self._close(end.number)
            elif end.outcome == "done":
                self.expect_end(end.number)
            else:
                self.cancel(end.number)

    def _close(self, number: int) -> None:
        transfer = self._open.pop(number)
        self._awaited.discard(number)
        self._free(transfer)
        transfer.on_end(next((end for end in transfer.ends if end.outcome != "done"), transfer.ends[0]))

    def _free(self, transfer: _Open) -> None:
        self._block_pool.free_blocks(reversed(transfer.pinned))  # as vLLM does, so that a prefix stays cached longest
        self._num_pinned -= len(transfer.pinned)
        transfer.pinned = []

    def _num_common_prefix_blocks(self, count: Callable[..., list[int]], *args: Any) -> list[int]:
        """Cascade attention takes a block for common to all requests by its reference count, to which a pin adds."""
        counts = count(*args)
        return [0] * len(counts) if self._num_pinned else counts
