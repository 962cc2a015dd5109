"""Every causal model type of transformers is refused, or has the cache that transformers' own model builds."""

import copy
import dataclasses
import json

import pytest

from kvferry.errors import UsageError
from kvferry.models.model_config import ModelConfig
from kvferry.models.resolve import geometry_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

NUM_TOKENS = 21
# Given to every type, also to those that have no such keys and must ignore them. No size follows from another.
ALWAYS = {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Given to the types that have them.
SMALL = {
    "vocab_size": 64, "hidden_size": 48, "num_hidden_layers": 6, "num_attention_heads": 4, "intermediate_size": 16,
    "is_decoder": True, "is_encoder_decoder": False, "decoder_layers": 5, "decoder_attention_heads": 3,
    "decoder_ffn_dim": 16, "ffn_dim": 16, "dff": 16, "rotary_dim": 4, "word_embed_proj_dim": 48, "embedding_size": 48,
    "sliding_window": 8, "use_sliding_window": True, "max_window_layers": 3, "attention_chunk_size": 8,
    "num_experts": 2, "num_local_experts": 2, "n_routed_experts": 2, "moe_num_experts": 2, "num_experts_per_tok": 1,
    "moe_topk": 1, "moe_k": 1, "n_group": 1, "topk_group": 1, "n_shared_experts": 1, "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8, "shared_intermediate_size": 8, "intermediate_size_mlp": 8,
    "kv_lora_rank": 12, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 10,
    "index_head_dim": 14, "index_n_heads": 2, "index_topk": 4,
    "linear_num_key_heads": 2, "linear_key_head_dim": 6, "linear_num_value_heads": 4, "linear_value_head_dim": 10,
    "linear_num_heads": 3, "linear_head_dim": 6,
    "mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 6, "mamba_chunk_size": 8, "mamba_num_heads": 4,
    "mamba_head_dim": 10, "n_groups": 2, "ssm_state_size": 6, "state_size": 6, "chunk_size": 8, "mamba_d_ssm": 24,
    "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 4,
}  # fmt: skip
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 3, "num_kv_shared_layers": 2, "global_head_dim": 16,
    "attention_k_eq_v": True, "num_global_key_value_heads": 1,
}  # fmt: skip
TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
LFM2 = {"layer_types": ["conv", "conv", "full_attention"] * 2}
# What a type needs to build at this size, or to show what is particular to it. None leaves a key out.
OWN = {
    **{name: {"head_dim": 12} for name in ("bitnet", "gpt_neox_japanese", "helium", "olmoe", "persimmon")},
    "mllama_text_model": {"head_dim": 12, "cross_attention_layers": [1, 4]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4,
                                                                   "mrope_section": [2, 2, 2]}}, "head_dim": None},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}, "d_model": 48, "head_dim": None,
             "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 2}},
    "git": {"vision_config": TOWER},
    "phi4_multimodal": {"vision_config": TOWER, "audio_config": {"hidden_size": 16, "num_blocks": 1,
                        "intermediate_size": 8, "nemo_conv_channels": 4, "depthwise_separable_out_channel": 16,
                        "ext_pw_out_channel": 16}},
    "stablelm": {"head_dim": None, "partial_rotary_factor": 0.5},
    "xlnet": {"d_head": 12},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1, 4]},
    "deepseek_v4": {"num_key_value_heads": 1, "head_dim": 16, "o_groups": 2, "o_lora_rank": 8, "num_hash_layers": 0,
                    "compress_ratios": [0, 4, 128, 4, 0, 128], "compress_rate_hca": 6},
    "gemma3n_text": {"num_kv_shared_layers": 1, "laurel_rank": 4},
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4,
    "glm_moe_dsa": {"index_topk_pattern": "FSFSSF"},
    "gpt_neo": {"attention_types": [[["global", "local"], 3]], "window_size": 8},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba"] * 2},
    "hrm_text": {"num_hidden_layers": 2, "L_cycles": 2},
    "inkling_text": {"swa_num_attention_heads": 6, "swa_num_key_value_heads": 3, "swa_head_dim": 4},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "lfm2_moe": LFM2,
    "longcat_flash": {"num_hidden_layers": None, "num_layers": 3, "zero_expert_num": 1, "expert_ffn_hidden_size": 8,
                      "head_dim": 4, "moe_topk": 2, "num_experts_per_tok": 2},
    "mamba2": {"num_heads": 12},
    "minimax_m3_vl_text": {"dense_intermediate_size": 8, "index_block_size": 4,
                           "layer_types": ["full_attention", "minimax_m3_sparse"] * 3},
    "modernbert-decoder": {"local_attention": 16, "head_dim": None},
    "nemotron_h": {"num_hidden_layers": None, "hybrid_override_pattern": "M-*EM*", "sliding_window": None},
    "prophetnet": {"num_hidden_layers": None, "num_decoder_layers": 5, "num_decoder_attention_heads": 3,
                   "add_cross_attention": False},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid", "mamba"] * 2},
    "zaya": {"layer_types": ["hybrid", "hybrid_sliding"] * 3, "cca_time0": 3},
}  # fmt: skip
NEED_PARTS = {"musicgen", "musicgen_melody"}  # These encoder-decoders have no config without their encoders'.
REFUSED = {
    "blt", "cpmant", "gemma4_assistant", "gemma4_unified_assistant", "openai-gpt", "qwen4_exp", "qwen4_exp_text",
    "recurrent_gemma", "reformer", "rwkv", "xlm", "xlnet", "xlstm",
}  # fmt: skip
MAY_BE_LEFT_OUT = {
    "num_key_value_heads", "head_dim", "v_head_dim", "sliding_window", "use_sliding_window", "layer_types",
    "layers_block_type", "indexer_types", "num_kv_shared_layers", "per_layer_config", "multi_query", "mamba_d_head",
}  # fmt: skip


def language_class(model_type):
    """The config class of a type, or of the language model that a multimodal type nests."""
    from transformers import CONFIG_MAPPING

    outer = CONFIG_MAPPING[model_type]
    nested = outer().text_config if "text_config" in outer.sub_configs else None
    return outer if nested is None else type(nested)


def small_keys(config_class):
    names = {field.name for field in dataclasses.fields(config_class)} | config_class.attribute_map.keys()
    keys = ALWAYS | {key: value for key, value in SMALL.items() if key in names}
    if "kv_lora_rank" in keys:
        keys |= {"num_key_value_heads": 4, "head_dim": None}
    if isinstance(getattr(config_class, "head_dim", None), property):
        keys["head_dim"] = None
    keys |= OWN.get(config_class.model_type, {})
    return {key: value for key, value in keys.items() if value is not None}


def saved(config):
    return json.loads(config.to_json_string())


def geometry_or_none(document):
    try:
        return geometry_of(ModelConfig("the model", document))
    except UsageError:
        return None


def prefill(config):
    """The cache that transformers builds."""
    import torch
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

    name = CLASSES.get(config.model_type) or CLASSES[config.model_type.removesuffix("_text_model")]
    model = getattr(transformers, name)._from_config(config).eval()
    with torch.no_grad():
        output = model(torch.arange(NUM_TOKENS)[None], use_cache=True)
    cache = output.get("past_key_values", output.get("cache_params"))
    return getattr(cache, "self_attention_cache", cache)


def our_layers(geometry):
    """For each layer with a cache: its number, and the shape of each role, the entries first."""
    layers = {}
    for group in geometry.groups:
        for cache in group.caches:
            for layer in cache.layers:
                shape = (len(group.entries(NUM_TOKENS)), *cache.axes.values())
                layers.setdefault(layer, {})[cache.role] = shape
    for shapes in layers.values():
        shapes.pop("indexer_k_scale", None)  # transformers does not quantise the indexer.
        if sections := [shapes.pop(role) for role in list(shapes) if role.startswith("conv.")]:
            shapes["conv"] = (sum(channels for _, channels, _ in sections), sections[0][2])
    return layers


def their_attention(layer, config):
    if getattr(layer, "keys", None) is None or not layer.keys.numel():
        return {}
    (_, heads, num_tokens, key_dim), value_dim = layer.keys.shape, layer.values.shape[-1]
    if config.model_type == "deepseek_v4":
        return {"latent": (num_tokens, key_dim)}
    if not hasattr(config, "kv_lora_rank"):
        return {"key": (num_tokens, heads, key_dim), "value": (num_tokens, heads, value_dim)}
    if heads == 1:
        return {"latent": (num_tokens, key_dim + value_dim)}
    # transformers 5.17 caches DSA's keys and values expanded from the latent, which serving engines do not.
    return {"latent": (num_tokens, config.kv_lora_rank + key_dim - config.qk_nope_head_dim)}


def their_history(layer):
    shapes = {}
    for name in ("indexer_keys", "idx_keys"):
        if getattr(layer, name, None) is not None and getattr(layer, name).numel():
            shapes["indexer_k"] = tuple(getattr(layer, name).shape[-2:])
    for name, history in getattr(layer, "compressed_kv", {}).items():
        role, tail = ("compressed", "compressor") if name == "compressor" else ("indexer_k", "indexer_compressor")
        shapes[role] = tuple(history.shape[1:])
        # Engines keep a whole window of the tokens that wait to be compressed, and one more where windows overlap.
        window = layer.compress_rate * (2 if hasattr(layer, "overlap_kv") else 1)
        shapes[f"{tail}_kv"] = (window, layer.buffer_kv[name].shape[-1])
        shapes[f"{tail}_score"] = (window, layer.buffer_gate[name].shape[-1])
    return shapes


def their_state(layer, config):
    shapes = {}
    convolutions = [state for state in getattr(layer, "conv_states", {}).values() if state is not None]
    state = getattr(layer, "recurrent_states", {}).get(0)
    if config.model_type == "zaya":
        return {"conv": tuple(convolutions[0].shape[1:]), "delayed_value": tuple(state.shape)}
    if convolutions:  # transformers also keeps the oldest input, which is never read again.
        shapes["conv"] = (sum(state.shape[1] for state in convolutions), convolutions[0].shape[2] - 1)
    if state is not None and hasattr(config, "linear_conv_kernel_dim"):
        shapes["ssm"] = tuple(state.mT.shape)
    elif state is not None:
        shapes["ssm"] = tuple((state.flatten(1, 2) if config.model_type == "zamba" else state).shape)
    return shapes


def their_layers(config):
    cache = prefill(config)
    layers = {
        number: their_attention(layer, config) | their_history(layer) | their_state(layer, config)
        for number, layer in enumerate(cache.layers)
    }
    for number, state in enumerate(getattr(cache, "linear_cache", [])):
        if len(state):
            layers[number] = {"ssm": tuple(state.shape)}
    if config.model_type == "longcat_flash":  # transformers counts each of a layer's two attentions as a layer.
        return {n // 2: layers[n] | {"second_latent": layers[n + 1]["latent"]} for n in range(0, len(layers), 2)}
    return {number: shapes for number, shapes in layers.items() if shapes}


@pytest.fixture(scope="module")
def configs():
    """A small config of each causal type's language model, by the causal type."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    classes = {name: language_class(name) for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in NEED_PARTS}
    return {name: config_class(**small_keys(config_class)) for name, config_class in classes.items()}


def test_each_type_that_is_not_refused_has_the_shapes_that_transformers_caches(configs):
    ours, theirs = {}, {}
    for config in configs.values():
        geometry = geometry_or_none(saved(config))
        if geometry is not None and config.model_type not in ours:
            ours[config.model_type] = our_layers(geometry)
            theirs[config.model_type] = their_layers(config)
    assert {name for name in ours if ours[name] != theirs[name]} == set()


def test_at_most_one_type_in_ten_is_refused(configs):
    refused = {name for name, config in configs.items() if geometry_or_none(saved(config)) is None}
    assert refused == REFUSED
    assert len(refused | NEED_PARTS) <= len(configs) / 10


def test_a_multimodal_config_has_the_cache_of_its_language_model(configs):
    from transformers import CONFIG_MAPPING

    nesting = [name for name in configs if "text_config" in CONFIG_MAPPING[name].sub_configs and name not in REFUSED]
    assert len(nesting) >= 5
    for name in nesting:
        inner = saved(configs[name])
        outer = saved(CONFIG_MAPPING[name]()) | {"text_config": inner}
        assert geometry_or_none(outer).groups == geometry_or_none(inner).groups, name


def test_a_key_that_is_left_out_is_refused_or_has_the_value_that_transformers_assumes(configs):
    wrong, num_compared = [], 0
    for config in configs.values():
        document = saved(config)
        for key in MAY_BE_LEFT_OUT & document.keys():
            trimmed = {name: value for name, value in document.items() if name != key}
            geometry = geometry_or_none(trimmed)
            if geometry is None:
                continue
            try:
                completed = saved(type(config).from_dict(copy.deepcopy(trimmed)))
            except Exception:  # transformers rejects the config, so it gives nothing to compare with.
                continue
            num_compared += 1
            if geometry != geometry_or_none(completed):
                wrong.append((config.model_type, key))
    assert wrong == []
    assert num_compared > 200
