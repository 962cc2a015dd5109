"""The flags of `vllm serve`, as of vLLM 0.32. `flags.read_flags` reads them."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from kvferry.deployment.engines.flags import ModelDtype
from kvferry.deployment.schema import Positive, Range, names
from kvferry.deployment.serving_keys import BlockSize, FloatDtype, Fraction, Ranks
from kvferry.vllm_settings import is_kvferry

CONNECTOR = "KVFerryConnector"


@dataclass(frozen=True)
class SpeculativeFlag:
    method: str | None = None
    model: str | None = None
    num_speculative_tokens: Annotated[int, Range(1, 1024)] | None = None

    OPEN: ClassVar = True

    @property
    def is_mtp(self) -> bool:
        return (self.method or "").endswith("mtp")


@dataclass(frozen=True)
class AttentionFlag:
    hisparse_config: object = None

    OPEN: ClassVar = True


@dataclass(frozen=True)
class TransferFlag:
    kv_connector: str | None = None
    kv_connector_module_path: str | None = None
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] | None = None
    kv_connector_extra_config: dict[str, object] = field(default_factory=dict)

    OPEN: ClassVar = True
    SLIP_SIMILARITY: ClassVar = 1
    INERT: ClassVar = names("engine_id kv_buffer_device kv_load_failure_policy")

    @property
    def is_kvferry(self) -> bool:
        return is_kvferry(self.kv_connector, self.kv_connector_module_path)


def _transferring_child(connector: object) -> object:
    """Of a MultiConnector, the entry that moves the cache from prefill to decode. Else the connector itself."""
    match connector:
        case {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": list(children)}}:
            for child in children:
                if isinstance(child, dict) and child.get("kv_connector") in (CONNECTOR, "NixlConnector"):
                    return child
    return connector


@dataclass(frozen=True)
class VllmFlags:
    model: str | None = None
    served_model_name: object = None
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: ModelDtype = "auto"
    tensor_parallel_size: Ranks = 1
    pipeline_parallel_size: Ranks = 1
    data_parallel_size: Ranks = 1
    decode_context_parallel_size: Ranks = 1
    prefill_context_parallel_size: Ranks = 1
    cp_kv_cache_interleave_size: BlockSize = 1
    enable_expert_parallel: bool = False
    block_size: BlockSize | None = None
    kv_cache_dtype: Literal[
        "auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_ds_mla", "nvfp4", "nvfp4_4over6",
        "nvfp4_ds_mla", "turboquant_k8v4", "turboquant_4bit_nc", "turboquant_k3v4_nc", "turboquant_3bit_nc",
        "ultraquant_4bit", "int4_per_token_head", "int8_per_token_head", "fp8_per_token_head",
    ] = "auto"  # fmt: skip
    mamba_cache_dtype: FloatDtype = "auto"
    mamba_ssm_cache_dtype: FloatDtype = "auto"
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    disable_hybrid_kv_cache_manager: bool = False
    max_model_len: Positive | None = None
    max_num_seqs: Positive | None = None
    max_num_batched_tokens: Positive | None = None
    stream_interval: Positive = 1
    gpu_memory_utilization: Fraction | None = None
    async_scheduling: bool | None = None
    enforce_eager: bool = False
    language_model_only: bool = False
    enable_sleep_mode: bool = False
    enable_cumem_allocator: bool = False
    attention_config: AttentionFlag | None = None
    speculative_config: SpeculativeFlag | None = None
    kv_transfer_config: TransferFlag | None = None

    KEYS: ClassVar = {
        "model": "model",
        "served_model_name": "served_model_name",
        "revision": "revision",
        "trust_remote_code": "trust_remote_code",
        "dtype": "dtype",
        "tensor_parallel_size": "tensor_parallel_size",
        "pipeline_parallel_size": "pipeline_parallel_size",
        "data_parallel_size": "data_parallel_size",
        "decode_context_parallel_size": "context_parallel_size",
        "cp_kv_cache_interleave_size": "cp_config.interleave",
        "enable_expert_parallel": "moe_expert_parallel_size",
        "block_size": "kv_cache_config.tokens_per_block",
        "kv_cache_dtype": "kv_cache_config.dtype",
        "mamba_ssm_cache_dtype": "kv_cache_config.mamba_ssm_cache_dtype",
        "enable_prefix_caching": "kv_cache_config.enable_block_reuse",
        "enable_chunked_prefill": "enable_chunked_prefill",
        "max_model_len": "max_seq_len",
        "max_num_seqs": "max_batch_size",
        "max_num_batched_tokens": "max_num_tokens",
        "stream_interval": "stream_interval",
        "async_scheduling": "disable_overlap_scheduler",
        "enforce_eager": "use_cuda_graph",
        "speculative_config.method": "speculative_config.decoding_type",
        "speculative_config.num_speculative_tokens": "speculative_config.max_draft_len",
        "kv_transfer_config.kv_connector_extra_config.backend": "cache_transceiver_config.backend",
        "kv_transfer_config.kv_connector_extra_config.nixl_plugin": "cache_transceiver_config.nixl_plugin",
        "kv_transfer_config.kv_connector_extra_config.model_identity": "cache_transceiver_config.model_identity",
        "kv_transfer_config.kv_connector_extra_config.allowed_sources": "cache_transceiver_config.allowed_sources",
        "kv_transfer_config.kv_connector_extra_config.timeout_s": "cache_transceiver_config.kv_transfer_timeout_ms",
        "kv_transfer_config.kv_connector_extra_config.staging_mb": "cache_transceiver_config.kv_cache_bounce_size_mb",
    }
    OPEN: ClassVar = True
    UNWRAP: ClassVar = {"kv_transfer_config": _transferring_child}
    SLIP_SIMILARITY: ClassVar = 0.92
    ALIASES: ClassVar = {
        "dcp_kv_cache_interleave_size": "cp_kv_cache_interleave_size",
        "-tp": "tensor_parallel_size",
        "-pp": "pipeline_parallel_size",
        "-dp": "data_parallel_size",
        "-dcp": "decode_context_parallel_size",
        "-pcp": "prefill_context_parallel_size",
        "-ep": "enable_expert_parallel",
        "-ac": "attention_config",
        "-sc": "speculative_config",
        "-cc": "compilation_config",
        "-q": "quantization",
    }
    SLIPS: ClassVar = {
        "tp": "tensor_parallel_size",
        "tp_size": "tensor_parallel_size",
        "pp": "pipeline_parallel_size",
        "pp_size": "pipeline_parallel_size",
        "dp": "data_parallel_size",
        "dp_size": "data_parallel_size",
        "page_size": "block_size",
    }
    INERT: ClassVar = names("""
        all2all_backend api_key api_server_count chat_template compilation_config connector
        cudagraph_capture_sizes data_parallel_address data_parallel_backend data_parallel_external_lb
        data_parallel_hybrid_lb data_parallel_rank data_parallel_rpc_port data_parallel_size_local
        data_parallel_start_rank dbo_decode_token_threshold disable_custom_all_reduce disable_log_stats
        disable_uvicorn_access_log distributed_executor_backend download_dir enable_auto_tool_choice enable_dbo
        enable_ep_weight_filter enable_eplb enable_flashinfer_autotune enable_log_requests enable_lora eplb_config
        generation_config headless host kv_cache_memory_bytes kv_events_config load_format lora_modules master_addr
        master_port max_cudagraph_capture_size moe_backend nnodes node_rank numa_bind port quantization
        reasoning_parser safetensors_load_strategy seed tokenizer tokenizer_mode tool_call_parser uvicorn_log_level""")

    @property
    def draft_len(self) -> int:
        """The draft length, whatever the method. 0 without speculation."""
        return (self.speculative_config.num_speculative_tokens or 1) if self.speculative_config else 0
