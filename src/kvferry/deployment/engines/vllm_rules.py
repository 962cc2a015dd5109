"""What vLLM 0.32, or KVFerryConnector in it, refuses. Each problem at start-up comes with the flag's field."""

from collections.abc import Iterator, Mapping

from kvferry.deployment.description import Problems, differs
from kvferry.deployment.engines.flags import head_problems
from kvferry.deployment.engines.vllm_flags import CONNECTOR, VllmFlags
from kvferry.deployment.model import Model
from kvferry.vllm_settings import unknown_keys


def block_multiple(model: Model | None) -> int:
    """What the block size must be a multiple of, for the attention kernels on NVIDIA GPUs. Also the default."""
    if model and model.is_compressed:
        return 256
    if model and model.has_indexer:
        return 64 if model.has_mla else 128
    return 16


def cache_problems(flags: VllmFlags, model: Model) -> Problems:
    """The cache cannot be divided or stored that way, in any version."""
    tp, dcp = flags.tensor_parallel_size, flags.decode_context_parallel_size
    yield from head_problems("tensor_parallel_size", tp, model)
    if flags.pipeline_parallel_size > model.geometry.layers:
        yield "pipeline_parallel_size", f"{model.geometry.layers} layers cannot fill that many pipeline stages"
    if dcp > 1 and any(num_heads * dcp > tp for num_heads in model.kv_head_counts):
        yield "decode_context_parallel_size", "may be at most the number of ranks that hold the same KV head"
    if flags.prefill_context_parallel_size > 1 and not model.has_mla:
        yield "prefill_context_parallel_size", "vLLM has it only for MLA"
    if model.has_mla and flags.kv_cache_dtype in ("nvfp4", "nvfp4_4over6"):
        yield "kv_cache_dtype", "vLLM has no such cache for MLA; use fp8, or nvfp4_ds_mla with sparse attention"
    if flags.kv_cache_dtype.endswith("_ds_mla") and not (model.has_mla and model.has_indexer):
        yield "kv_cache_dtype", "vLLM has that cache only for sparse MLA"


def startup_problems(flags: VllmFlags, environment: Mapping[str, str], model: Model | None) -> Problems:
    """vLLM's other checks of its arguments. Without a model, only those that need none."""
    budget, length = flags.max_num_batched_tokens, flags.max_model_len
    if budget and flags.max_num_seqs and budget < flags.max_num_seqs:
        yield "max_num_batched_tokens", f"vLLM needs it to be at least --max-num-seqs, {flags.max_num_seqs}"
    longest = length or (model.max_length if model else None)
    if budget and longest and budget < longest and not flags.enable_chunked_prefill:
        yield "max_num_batched_tokens", f"without chunked prefill, vLLM needs it to hold a request of {longest} tokens"
    if flags.block_size and flags.block_size % block_multiple(model):
        yield "block_size", f"vLLM's attention kernels need a multiple of {block_multiple(model)} for this model"
    is_expandable = "expandable_segments:True" in environment.get("PYTORCH_CUDA_ALLOC_CONF", "")
    if is_expandable and flags.kv_transfer_config and not (flags.enable_cumem_allocator or flags.enable_sleep_mode):
        yield (
            "enable_cumem_allocator",
            "vLLM needs it for a connector under PYTORCH_CUDA_ALLOC_CONF's expandable_segments",
        )
    if model is None:
        return
    if length and model.max_length and length > model.max_length and not allows_long_requests(environment):
        yield "max_model_len", f"vLLM allows no more than the model's {model.max_length} tokens"
    if flags.enable_expert_parallel and model.is_dense:
        yield "enable_expert_parallel", "the model has no experts"
    if model.has_state and flags.enable_prefix_caching and not flags.enable_chunked_prefill:
        yield "enable_chunked_prefill", "vLLM needs it to cache the prefixes of a model with recurrent state"
    if flags.speculative_config and flags.speculative_config.is_mtp and not flags.speculative_config.model:
        yield from _mtp_problems(flags.draft_len, model.geometry.num_mtp_modules)


def connector_problems(flags: VllmFlags, role: str) -> Problems:
    if flags.attention_config and flags.attention_config.hisparse_config is not None:
        yield "attention_config.hisparse_config", f"{CONNECTOR} cannot move a cache that lies partly on the host"
    transfer = flags.kv_transfer_config
    if transfer is None or not transfer.is_kvferry:
        return
    if transfer.kv_role not in ("kv_both", "kv_producer" if role == "context" else "kv_consumer"):
        yield "kv_transfer_config.kv_role", f"a {role} worker cannot be {transfer.kv_role or 'without one'}"
    # In vLLM's dotted form, a plus sign after a key appends to a list.
    if unknown := unknown_keys(key.removesuffix("+") for key in transfer.kv_connector_extra_config):
        yield "kv_transfer_config.kv_connector_extra_config", f"{CONNECTOR} has no setting {', '.join(unknown)}"
    if transfer.kv_connector_extra_config.get("model_identity") == "":
        yield "kv_transfer_config.kv_connector_extra_config.model_identity", "must not be empty"


def has_opaque_pages(flags: VllmFlags, model: Model) -> bool:
    """Whether the connector moves whole pages whatever the attention backend: a rank has no entry for each token."""
    return model.is_compressed and flags.decode_context_parallel_size > 1


def opaque_mismatches(context: VllmFlags, generation: VllmFlags, model: Model) -> Iterator[str]:
    if not has_opaque_pages(context, model) and not has_opaque_pages(generation, model):
        return
    theirs, ours = _page_format(context, model), _page_format(generation, model)
    for flag in ours:
        if theirs[flag] != ours[flag]:
            yield (
                "under decode context parallelism a compressed cache moves as opaque pages, but "
                f"{differs(flag, theirs[flag], ours[flag])}; give both the same"
            )


def window_mismatches(context: VllmFlags, generation: VllmFlags, model: Model) -> Iterator[str]:
    wants_more = generation.disable_hybrid_kv_cache_manager and not context.disable_hybrid_kv_cache_manager
    if wants_more and model.mixes_windows_with_full_attention:
        yield "generation wants the tokens before each window; give context --disable-hybrid-kv-cache-manager too"


def _page_format(flags: VllmFlags, model: Model) -> dict[str, int]:
    return {
        "--decode-context-parallel-size": flags.decode_context_parallel_size,
        "--cp-kv-cache-interleave-size": flags.cp_kv_cache_interleave_size,
        "--block-size": flags.block_size or block_multiple(model),
    }


def allows_long_requests(environment: Mapping[str, str]) -> bool:
    return environment.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() in ("1", "true")


def _mtp_problems(draft_len: int, num_modules: int) -> Problems:
    if num_modules == 0:
        yield "speculative_config.method", "the checkpoint has no MTP module"
    elif draft_len > num_modules and draft_len % num_modules:
        text = f"vLLM needs a multiple of the checkpoint's {num_modules} MTP modules"
        yield "speculative_config.num_speculative_tokens", text
