"""Keeps the blocks of an offer's windows, which vLLM frees as soon as prefill has computed past them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from kvferry.engines.vllm.groups import BlockIds, KVCacheGroup

_Place = tuple[int, int]  # a group, and an index into its block table


class WindowPins:
    cache_manager: Any

    def __init__(self, groups: Sequence[KVCacheGroup]) -> None:
        self._groups = groups
        self._group_ids = _window_group_ids(groups)
        self._wanted: dict[str, tuple[Any, list[_Place]]] = {}  # each unfinished request, and what to pin for it
        self._pinned: dict[str, dict[_Place, Any]] = {}
        self._num_preemptions: dict[str, int] = {}  # of each unfinished request with pins, when it got them

    def add(self, request: Any, num_tokens: int) -> None:
        """Note which blocks of the windows that end at `num_tokens` vLLM may free before the request finishes."""
        places = []
        for group_id in self._group_ids:
            window = _window(self.cache_manager, group_id, num_tokens)
            # With one token to generate, the window stops at the prompt's end, so it has seldom left a block.
            at_prompts_end = _window(self.cache_manager, group_id, request.num_prompt_tokens)
            stop = at_prompts_end.start if request.max_tokens == 1 else window.stop
            places += [(group_id, index) for index in window[: stop - window.start]]
        if places:
            self._wanted[request.request_id] = request, places

    def step(self, scheduled: Iterable[str]) -> None:
        """Let go for the requests that were preempted, and pin what the scheduled ones have been given."""
        for request_id, num_preemptions in list(self._num_preemptions.items()):
            request, _ = self._wanted[request_id]
            if request.num_preemptions != num_preemptions:
                self._unpin(request_id)
        for request_id in self._wanted.keys() & scheduled:
            self._pin(*self._wanted[request_id])

    def tables(self, request_id: str, block_ids: BlockIds, num_tokens: int) -> BlockIds | None:
        """vLLM's tables with the pinned blocks put back, or None if a window that ends at `num_tokens` has a gap.

        A gap is left by a prefix hit that reaches beyond the prompt, as after a preemption.
        """
        tables = [list(ids) for ids in block_ids]
        for (group_id, index), block in self._pinned.get(request_id, {}).items():
            tables[group_id][index] = block.block_id
        _, has_gap = cut_to_windows(self.cache_manager, self._groups, tables, num_tokens)
        return None if has_gap else tables

    def keep(self, request_id: str) -> None:
        """The request has finished with an offer, so its pins stay as they are until `remove`."""
        self._wanted.pop(request_id, None)
        self._num_preemptions.pop(request_id, None)

    def remove(self, request_id: str) -> None:
        self._wanted.pop(request_id, None)
        self._unpin(request_id)

    def _pin(self, request: Any, places: list[_Place]) -> None:
        self._num_preemptions[request.request_id] = request.num_preemptions
        pinned = self._pinned.setdefault(request.request_id, {})
        if len(pinned) == len(places):
            return
        blocks = self.cache_manager.get_blocks(request.request_id)
        for group_id, index in places:
            table = blocks.blocks[group_id]
            if (group_id, index) not in pinned and index < len(table) and not table[index].is_null:
                pinned[group_id, index] = table[index]
                self.cache_manager.block_pool.touch([table[index]])

    def _unpin(self, request_id: str) -> None:
        self._num_preemptions.pop(request_id, None)
        if pinned := self._pinned.pop(request_id, None):
            self.cache_manager.block_pool.free_blocks(list(pinned.values()))


def cut_to_windows(
    cache_manager: Any, groups: Sequence[KVCacheGroup], block_ids: BlockIds, num_tokens: int
) -> tuple[BlockIds, bool]:
    """The tables less what lies before the windows that end at `num_tokens`, and whether such a window has a gap."""
    null_id = cache_manager.block_pool.null_block.block_id
    tables, has_gap = list(block_ids), False
    for group_id in _window_group_ids(groups):
        window = _window(cache_manager, group_id, num_tokens)
        ids = block_ids[group_id]
        tables[group_id] = [null_id] * min(window.start, len(ids)) + list(ids[window.start :])
        has_gap |= null_id in ids[window.start : window.stop]
    return tables, has_gap


def _window_group_ids(groups: Sequence[KVCacheGroup]) -> list[int]:
    return [index for index, group in enumerate(groups) if group.kind in ("window", "chunk")]


def _window(cache_manager: Any, group_id: int, num_tokens: int) -> range:
    """The indices of the blocks that vLLM keeps once it has computed `num_tokens`."""
    group_manager = cache_manager.coordinator.single_type_managers[group_id]
    first = group_manager.get_num_skipped_tokens(num_tokens) // group_manager.block_size
    return range(first, math.ceil(num_tokens / group_manager.block_size))
