import pytest

from kvferry.errors import UsageError
from tests.models.configs import ALTERNATING, KINDS, MLA, PLAIN, V4, geometry

NOVEL = PLAIN | {"model_type": "novel"}
HARMLESS = {
    "rope_theta": 10000, "attention_bias": True, "num_local_experts": 8, "moe_layer_freq": [0, 1, 1, 1],
    "layer_norm_eps": 1e-5, "use_cache": True, "eos_token_id": [1, 2, 3, 4], "max_position_embeddings": 4096,
    "hidden_act": "silu", "vision_config": {"window_size": 8}, "num_kv_shared_layers": 0, "attention_chunk_size": None,
    "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}},
}  # fmt: skip


@pytest.mark.parametrize("base", [PLAIN, NOVEL], ids=["known", "unknown"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_kv_shared_layers", 2),
        ("multi_query_group_num", 1),
        ("num_key_value_heads_per_layer", [1, 2, 1, 2]),
        ("v_head_dim", 16),
        ("index_head_dim", 128),
        ("cross_attention_layers", [1]),
        ("cla_share_factor", 2),
        ("total_ut_steps", 4),
        ("num_memory_tokens", 128),
        ("attention_chunk_size", 64),
        ("hybrid_override_pattern", "*-*-"),
        ("kv_sharing_start_layer", 0),
        ("num_virtual_tokens", 8),
        ("mixers", ["a", "b", "a", "b"]),
        ("extras", {"kv_bits": 4}),
    ],
)
def test_a_key_that_could_shape_the_cache_is_refused_by_name(base, key, value):
    with pytest.raises(UsageError, match=key):
        geometry(base | {key: value})


@pytest.mark.parametrize("base", [PLAIN, NOVEL], ids=["known", "unknown"])
def test_keys_of_other_parts_of_the_model_change_nothing(base):
    assert geometry(base | HARMLESS).groups == geometry(PLAIN).groups


def test_only_an_unknown_family_is_refused_for_a_key_that_says_nothing():
    assert geometry(PLAIN | {"flavour": 3}).groups == geometry(PLAIN).groups
    with pytest.raises(UsageError, match=r"novel, which it does not know\): flavour"):
        geometry(NOVEL | {"flavour": 3})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("kv_head_multiplier", 2),
        ("window_scale", 2),
        ("head_dim_scale", 0.5),
        ("width_ratio", 0.5),
        ("ffn_only_layers", [1]),
        ("rope_head_dim", 16),
        ("num_soft_tokens", 8),
        ("token_shift", True),
        ("mla_scale_q_lora", True),
        ("_share", 2),
    ],
)
def test_an_innocent_word_or_value_does_not_excuse_a_key_of_an_unknown_family(key, value):
    with pytest.raises(UsageError, match=key):
        geometry(NOVEL | {key: value})


@pytest.mark.parametrize(
    "keys",
    [
        {"model_type": "llava", "mm_hidden_size": 64, "mm_vision_select_layer": -2, "use_mm_proj": True},
        {"model_type": "qwen2", "mm_spatial_pool_stride": 2},
        {"model_type": "hunyuan_v1_moe", "anyres_pooling_size": 2, "use_cla": False, "cla_share_factor": 2},
        {"model_type": "minicpmo", "query_num": 64, "tts_config": {"use_cache": True}},
        {"model_type": "ernie4_5_moe_vl", "spatial_conv_size": 2, "freq_allocation": 20},
        {"model_type": "phi3small", "blocksparse_num_local_blocks": 16, "dense_attention_every_n_layers": 2},
        {"model_type": "telechat", "training_seqlen": 8192},
    ],
    ids=lambda keys: keys["model_type"],
)
def test_plain_attention_is_accepted_beside_a_towers_or_a_familys_own_keys(keys):
    assert geometry(PLAIN | keys).groups == geometry(PLAIN).groups


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (
            KINDS["an indexer beside keys and values"][0] | {"layer_types": ["full_attention"] * 4},
            "sparse_attention_freq and layer_types",
        ),
        (
            KINDS["narrow values and more heads in sliding layers"][0] | ALTERNATING,
            "hybrid_layer_pattern and layer_types",
        ),
        (
            KINDS["Mamba1 with attention"][0] | {"layer_types": ["mamba"] * 4, "hybrid_override_pattern": "M*M*"},
            "layer_types and hybrid_override_pattern",
        ),
        (V4 | {"layer_types": ["sliding_attention"] * 4}, "layer_types and compress_ratios"),
        (
            KINDS["one wide KV head"][0] | {"num_key_value_heads": 2},
            "num_key_value_heads = 2 and num_attention_groups = 1",
        ),
    ],
)
def test_two_spellings_that_disagree_are_both_named(document, words):
    with pytest.raises(UsageError, match=f"{words}, which disagree"):
        geometry(document)


@pytest.mark.parametrize("known", [PLAIN, PLAIN | ALTERNATING, MLA])
def test_an_unknown_family_with_only_the_usual_keys_has_their_cache_and_a_notice(known):
    found = geometry(known | {"model_type": "novel"})
    assert found.groups == geometry(known).groups
    assert "(novel) is not known" in found.notices[0]


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (NOVEL | {"sliding_window": 16}, "sliding_window, but no layer_types"),
        (NOVEL | {"architectures": ["NovelForMaskedLM"]}, "not known to generate text"),
        (NOVEL | {"architectures": ["NovelModel"]}, "not known to generate text"),
        (PLAIN | {"is_causal": False}, "is_causal"),
        (PLAIN | {"cache_implementation": "quantized"}, "cache_implementation"),
        ({"model_type": "wrapper", "rswa_window": 16, "language_config": PLAIN}, "rswa_window"),
        (PLAIN | {"kv_lora_rank": 512, "swa_head_dim": 8}, "kv_lora_rank, swa_head_dim"),
        (PLAIN | {"n_layer": 5}, "num_hidden_layers = 4 and n_layer = 5, which disagree"),
        (PLAIN | {"torch_dtype": "int8"}, "torch_dtype = 'int8'"),
        (PLAIN | {"model_type": "bert"}, "is_decoder"),
        (PLAIN | {"model_type": "cpmant"}, "learned prompt"),
        (PLAIN | {"model_type": "minimax_m2", "attn_type_list": [1, 0, 1, 1]}, "type 0 in attn_type_list"),
        (PLAIN | {"model_type": "mpt", "attn_config": {"attn_type": "multiquery_attention"}}, "attn_config"),
        (PLAIN | ALTERNATING | {"use_sliding_window": False}, "use_sliding_window is false"),
        ({"model_type": "wrapper", "is_encoder_decoder": True, "text_config": PLAIN}, "is_encoder_decoder"),
        (
            KINDS["heads that differ by layer"][0] | {"block_configs": [{"attention": {"window_length": 8}}] * 4},
            "window_length in block_configs",
        ),
        (
            KINDS["wider full layers"][0] | {"per_layer_config": {"1": {"sliding_window": 4}}},
            "sliding_window in per_layer_config",
        ),
    ],
)
def test_a_config_that_would_need_a_guess_is_refused(document, words):
    with pytest.raises(UsageError, match=words):
        geometry(document)
