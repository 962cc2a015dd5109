import json

import pytest

from kvferry.cli import main
from kvferry.errors import UsageError
from tests.models.configs import KINDS, MLA, NUM_TOKENS, PLAIN, V4, geometry

MOVED = [
    "narrow values and more heads in sliding layers", "heads that differ by layer", "shared caches",
    "two attentions in a layer", "an indexer beside keys and values", "a pooled indexer", "Mamba1 alone",
    "convolutions that differ by layer",
]  # fmt: skip
"""Kinds that are laid out or sharded unlike any preset."""
DEPLOYMENT = """
context_servers: {tensor_parallel_size: 1, pipeline_parallel_size: 2, kv_cache_config: {tokens_per_block: 16}}
generation_servers: {tensor_parallel_size: 2, kv_cache_config: {tokens_per_block: 8}}
"""


@pytest.mark.parametrize("kind", KINDS)
def test_a_request_has_the_bytes_that_the_model_caches(kind):
    document, nbytes = KINDS[kind]
    assert geometry(document).nbytes(NUM_TOKENS) == nbytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("document", "dtype"),
    [
        *(pytest.param(KINDS[kind][0], "auto", id=kind) for kind in MOVED),
        pytest.param(MLA, "nvfp4_ds_mla", id="packed"),
    ],
)
def test_check_moves_each_kind_of_cache(document, dtype, tmp_path, monkeypatch, capsys):
    (tmp_path / "config.json").write_text(json.dumps(document))
    (tmp_path / "disagg.yaml").write_text(DEPLOYMENT.replace("{tokens_per", f"{{dtype: {dtype}, tokens_per"))
    arguments = ["check", tmp_path / "disagg.yaml", "--model", tmp_path, "--tokens", NUM_TOKENS, "--json"]
    monkeypatch.setattr("sys.argv", ["kvferry", *map(str, arguments)])
    with pytest.raises(SystemExit):
        main()
    result = json.loads(capsys.readouterr().out)
    assert result["errors"] == []
    assert result["bytes_moved"] >= geometry(document, kv_dtype=dtype).nbytes(NUM_TOKENS)


def test_the_architecture_names_the_family_where_the_model_type_does_not():
    renamed = V4 | {"model_type": "a_fork", "architectures": ["DeepseekV4ForCausalLM"]}
    assert geometry(renamed).groups == geometry(V4).groups


@pytest.mark.parametrize("nest", ["text_config", "llm_config", "language_config"])
def test_a_nested_language_model_takes_no_size_from_around_it(nest):
    inner = {key: value for key, value in PLAIN.items() if key != "head_dim"}
    outer = {"model_type": "wrapper", "head_dim": 64, "select_layer": -1, "torch_dtype": "float32", nest: inner}
    assert geometry(outer).nbytes(1) == 4 * 2 * 2 * 16 * 4


def test_a_nested_architecture_names_the_family_where_only_the_wrapper_has_a_type():
    inner = KINDS["two attentions in a layer"][0]
    assert geometry({"model_type": "wrapper", "text_config": inner}).groups == geometry(inner).groups


def test_a_nested_config_has_its_familys_defaults():
    document = {"model_type": "wrapper", "thinker_config": {"text_config": {"model_type": "mistral"}}}
    assert geometry(document).nbytes(5000) == 32 * 2 * 8 * 128 * 2 * 4095


def test_a_prefix_that_attends_both_ways_leaves_the_cache_as_it_is():
    document = {
        "model_type": "paligemma",
        "text_config": PLAIN | {"model_type": "gemma", "use_bidirectional_attention": True},
    }
    assert geometry(document).groups == geometry(PLAIN).groups


def test_the_checkpoint_chooses_the_dtype_of_its_state():
    document = KINDS["Mamba1 with attention"][0] | {"mamba_ssm_cache_dtype": "float16"}
    assert geometry(document).groups[-1].caches[-1].dtype == "float16"


def test_a_cache_that_is_left_out_is_named():
    document = PLAIN | {"model_type": "mllama_text_model", "cross_attention_layers": [1]}
    assert "cross_attention_layers" in geometry(document).notices[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_value_of_any_key_is_never_a_crash(kind):
    document = KINDS[kind][0]
    num_refused = 0
    for key in document:
        for value in (None, 0, -1, 1.5, True, "x", [], [None], [[1]], [7] * 4, {}, {"x": 1}, 10**30):
            try:
                geometry(document | {key: value}, draft_layers=0, draft_tokens=2)
            except UsageError:
                num_refused += 1
    assert num_refused > len(document)
