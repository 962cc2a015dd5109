"""The keys of a TensorRT-LLM disaggregated-serving file, under their own names. `schema` reads them.

Every other format and engine is read into these too. A key that changes what moves also belongs in
`tools/check/unused_settings`, and one that a worker should get in `serve/vllm_engine` or `serve/transformers_engine`.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from kvferry.deployment.schema import Count, Positive, Range, names
from kvferry.models.dtypes import KvDtype
from kvferry.vllm_settings import TURN_KEYS

Fraction = Annotated[float, Range(0, 1)]
Ranks = Annotated[int, Range(1, 1024)]
BlockSize = Annotated[int, Range(1, 65536)]
FloatDtype = Literal["auto", "bfloat16", "float16", "float32"]


@dataclass(frozen=True)
class RouterConfig:
    type: Literal["round_robin", "load_balancing", "kv_cache_aware", "conversation"] = "round_robin"
    use_tokens: bool = False
    tokens_per_block: BlockSize | None = None
    match_threshold: Fraction = 0.75
    hash_skip_count: Count = 0
    max_sessions: Positive = 100_000
    load_weight: Annotated[float, Range(0)] = 0.25
    load_cap: Annotated[float, Range(0, math.inf)] = math.inf
    max_batch_size: Positive | None = None
    track_routed_blocks: bool = True

    OPEN: ClassVar = True
    INERT: ClassVar = names("""
        custom_tokenizer max_content_conversations model_path new_conversation_follow_load_factor
        new_conversation_match_stride new_conversation_min_match_blocks tokenizer_dir use_harmony use_token_ids""")

    @property
    def routes_by_cache(self) -> bool:
        return self.type in ("kv_cache_aware", "conversation")


@dataclass(frozen=True)
class KvCache:
    tokens_per_block: BlockSize = 32
    dtype: KvDtype = "auto"
    mamba_ssm_cache_dtype: FloatDtype = "auto"
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    max_tokens: Positive | None = None
    max_attention_window: tuple[Positive, ...] = ()
    free_gpu_memory_fraction: Fraction | None = None

    OPEN: ClassVar = True
    SLIPS: ClassVar = {"block_size": "tokens_per_block", "kv_cache_dtype": "dtype"}
    INERT: ClassVar = names("""
        attention_dp_events_gather_period_ms avg_seq_len block_reuse_config copy_on_partial_reuse
        cross_kv_cache_fraction event_buffer_max_size host_cache_size mamba_state_config max_gpu_total_bytes
        max_util_for_resume onboard_blocks pool_ratio secondary_offload_min_priority sink_token_length
        use_kv_cache_manager_v2 use_uvm""")


@dataclass(frozen=True)
class TurnKeys:
    """The vLLM connector's `TurnSettings`, which has their defaults and their limits."""

    bidirectional_kv_xfer: bool | None = None
    decoder_kv_blocks_ttl: float | None = None
    kv_recompute_threshold: int | None = None
    decoder_kv_blocks_fraction: float | None = None

    @property
    def turn_settings(self) -> dict[str, Any]:
        """Those that are given."""
        return {key: getattr(self, key) for key in TURN_KEYS if getattr(self, key) is not None}


@dataclass(frozen=True)
class CacheTransceiver(TurnKeys):
    backend: Literal["DEFAULT", "NIXL", "UCX", "MOONCAKE", "MPI", "auto", "shm", "cuda_ipc", "tcp"] | None = None
    nixl_plugin: str | None = None
    """kvferry's own key. TensorRT-LLM has only a variable for it."""
    model_identity: str | None = None
    """kvferry's own key. Two workers that state the same one pair, whatever their checkpoints."""
    allowed_sources: tuple[str, ...] | None = None
    """kvferry's own key, as in TransceiverConfig."""
    transceiver_runtime: Literal["PYTHON", "CPP", "auto"] = "PYTHON"
    kv_transfer_timeout_ms: Positive = 60_000
    kv_cache_bounce_size_mb: Annotated[int, Range(0, 2**20)] = 0
    enable_pipelined_transfer: bool = False

    SLIPS: ClassVar = {"plugin": "nixl_plugin", "nixl_backend": "nixl_plugin"}
    INERT: ClassVar = names("""
        agent_bounce_buffer_enable agent_bounce_params kv_transfer_poll_interval_ms
        kv_transfer_sender_future_timeout_ms max_num_tokens max_tokens_in_buffer""")


@dataclass(frozen=True)
class Speculative:
    decoding_type: str
    num_nextn_predict_layers: Annotated[int, Range(0, 64)] | None = None
    max_draft_len: Annotated[int, Range(0, 1024)] | None = None
    use_mtp_vanilla: bool = False

    OPEN: ClassVar = True
    INERT: ClassVar = names("max_total_draft_tokens speculative_model speculative_model_dir")


@dataclass(frozen=True)
class ContextParallel:
    cp_type: Literal["HELIX", "ULYSSES"] = "HELIX"
    tokens_per_block: BlockSize | None = None

    OPEN: ClassVar = True


@dataclass(frozen=True)
class CudaGraphs:
    enable_padding: bool = False
    batch_sizes: tuple[Positive, ...] = ()
    max_batch_size: Count | None = None

    OPEN: ClassVar = True


@dataclass(frozen=True)
class PytorchBackend:
    """Where older files keep engine keys."""

    kv_cache_dtype: KvDtype = "auto"

    OPEN: ClassVar = True


@dataclass(frozen=True)
class Servers:
    """`context_servers` or `generation_servers`, with what it inherits from the top level."""

    num_instances: Annotated[int, Range(0, 1024)] = 1
    urls: tuple[str, ...] = ()
    router: RouterConfig = RouterConfig()
    backend: Literal["pytorch", "tensorrt", "trt", "_autodeploy"] = "pytorch"
    dtype: FloatDtype = "auto"
    tensor_parallel_size: Ranks = 1
    pipeline_parallel_size: Ranks = 1
    pp_partition: tuple[Positive, ...] = ()
    context_parallel_size: Ranks = 1
    cp_config: ContextParallel = ContextParallel()
    enable_attention_dp: bool = False
    moe_expert_parallel_size: Annotated[int, Range(-1, 1024)] | None = None
    speculative_config: Speculative | None = None
    kv_cache_config: KvCache = KvCache()
    kv_cache_dtype: KvDtype = "auto"
    """An old spelling, which `engines/trtllm` carries over to `kv_cache_config.dtype`."""
    pytorch_backend_config: PytorchBackend = PytorchBackend()
    cache_transceiver_config: CacheTransceiver = CacheTransceiver()
    enable_chunked_prefill: bool = False
    max_batch_size: Positive | None = None
    max_num_tokens: Positive | None = None
    max_seq_len: Positive | None = None
    free_gpu_memory_fraction: Fraction | None = None
    cuda_graph_config: CudaGraphs | None = None
    use_cuda_graph: bool | None = None
    """`engines/trtllm` also sets it from `cuda_graph_config`, where null means off. None: the file does not say."""
    disable_overlap_scheduler: bool | None = None
    trust_remote_code: bool = False

    OPEN: ClassVar = True
    ALIASES: ClassVar = {"tp_size": "tensor_parallel_size", "pp_size": "pipeline_parallel_size"}
    SLIPS: ClassVar = {
        "tp": "tensor_parallel_size",
        "pp": "pipeline_parallel_size",
        "cp_size": "context_parallel_size",
        "ep_size": "moe_expert_parallel_size",
        "attention_dp": "enable_attention_dp",
    }
    INERT: ClassVar = names("""
        allreduce_strategy attention_dp_config attn_backend batch_wait_max_tokens_ratio batch_wait_timeout_iters
        batch_wait_timeout_ms build_config checkpoint_format cuda_graph_batch_sizes cuda_graph_max_batch_size
        cuda_graph_padding_enabled custom_tokenizer enable_autotuner enable_iter_perf_stats enable_iter_req_stats
        enable_layerwise_nvtx_marker enable_lm_head_tp_in_adp enable_lora enable_min_latency
        enable_overlap_scheduler gpus_per_node guided_decoding_backend load_format lora_config max_beam_width
        max_input_len moe_cluster_parallel_size moe_config moe_tensor_parallel_size num_postprocess_workers
        num_serve_frontends nvfp4_gemm_config peft_cache_config perf_metrics_max_requests print_iter_log
        reasoning_parser return_perf_metrics revision sampler_type scheduler_config served_model_name
        skip_tokenizer_init stream_interval tokenizer tokenizer_mode torch_compile_config""")

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.context_parallel_size

    @property
    def tokens_per_block(self) -> int:
        return self.cp_config.tokens_per_block or self.kv_cache_config.tokens_per_block

    @property
    def mtp_draft_len(self) -> int:
        """The draft length under multi-token prediction, else 0."""
        config = self.speculative_config
        if config is None or str(config.decoding_type).upper() != "MTP":
            return 0
        if config.num_nextn_predict_layers is not None:
            return config.num_nextn_predict_layers
        return 1 if config.max_draft_len is None else config.max_draft_len


@dataclass(frozen=True)
class Conditional:
    max_local_prefill_length: Count = 0


@dataclass(frozen=True)
class Service:
    """The top level's own keys. Both sections inherit any other."""

    model: str | None = None
    hostname: str = "localhost"
    port: Annotated[int, Range(0, 65535)] = 8000
    max_retries: Count = 1
    schedule_style: Literal["context_first", "generation_first"] = "context_first"
    bounded_replay_on_generation: bool = False
    conditional_disagg_config: Conditional | None = None

    INERT: ClassVar = names("""
        allow_request_chat_template conversation_affinity_header_for_subagents disagg_cluster disagg_coordinator_url
        gen_strip_message_history gen_tokids_ctxbytes internal_request_auth_key node_id num_workers otlp_config
        perf_metrics_max_requests perf_metrics_output_dir return_perf_metrics server_keep_alive_timeout
        subagent_affinity_scope""")
