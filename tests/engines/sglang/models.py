"""The models of the tests, and how two answers are compared."""

import numpy as np

from tests.engines.vllm.deployments import TinyModel

TOLERANCE = 1e-3
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048, "rope_theta": 10000.0}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_COMMON = {"tie_word_embeddings": False}
_SIX_HEADS = {"hidden_size": 192, "intermediate_size": 384, "num_attention_heads": 6, "num_key_value_heads": 6}
TINY = {
    "llama": ("llama", _SIX_HEADS | {"vocab_size": 768, "num_hidden_layers": 3}),
    "long": ("llama", {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 1 << 18}),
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


def tiny_model(folder, name, seed=0):
    """The folder of a model with seeded random weights, and no tokenizer."""
    model_type, fields = TINY[name]
    return TinyModel(folder, model_type, seed, **_COMMON | fields).path


def difference(a, b):
    """The largest gap between two answers' log-probabilities, the likeliest tokens' too. Infinite for other text."""
    if (a["output_ids"], a.get("text")) != (b["output_ids"], b.get("text")):
        return np.inf
    return np.abs(_logprobs(a) - _logprobs(b)).max()


def _logprobs(answer):
    chosen, likeliest = answer["meta_info"]["output_token_logprobs"], answer["meta_info"]["output_top_logprobs"]
    return np.array([[own[0], *(other[0] for other in top)] for own, top in zip(chosen, likeliest, strict=True)])
