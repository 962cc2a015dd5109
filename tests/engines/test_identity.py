from dataclasses import replace

import pytest

from kvferry.engines.config_identity import with_overrides
from kvferry.engines.identity import Identity, describe_config

BASE = {"model_type": "llama", "rope_theta": 10000.0, "rope_scaling": None, "max_position_embeddings": 4096}
DYNAMIC = {"rope_scaling": {"type": "dynamic", "factor": 2}}
FOURIER = {"rope_scaling": {"fope_init_factor": 0.5}}
LONGER = {"max_position_embeddings": 8192}
OURS = Identity(describe_config(BASE), "abc")


def reason(prefill, decode):
    mismatch = decode.mismatch(prefill.aux(0), 0)
    return mismatch and mismatch.reason


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (BASE, BASE | {"transformers_version": "5.0", "_name_or_path": "/a", "eos_token_id": 2, "use_cache": False}),
        (BASE, BASE | {"num_nextn_predict_layers": 3, "attention_dropout": 0.1} | LONGER),
        (BASE, {"model_type": "llama", "rope_parameters": {"rope_type": "default", "rope_theta": 10000}}),
        (BASE | DYNAMIC, BASE | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ({"text_config": BASE}, {"text_config": BASE | {"dtype": "bfloat16"}}),
    ],
)
def test_configs_that_make_the_same_cache_are_equal(first, second):
    assert describe_config(first) == describe_config(second)


@pytest.mark.parametrize(
    ("first", "second", "key"),
    [
        (BASE, BASE | {"rope_theta": 500}, "rope_theta"),
        (BASE, BASE | {"rope_parameters": {"rope_theta": 500}}, "rope_parameters"),
        (BASE, BASE | DYNAMIC, "rope_parameters"),
        (BASE | DYNAMIC, BASE | DYNAMIC | LONGER, "max_position_embeddings"),
        (BASE | FOURIER, BASE | FOURIER | LONGER, "max_position_embeddings"),
        (BASE | {"ngram_size": 3}, BASE | {"ngram_size": 3, "eos_token_id": 2}, "eos_token_id"),
        (BASE, BASE | {"sliding_window": None}, "sliding_window"),
        (BASE, BASE | {"a_key_of_a_new_model": 1}, "a_key_of_a_new_model"),
        (BASE, BASE | {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"layer_types": ["full"] * 99 + ["full"]}, {"layer_types": ["full"] * 99 + ["window"]}, "layer_types"),
        ({"text_config": BASE}, {"text_config": BASE | {"rope_theta": 5}}, "text_config.rope_theta"),
    ],
)
def test_a_refusal_names_the_key_and_the_way_out(first, second, key):
    text = reason(Identity(describe_config(first), "abc"), Identity(describe_config(second), "abc"))
    assert f"{key} is " in text
    assert "model_identity" in text


def test_an_override_is_merged_into_a_nested_config_and_replaces_anything_else():
    config = {"text_config": {"a": 1, "b": 2}, "rope_scaling": {"a": 1}}
    overrides = {"text_config": {"b": 3}, "rope_scaling": {"b": 3}}
    assert with_overrides(config, overrides) == {"text_config": {"a": 1, "b": 3}, "rope_scaling": {"b": 3}}


@pytest.mark.parametrize("change", [{"weights": "x"}, {"config": {}}, {"adapter": "x"}, {"fault": "x"}, {"stale": "x"}])
def test_a_stated_identity_stands_in_for_the_rest(change):
    assert reason(replace(OURS, **change), OURS)
    assert not reason(replace(OURS, **change, label="ours"), replace(OURS, label="ours"))


def test_a_stated_identity_must_be_on_both_sides():
    assert reason(replace(OURS, label="ours"), OURS) == "model_identity is ours on prefill and not set on decode"


def test_every_sending_rank_counts():
    assert not OURS.mismatch(OURS.aux(0) | OURS.aux(1) | {"first_token": 3}, 0)
    assert OURS.mismatch(OURS.aux(0) | replace(OURS, weights="x").aux(1), 0)


def test_a_ranks_own_share_is_compared_with_that_of_the_same_rank():
    ranks = [replace(OURS, weights=weights, by_rank=True) for weights in "ab"]
    aux = ranks[0].aux(0) | ranks[1].aux(1)
    assert [ranks[1].mismatch(aux, rank) is None for rank in range(3)] == [False, True, False]


@pytest.mark.parametrize("aux", [{}, {"identity.0": b"\xc1"}, {"identity.0": [1]}, {"identity.0": b"\x80"}])
def test_a_missing_or_unreadable_identity_is_refused(aux):
    assert OURS.mismatch(aux, 0)


def test_two_engines_names_for_an_mla_layer_lead_to_the_same_scales():
    def identity(module, scale):
        return Identity({}, "weights", scales={f"model.layers.0.self_attn.{module}": [(scale, scale)]})

    aux = identity("attn_mqa", 0.5).aux(0)
    assert identity("mla_attn.mla_attn", 0.5).mismatch(aux, 0) is None
    assert "FP8 scales" in identity("mla_attn.mla_attn", 1.0).mismatch(aux, 0).reason
