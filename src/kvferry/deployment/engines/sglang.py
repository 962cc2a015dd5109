"""A side given as the flags of `sglang serve`. The rules of kvferry's backend are in `sglang_ferry`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvferry.deployment.description import PoolLayout, Problems, Side
from kvferry.deployment.engines import sglang_ferry
from kvferry.deployment.engines.flags import float_dtype, head_problems, layer_partition, path_of_flag, read_flags
from kvferry.deployment.engines.sglang_flags import SglangFlags
from kvferry.deployment.model import Model
from kvferry.deployment.schema import Reader
from kvferry.deployment.section import Section
from kvferry.deployment.serving_keys import CacheTransceiver, KvCache, Servers, Speculative
from kvferry.models.model_config import ModelConfig
from kvferry.models.resolve import CacheOptions
from kvferry.sglang_settings import BACKEND

MODES = {"context": "prefill", "generation": "decode"}
_PAGE_SIZES = {
    "flashmla": (64,),
    "trtllm_mla": (32, 64),
    "cutedsl_mla": (32, 64),
    "trtllm_mha": (16, 32, 64, 128),
}
"""The page sizes that an attention backend takes. SGLang changes any other to 64."""


@dataclass(frozen=True, kw_only=True)
class SglangSide(Side):
    ENGINE = "SGLang"

    flags: SglangFlags
    section: Section

    @property
    def uses_kvferry(self) -> bool:
        return self.flags.disaggregation_transfer_backend == BACKEND

    @property
    def streams(self) -> bool:
        return self.servers.enable_chunked_prefill

    @property
    def plugin_variable(self) -> str | None:
        return "SGLANG_DISAGGREGATION_NIXL_BACKEND" if self.flags.disaggregation_transfer_backend == "nixl" else None

    def layout(self, model: Model) -> PoolLayout:
        stages = self.servers.pp_partition or _stages(model.geometry.layers, self.flags.pp_size)
        cp_interleave = 1 if self.flags.dcp_size > 1 else None
        return PoolLayout(self._page_size(model), "NHD", block_major=False, stages=stages, cp_interleave=cp_interleave)

    def cache_options(self, config: ModelConfig) -> CacheOptions:
        options = super().cache_options(config)
        if options.dtype == "auto" and config.dtype == "float32":
            options = replace(options, dtype="float16")
        if not self.flags.enable_multi_layer_eagle:
            options = replace(options, draft_tokens=min(options.draft_tokens, 1))
        return options

    def errors(self, model: Model) -> Problems:
        attention_tp = self.servers.tensor_parallel_size * self.flags.dcp_size
        yield from head_problems(self.path_of("tensor_parallel_size"), attention_tp, model)
        if self.uses_kvferry:
            for name, text in sglang_ferry.startup_problems(self.flags, self.settings, self.role, model):
                yield path_of_flag(self.section, name), text
            return
        if self.flags.dcp_size > 1 and not model.has_mla:
            yield self.path_of("context_parallel_size"), "SGLang moves a cache under it only for MLA models"
        if self.flags.attn_cp_size > 1 and self.role == "generation":
            yield self.path_of("--attn-cp-size"), "SGLang needs it to be 1 on decode"

    def mismatches(self, peer: Side, config: ModelConfig) -> Iterator[str]:
        model = self.model(config)
        if isinstance(peer, SglangSide):
            if self.role == "generation":
                yield from self._mismatches_with(peer, model)
        elif not self.uses_kvferry:
            yield f"SGLang exchanges caches only with SGLang, but the {peer.role} side is {peer.ENGINE}"
        elif obstacle := sglang_ferry.mixing_obstacle(model):
            yield obstacle

    def _mismatches_with(self, prefill: "SglangSide", model: Model) -> Iterator[str]:
        backends = prefill.flags.disaggregation_transfer_backend, self.flags.disaggregation_transfer_backend
        if BACKEND in backends:
            yield from _unequal("--disaggregation-transfer-backend", *backends)
            return
        yield from _unequal("--page-size", prefill._page_size(model), self._page_size(model))
        yield from _unequal("--disaggregation-transfer-backend", *backends)
        if self.flags.pp_size not in (1, prefill.flags.pp_size):
            yield f"SGLang needs decode's --pp-size to be 1 or prefill's, but it is {self.flags.pp_size}"
        smaller, larger = sorted(side.servers.tensor_parallel_size * side.flags.dcp_size for side in (prefill, self))
        if larger % smaller:
            yield f"SGLang needs one side's attention TP size to divide the other's, not {smaller} and {larger}"
        elif larger != smaller and model.geometry.kv_dtype == "nvfp4":
            yield "SGLang moves a block-scaled cache only between equal attention TP sizes"

    def _page_size(self, model: Model) -> int:
        if model.is_compressed:
            return 256
        if model.has_indexer and model.has_mla:
            return 64
        flags = self.flags
        size = flags.page_size or 1
        for backend in (flags.attention_backend, flags.prefill_attention_backend, flags.decode_attention_backend):
            if backend in _PAGE_SIZES and size not in _PAGE_SIZES[backend]:
                size = 64
        return size


def read(reader: Reader, section: Section) -> Side:
    flags, settings = read_flags(reader, section, SglangFlags)
    notices = []
    if flags.enable_dp_attention:
        notices.append("--enable-dp-attention is read as SGLang did before 1.0, which has --attn-dp-size in its place")
        flags = replace(flags, attn_dp_size=flags.dp_size, dp_size=1)
    if flags.attn_cp_size > 1:
        notices.append("the ranks of --attn-cp-size hold the same cache, so one of them stands for all")
    if flags.attn_dp_size > 1 and flags.dp_size > 1:
        reader.error(path_of_flag(section, "dp_size"), "SGLang does not combine it with --attn-dp-size")
    divisor = flags.attn_dp_size * flags.attn_cp_size * flags.dcp_size
    if flags.tp_size % divisor:
        text = f"must be a multiple of {divisor}, the product of the attention DP and the context-parallel sizes"
        reader.error(path_of_flag(section, "tp_size"), text)
    if flags.disaggregation_mode not in (None, MODES[section.role]):
        reader.error(path_of_flag(section, "disaggregation_mode"), f"must be {MODES[section.role]} on this side")
    transceiver = CacheTransceiver(backend="auto")
    if flags.disaggregation_transfer_backend == BACKEND:
        transceiver = sglang_ferry.transceiver(reader, section)
    chunk = flags.chunked_prefill_size
    servers = Servers(
        num_instances=1 if section.num_instances is None else section.num_instances,
        dtype=float_dtype(flags.dtype),
        tensor_parallel_size=max(1, flags.tp_size // divisor),
        context_parallel_size=flags.dcp_size,
        pipeline_parallel_size=flags.pp_size,
        pp_partition=layer_partition(reader, section, "SGLANG_PP_LAYER_PARTITION", flags.pp_size),
        moe_expert_parallel_size=flags.ep_size,
        speculative_config=_speculative(flags),
        kv_cache_config=KvCache(
            tokens_per_block=flags.page_size or 1,
            dtype=flags.kv_cache_dtype,
            mamba_ssm_cache_dtype=flags.mamba_ssm_dtype,
            enable_block_reuse=flags.disaggregation_decode_enable_radix_cache,
            enable_partial_reuse=False,
        ),
        cache_transceiver_config=transceiver,
        enable_chunked_prefill=chunk is None or chunk > 0,
        max_batch_size=flags.max_running_requests,
        max_num_tokens=chunk if chunk and chunk > 0 else None,
        max_seq_len=flags.context_length,
        trust_remote_code=flags.trust_remote_code,
    )
    return SglangSide(
        role=section.role,
        path=section.path,
        servers=servers,
        settings=settings,
        environment=section.environment,
        num_dp_groups=flags.dp_size * flags.attn_dp_size,
        attention_dp_size=flags.attn_dp_size,
        notices=tuple(notices),
        flags=flags,
        section=section,
    )


def _unequal(flag: str, on_prefill: object, on_decode: object) -> Iterator[str]:
    if on_prefill != on_decode:
        yield f"SGLang needs the same {flag} on both sides, but it is {on_prefill} on prefill and {on_decode} on decode"


def _speculative(flags: SglangFlags) -> Speculative | None:
    """EAGLE with no draft model of its own runs the checkpoint's MTP module."""
    algorithm = flags.speculative_algorithm
    if algorithm is None:
        return None
    has_own_draft = flags.speculative_draft_model_path not in (None, flags.model_path)
    is_mtp = algorithm.upper() == "NEXTN" or (algorithm.upper() == "EAGLE" and not has_own_draft)
    return Speculative("MTP" if is_mtp else algorithm, max_draft_len=flags.speculative_num_steps)


def _stages(num_layers: int, num_stages: int) -> tuple[int, ...]:
    """The last stages take the remainder."""
    each, remainder = divmod(num_layers, num_stages)
    return (each,) * (num_stages - remainder) + (each + 1,) * remainder
