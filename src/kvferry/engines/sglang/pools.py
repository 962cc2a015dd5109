"""A rank's KV pools as a PageTable, with a group for each kind of slot that SGLang hands out."""

import copy
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kvferry import Buffer, LayerGroup, PageTable
from kvferry.engines.names import Place, TensorParallel
from kvferry.engines.sglang.layouts import ATTENTION_POOLS, attention_views, state_views, unknown
from kvferry.errors import UsageError

PAGED = "full"
"""The group whose slots are the pages of `send` and `send_metadata`. It may have no buffers on a rank."""
WINDOW = "swa"
STATE = "mamba"
# The last two are named after SGLang's state types. That of a DSA indexer only repeats the pages.
_STATE_TYPES = (WINDOW, STATE, "dsa")


class Pools:
    """The pools of a prefill or decode queue. Raises UsageError for a class, layout or state type that is not known."""

    def __init__(self, queue: Any, kv_args: Any) -> None:
        from sglang.srt.runtime_context import get_parallel

        scheduler, pool = queue.scheduler, queue.token_to_kv_pool
        self._state_types = [state_type.value for state_type in kv_args.state_types]
        self._page_size = pool.page_size
        self._tp = TensorParallel(get_parallel().attn_tp_rank, get_parallel().attn_tp_size)
        if scheduler.token_to_kv_pool_allocator.storage is not None:
            raise UsageError("kvferry cannot move the pages of SGLang's unified memory; drop --enable-unified-memory")
        # A pool may have more rows than memory behind them, and a drafter's more than the pages that it shares.
        self._num_pages = {group: part.size // part.page_size + 1 for group, part, _ in _parts(pool)}
        self._buffers: dict[str, list[Buffer]] = {PAGED: [], WINDOW: [], STATE: []}
        self._add_attention(pool, scheduler.tp_worker.model_runner, Place(0))
        if queue.draft_token_to_kv_pool is not None:
            first = Place(scheduler.model_config.num_hidden_layers, f"{scheduler.spec_algorithm.name.lower()}.", True)
            self._add_attention(queue.draft_token_to_kv_pool, scheduler.draft_worker._draft_model_runners()[0], first)
        if STATE in self._state_types:
            self._add_state(scheduler.req_to_token_pool.mamba_pool, scheduler.model_config)
        if others := [name for name in self._state_types if name not in _STATE_TYPES]:
            raise UsageError(f"kvferry cannot move the state of SGLang's {type(pool).__name__}: {', '.join(others)}")
        windows = {WINDOW: scheduler.sliding_window_size}
        self.table = PageTable(LayerGroup(name, buffers, windows.get(name)) for name, buffers in self._buffers.items())

    def state_tables(self, state_indices: Sequence[Any] | None, num_tokens: int) -> dict[str, Any]:
        """The block tables of the groups besides PAGED. SGLang lists only the last pages of a window."""
        tables = {}
        for name, indices in zip(self._state_types, state_indices or (), strict=True):
            if name == STATE:
                tables[STATE] = np.ravel(indices)
            elif name == WINDOW:
                tables[WINDOW] = np.full(math.ceil(num_tokens / self._page_size), -1)
                tables[WINDOW][len(tables[WINDOW]) - len(indices) :] = indices
        return tables

    def _add_attention(self, pool: Any, runner: Any, first: Place) -> None:
        config = runner.model_config
        for group, part, layers in _parts(pool):
            has_own_heads = group == WINDOW and config.is_hybrid_swa_compress
            num_heads = config.get_swa_num_kv_heads(1) if has_own_heads else config.get_total_num_kv_heads()
            if getattr(pool, "swa_uses_full_indices", False):
                group = PAGED
            for layer, index in layers.items():
                views = attention_views(part, index, self._num_pages[group], self._tp, num_heads, runner.model)
                place = Place(first.layer + layer, first.prefix, first.is_draft)
                self._buffers[group] += [view.at(place) for view in views]

    def _add_state(self, pool: Any, model_config: Any) -> None:
        from sglang.srt.configs.hybrid_arch import mambaish_config

        for index, layer in enumerate(pool.mamba_layer_ids):
            views = state_views(pool, index, self._tp, mambaish_config(model_config))
            self._buffers[STATE] += [view.at(Place(layer)) for view in views]


@functools.cache
def allow_hnd() -> None:
    """A queue lists its pools' addresses before it builds a manager, and refuses HND there for SGLang's backends."""
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    list_addresses = MHATokenToKVPool.get_contiguous_buf_infos

    def list_in_any_layout(pool: Any) -> Any:
        as_nhd = copy.copy(pool)
        as_nhd.use_hnd = False
        return list_addresses(as_nhd)

    MHATokenToKVPool.get_contiguous_buf_infos = list_in_any_layout


def _parts(pool: Any) -> Iterator[tuple[str, Any, dict[int, int]]]:
    """The pools that hold attention's tensors: the group of each, the pool, and its index for each layer's number."""
    kind = type(pool).__name__
    if kind == "SWAKVPool":
        layers = pool.layers_mapping.items()
        yield PAGED, pool.full_kv_pool, {layer: index for layer, (index, is_window) in layers if not is_window}
        yield WINDOW, pool.swa_kv_pool, {layer: index for layer, (index, is_window) in layers if is_window}
    elif kind == "HybridLinearKVPool":
        yield PAGED, pool.full_kv_pool, pool.full_attention_layer_id_mapping
    elif kind in ATTENTION_POOLS:
        yield PAGED, pool, {pool.start_layer + index: index for index in range(pool.layer_num)}
    else:
        raise unknown(pool, "it is not a plain MHA, MLA, DSA, window or hybrid pool")
