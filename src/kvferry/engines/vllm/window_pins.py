"""Keeps the blocks of an offer's windows, which vLLM frees as soon as prefill has computed past them."""

import math
from collections.abc import Sequence
from typing import Any

from kvferry.engines.vllm.groups import BlockIds, KVCacheGroup


class WindowPins:
    cache_manager: Any

    def __init__(self, groups: Sequence[KVCacheGroup]) -> None:
        self._group_ids = [index for index, group in enumerate(groups) if group.kind in ("window", "chunk")]
        self._pinned: dict[str, dict[tuple[int, int], Any]] = {}  # blocks, by group and place in its table
        self._running: dict[str, tuple[Any, int]] = {}  # each request, and its preemptions when it was pinned

    def pin(self, request: Any, num_tokens: int) -> None:
        """Pin what the request has so far of the windows that end at `num_tokens`."""
        if not self._group_ids:
            return
        self._running[request.request_id] = request, request.num_preemptions
        pinned = self._pinned.setdefault(request.request_id, {})
        tables = self.cache_manager.get_blocks(request.request_id).blocks
        for group_id in self._group_ids:
            manager, table = self._manager(group_id), tables[group_id]
            first = manager.get_num_skipped_tokens(num_tokens) // manager.block_size
            stop = min(math.ceil(num_tokens / manager.block_size), len(table))
            if request.max_tokens == 1:  # the window stops at the prompt's end, so vLLM keeps most of it
                stop = min(stop, manager.get_num_skipped_tokens(request.num_prompt_tokens) // manager.block_size)
            for index in range(first, stop):
                if (group_id, index) not in pinned and not table[index].is_null:
                    pinned[group_id, index] = table[index]
                    manager.block_pool.touch([table[index]])

    def hand_over(self, request_id: str, block_ids: BlockIds) -> BlockIds:
        """vLLM's tables, with the pinned blocks that it has dropped from them. They stay pinned until `unpin`."""
        self._running.pop(request_id, None)
        tables = [list(ids) for ids in block_ids]
        for (group_id, index), block in self._pinned.get(request_id, {}).items():
            tables[group_id][index] = block.block_id
        return tables

    def unpin_preempted(self) -> None:
        for request, num_preemptions in list(self._running.values()):
            if request.num_preemptions != num_preemptions:
                self.unpin(request.request_id)

    def unpin(self, request_id: str) -> None:
        self._running.pop(request_id, None)
        for (group_id, _), block in self._pinned.pop(request_id, {}).items():
            self._manager(group_id).block_pool.free_blocks([block])

    def _manager(self, group_id: int) -> Any:
        return self.cache_manager.coordinator.single_type_managers[group_id]
