"""Which NIXL plugin a deployment runs with, and that `check` and both engines of `serve` pass it on."""

import json
import shlex

import pytest

from kvferry.deployment.load import load_deployment
from kvferry.errors import UsageError
from tests import cli
from tests.backends.support import needs_nixl
from tests.deployment.support import DENSE, kvferry, write_model, write_yaml

VARIABLE = "TRTLLM_NIXL_KVCACHE_BACKEND"
DOTTED = "--kv-transfer-config.kv_connector NixlConnector --kv-transfer-config.kv_connector_extra_config"


def vllm(connector, **extra):
    transfer = {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": extra}
    return f"vllm serve tinyllama --kv-transfer-config '{json.dumps(transfer)}'"


def serving_file(folder, **block):
    return write_yaml(folder, {"cache_transceiver_config": block, "context_servers": {}, "generation_servers": {}})


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(backend="NIXL", flag=None, key=None, in_file="", in_shell="", backend_flag=None):
        monkeypatch.setenv(VARIABLE, in_shell)
        side = {"cache_transceiver_config": {"backend": backend, "nixl_plugin": key}}
        document = {"environment": {"worker_env_var": f"{VARIABLE}={in_file}" if in_file else "A=1"}}
        path = write_yaml(tmp_path, document | {"worker_config": {"ctx": side, "gen": side}})
        return load_deployment(path, backend_flag, nixl_plugin=flag)

    return load


def plugins(deployment):
    return {deployment.transceiver_config(side).nixl_plugin for side in deployment.sides.values()}


@pytest.mark.parametrize(
    ("given", "plugin", "notice"),
    [
        ({"in_shell": "libfabric"}, "LIBFABRIC", f"NIXL's plugin is LIBFABRIC, from {VARIABLE}"),
        ({"in_shell": "LIBFABRIC", "in_file": "UCCL"}, "UCCL", f"overrides {VARIABLE}, which names LIBFABRIC"),
        ({"in_file": "UCCL", "key": "UCX"}, "UCX", "nixl_plugin overrides"),
        ({"key": "UCCL", "flag": "LIBFABRIC"}, "LIBFABRIC", "--nixl-plugin overrides"),
        ({"backend": "DEFAULT", "key": "LIBFABRIC"}, "LIBFABRIC", "auto uses it only between hosts"),
        ({"backend": "UCX", "in_shell": "LIBFABRIC"}, "UCX", "but backend ucx does not use NIXL"),
        ({"key": "LIBFABRIC", "backend_flag": "shm"}, "UCX", "but backend shm does not use NIXL"),
    ],
)
def test_the_flag_beats_the_key_then_the_files_variable_then_the_shells(load, given, plugin, notice):
    deployment = load(**given)
    assert plugins(deployment) == {plugin}
    assert notice in "\n".join(deployment.plugin_notices)


@pytest.mark.parametrize("given", [{}, {"in_shell": "UCX"}, {"backend": "UCX", "in_file": "UCX"}])
def test_the_default_plugin_needs_no_notice(load, given):
    assert load(**given).plugin_notices == ()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"backend": "UCX", "key": "LIBFABRIC"}, "nixl_plugin: names NIXL's plugin LIBFABRIC, but the backend is ucx"),
        ({"backend_flag": "tcp", "flag": "UCX"}, "--nixl-plugin: names NIXL's plugin UCX, but the backend is tcp"),
        ({"in_file": "UCX,LIBFABRIC"}, f"{VARIABLE}: must be the name of one NIXL plugin"),
        ({"flag": ""}, "--nixl-plugin: must be the name of one NIXL plugin"),
    ],
)
def test_a_plugin_that_contradicts_the_backend_or_is_no_name_is_refused(load, given, words):
    with pytest.raises(UsageError, match=words):
        load(**given)


@pytest.mark.parametrize(
    "line",
    [
        vllm("KVFerryConnector", nixl_plugin="LIBFABRIC"),
        vllm("NixlConnector", backends=["LIBFABRIC"]),
        f"vllm serve tinyllama {DOTTED}.backends+ LIBFABRIC",
        f"{VARIABLE}=LIBFABRIC vllm serve tinyllama",
        "SGLANG_DISAGGREGATION_NIXL_BACKEND=LIBFABRIC sglang serve tinyllama --disaggregation-transfer-backend nixl",
    ],
)
def test_each_engines_own_way_to_name_the_plugin_is_read(line):
    deployment = load_deployment(None, context=line, generation=line)
    assert plugins(deployment) == {"LIBFABRIC"}
    assert [name for name in deployment.sides["context"].settings if "extra_config" in name] == []


def test_of_several_plugins_the_first_runs_with_a_warning():
    line = vllm("NixlConnector", backends=["LIBFABRIC", "UCX"])
    deployment = load_deployment(None, context=line, generation=line)
    assert plugins(deployment) == {"LIBFABRIC"}
    assert "warning: kvferry runs one NIXL plugin, so of LIBFABRIC, UCX it takes the first" in deployment.notices


def test_sides_that_name_two_plugins_are_refused_and_one_that_names_none_gets_a_warning():
    context = vllm("NixlConnector", backends=["LIBFABRIC"])
    with pytest.raises(UsageError, match="backends: the two sides must use one NIXL plugin"):
        load_deployment(None, context=context, generation=vllm("NixlConnector", backends=["UCX"]))
    deployment = load_deployment(None, context=context, generation=vllm("NixlConnector"))
    assert plugins(deployment) == {"LIBFABRIC"}
    assert "only the context side names LIBFABRIC" in deployment.plugin_notices[-1]


@pytest.mark.slow
@needs_nixl
def test_check_starts_its_ranks_with_the_plugin(tmp_path):
    finished = kvferry("check", serving_file(tmp_path, backend="NIXL"), "--model", "tinyllama", "--nixl-plugin", "owl")
    assert finished.returncode == 1
    assert "NIXL has no plugin 'OWL'" in finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("written", "in_shell"), [(["OWL"], ""), ([], "OWL"), ([], "UCX,OWL")])
def test_check_passes_and_says_so_where_this_machine_lacks_the_deployments_plugin(monkeypatch, written, in_shell):
    monkeypatch.setenv(VARIABLE, in_shell)
    line = vllm("NixlConnector", backends=written)
    finished = kvferry("check", "--context", line, "--generation", line)
    assert finished.returncode == 0, finished.stderr
    assert finished.stderr.count("OWL cannot run on this machine, so UCX stands in") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("block", "plugin"), [({}, "UCX"), ({"nixl_plugin": "OWL"}, "OWL")])
def test_serve_gives_up_a_missing_plugin_only_if_it_comes_from_the_shell(tmp_path, monkeypatch, block, plugin):
    monkeypatch.setenv(VARIABLE, "OWL")
    vllm_command = tmp_path / "vllm"
    vllm_command.write_text('#!/bin/sh\necho "$@"\n')
    vllm_command.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    path, model = serving_file(tmp_path, **block), write_model(tmp_path, DENSE)
    arguments = "serve", "-c", path, "--model", model, "--engine", "vllm", "--role", "context", "--port", 8001
    finished = cli.kvferry(*arguments)  # in a process of its own, which it replaces with vLLM
    assert "KVFerryConnector" in finished.stdout, finished.stderr
    assert ('"nixl_plugin": "OWL"' in finished.stdout) == (plugin == "OWL")


def test_serve_gives_the_plugin_to_vllms_connector(tmp_path):
    path, model = serving_file(tmp_path, nixl_plugin="LIBFABRIC"), write_model(tmp_path, DENSE)
    finished = kvferry("serve", "-c", path, "--model", model, "--engine", "vllm", "--dry-run")
    assert finished.stdout.count('"nixl_plugin": "LIBFABRIC"') == 2
    assert "not applied" not in finished.stderr


def test_serve_gives_the_flag_to_its_transformers_workers(tmp_path):
    finished = kvferry("serve", "--model", write_model(tmp_path, DENSE), "--nixl-plugin", "LIBFABRIC", "--dry-run")
    commands = [shlex.split(line) for line in finished.stdout.splitlines() if not line.startswith("#")]
    assert [words[words.index("--nixl-plugin") + 1] for words in commands] == ["LIBFABRIC"] * 2


def test_serve_refuses_the_flag_where_no_worker_would_get_it(tmp_path):
    alone = write_yaml(tmp_path, {"generation_servers": {}})
    assert "no cache moves" in kvferry("serve", "-c", alone, "--nixl-plugin", "UCX").stderr
    assert "--attach starts no worker" in kvferry("serve", "--attach", "--nixl-plugin", "UCX").stderr
