"""vLLM's cache groups: which tokens each kind keeps, and its block table in kvferry's terms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvferry.errors import UsageError

_NULL_BLOCK = 0
_KINDS = {
    "FullAttentionSpec": "full",
    "MLAAttentionSpec": "full",
    "SlidingWindowSpec": "window",
    "ChunkedLocalAttentionSpec": "chunk",
    "MambaSpec": "state",
}


@dataclass(frozen=True)
class KVCacheGroup:
    name: str
    kind: str
    block_size: int
    window: int | None
    specs: dict[str, Any]  # of this rank's layers, by name

    def block_table(self, block_ids: Sequence[int], num_tokens: int) -> list[int]:
        """The table for the first `num_tokens` tokens. State lies in the last of their blocks, before any scratch."""
        num_blocks = math.ceil(num_tokens / self.block_size)
        table = [-1 if block == _NULL_BLOCK else block for block in block_ids[:num_blocks]]
        return table[-1:] if self.kind == "state" else table

    def partial_block(self, block_ids: Sequence[int], start: int, num_tokens: int) -> int | None:
        """The block in which the window begins, if loading [start, num_tokens) leaves its first positions unwritten."""
        if self.window is None:
            return None
        first = num_tokens - self.window
        return block_ids[first // self.block_size] if first > start and first % self.block_size else None


def read_groups(kv_cache_config: Any) -> list[KVCacheGroup]:
    """Raises UsageError for a kind of cache that the connector does not know."""
    groups = []
    for index, group in enumerate(kv_cache_config.kv_cache_groups):
        if not hasattr(group, "kv_cache_spec"):
            raise UsageError("KVFerryConnector does not know how this vLLM describes its cache groups: use vLLM 0.32")
        by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
        specs = {name: by_layer.get(name, group.kv_cache_spec) for name in group.layer_names}
        for spec in specs.values():
            if type(spec).__name__ not in _KINDS or group.host_resident or not group.enable_kv_transfer:
                raise UsageError(f"KVFerryConnector does not know the cache of {group.layer_names[0]}: {spec}")
        # A pipeline stage may hold none of a group's layers.
        spec = next(iter(specs.values()), group.kv_cache_spec)
        kind = _KINDS.get(type(spec).__name__, "full")
        # vLLM keeps what the next token attends to, which is one less than the model's window.
        window = spec.sliding_window - 1 + spec.extra_retained_tokens if kind == "window" else None
        groups.append(KVCacheGroup(f"{kind}.{index}", kind, spec.block_size, window, specs))
    return groups
