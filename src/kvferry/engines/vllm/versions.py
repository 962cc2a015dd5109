"""All that differs between the supported versions of vLLM. It can be imported without vLLM.

Nightly builds lie between releases, so each difference is told by what vLLM has, never by its number.
"""

import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from kvferry.engines.vllm.commands import logger
from kvferry.engines.wrapping import wrap
from kvferry.errors import UsageError

OLDEST, NEWEST = (0, 31), (0, 36)

_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
# Were one of these hooks renamed, vLLM would never call ours, and requests would hang or read unloaded blocks.
REQUIRED = (
    f"{_BASE}:KVConnectorBase_V1.bind_connector_metadata",
    f"{_BASE}:KVConnectorBase_V1.bind_kv_cache_manager",
    f"{_BASE}:KVConnectorBase_V1.build_connector_worker_meta",
    f"{_BASE}:KVConnectorBase_V1.get_handshake_metadata",
    f"{_BASE}:KVConnectorBase_V1.get_transfer_results",
    f"{_BASE}:KVConnectorBase_V1.on_new_request",
    f"{_BASE}:KVConnectorBase_V1.register_kv_caches",
    f"{_BASE}:KVConnectorBase_V1.set_xfer_handshake_metadata_pp_aware",
    f"{_BASE}:KVConnectorBase_V1.update_connector_output",
    f"{_BASE}:KVConnectorHandshakeMetadata",
    f"{_BASE}:KVConnectorTransferResults",
    f"{_BASE}:SupportsHMA.request_finished_all_groups",
    "vllm.config:VllmConfig.num_prefill_lookahead_tokens",
)


@functools.cache
def check_installed() -> None:
    """Raise UsageError if the installed vLLM is too old or lacks what the connector needs. Warn if it is untested."""
    version = importlib.import_module("vllm").__version__
    release = _release(version)
    supported = "vLLM {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    if release and release < OLDEST:
        raise UsageError(f"KVFerryConnector supports {supported}, but this is {version}: upgrade vLLM")
    if missing := [name for name in REQUIRED if not _exists(name)]:
        raise UsageError(f"KVFerryConnector supports {supported}. This is {version}, which lacks {', '.join(missing)}")
    if not release or release > NEWEST:
        logger.warning("KVFerryConnector is tested with %s, but this is %s", supported, version)


def _release(version: str) -> tuple[int, int] | None:
    """None for a build from a checkout without tags, which calls itself `dev` or `0.1.dev...`."""
    match = re.match(r"(\d+)\.(\d+)\.\d", version)
    return (int(match[1]), int(match[2])) if match else None


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


class VersionHooks:
    """The connector's hooks that only some versions call. It comes before vLLM's classes among the bases."""

    _kv_cache_manager: Any
    _replayed_group_ids: tuple[int, ...] = ()
    _blocks_to_zero: tuple[int, ...] = ()

    # From 0.32.

    @property
    def _cache_hit_source(self) -> Any:
        from vllm.v1.metrics.cache_hit_source import CacheHitSource

        return CacheHitSource.P2P

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """Only the windows that vLLM would otherwise compute again. It stops zeroing each group that is named here."""
        return self._replayed_group_ids

    # A load follows the step's zeroing, and may fill only a part of a block. So what vLLM leaves out of the zeroing
    # for a load's sake is put back: the groups named above, and in 0.31, which does not ask, all groups.

    def _note_load(self, block_ids: Sequence[Sequence[int]]) -> None:
        """Call with the blocks of each load, once they are allocated."""
        manager = self._kv_cache_manager
        for index, (group, ids) in enumerate(zip(manager.coordinator.single_type_managers, block_ids, strict=True)):
            if hasattr(manager, "get_zeroing_block_ids_in_range"):
                self._blocks_to_zero += tuple(set(group.new_block_ids).intersection(ids))
            elif index in self._replayed_group_ids and group.records_new_block_ids:
                # No prefix hit finds a replayed window, so all its blocks are new.
                self._blocks_to_zero += tuple(set(ids) - {manager.block_pool.null_block.block_id})

    def _zero_loaded_blocks(self, scheduler_output: Any) -> None:
        """Call at the end of each step's scheduling."""
        if self._blocks_to_zero:
            others = scheduler_output.new_block_ids_to_zero or ()
            scheduler_output.new_block_ids_to_zero = sorted({*others, *self._blocks_to_zero})
            self._blocks_to_zero = ()

    # From 0.34.

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """As NixlConnector. The cache is then an extensible one only where fabric handles can export it to a peer."""
        from vllm.config.kv_transfer import KVCacheAccess

        return KVCacheAccess.REGISTERS | KVCacheAccess.EXPORTS_FABRIC

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        """Offers are not looked up by block hash."""
        return True

    # From 0.35.

    @property
    def supports_transfer_polling(self) -> bool:
        """vLLM may ask for ended transfers between steps, and so sees a load end a step sooner."""
        return True


def zeroing_methods(worker: Any) -> list[str]:
    """Those of a worker's methods that wipe its weights. 0.31 has none."""
    return ["reset_weights"] if hasattr(worker, "reset_weights") else []


def unregisters_before_sleep() -> bool:
    """Whether vLLM tells a connector before it unmaps the cache, as it does from 0.33."""
    return _exists(f"{_BASE}:KVConnectorBase_V1.unregister_kv_caches")


def initialize_scales(modules: Iterable[Any]) -> None:
    """Call before the first load, with the model's attention layers.

    Until 0.34, Triton attention sets the per-token scales of all pages to 1 in a layer's first forward pass, which in
    eager mode may follow a load. A layer that shares another's cache does so too.
    """
    for module in modules:
        impl: Any = getattr(module, "impl", None)
        if hasattr(impl, "_ensure_scale_caches") and impl._is_per_token_head_quant and module.kv_cache.numel():
            impl._ensure_scale_caches(module.kv_cache)


def skips_loads(request: Any) -> bool:
    """Whether vLLM ignores a connector's hit for this request, as it does for prompt log-probabilities."""
    if hasattr(request, "skip_reading_external_kv"):  # from 0.34
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def wrap_common_prefix(cache_manager: Any, wrapper: Callable[..., list[int]]) -> None:
    """Only cascade attention asks for it, which is gone from 0.34."""
    if hasattr(cache_manager, "get_num_common_prefix_blocks"):
        wrap(cache_manager, "get_num_common_prefix_blocks", wrapper)


def drop_stale_hashes(request: Any, vllm_config: Any, block_pool: Any) -> None:
    """Call after cutting a prompt short. From 0.34 a block's hash may cover tokens that follow the block."""
    if hasattr(request, "truncate_block_hashes"):
        request.truncate_block_hashes(block_pool.hash_block_size, vllm_config.num_hash_lookahead_tokens)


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
