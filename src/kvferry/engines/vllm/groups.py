"""vLLM's cache groups: which blocks of a request each kind moves, and its block table in kvferry's terms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from kvferry.engines.vllm import versions
from kvferry.errors import UsageError

BlockIds = Sequence[Sequence[int]]
"""A request's blocks as vLLM lists them, for each group."""

Kind = Literal["full", "window", "chunk", "state", "ring", "local"]

# By vLLM's manager of the group's blocks. A subclass may keep other blocks, so each one is listed.
KINDS: dict[str, Kind] = {
    "FullAttentionManager": "full",
    "RSWAManager": "full",  # its window drops only generated tokens
    "SinkFullAttentionManager": "full",  # its sinks are weights, and lie outside every request's blocks
    "SlidingWindowManager": "window",
    "DFlashSlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "chunk",  # blocks before the last chunk are null on both sides
    "MambaManager": "state",
    "CircularBufferManager": "ring",
    "EncoderOnlyAttentionSpec": "local",  # keeps nothing
    "HiSparseDeviceManager": "local",
    "HiSparseHotManager": "local",
    "HiSparseResidentManager": "local",
}
_HISPARSE = "it lies partly on the host and partly on the GPU; drop hisparse_config from --attention-config"
REFUSALS = {
    "CrossAttentionManager": "vLLM lets no connector load an encoder-decoder model",
    "HiSparseSourceManager": _HISPARSE,
    "HiSparseHostManager": _HISPARSE,
}

_NULL_BLOCK = 0
_NO_SLOT = -1


@dataclass(frozen=True)
class KVCacheGroup:
    name: str
    kind: Kind
    block_size: int
    """The tokens that one entry of a block table stands for, on all context-parallel ranks together."""
    window: int | None = None
    """How many of the last tokens this side keeps."""
    specs: dict[str, Any] = field(default_factory=dict)
    """Of this rank's layers that move, by name."""
    num_extra_tokens: int = 0
    """How many of the window's oldest tokens are kept only for a drafter. The other side may lack them."""
    cp_sharded: bool = False
    replayed: bool = False
    """A prefix hit leaves this window empty. vLLM computes an approximation of it, unless it is loaded."""
    forgets_answer: bool = False
    """Generated tokens attend only to a window of each other, which the same tokens in a prompt do not."""

    @property
    def min_window(self) -> int | None:
        """How many of the last tokens the next one attends to."""
        return None if self.window is None else self.window - self.num_extra_tokens

    def block_table(self, block_ids: Sequence[int], num_tokens: int) -> list[int]:
        """The table for the first `num_tokens` tokens. State lies in the last of their blocks, before any scratch."""
        num_blocks = math.ceil(num_tokens / self.block_size)
        table = [_NO_SLOT if block == _NULL_BLOCK else block for block in block_ids[:num_blocks]]
        return table[-1:] if self.kind in ("state", "ring") else table

    def first_loaded_token(self, num_tokens: int) -> int:
        """A load of `num_tokens` may leave the positions before this one unwritten."""
        if self.kind == "state":
            return (num_tokens - 1) // self.block_size * self.block_size
        return 0 if self.min_window is None else max(num_tokens - self.min_window, 0)


def read_groups(kv_cache_config: Any, cp_size: int = 1) -> list[KVCacheGroup]:
    """`cp_size` is that of decode context parallelism. Raises UsageError for a group whose blocks cannot be moved."""
    groups = []
    for index, config in enumerate(versions.cache_groups(kv_cache_config)):
        kind = _kind(config)
        cp_sharded = config.dcp_sharded and cp_size > 1 and kind not in ("state", "ring")
        num_extra_tokens = config.params.get("extra_retained_tokens", 0)
        group = KVCacheGroup(
            name=f"{kind}.{index}",
            kind=kind,
            block_size=config.block_size * cp_size if cp_sharded else config.block_size,
            # vLLM keeps what the next token attends to, which is one less than the model's window.
            window=config.params["sliding_window"] - 1 + num_extra_tokens if kind == "window" else None,
            specs={} if kind == "local" else config.specs,
            num_extra_tokens=num_extra_tokens,
            cp_sharded=cp_sharded,
            replayed=bool(config.params.get("bounded_replay") or config.params.get("rebuilt_by_replay")),
            forgets_answer=config.manager == "RSWAManager",
        )
        groups.append(group)
    return groups


def _kind(config: versions.GroupConfig) -> Kind:
    if not config.enable_kv_transfer:
        return "local"
    if config.manager in KINDS and not config.host_resident:
        return KINDS[config.manager]
    reason = REFUSALS.get(config.manager, "kvferry does not know which of its blocks hold a request")
    raise UsageError(f"KVFerryConnector cannot move the cache of a {config.manager}: {reason}")


def can_step_back(groups: Sequence[KVCacheGroup]) -> bool:
    """Whether decode can compute the last loaded token again, to sample from it.

    Full attention just overwrites that position. State has moved on, and a window has dropped a token that it needs.
    """
    return all(group.kind in ("full", "local") for group in groups)


def common_block_size(groups: Sequence[KVCacheGroup]) -> int:
    """The fewest tokens that end a block in each of them."""
    return math.lcm(*(group.block_size for group in groups if group.kind != "local"))


def replayed_group_ids(groups: Sequence[KVCacheGroup]) -> tuple[int, ...]:
    """The groups that vLLM would compute again after a load, unless it is told that they were loaded."""
    return tuple(index for index, group in enumerate(groups) if group.replayed)


def send_arguments(groups: Sequence[KVCacheGroup], block_ids: BlockIds, num_tokens: int) -> dict[str, Any]:
    """What `send` needs to offer the first `num_tokens` tokens. `blocks` is by vLLM's group: see `layer_tables`."""
    blocks = {group.name: group.block_table(ids, num_tokens) for group, ids in _moving(groups, block_ids)}
    return {"blocks": blocks, "tokens": num_tokens}


def slots_of(tables: Mapping[str, list[int]]) -> list[int]:
    return [slot for table in tables.values() for slot in table if slot != _NO_SLOT]


def receive_arguments(
    groups: Sequence[KVCacheGroup], block_ids: BlockIds, start: int, num_tokens: int, stop: int | None = None
) -> dict[str, Any]:
    """What `receive` needs to load an offer of `num_tokens` tokens, after a prefix hit of `start` tokens.

    Only the whole blocks before `stop` are wanted where a prompt departs from a turn's offer, and in vLLM 0.31, which
    replays a window even after a load.
    """
    if stop is not None and stop < num_tokens:
        blocks = {g.name: _table_before(g, ids, stop, num_tokens) for g, ids in _moving(groups, block_ids)}
        return {"blocks": blocks, "tokens": num_tokens, "start": start, "stop": stop}
    arguments = send_arguments(groups, block_ids, num_tokens)
    if not any(group.replayed for group in groups):
        return arguments | {"start": start}
    # A replayed window may reach back into the hit. So ask for every token, and hide the blocks that the hit gave.
    for group in groups:
        if group.kind in ("full", "window", "chunk") and not group.replayed:
            num_hit_blocks = start // group.block_size
            arguments["blocks"][group.name][:num_hit_blocks] = [_NO_SLOT] * num_hit_blocks
    return arguments | {"start": 0}


def _table_before(group: KVCacheGroup, block_ids: Sequence[int], stop: int, num_tokens: int) -> list[int]:
    """A replay rebuilds its windows and the rings, of which the offer holds a later moment."""
    if group.kind == "ring":
        return [_NO_SLOT]
    table = [] if group.replayed else group.block_table(block_ids, stop)
    return table + [_NO_SLOT] * (math.ceil(num_tokens / group.block_size) - len(table))


def _moving(groups: Sequence[KVCacheGroup], block_ids: BlockIds) -> list[tuple[KVCacheGroup, Sequence[int]]]:
    return [(group, ids) for group, ids in zip(groups, block_ids, strict=True) if group.kind != "local"]


def state_blocks(groups: Sequence[KVCacheGroup], block_ids: BlockIds, num_tokens: int) -> set[int]:
    """Those that hold a state from inside a block. If a step goes past one, vLLM caches it as the block's end."""
    inside = [(g, ids) for g, ids in _moving(groups, block_ids) if g.kind == "state" and num_tokens % g.block_size]
    return {group.block_table(ids, num_tokens)[0] for group, ids in inside}


def partial_blocks(groups: Sequence[KVCacheGroup], block_ids: BlockIds, start: int, num_tokens: int) -> set[int]:
    """The new blocks that a load of [start, num_tokens) may leave partly unwritten. No prefix hit may find them."""
    partial: set[int] = set()
    for group, ids in zip(groups, block_ids, strict=True):
        first = group.first_loaded_token(num_tokens)
        if first > start:
            partial.update(ids[start // group.block_size : math.ceil(first / group.block_size)])
    return partial - {_NULL_BLOCK}
