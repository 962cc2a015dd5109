"""The geometry read from a saved config.json against the cache that transformers builds from it."""

import pytest

from kvferry.models.resolve import load_geometry

TOKENS = 21
BASE = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4,
    "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
MLA = {
    "num_key_value_heads": 4, "kv_lora_rank": 12, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6,
    "v_head_dim": 10, "n_routed_experts": 2, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1,
    "moe_intermediate_size": 8, "first_k_dense_replace": 4,
}  # fmt: skip
DSA = MLA | {"index_head_dim": 8, "index_n_heads": 2, "index_topk": 4}
DELTA = {
    "head_dim": 8, "linear_num_key_heads": 2, "linear_key_head_dim": 6, "linear_num_value_heads": 4,
    "linear_value_head_dim": 10, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}  # fmt: skip
MAMBA = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 6, "mamba_chunk_size": 8}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2},
    "qwen3": {"head_dim": 12},
    "gemma3_text": {"head_dim": 12, "sliding_window": 8, "sliding_window_pattern": 3},
    "gpt_oss": EXPERTS | {"head_dim": 12, "sliding_window": 8},
    "deepseek_v3": MLA,
    "deepseek_v32": DSA,
    "glm_moe_dsa": DSA | {"index_topk_pattern": "FSFS"},
    "qwen3_next": DELTA,
    "qwen3_5_text": DELTA,
    "kimi_linear": MLA
    | {"linear_attn_config": {"kda_layers": [1, 2, 4], "full_attn_layers": [3], "num_heads": 2, "head_dim": 6}},
    "nemotron_h": {
        "hybrid_override_pattern": "M-*M", "head_dim": 8, "mamba_num_heads": 4, "mamba_head_dim": 10, "n_groups": 2,
        "ssm_state_size": 6, "chunk_size": 8,
    },
    "granitemoehybrid": MAMBA | EXPERTS | {"layer_types": ["mamba", "attention", "mamba", "mamba"]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 24},
}  # fmt: skip


def prefill(model_type, keys, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, **BASE | keys)
    config.save_pretrained(folder)
    with torch.no_grad():
        output = AutoModelForCausalLM.from_config(config).eval()(torch.arange(TOKENS)[None], use_cache=True)
    return load_geometry(str(folder)), output.past_key_values.layers


def by_role(geometry, layer):
    """role -> (entries, *axes)"""
    return {
        cache.role: (len(group.entries(TOKENS)), *cache.axes.values())
        for group in geometry.groups
        for cache in group.caches
        if layer in cache.layers and not cache.role.endswith("_scale")
    }


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_layer_has_the_shapes_that_transformers_caches(model_type, tmp_path):
    geometry, layers = prefill(model_type, FAMILIES[model_type], tmp_path)
    assert geometry.layers == len(layers)
    for number, layer in enumerate(layers):
        ours, theirs = by_role(geometry, number), {}
        if getattr(layer, "keys", None) is not None:
            (_, heads, tokens, key_dim), value_dim = layer.keys.shape, layer.values.shape[-1]
            if "latent" not in ours:
                theirs |= {"key": (tokens, heads, key_dim), "value": (tokens, heads, value_dim)}
            elif heads == 1:
                theirs["latent"] = (tokens, key_dim + value_dim)
            else:  # transformers 5.17 caches DSA's keys and values expanded from the latent, which engines do not.
                theirs["latent"] = (tokens, MLA["kv_lora_rank"] + key_dim - MLA["qk_nope_head_dim"])
        if getattr(layer, "indexer_keys", None) is not None and layer.indexer_keys.numel():
            theirs["indexer_k"] = tuple(layer.indexer_keys.shape[1:])
        if (conv := getattr(layer, "conv_states", {}).get(0)) is not None:
            sections = [ours.pop(role) for role in list(ours) if role.startswith("conv.")]
            assert sum(channels for _, channels, _ in sections) == conv.shape[1]
            assert {taps for _, _, taps in sections} == {conv.shape[2] - 1}
            state = layer.recurrent_states[0]
            theirs["ssm"] = tuple((state.mT if "qwen" in model_type else state).shape)
        assert ours == theirs, f"layer {number}"


def test_deepseek_v4_has_the_window_history_and_tails_that_transformers_caches(tmp_path):
    keys = {
        "num_key_value_heads": 1, "head_dim": 16, "q_lora_rank": 8, "o_groups": 2, "o_lora_rank": 8,
        "sliding_window": 8, "index_head_dim": 12, "index_n_heads": 2, "index_topk": 2, "n_routed_experts": 2,
        "num_experts_per_tok": 1, "moe_intermediate_size": 8, "compress_ratios": [0, 4, 128, 4],
        "compress_rate_hca": 6, "num_hash_layers": 0,
    }  # fmt: skip
    geometry, layers = prefill("deepseek_v4", keys, tmp_path)
    for number, layer in enumerate(layers):
        ours = by_role(geometry, number)
        assert ours.pop("latent") == tuple(layer.keys.shape[2:])
        for name, history in getattr(layer, "compressed_kv", {}).items():
            role, tail = ("compressed", "compressor") if name == "compressor" else ("indexer_k", "indexer_compressor")
            assert ours.pop(role) == tuple(history.shape[1:])
            for part, waiting in (("kv", layer.buffer_kv[name]), ("score", layer.buffer_gate[name])):
                tokens, width = ours.pop(f"{tail}_{part}")
                overlap = layer.overlap_kv[name].shape[1] if hasattr(layer, "overlap_kv") else 0
                assert width == waiting.shape[-1] and tokens >= waiting.shape[1] + overlap
        assert not ours
