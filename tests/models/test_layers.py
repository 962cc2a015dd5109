import pytest

from kvferry.errors import UsageError
from kvferry.models.resolve import load_geometry
from tests.models.configs import KINDS, MLA, PLAIN, geometry

STEP = PLAIN | {"model_type": "step3p5", "sliding_window": 16, "num_nextn_predict_layers": 2}


@pytest.mark.parametrize(
    ("keys", "options", "num_drafts"),
    [
        ({"num_nextn_predict_layers": 1}, {}, 0),
        ({"num_nextn_predict_layers": 1}, {"draft_tokens": 3}, 1),
        ({"num_nextn_predict_layers": 3}, {"draft_tokens": 2}, 2),
        ({"num_mtp_modules": 2}, {"draft_tokens": 3}, 2),
        ({"mtp_num_hidden_layers": 2}, {"draft_tokens": 3}, 2),
        ({"num_nextn_predict_layers": 1}, {"draft_layers": 3}, 3),
    ],
)
def test_there_is_a_draft_layer_for_each_module_that_runs(keys, options, num_drafts):
    assert geometry(MLA | keys, **options).draft_layers == range(4, 4 + num_drafts)


@pytest.mark.parametrize("document", [PLAIN, MLA | {"num_nextn_predict_layers": 0}])
def test_mtp_on_a_checkpoint_without_a_module_is_warned_of(document):
    found = geometry(document, draft_tokens=3)
    assert not found.draft_layers
    assert "names no MTP module" in found.notices[0]


@pytest.mark.parametrize(
    ("document", "caches"),
    [
        (
            STEP | {"layer_types": ["full_attention"] * 4 + ["sliding_attention"] * 2},
            ["window16 key", "window16 value"],
        ),
        (KINDS["narrow values and more heads in sliding layers"][0], ["window16 key", "window16 value"]),
        (KINDS["two attentions in a layer"][0], ["full latent"]),
        (
            KINDS["an indexer beside keys and values"][0] | {"num_mtp_modules": 1},
            ["full key", "full value", "full indexer_k"],
        ),
    ],
)
def test_a_draft_layer_is_of_the_kind_that_its_family_gives_it(document, caches):
    found = geometry(document, draft_tokens=1)
    held = [
        f"{group.name} {cache.role}" for group in found.groups for cache in group.caches if found.layers in cache.layers
    ]
    assert held == caches


def test_modules_that_a_wrapper_counts_are_its_language_models():
    document = {"num_nextn_predict_layers": 3, "text_config": MLA}
    assert geometry(document, draft_tokens=3).draft_layers == range(4, 7)


def test_a_wrappers_mtp_config_says_which_draft_layers_slide():
    inkling = KINDS["convolutions that differ by layer"][0]
    document = {"mtp_config": {"num_nextn_predict_layers": 2, "local_layer_ids": [1]}, "text_config": inkling}
    sliding, full, _ = geometry(document, draft_tokens=3).groups
    assert (sliding.caches[0].layers, full.caches[0].layers) == ((0, 1, 2, 5), (3, 4))


@pytest.mark.parametrize("key", ["mtp_num_key_value_heads", "mtp_sliding_window", "mtp_transformer_layers"])
def test_a_key_that_could_shape_a_draft_layer_is_refused_only_under_mtp(key):
    assert geometry(MLA | {key: 2}).groups == geometry(MLA).groups
    with pytest.raises(UsageError, match=key):
        geometry(MLA | {key: 2}, draft_tokens=1)


def test_a_family_whose_config_names_no_module_has_its_usual_one():
    assert load_geometry("qwen3-next").num_mtp_modules == 1


def test_a_draft_layer_of_unknown_kind_is_refused():
    with pytest.raises(UsageError, match="layer type for each MTP module"):
        geometry(STEP | {"layer_types": ["full_attention"] * 4}, draft_tokens=1)
