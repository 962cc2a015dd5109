"""`serve --engine sglang --dry-run` prints commands that SGLang accepts, or refuses and says why."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from kvferry.deployment.load import load_deployment
from kvferry.serve import mixed_engines
from kvferry.serve.options import Options
from kvferry.serve.plan import plan_worker
from tests.deployment.support import DENSE, HYBRID, MLA, SPARSE, kvferry, write_model, write_yaml
from tests.engines.sglang.servers import NO_SGLANG, SGLANG, environment, loopback_only
from tests.serve.test_vllm_commands import MTP, WINDOWED, commands

CHUNKED = {"enable_chunked_prefill": True}
TRANSLATED = {
    "limits": (
        DENSE,
        {"dtype": "float16", "max_seq_len": 512, "max_batch_size": 8, "max_num_tokens": 600, "stream_interval": 5},
        "--dtype float16, --context-length 512, --max-running-requests 8, --max-prefill-tokens 600, "
        "--chunked-prefill-size -1, --stream-interval 5",
    ),
    "cache": (
        DENSE,
        {"kv_cache_config": {"tokens_per_block": 16, "dtype": "fp8", "max_tokens": 4096}},
        "--page-size 16, --kv-cache-dtype fp8_e4m3, --max-total-tokens 4096",
    ),
    "stages": (
        DENSE,
        {"tp_size": 2, "pp_size": 2, "pp_partition": [4, 3], "disable_overlap_scheduler": True},
        "--tp-size 2, --pp-size 2, SGLANG_PP_LAYER_PARTITION=4,3, --disable-overlap-schedule",
    ),
    "wide experts": (
        MLA,
        CHUNKED
        | {"tp_size": 2, "enable_attention_dp": True, "moe_expert_parallel_size": 2}
        | {"max_batch_size": 8, "max_num_tokens": 128},
        "--tp-size 2, --attn-dp-size 2, --ep-size 2, --max-running-requests 16, --chunked-prefill-size 256",
    ),
    "drafts": (MLA, MTP, "--speculative-algorithm NEXTN, --speculative-num-steps 3, --speculative-num-draft-tokens 4"),
    "graphs": (DENSE, {"cuda_graph_config": {"batch_sizes": [1, 4]}}, "--cuda-graph-bs-decode 1 4"),
    "no graphs": (DENSE, {"cuda_graph_config": None}, "--disable-decode-cuda-graph, --disable-prefill-cuda-graph"),
}
FITTED = {
    "pages": (DENSE, CHUNKED | {"max_num_tokens": 40, "kv_cache_config": {"tokens_per_block": 16}}, "has 48 tokens"),
    "longer than the model": (DENSE, {"max_seq_len": 4100}, "the model's 4096 tokens"),
    "no experts": (DENSE, {"tp_size": 2, "moe_expert_parallel_size": 2}, "has no experts"),
    "overlap": (DENSE, {"pp_size": 2, "disable_overlap_scheduler": False}, "no overlap scheduling"),
    "no such flag": (DENSE, {"batch_wait_timeout_ms": 5}, "not applied by the sglang engine: batch_wait_timeout_ms"),
}
REFUSED = {
    "heads": (DENSE, {"tp_size": 8}, "the model's 12 attention heads"),
    "experts": (MLA, {"tp_size": 2, "moe_expert_parallel_size": 4}, "divide a stage's 2 ranks"),
    "a packed cache": (MLA, {"kv_cache_dtype": "fp8_ds_mla"}, "SGLang's cache has the model's dtype"),
    "stages": (DENSE, {"pp_size": 2, "pp_partition": [4, 4]}, "add up to the model's 7 layers"),
    "context parallelism": (MLA, {"context_parallel_size": 2}, "no engine is started with it"),
}


def dry_run(folder, model, settings, *further):
    path = write_yaml(folder, {"context_servers": settings, "generation_servers": settings})
    model = write_model(folder, model)
    return kvferry("serve", "-c", path, "--model", model, "--engine", "sglang", "--dry-run", *further)


def transfer_settings(line):
    [word] = [word for word in shlex.split(line) if word.startswith("KVFERRY_SGLANG_CONFIG=")]
    return json.loads(word.partition("=")[2])


@pytest.mark.parametrize(("model", "settings", "flags"), TRANSLATED.values(), ids=TRANSLATED)
def test_each_setting_becomes_sglangs_flag(tmp_path, model, settings, flags):
    finished = dry_run(tmp_path, model, settings)
    for line in commands(finished):
        assert [flag for flag in flags.split(", ") if f"{flag} " not in line] == []
    assert "not applied" not in finished.stderr


@pytest.mark.parametrize(("model", "settings", "notice"), FITTED.values(), ids=FITTED)
def test_a_setting_that_only_tunes_speed_is_fitted_with_a_notice(tmp_path, model, settings, notice):
    finished = dry_run(tmp_path, model, settings)
    assert len(commands(finished)) == 2
    assert notice in finished.stderr


@pytest.mark.parametrize(("model", "settings", "error"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_fitted_is_refused(tmp_path, model, settings, error):
    finished = dry_run(tmp_path, model, settings)
    assert (finished.returncode, finished.stdout) == (2, "")
    assert error in finished.stderr


@pytest.mark.sglang
@pytest.mark.skipif(not SGLANG, reason=NO_SGLANG)
def test_sglangs_own_parser_accepts_what_is_printed(tmp_path_factory):
    reuse = [(DENSE, {"kv_cache_config": {"enable_block_reuse": value}}) for value in (False, True)]
    others = [(HYBRID, {"kv_cache_config": {"mamba_ssm_cache_dtype": "float32"}, "revision": "main"})]
    others += [(DENSE, {"cuda_graph_config": {"max_batch_size": 4}, "trust_remote_code": True})]
    lines = []
    for model, settings, *_ in [*TRANSLATED.values(), *FITTED.values(), *reuse, *others]:
        lines += commands(dry_run(tmp_path_factory.mktemp("case"), model, settings))
    arguments = [shlex.split(line.partition("sglang serve ")[2]) for line in lines]
    command = [Path(SGLANG).with_name("python"), Path(__file__).with_name("sglang_arguments.py")]
    env = os.environ | environment(tmp_path_factory.mktemp("site"))
    with loopback_only():
        text = json.dumps([*arguments, [*arguments[0], "--disable-cuda-graph"]])
        done = subprocess.run(command, input=text, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout.splitlines()[-1]) == [True] * len(lines) + [False], done.stderr[-3000:]


def test_the_sides_are_joined_by_kvferry(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFERRY_SGLANG_CONFIG", '{"checksums": true}')
    transfer = {"backend": "tcp", "kv_transfer_timeout_ms": 60000, "model_identity": "ours"}
    settings = {"cache_transceiver_config": transfer, "kv_cache_config": {"enable_block_reuse": True}}
    finished = dry_run(tmp_path, DENSE, settings, "--api-key", "a secret")
    context, generation = commands(finished)
    assert "--disaggregation-mode prefill --disaggregation-transfer-backend kvferry" in context
    assert "--disaggregation-mode decode --disaggregation-transfer-backend kvferry" in generation
    assert ["--disaggregation-bootstrap-port" in line for line in (context, generation)] == [True, False]
    assert ["radix-cache" in line for line in (context, generation)] == [False, True]
    assert transfer_settings(generation) == {
        "checksums": True,
        "backend": "tcp",
        "timeout_s": 60,
        "model_identity": "ours",
    }
    assert "a secret" not in finished.stdout


@pytest.mark.parametrize(("text", "error"), [("[", "a JSON object"), ('{"key": "k"}', "KVFERRY_KEY")])
def test_bad_settings_in_the_environment_are_refused(tmp_path, monkeypatch, text, error):
    monkeypatch.setenv("KVFERRY_SGLANG_CONFIG", text)
    assert error in dry_run(tmp_path, DENSE, {}).stderr


def test_sides_in_sglangs_flags_run_on_sglang_as_they_are_written():
    flags = ["--tp-size 4", "--attn-dp-size 2", "--max-running-requests 8", "--mem-fraction-static 0.5"]
    line = f"sglang serve --model-path elsewhere {' '.join(flags)} --disaggregation-transfer-backend nixl"
    finished = kvferry("serve", "--context", line, "--generation", line, "--dry-run")
    assert [flag for flag in flags if flag not in commands(finished)[0]] == []
    assert "not applied by the sglang engine: --disaggregation-transfer-backend" in finished.stderr


@pytest.mark.parametrize(("role", "program"), [("context", "vllm serve"), ("generation", "sglang serve")])
def test_a_role_runs_the_engine_in_whose_flags_it_is_written(role, program):
    sides = ["--context", "vllm serve elsewhere", "--generation", "sglang serve --model-path elsewhere"]
    assert program in commands(kvferry("serve", *sides, "--role", role, "--port", "8001", "--dry-run"))[0]


def test_a_role_is_not_held_to_the_other_sides_settings(tmp_path):
    path = write_yaml(tmp_path, {"context_servers": {"pp_size": 2}, "generation_servers": {"tp_size": 1}})
    worker = ["serve", "-c", path, "--model", "m", "--engine", "transformers", "--port", "8001", "--dry-run", "--role"]
    assert [kvferry(*worker, role).returncode for role in ("context", "generation")] == [2, 0]


def test_the_executable_is_named_by_a_variable_and_gets_the_key(monkeypatch):
    options = Options(load_deployment(None), (), "m", "sglang", "auto", api_key="k")
    monkeypatch.setenv("KVFERRY_SGLANG", "/bin/true")
    command = plan_worker(options, "generation", "127.0.0.1", 8001, dry_run=False).command
    assert (command[0], command[-1]) == ("/bin/true", "--api-key=k")
    monkeypatch.setenv("KVFERRY_SGLANG", "/nowhere")
    assert "KVFERRY_SGLANG is '/nowhere'" in kvferry("serve", "--model", "m", "--engine", "sglang").stderr


@pytest.mark.parametrize(
    ("config", "named"),
    [(DENSE, None), (MLA, None), (WINDOWED, "a sliding window"), (HYBRID, "recurrent state"), (SPARSE, "sparse")],
)
def test_only_full_attention_and_mla_cross_between_engines(tmp_path, config, named):
    options = Options(load_deployment(None), (), str(write_model(tmp_path, config)), "sglang", "auto", attach=True)
    obstacle = mixed_engines.obstacle(options.model_of(options.deployment.sides["generation"]))
    assert named in obstacle if named else obstacle is None


def test_sides_of_two_engines_are_not_started_on_one_unasked():
    sides = ["--context", "vllm serve elsewhere", "--generation", "sglang serve --model-path elsewhere", "--dry-run"]
    finished = kvferry("serve", *sides)
    assert (finished.returncode, "--role" in finished.stderr) == (2, True)
    assert len(commands(kvferry("serve", *sides, "--engine", "sglang"))) == 2


def with_own_settings(settings, *further):
    line = f"KVFERRY_SGLANG_CONFIG='{json.dumps(settings)}' sglang serve --model-path elsewhere"
    line += " --disaggregation-transfer-backend kvferry"
    return kvferry("serve", "--context", line, "--generation", line, "--dry-run", *further)


def test_a_sides_own_variable_is_applied_whole():
    own = {"checksums": True, "timeout_s": 60, "nixl_plugin": "LIBFABRIC"}
    finished = with_own_settings(own)
    assert [transfer_settings(line) for line in commands(finished)] == [own, own]
    assert "not applied" not in finished.stderr
    assert "do not get" not in finished.stderr
    assert transfer_settings(commands(with_own_settings(own, "--nixl-plugin", "UCX"))[0])["nixl_plugin"] == "UCX"
    refused = with_own_settings({"key": "a secret"})
    assert (refused.stdout, "KVFERRY_KEY" in refused.stderr) == ("", True)


def test_one_bootstrap_port_is_refused_for_several_context_workers(tmp_path):
    flag = ["--", "--disaggregation-bootstrap-port", "8998"]
    assert commands(dry_run(tmp_path, DENSE, {}, *flag))[0].count(flag[1]) == 1
    assert "cannot share" in dry_run(tmp_path, DENSE, {"num_instances": 2}, *flag).stderr
