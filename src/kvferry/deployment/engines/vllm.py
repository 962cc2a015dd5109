"""A side given as the flags of `vllm serve`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal, cast

from kvferry.deployment.description import PoolLayout, Problems, Setting, Side, differs
from kvferry.deployment.engines import vllm_rules
from kvferry.deployment.engines.flags import float_dtype, layer_partition, path_of_flag, read_flags, spelled
from kvferry.deployment.engines.vllm_flags import CONNECTOR, VllmFlags
from kvferry.deployment.model import Model
from kvferry.deployment.nixl_plugin import BACKENDS_WITH_PLUGIN, PLUGIN_KEY
from kvferry.deployment.schema import Count, Range, Reader
from kvferry.deployment.section import Section
from kvferry.deployment.serving_keys import CacheTransceiver, ContextParallel, KvCache, Servers, Speculative, TurnKeys
from kvferry.models.dtypes import KvDtype
from kvferry.models.model_config import ModelConfig
from kvferry.models.resolve import CacheOptions

_EXTRA = "kv_transfer_config.kv_connector_extra_config."
_LAYOUT_VARIABLE = "VLLM_KV_CACHE_LAYOUT"
_LAYOUTS = ("NHD", "HND", "LBNHC", "LBHNC", "LHBNC", "BLNHC", "BLHNC", "BHLNC")
"""The order of layer, block, head, token (N) and content, outermost first."""
_CHECKPOINT_SETTINGS = ("revision", "--quantization", "--hf-overrides")


@dataclass(frozen=True)
class _ConnectorSettings:
    """The part of KVFerryConnector's `kv_connector_extra_config` that a serving file also has."""

    backend: str = "auto"
    nixl_plugin: str | None = None
    model_identity: str | None = None
    timeout_s: Annotated[float, Range(0.001)] | None = None
    kv_lease_duration: Annotated[float, Range(0.001)] = 60
    staging_mb: Count = 0
    allowed_sources: tuple[str, ...] | None = None

    OPEN: ClassVar = True
    SLIP_SIMILARITY: ClassVar = 1


@dataclass(frozen=True)
class _NixlConnectorSettings(TurnKeys):
    """The part of NixlConnector's `kv_connector_extra_config` that kvferry follows."""

    backends: tuple[str, ...] = ()

    OPEN: ClassVar = True
    SLIP_SIMILARITY: ClassVar = 1


@dataclass(frozen=True, kw_only=True)
class VllmSide(Side):
    ENGINE = "vLLM"

    flags: VllmFlags
    section: Section

    @property
    def streams(self) -> bool:
        return False

    @property
    def uses_kvferry(self) -> bool:
        """Whether the side runs KVFerryConnector. So it does if it names no other; a recipe's default is NIXL's."""
        transfer = self.flags.kv_transfer_config
        if transfer is None:
            return not self.section.in_recipe
        return transfer.is_kvferry

    def layout(self, model: Model) -> PoolLayout:
        name = self.environment.get(_LAYOUT_VARIABLE, "NHD")
        order: Literal["HND", "NHD"] = "HND" if name.index("H") < name.index("N") else "NHD"
        deals_tokens = self.flags.decode_context_parallel_size > 1
        deals_tokens &= not vllm_rules.has_opaque_pages(self.flags, model)  # Whole blocks stand in for those.
        return PoolLayout(
            self.flags.block_size or vllm_rules.block_multiple(model),
            order,
            block_major=name.startswith("B"),
            stages=self.servers.pp_partition or _stages(model.geometry.layers, self.flags.pipeline_parallel_size),
            cp_interleave=self.flags.cp_kv_cache_interleave_size if deals_tokens else None,
        )

    def cache_options(self, config: ModelConfig) -> CacheOptions:
        options = super().cache_options(config)
        dtype = options.dtype
        if dtype == "auto":  # vLLM runs a float32 checkpoint in half precision.
            dtype = "bfloat16" if config.dtype == "float32" else config.dtype
        ssm_dtype = options.ssm_dtype
        if ssm_dtype == "auto":
            ssm_dtype = _models_ssm_dtype(config) or self.flags.mamba_cache_dtype
        return replace(options, dtype=dtype, ssm_dtype=dtype if ssm_dtype == "auto" else ssm_dtype)

    def errors(self, model: Model) -> Problems:
        yield from self._located(vllm_rules.cache_problems(self.flags, model))
        if not self.section.in_recipe:
            yield from self._located(vllm_rules.startup_problems(self.flags, self.environment, model))
        if self.uses_kvferry:
            yield from self._located(vllm_rules.connector_problems(self.flags, self.role))

    def warnings(self, model: Model) -> Problems:
        if self.section.in_recipe:  # It names its own container, whose vLLM may be another version.
            yield from self._located(vllm_rules.startup_problems(self.flags, self.environment, model))
        if not self.uses_kvferry:
            yield from self._located(vllm_rules.connector_problems(self.flags, self.role))

    def mismatches(self, peer: Side, config: ModelConfig) -> Iterator[str]:
        if not isinstance(peer, VllmSide) or self.role != "generation" or not self.uses_kvferry:
            return
        model = self.model(config)
        yield from vllm_rules.opaque_mismatches(peer.flags, self.flags, model)
        yield from vllm_rules.window_mismatches(peer.flags, self.flags, model)
        their_dtype, our_dtype = (side.cache_options(config).dtype for side in (peer, self))
        if their_dtype != our_dtype and not self.model_identity:
            yield f"{differs('--dtype', their_dtype, our_dtype)}; give both the same, or one model_identity"

    def peer_warnings(self, peer: Side) -> Iterator[str]:
        if not isinstance(peer, VllmSide) or not self.uses_kvferry or self.model_identity:
            return
        for key in _CHECKPOINT_SETTINGS:
            theirs, ours = (side.settings[key].value if key in side.settings else None for side in (peer, self))
            if theirs != ours:
                yield (
                    f"{differs(spelled(key), theirs, ours)}. If that changes the weights or the config, "
                    f"{CONNECTOR} refuses every load, unless both sides have one model_identity"
                )

    def _located(self, problems: Problems) -> Problems:
        for name, text in problems:
            yield path_of_flag(self.section, name), text


def read(reader: Reader, section: Section) -> VllmSide:
    flags, settings = read_flags(reader, section, VllmFlags)
    tp, pcp, dcp = flags.tensor_parallel_size, flags.prefill_context_parallel_size, flags.decode_context_parallel_size
    dcp_path = path_of_flag(section, "decode_context_parallel_size")
    if pcp == 1 and tp % dcp:
        reader.error(dcp_path, f"must divide the {tp} tensor-parallel ranks")
    if pcp > 1 and dcp not in (1, pcp, tp * pcp):
        reader.error(dcp_path, f"under prefill context parallelism, vLLM takes only {sorted({1, pcp, tp * pcp})}")
    # Prefill context parallelism adds ranks that repeat the cache. Decode's adds none, and deals the tokens out.
    cp = dcp if dcp > 1 else pcp
    if section.environment.get(_LAYOUT_VARIABLE, "NHD") not in _LAYOUTS:
        reader.error(f"{section.path} {_LAYOUT_VARIABLE}", f"must be one of {', '.join(_LAYOUTS)}")
    nixl_settings, notices = _nixl_connector_settings(reader, section, flags), []
    transceiver = replace(_transceiver(reader, section, flags), **nixl_settings.turn_settings)
    for key, value in nixl_settings.turn_settings.items():
        name = _EXTRA + key
        settings.pop(spelled(name), None)
        settings[f"cache_transceiver_config.{key}"] = Setting(path_of_flag(section, name), spelled(name), value)
    plugins = nixl_settings.backends
    if plugins and not transceiver.nixl_plugin and transceiver.backend in BACKENDS_WITH_PLUGIN:
        transceiver = replace(transceiver, nixl_plugin=plugins[0])
        name = f"{_EXTRA}backends"
        settings = {key: setting for key, setting in settings.items() if key.removesuffix("+") != spelled(name)}
        settings[PLUGIN_KEY] = Setting(path_of_flag(section, name), spelled(name), plugins[0])
        if len(plugins) > 1:
            notices.append(f"warning: kvferry runs one NIXL plugin, so of {', '.join(plugins)} it takes the first")
    servers = Servers(
        num_instances=1 if section.num_instances is None else section.num_instances,
        dtype=float_dtype(flags.dtype),
        tensor_parallel_size=max(1, tp * pcp // cp),
        context_parallel_size=cp,
        cp_config=ContextParallel("ULYSSES" if cp > dcp else "HELIX"),
        pipeline_parallel_size=flags.pipeline_parallel_size,
        pp_partition=layer_partition(reader, section, "VLLM_PP_LAYER_PARTITION", flags.pipeline_parallel_size),
        moe_expert_parallel_size=tp * pcp * flags.data_parallel_size if flags.enable_expert_parallel else None,
        speculative_config=_speculative(flags),
        kv_cache_config=KvCache(
            tokens_per_block=flags.block_size or vllm_rules.block_multiple(None),
            dtype=cast(KvDtype, flags.kv_cache_dtype),  # `geometry_of` refuses one whose size is not known.
            mamba_ssm_cache_dtype=flags.mamba_ssm_cache_dtype,
            enable_block_reuse=flags.enable_prefix_caching,
            enable_partial_reuse=False,
        ),
        cache_transceiver_config=transceiver,
        enable_chunked_prefill=flags.enable_chunked_prefill,
        max_batch_size=flags.max_num_seqs,
        max_num_tokens=flags.max_num_batched_tokens,
        max_seq_len=flags.max_model_len,
        use_cuda_graph=not flags.enforce_eager,
        disable_overlap_scheduler=flags.async_scheduling is False,
        trust_remote_code=flags.trust_remote_code,
    )
    return VllmSide(
        role=section.role,
        path=section.path,
        servers=servers,
        settings=settings,
        environment=section.environment,
        num_dp_groups=flags.data_parallel_size,
        notices=tuple(notices),
        flags=flags,
        section=section,
    )


def _speculative(flags: VllmFlags) -> Speculative | None:
    flag = flags.speculative_config
    if flag is None:
        return None
    kind = "MTP" if flag.is_mtp else flag.method or "a draft model"
    return Speculative(kind, max_draft_len=flags.draft_len)


def _transceiver(reader: Reader, section: Section, flags: VllmFlags) -> CacheTransceiver:
    transfer = flags.kv_transfer_config
    if transfer is None or not transfer.is_kvferry:
        return CacheTransceiver(backend="auto")
    relative = Reader()
    extra = relative.read(_ConnectorSettings, transfer.kv_connector_extra_config)
    block = relative.read(CacheTransceiver, {"backend": extra.backend, "nixl_plugin": extra.nixl_plugin})
    block = replace(block, model_identity=extra.model_identity, allowed_sources=extra.allowed_sources)
    reader.adopt_errors(relative, path_of_flag(section, _EXTRA))
    timeout_s = extra.timeout_s or extra.kv_lease_duration
    return replace(block, kv_transfer_timeout_ms=round(timeout_s * 1000), kv_cache_bounce_size_mb=extra.staging_mb)


def _nixl_connector_settings(reader: Reader, section: Section, flags: VllmFlags) -> _NixlConnectorSettings:
    """`backends` may be given as JSON or in vLLM's dotted form for a list: `backends+ A,B`."""
    transfer = flags.kv_transfer_config
    if transfer is None or transfer.kv_connector not in ("NixlConnector", CONNECTOR):
        return _NixlConnectorSettings()
    relative = Reader()
    given = relative.read(_NixlConnectorSettings, transfer.kv_connector_extra_config)
    reader.adopt_errors(relative, path_of_flag(section, _EXTRA))
    appended = transfer.kv_connector_extra_config.get("backends+")
    return replace(given, backends=(*given.backends, *str(appended).split(","))) if appended else given


def _stages(num_layers: int, num_stages: int) -> tuple[int, ...]:
    """The stages before the last one take the remainder, from the back."""
    each, remainder = divmod(num_layers, num_stages)
    return (each,) * (num_stages - remainder - 1) + (each + 1,) * remainder + (each,)


def _models_ssm_dtype(config: ModelConfig) -> str | None:
    """For the families in which vLLM does not keep recurrent state in the dtype of the convolution's."""
    named = config.float_dtype("mamba_ssm_cache_dtype", "mamba_ssm_dtype")
    if config.model_type.startswith("nemotron_h") or config.get("linear_attn_config"):
        return named or "float32"
    return named
