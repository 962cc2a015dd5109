import pytest

from kvferry.errors import UsageError
from tests.models.configs import ALTERNATING, KINDS, MLA, PLAIN, geometry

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


@pytest.mark.parametrize("known", [PLAIN, PLAIN | ALTERNATING, MLA])
def test_an_unknown_family_with_only_the_usual_keys_has_their_cache_and_a_notice(known):
    found = geometry(known | {"model_type": "novel"})
    assert found.groups == geometry(known).groups
    assert "(novel) is not known" in found.notices[0]


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (NOVEL | {"sliding_window": 16}, "sliding_window, but no layer_types"),
        (NOVEL | {"architectures": ["NovelForMaskedLM"]}, "does not generate text"),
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
