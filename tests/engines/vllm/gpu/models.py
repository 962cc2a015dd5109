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
# transformers' model type, and what differs from _BASE.
MODELS = {
    "llama": ("llama", {"head_dim": 128}),
    "window": (
        "llama",
        {"head_dim": 128, "sliding_window": 200, "layer_types": ["sliding_attention", "full_attention"] * 2},
    ),
    "mla": (
        "deepseek_v3",
        {"first_k_dense_replace": 4, "q_lora_rank": 128, "num_attention_heads": 16, "num_key_value_heads": 16},
    ),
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
}


def write_config(name, folder, **changes):
    """For `--load-format=dummy`."""
    import transformers

    model_type, fields = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **_BASE | fields | changes, dtype="bfloat16")
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)
    return config


def write_model(name, folder):
    """Each matrix keeps the size of its input, so that every part of the cache reaches the log-probabilities."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(write_config(name, folder))
    for key, weight in model.named_parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=1 if "embed" in key else 1 / math.sqrt(weight.shape[1]))
    model.save_pretrained(folder)


def prompt_of(length, seed):
    return random.Random(f"{length} {seed}").choices(range(3, VOCAB_SIZE), k=length)
