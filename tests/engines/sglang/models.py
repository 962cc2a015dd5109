"""The models of the tests, and how two answers are compared."""

import json

import numpy as np

from tests.engines.vllm.deployments import TinyModel
from tests.engines.vllm.gpu.models import write_model

TOLERANCE = 1e-3
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048, "rope_theta": 10000.0}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_COMMON = {"tie_word_embeddings": False}
_SIX_HEADS = {"hidden_size": 192, "intermediate_size": 384, "num_attention_heads": 6, "num_key_value_heads": 6}
TINY = {
    "llama": ("llama", _SIX_HEADS | {"vocab_size": 768, "num_hidden_layers": 3}),
    "long": ("llama", {"head_dim": 64, "max_position_embeddings": 1 << 18}),
    "qwen3": ("qwen3", {"head_dim": 32, "num_attention_heads": 8, "num_key_value_heads": 4}),
    "smollm-cache": (
        "llama",
        {"num_hidden_layers": 30, "hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 3},
    ),
    "mla": (
        "deepseek_v3",
        {"first_k_dense_replace": 2, "moe_layer_freq": 1, "q_lora_rank": 64, "kv_lora_rank": 512}
        | {"num_key_value_heads": 4, "rope_parameters": _YARN},
    ),
    "window": (
        "gemma2",
        {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 40, "hidden_act": "gelu_pytorch_tanh"}
        | {"attn_logit_softcapping": None, "tie_word_embeddings": True},
    ),
}
# Those of vLLM's tests on a GPU, with what SGLang needs besides.
_FOR_GPU = {
    "llama": ("llama", {}),
    "eagle": ("llama", {"num_hidden_layers": 1}),
    "window": ("gemma2", {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}),
    "mla": ("mla", {"moe_layer_freq": 1, "rope_parameters": _YARN | {"factor": 8.0}}),
    "mamba2": ("mamba2", {"mamba_n_groups": 2, "mamba_expand": 1}),
    "gdn": ("gdn", {}),
}


def tiny_model(folder, name, seed=0):
    """The folder of a model with seeded random weights, and no tokenizer."""
    model_type, fields = TINY[name]
    return TinyModel(folder, model_type, seed, **_COMMON | fields).path


def gpu_model(parent, name):
    """The same in bfloat16, and large enough for the GPU's kernels."""
    folder, (base, changes) = parent / name, _FOR_GPU[name]
    write_model(base, folder, **changes)
    config = json.loads((folder / "config.json").read_text())
    if name == "gdn":
        config["full_attention_interval"] = 4
    if name == "eagle":
        config["architectures"] = ["LlamaForCausalLMEagle"]
        _make_drafter(folder / "model.safetensors", config["hidden_size"])
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _make_drafter(path, width):
    """EAGLE has no norm at either end, and a layer that joins a token's embedding with the model's last state."""
    import torch
    from safetensors.torch import load_file, save_file

    weights = {key.removeprefix("model."): value for key, value in load_file(path).items()}
    del weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
    weights |= {"fc.weight": torch.eye(width, 2 * width).bfloat16(), "fc.bias": torch.zeros(width).bfloat16()}
    save_file(weights, path)


def difference(a, b):
    """The largest gap between two answers' log-probabilities, the likeliest tokens' too. Infinite for other text."""
    if (a["output_ids"], a.get("text")) != (b["output_ids"], b.get("text")):
        return np.inf
    return np.abs(_logprobs(a) - _logprobs(b)).max()


def _logprobs(answer):
    chosen, likeliest = answer["meta_info"]["output_token_logprobs"], answer["meta_info"]["output_top_logprobs"]
    return np.array([[own[0], *(other[0] for other in top)] for own, top in zip(chosen, likeliest, strict=True)])
