import json
import re

import pytest

from kvferry.deployment.load import load_deployment
from kvferry.errors import UsageError
from tests.deployment.support import write_yaml


def load(line):
    return load_deployment(None, context=line, generation=line)


def shape(line):
    deployment = load(line)
    servers = deployment.generation
    caches_prefixes = servers.kv_cache_config.enable_block_reuse
    return deployment.service.model, servers.ranks, servers.max_seq_len, caches_prefixes, servers.mtp_draft_len


MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'"""
REST = f"--max-model-len 2048 --no-enable-prefix-caching {MTP}"
DOTTED = "--speculative-config.method mtp --speculative-config.num_speculative_tokens=2"
EAGLE = "--context-length 2048 --speculative-algorithm EAGLE --speculative-num-steps 2"


@pytest.mark.parametrize(
    "line",
    [
        f"vllm serve m --tensor-parallel-size 4 {REST}",
        f"vllm serve m --tensor_parallel_size=4 {REST}",
        f"vllm serve m --tensor-parallel 4 {REST}",
        f"vllm serve m -tp 2 --tensor-parallel-size 8 -tp 4 {REST}",
        f"A=1 B='2 3' /opt/bin/vllm serve m \\\n  -tp 4 \\\r\n  {REST} > log 2>&1 &",
        f"# prefill\nexport A=1; nohup uv run vllm serve m {REST} -tp 4& # all of it",
        f"$ env A=1 python -u -m vllm.entrypoints.openai.api_server --model m \\ {REST} --api-key a#b -tp 4; wait",
        f"vllm serve {REST} -tp 4 m",
        f"vllm serve -tp 4 --enforce-eager m {REST}",
        f"python3 -m vllm.entrypoints.openai.api_server --model m -tp 4 {REST}",
        f"vllm serve m -tp 4 --max-model-len 2K --enable-prefix-caching --no-enable-prefix-caching {DOTTED}",
        f"sglang serve --model-path m --tp 4 {EAGLE}",
        f"python -m sglang.launch_server --model m --tp-size 8 --attn-dp-size 2 {EAGLE}",
        f"sglang serve --model-path m --tp 8 --dp 2 --enable-dp-attention {EAGLE}",
    ],
)
def test_other_ways_to_type_a_command_read_the_same(line):
    assert shape(line) == ("m", 4, 2048, False, 2)


def test_a_commands_config_file_is_read_and_its_flags_win(tmp_path):
    path = write_yaml(tmp_path, {"model": "m", "tensor-parallel-size": 2, "max-model-len": 99})
    assert shape(f"vllm serve --config {path} -tp 4")[:3] == ("m", 4, 99)


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("--tensor-parallel-size 4", "begins `vllm serve` or `sglang serve`"),
        ("missing.yaml", "cannot read missing.yaml"),
        ("vllm serve m 'unclosed", "No closing quotation"),
        ("vllm serve m extra", "'extra' where a flag should be"),
        ("vllm serve m --port 1 $MORE", "'$MORE' where a flag should be"),
        ("vllm serve m -tp --port 1", "has -tp without a value"),
        ("vllm serve m -tp 2 &\nvllm serve m -tp 4", "has 2 commands"),
        ("vllm serve m --port 1 \N{EN DASH}tp 4", "typographic dash"),
        ("vllm serve m --tensor-paralel-size 4", "unknown flag; did you mean --tensor-parallel-size?"),
        ("vllm serve m --tp 4", "did you mean --tensor-parallel-size?"),
        ("vllm serve m -tp $TP", "--context --tensor-parallel-size: must be a whole number, but is '$TP'"),
        ('vllm serve m --speculative-config {"method":"mtp"}', "put it in single quotes"),
        ("vllm serve m -tp 4 -dcp 3", "must divide the 4 tensor-parallel ranks"),
        ("VLLM_PP_LAYER_PARTITION=3 vllm serve m -pp 2", "for each of the 2 stages"),
        ("VLLM_KV_CACHE_LAYOUT=XYZ vllm serve m", "must be one of NHD"),
        ("sglang serve --model m --block-size 16", "did you mean --page-size?"),
        ("sglang serve --model m --tp 4 --attn-dp-size 3", "must be a multiple of 3"),
        ("sglang serve --model m --disaggregation-mode prefill", "--generation --disaggregation-mode: must be decode"),
    ],
)
def test_a_mistake_in_a_command_is_named(line, error):
    with pytest.raises(UsageError, match=re.escape(error)):
        load(line)


def test_the_connectors_own_settings_configure_the_transfer():
    connector = '{"kv_connector": "KVFerryConnector", "kv_connector_extra_config": {"backend": "tcp", "timeout_s": 5}}'
    deployment = load(f"vllm serve m --kv-transfer-config '{connector}'")
    config = deployment.transceiver_config(deployment.sides["context"])
    assert (config.backend, config.timeout_s) == ("tcp", 5)


@pytest.mark.parametrize(
    ("module", "is_ours"), [("kvferry.engines.vllm", True), ("other.module", False), (None, False)]
)
def test_the_connector_is_known_under_nixl_connectors_name_by_its_module(module, is_ours):
    extra = {"kv_lease_duration": 5, "backends": ["LIBFABRIC"], "num_threads": 8}
    connector = {
        "kv_connector": "NixlConnector",
        "kv_connector_module_path": module,
        "kv_connector_extra_config": extra,
    }
    deployment = load(f"vllm serve m --kv-transfer-config '{json.dumps(connector)}'")
    side = deployment.sides["context"]
    config = deployment.transceiver_config(side)
    assert (side.uses_kvferry, config.timeout_s == 5, config.nixl_plugin) == (is_ours, is_ours, "LIBFABRIC")


@pytest.mark.parametrize(("name", "is_ours"), [("KVFerryConnector", True), ("MooncakeConnector", False)])
def test_the_connector_is_found_inside_a_multi_connector(name, is_ours):
    child = {"kv_connector": name, "kv_connector_extra_config": {"timeout_s": 5}}
    children = {"connectors": [{"kv_connector": "OffloadingConnector"}, child]}
    connector = {"kv_connector": "MultiConnector", "kv_connector_extra_config": children}
    deployment = load(f"vllm serve m --kv-transfer-config '{json.dumps(connector)}'")
    side = deployment.sides["context"]
    assert (side.uses_kvferry, deployment.transceiver_config(side).timeout_s == 5) == (is_ours, is_ours)


def test_dotted_flags_nest_to_any_depth():
    flag = "--kv-transfer-config"
    line = f"vllm serve m {flag}.kv_connector KVFerryConnector {flag}.kv_connector_extra_config.backend tcp"
    assert load(line).backend == "tcp"


def test_a_shell_variable_that_may_hide_flags_gets_a_warning():
    assert "not expanded: ${MORE}" in " ".join(load("vllm serve m --enable-lora ${MORE}").notices)
