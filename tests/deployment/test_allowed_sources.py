"""`allowed_sources` in a serving file, and in vLLM's `kv_connector_extra_config`."""

import json

import pytest

from kvferry.config import TransceiverConfig
from kvferry.deployment.load import load_deployment
from kvferry.errors import UsageError
from kvferry.tools.check.scenario import build_scenario
from kvferry.vllm_settings import read_extra_config
from tests.deployment.support import DENSE, write_model, write_yaml

ALLOWED = ["10.0.0.0/8", "[fd00::/8]:8998", "prefill-0"]


@pytest.fixture(params=["file", "vllm"])
def load(request, tmp_path):
    def from_file(allowed):
        servers = {"cache_transceiver_config": {"backend": "auto", "allowed_sources": allowed}}
        return load_deployment(write_yaml(tmp_path, {"context_servers": {}, "generation_servers": servers}))

    def from_flags(allowed):
        connector = {"kv_connector": "KVFerryConnector", "kv_role": "kv_consumer"}
        connector["kv_connector_extra_config"] = {"allowed_sources": allowed}
        return load_deployment(None, None, "vllm serve", f"vllm serve --kv-transfer-config '{json.dumps(connector)}'")

    return from_file if request.param == "file" else from_flags


@pytest.mark.parametrize("allowed", [ALLOWED, []])
def test_the_list_reaches_its_own_side(load, allowed):
    deployment = load(allowed)
    configs = [deployment.transceiver_config(side) for side in deployment.sides.values()]
    assert [config.allowed_sources for config in configs] == [None, tuple(allowed)]


@pytest.mark.parametrize(("allowed", "cause"), [("10.0.0.0/8", "must be a list"), (["10.0.0.1/8"], "host bits set")])
def test_a_wrong_list_is_explained(load, allowed, cause):
    with pytest.raises(UsageError, match=f"allowed_sources.*{cause}"):
        load(allowed)


def test_the_check_says_that_it_does_not_apply_the_list(load, tmp_path):
    scenario = build_scenario(load(ALLOWED), write_model(tmp_path, DENSE), 200, "cpu")
    assert scenario.receiving.config.allowed_sources is None
    [notice] = [notice for notice in scenario.notices if "allowed_sources" in notice]
    assert "not applied" in notice


def test_the_connector_takes_the_list():
    config = TransceiverConfig(**read_extra_config({"allowed_sources": ALLOWED}).transceiver)
    assert config.allowed_sources == tuple(ALLOWED)
