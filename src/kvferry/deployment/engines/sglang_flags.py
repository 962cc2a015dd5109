"""The flags of `sglang serve`, as of SGLang 1.0. `flags.read_flags` reads them."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from kvferry.deployment.engines.flags import ModelDtype
from kvferry.deployment.schema import Positive, Range, names
from kvferry.deployment.serving_keys import BlockSize, FloatDtype, Ranks


@dataclass(frozen=True)
class SglangFlags:
    model_path: str | None = None
    served_model_name: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: ModelDtype = "auto"
    tp_size: Ranks = 1
    pp_size: Ranks = 1
    dp_size: Ranks = 1
    attn_dp_size: Ranks = 1
    enable_dp_attention: bool = False
    """Before SGLang 1.0, this made `dp_size` mean `attn_dp_size`."""
    attn_cp_size: Ranks = 1
    dcp_size: Ranks = 1
    ep_size: Ranks = 1
    page_size: BlockSize | None = None
    kv_cache_dtype: Literal["auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2", "nvfp4"] = "auto"
    mamba_ssm_dtype: FloatDtype = "auto"
    attention_backend: str | None = None
    prefill_attention_backend: str | None = None
    decode_attention_backend: str | None = None
    chunked_prefill_size: Annotated[int, Range(-1)] | None = None
    context_length: Positive | None = None
    max_running_requests: Positive | None = None
    speculative_algorithm: str | None = None
    speculative_draft_model_path: str | None = None
    speculative_num_steps: Annotated[int, Range(1, 1024)] = 1
    enable_multi_layer_eagle: bool = False
    disaggregation_mode: Literal["prefill", "decode"] | None = None
    disaggregation_transfer_backend: str = "mooncake"
    disaggregation_decode_enable_radix_cache: bool = False

    KEYS: ClassVar = {
        "model_path": "model",
        "served_model_name": "served_model_name",
        "revision": "revision",
        "trust_remote_code": "trust_remote_code",
        "dtype": "dtype",
        "tp_size": "tensor_parallel_size",
        "pp_size": "pipeline_parallel_size",
        "dp_size": "data_parallel_size",
        "attn_dp_size": "enable_attention_dp",
        "dcp_size": "context_parallel_size",
        "ep_size": "moe_expert_parallel_size",
        "page_size": "kv_cache_config.tokens_per_block",
        "kv_cache_dtype": "kv_cache_config.dtype",
        "mamba_ssm_dtype": "kv_cache_config.mamba_ssm_cache_dtype",
        "disaggregation_decode_enable_radix_cache": "kv_cache_config.enable_block_reuse",
        "chunked_prefill_size": "max_num_tokens",
        "context_length": "max_seq_len",
        "max_running_requests": "max_batch_size",
        "speculative_algorithm": "speculative_config.decoding_type",
        "speculative_num_steps": "speculative_config.max_draft_len",
    }
    OPEN: ClassVar = True
    SLIP_SIMILARITY: ClassVar = 0.92
    ALIASES: ClassVar = {
        "model": "model_path",
        "tp": "tp_size",
        "tensor_parallel_size": "tp_size",
        "pipeline_parallel_size": "pp_size",
        "dp": "dp_size",
        "data_parallel_size": "dp_size",
        "attention_data_parallel_size": "attn_dp_size",
        "attention_context_parallel_size": "attn_cp_size",
        "decode_context_parallel_size": "dcp_size",
        "ep": "ep_size",
        "expert_parallel_size": "ep_size",
        "speculative_draft_model": "speculative_draft_model_path",
    }
    SLIPS: ClassVar = {"-tp": "tp_size", "-pp": "pp_size", "-dp": "dp_size", "block_size": "page_size"}
    INERT: ClassVar = names("""
        api_key base_gpu_id chat_template cuda_graph_bs cuda_graph_max_bs decode_log_interval deepep_mode device
        disable_cuda_graph disable_overlap_schedule disable_radix_cache disaggregation_bootstrap_port
        disaggregation_ib_device dist_init_addr enable_dp_lm_head enable_lora enable_metrics host load_balance_method
        load_format log_level lora_paths max_prefill_tokens max_total_tokens mem_fraction_static moe_a2a_backend
        moe_dense_tp_size moe_runner_backend nnodes node_rank port quantization reasoning_parser skip_tokenizer_init
        sleep_on_idle speculative_eagle_topk speculative_num_draft_tokens stream_interval tokenizer_path
        tool_call_parser watchdog_timeout""")
