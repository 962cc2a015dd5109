import json
import os
import subprocess
import sys

import pytest

from kvferry.errors import UsageError
from kvferry.models.resolve import PRESETS, CacheOptions, load_geometry

LLAMA = PRESETS["llama-3.1-8b"]


def saved(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def layers_of(geometry, role):
    return [layer for group in geometry.groups for c in group.caches if c.role == role for layer in c.layers]


@pytest.mark.parametrize(
    ("preset", "options", "nbytes"),
    [
        ("llama-3.1-8b", {}, 131_072),
        ("LLAMA-3.1-8B", {"kv_dtype": "fp8"}, 65_536),
        ("llama-3.1-8b", {"kv_dtype": "nvfp4"}, 32 * 2 * 8 * (64 + 8)),
        ("llama-3.1-8b", {"dtype": "float32"}, 262_144),
        ("deepseek-v3", {}, 70_272),
        ("deepseek-v3", {"draft_layers": 2}, 63 * 1152),
        ("deepseek-v3", {"draft_tokens": 3}, 62 * 1152),
        ("deepseek-v3.2", {}, 61 * (1152 + 132)),
    ],
)
def test_bytes_a_token(preset, options, nbytes):
    assert load_geometry(preset, CacheOptions(**options)).nbytes(1) == nbytes


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_names_its_architecture_and_holds_a_role_once_a_layer(preset):
    geometry = load_geometry(preset)
    held = [(layer, cache.role) for group in geometry.groups for cache in group.caches for layer in cache.layers]
    assert geometry.architecture
    assert len(held) == len(set(held)) > 0


def test_patterns_intervals_and_lists_place_the_layers():
    assert layers_of(load_geometry("nemotron-h"), "key") == [7, 18, 29, 40]
    assert layers_of(load_geometry("kimi-linear"), "latent") == [3, 7, 11, 15, 19, 23, 26]
    assert layers_of(load_geometry("qwen3-next"), "key") == list(range(3, 48, 4))
    assert layers_of(load_geometry("glm-dsa"), "indexer_k")[:4] == [0, 1, 5, 9]
    assert [(g.window, g.caches[0].layers[:2]) for g in load_geometry("gpt-oss").groups] == [
        (127, (0, 2)),
        (None, (1, 3)),
    ]


def test_an_engines_windows_repeat_over_the_layers_and_never_widen_the_models():
    groups = load_geometry("gpt-oss", CacheOptions(windows=(4096, 64))).groups
    assert [group.window for group in groups] == [127, 63]


def test_a_nested_text_config_and_a_quantised_checkpoint(tmp_path):
    config = {"architectures": ["Outer"], "text_config": LLAMA, "quantization_config": {"kv_cache_quant_algo": "FP8"}}
    geometry = load_geometry(saved(tmp_path, config))
    assert (geometry.architecture, geometry.nbytes(1)) == ("Outer", 65_536)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ([], "JSON object"),
        ({}, "lacks num_hidden_layers"),
        (LLAMA | {"num_hidden_layers": 10**6}, "at most 1024"),
        (LLAMA | {"head_dim": "wide"}, "head_dim = 'wide'"),
        (LLAMA | {"num_key_value_heads": 0}, "positive whole number"),
        (LLAMA | {"layer_types": ["novel"] * 32}, "layer type 'novel'"),
        (LLAMA | {"layer_types": ["full_attention"]}, "1 layer types for 32"),
        (LLAMA | {"layer_types": [{}]}, "flat list"),
        (LLAMA | {"layer_types": ["linear_attention"] * 32}, "recurrent layers in layer_types"),
        (LLAMA | {"is_encoder_decoder": True}, "cannot work out.*is_encoder_decoder"),
    ],
)
def test_a_config_that_is_not_understood_is_refused(config, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        load_geometry(saved(tmp_path, config))


def test_a_missing_or_broken_model_says_what_to_do(tmp_path):
    with pytest.raises(UsageError, match=r"has no config\.json"):
        load_geometry(str(tmp_path))
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(UsageError, match="cannot read"):
        load_geometry(str(tmp_path))
    with pytest.raises(UsageError, match="Did you mean the preset gpt-oss"):
        load_geometry("gptoss")


def test_a_hub_id_needs_only_its_config_and_no_torch(tmp_path):
    repository = tmp_path / "models--some--model"
    for folder in ("refs", f"snapshots/{'0' * 40}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("0" * 40)
    saved(repository / "snapshots" / ("0" * 40), LLAMA)
    script = """if True:
        import sys
        from kvferry.models.resolve import load_geometry
        print(load_geometry("some/model").layers, "torch" in sys.modules)
        load_geometry("DeepSeek-V3-Lite/fp8")"""
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert result.stdout == "32 False\n"
    assert "Did you mean the preset deepseek-v3-lite?" in result.stderr
