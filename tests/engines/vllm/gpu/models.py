"""Tiny models with seeded random weights, which stand in for large ones with the same kind of cache."""

import math
import random

VOCAB_SIZE = 2048
_BASE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 16384,
    "tie_word_embeddings": False,
}
_WINDOW = {"sliding_window": 200, "layer_types": ["sliding_attention", "full_attention"] * 2}
_MLA = {"q_lora_rank": 128, "num_attention_heads": 16, "num_key_value_heads": 16}
# transformers' model type, and what differs from _BASE.
MODELS = {
    "llama": ("llama", {"head_dim": 128}),
    "window": ("llama", {"head_dim": 128} | _WINDOW),
    "gemma2": ("gemma2", {"head_dim": 128, "query_pre_attn_scalar": 128} | _WINDOW),
    "mla": ("deepseek_v3", {"first_k_dense_replace": 4} | _MLA),
    "mamba2": (
        "falcon_h1",
        {"head_dim": 128, "mamba_d_ssm": 512, "mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 64},
    ),
    "gdn": (
        "qwen3_next",
        {
            "head_dim": 128,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "num_experts": 4,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 128,
            "shared_expert_intermediate_size": 128,
        },
    ),
    "llama4": (
        "llama4_text",
        {"head_dim": 128, "attention_chunk_size": 384, "intermediate_size_mlp": 1024, "interleave_moe_layer_step": 5},
    ),
    "gemma3": ("gemma3_text", {"head_dim": 256, "num_key_value_heads": 2} | _WINDOW),
    # Its full layers have other heads than its window layers, and its last two layers read the caches of the first two.
    "gemma4": (
        "gemma4_text",
        {"head_dim": 256, "global_head_dim": 512, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
        | {"attention_k_eq_v": True, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 0}
        | _WINDOW,
    ),
    "longcat": (
        "longcat_flash",
        _MLA
        | {"num_layers": 2, "mla_scale_q_lora": False, "mla_scale_kv_lora": False}
        | {"n_routed_experts": 4, "zero_expert_num": 0, "zero_expert_type": "identity", "moe_topk": 4}
        | {"expert_ffn_hidden_size": 128, "moe_intermediate_size": 128, "routed_scaling_factor": 1.0},
    ),
}


def write_config(name, folder, **changes):
    """For `--load-format=dummy`."""
    import transformers

    model_type, fields = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **_BASE | fields | changes, dtype="bfloat16")
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)
    return config


def write_model(name, folder, **changes):
    """Each matrix keeps the size of its input, so that every part of the cache reaches the log-probabilities."""
    import torch
    import transformers

    from tests.engines.vllm.gpu.checkpoints import CHECKPOINTS, write_checkpoint

    torch.manual_seed(0)
    if name in CHECKPOINTS:
        write_checkpoint(name, _BASE, folder)
        return
    model = transformers.AutoModelForCausalLM.from_config(write_config(name, folder, **changes))
    for key, weight in model.named_parameters():
        if weight.ndim == 2 or "conv1d.weight" in key:
            is_input = "embed" in key and not changes.get("tie_word_embeddings")
            torch.nn.init.normal_(weight, std=1 if is_input else 1 / math.sqrt(weight.shape[-1]))
    model.save_pretrained(folder)


def prompt_of(length, seed):
    return random.Random(f"{length} {seed}").choices(range(3, VOCAB_SIZE), k=length)
