"""All that differs between the supported versions of vLLM. It can be imported without vLLM."""

from dataclasses import asdict, dataclass
from typing import Any

# Cache groups. From 0.35 a group names its manager, which holds its parameters. Before, both follow from its spec.

_MANAGERS = {
    "ChunkedLocalAttentionSpec": "ChunkedLocalAttentionManager",
    "CircularBufferSpec": "CircularBufferManager",
    "CrossAttentionSpec": "CrossAttentionManager",
    "FullAttentionSpec": "FullAttentionManager",
    "HiddenStateCacheSpec": "FullAttentionManager",
    "HiSparseHotSpec": "HiSparseHotManager",
    "HiSparseResidentSpec": "HiSparseResidentManager",
    "KpoolTailSpec": "CircularBufferManager",
    "MambaSpec": "MambaManager",
    "MLAAttentionSpec": "FullAttentionManager",
    "RSWASpec": "RSWAManager",
    "SinkFullAttentionSpec": "SinkFullAttentionManager",
    "SlidingWindowMLASpec": "SlidingWindowManager",
    "SlidingWindowSpec": "SlidingWindowManager",
}
_PARAMS = {
    "ChunkedLocalAttentionManager": ("attention_chunk_size",),
    "MambaManager": ("num_speculative_blocks", "num_prefill_checkpoint_blocks"),
    "RSWAManager": ("rswa_window",),
    "SinkFullAttentionManager": ("sink_len",),
    "SlidingWindowManager": ("sliding_window", "extra_retained_tokens", "bounded_replay"),
}


@dataclass(frozen=True)
class GroupConfig:
    """One of vLLM's cache groups, in the terms of 0.35. Only `specs` differs between the scheduler and workers."""

    manager: str
    """The name of the class that allocates its blocks. For a spec that is not vLLM's own, the name of the spec."""
    params: dict[str, Any]
    """The manager's, such as `sliding_window`. One that this version or this spec lacks is absent."""
    block_size: int
    specs: dict[str, Any]
    """Of this rank's layers, by name. A pipeline stage may have none. Only a worker's are exact."""
    dcp_sharded: bool
    host_resident: bool
    enable_kv_transfer: bool


def cache_groups(kv_cache_config: Any) -> list[GroupConfig]:
    """In the order of a request's block tables."""
    return [
        _group_from_manager(group) if hasattr(group, "manager_config") else _group_from_spec(group)
        for group in kv_cache_config.kv_cache_groups
    ]


def _group_from_manager(group: Any) -> GroupConfig:
    return GroupConfig(
        manager=group.manager_config.manager_cls.__name__,
        params=asdict(group.manager_config.params),
        block_size=group.block_size,
        specs=dict(group.kv_cache_specs),
        dcp_sharded=group.dcp_sharded,
        host_resident=group.host_resident,
        enable_kv_transfer=group.enable_kv_transfer,
    )


def _group_from_spec(group: Any) -> GroupConfig:
    # Layers whose pages differ have a spec each. A stage that holds none of them still gets all the specs.
    by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    spec = next(iter(by_layer.values()), group.kv_cache_spec)
    manager = _MANAGERS.get(type(spec).__name__, type(spec).__name__)
    if getattr(group, "role", None) == "hisparse_source":
        manager = "HiSparseSourceManager"
    return GroupConfig(
        manager=manager,
        params={name: getattr(spec, name) for name in _PARAMS.get(manager, ()) if hasattr(spec, name)},
        block_size=spec.block_size,
        specs={name: by_layer.get(name, spec) for name in group.layer_names},
        dcp_sharded=getattr(spec, "dcp_sharded", False),
        host_resident=group.host_resident,
        enable_kv_transfer=group.enable_kv_transfer,
    )


def state_alignment(spec: Any) -> int:
    """Each state in a page of recurrent state takes a multiple of this many bytes. New in 0.34."""
    return getattr(spec, "state_alignment", 1)


def has_head_major_slots(spec: Any) -> bool:
    """Whether a KV head's key slot and value slot are neighbours in the page. New in 0.34."""
    return getattr(spec, "kv_head_major_slots", False)


def __getattr__(name: str) -> Any:
    if name != "ConnectorBase":
        raise AttributeError(name)
    from vllm.distributed.kv_transfer.kv_connector.v1 import base
    from vllm.v1.metrics.cache_hit_source import CacheHitSource

    class ConnectorBase(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
        _cache_hit_source = CacheHitSource.P2P

    return ConnectorBase
