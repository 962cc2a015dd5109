"""`check` on TensorRT-LLM's own serving files, where they lie beside the checkout."""

from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from kvferry.deployment.load import load_deployment
from kvferry.tools.check.plan_only import plan
from kvferry.tools.check.run import transfer_and_verify
from kvferry.tools.check.scenario import build_scenario

FOLDER = Path(__file__).parents[4] / "shared/data/trtllm-configs"
FILES = sorted(FOLDER.glob("disagg_config_*.yaml"))
PRESETS = {
    "TinyLlama": "tinyllama",
    "DeepSeek-V3-Lite": "deepseek-v3-lite",
    "gpt_oss": "gpt-oss",
    "Qwen3": "qwen3-0.6b",
    "Qwen3.5-4B-FP8": "qwen3.5-4b",
}
pytestmark = pytest.mark.skipif(not FILES, reason="TensorRT-LLM's serving files are not beside the checkout")


def preset_of(path):
    return PRESETS[yaml.safe_load(path.read_text())["model"].split("/")[0]]


def scenario(path, backend=None):
    return build_scenario(load_deployment(path, backend), preset_of(path), 300, "cpu")


def distinct(paths):
    """One file for each transfer. Many differ only in keys that do not affect it."""
    by_transfer = {}
    for path in paths:
        by_transfer.setdefault(repr(replace(scenario(path, "shm"), notices=())), path)
    return list(by_transfer.values())


def require_pass(path, backend, override=None):
    summary = transfer_and_verify(scenario(path, override)).summary()
    assert (summary["errors"], summary["backend"]) == ([], backend)
    assert summary["bytes_moved"]


def test_every_file_plans():
    assert {path.name: errors for path in FILES if (errors := plan(scenario(path)).errors)} == {}


@pytest.mark.slow
@pytest.mark.parametrize("path", distinct(FILES), ids=lambda path: path.stem)
def test_every_file_moves_over_shm(path):
    require_pass(path, "shm", override="shm")


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", distinct(p for p in FILES if preset_of(p) == "deepseek-v3-lite"), ids=lambda path: path.stem
)
def test_every_deepseek_file_moves_over_nixl(path, tmp_path):
    document = yaml.safe_load(path.read_text())
    for section in ("context_servers", "generation_servers"):
        block = document[section].setdefault("cache_transceiver_config", {})
        block.update(backend="NIXL", transceiver_runtime="PYTHON")
    (tmp_path / path.name).write_text(yaml.safe_dump(document))
    require_pass(tmp_path / path.name, "nixl")


@pytest.mark.slow
def test_the_ucx_file_moves_over_ucx_unchanged():
    require_pass(FOLDER / "disagg_config_ctxtp1_gentp1_deepseek_v3_lite_ucx.yaml", "ucx")
