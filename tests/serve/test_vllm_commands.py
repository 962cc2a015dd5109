"""`serve --engine vllm --dry-run` prints commands that vLLM accepts, or refuses and says why."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from kvferry.deployment.load import load_deployment
from kvferry.errors import UsageError
from tests.deployment.support import DENSE, HYBRID, MLA, SPARSE, kvferry, recipe, write_model, write_yaml
from tests.engines.vllm.servers import ENVIRONMENT, NO_VLLM, VLLM

MTP = {"speculative_config": {"decoding_type": "MTP", "max_draft_len": 3}}
UNCHUNKED = {"enable_chunked_prefill": False}
WINDOWED = DENSE | {
    "model_type": "mistral",
    "architectures": ["MistralForCausalLM"],
    "sliding_window": 128,
}
FITTED = {
    "a step shorter than a request": (DENSE, UNCHUNKED | {"max_num_tokens": 128, "max_seq_len": 1024}, "stays on"),
    "a step shorter than the model": (DENSE, UNCHUNKED | {"max_num_tokens": 128}, "stays on"),
    "unchunked recurrent state": (HYBRID, UNCHUNKED, "stays on"),
    "a step smaller than a batch": (DENSE, {"max_num_tokens": 16, "max_batch_size": 64}, "room for a full batch"),
    "a batch beyond vLLM's step": (DENSE, {"max_batch_size": 20000}, "room for a full batch"),
    "longer than the model": (DENSE, {"max_seq_len": 4100}, "the model's 4096 tokens"),
    "blocks of one token": (DENSE, {"kv_cache_config": {"tokens_per_block": 1}}, "chooses the block size"),
    "no experts": (DENSE, {"tp_size": 2, "moe_expert_parallel_size": 2}, "has no experts"),
}
"""EngineSettings that vLLM would refuse as they are, with the notice that tells of the change."""
UNCHANGED = {
    "unchunked": (DENSE, UNCHUNKED | {"max_num_tokens": 1024, "max_seq_len": 1024, "cuda_graph_config": None}),
    "stages": (DENSE, {"pp_size": 2, "pp_partition": [4, 3], "dtype": "float16", "stream_interval": 5}),
    "overlap": (DENSE, {"disable_overlap_scheduler": False, "kv_cache_config": {"dtype": "bf16"}}),
    "the model's own window": (WINDOWED, {"kv_cache_config": {"max_attention_window": [128]}}),
    "wide experts": (MLA, MTP | {"tp_size": 2, "enable_attention_dp": True, "moe_expert_parallel_size": 2}),
    "graphs": (MLA, MTP | {"cuda_graph_config": {"batch_sizes": [1]}, "max_batch_size": 1, "max_num_tokens": 4}),
}
REFUSED = {
    "heads": (DENSE, {"tp_size": 8}, [], "tensor_parallel_size: the model's 12 attention heads"),
    "no MTP module": (DENSE, MTP, [], "decoding_type: the checkpoint has no MTP module"),
    "MTP modules": (MLA | {"num_nextn_predict_layers": 2}, MTP, [], "max_draft_len: vLLM needs a multiple"),
    "NVFP4 under MLA": (MLA, {"kv_cache_dtype": "nvfp4"}, [], "kv_cache_dtype: vLLM has no such cache for MLA"),
    "a packed cache": (DENSE, {"kv_cache_dtype": "fp8_ds_mla"}, [], "kv_cache_dtype: vLLM has that cache only for"),
    "interval": (DENSE, {"stream_interval": 0}, [], "--stream-interval: must be at least 1"),
    "further flags": (DENSE, {"max_num_tokens": 64}, ["--no-enable-chunked-prefill"], "a request of 4096 tokens"),
}


def dry_run(folder, model, settings, further=(), flags=()):
    path = write_yaml(folder, {"context_servers": settings, "generation_servers": settings})
    own = ["--model", write_model(folder, model), "--engine", "vllm", "--dry-run", *flags]
    return kvferry("serve", "-c", path, *own, "--", *further)


def commands(finished):
    assert finished.returncode == 0, finished.stderr
    return [line for line in finished.stdout.splitlines() if not line.startswith("#")]


@pytest.mark.parametrize(("model", "settings", "notice"), FITTED.values(), ids=FITTED)
def test_a_setting_that_only_tunes_speed_is_fitted_to_vllm_with_a_notice(tmp_path, model, settings, notice):
    finished = dry_run(tmp_path, model, settings)
    assert len(commands(finished)) == 2
    assert notice in finished.stderr


@pytest.mark.parametrize(("model", "settings"), UNCHANGED.values(), ids=UNCHANGED)
def test_what_vllm_accepts_is_left_as_it_is(tmp_path, model, settings):
    finished = dry_run(tmp_path, model, settings)
    assert len(commands(finished)) == 2
    assert "context: " not in finished.stderr


@pytest.mark.parametrize(("model", "settings", "further", "error"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_fitted_is_refused_by_the_files_key(tmp_path, model, settings, further, error):
    finished = dry_run(tmp_path, model, settings, further)
    assert (finished.returncode, finished.stdout) == (2, "")
    assert error in finished.stderr


def test_graphs_cover_a_full_batch_with_its_draft_tokens(tmp_path):
    assert "--cudagraph-capture-sizes 1 4 " in commands(dry_run(tmp_path, *UNCHANGED["graphs"]))[0]


@pytest.mark.parametrize(
    ("model", "settings", "status"),
    [
        (WINDOWED, {"kv_cache_config": {"max_attention_window": [64]}}, 2),
        (DENSE, {"kv_cache_config": {"max_attention_window": [4096]}}, 0),
        (DENSE, {"kv_cache_config": {"max_attention_window": [512]}, "max_seq_len": 512}, 0),
        (DENSE, {"kv_cache_config": {"max_attention_window": [512, 4096]}}, 2),
        (SPARSE, {"sparse_attention_config": {"algorithm": "dsa", "index_topk": 2048, "use_cute_dsl_topk": True}}, 0),
        (SPARSE, {"sparse_attention_config": {"algorithm": "dsa", "index_topk": 512}}, 2),
        (SPARSE, {"sparse_attention_config": {"algorithm": "rocket"}}, 2),
        (MLA, {"sparse_attention_config": {"algorithm": "dsa"}}, 2),
    ],
)
def test_windows_and_sparse_attention_are_accepted_only_as_the_models_own(tmp_path, model, settings, status):
    assert dry_run(tmp_path, model, settings).returncode == status


def test_a_model_that_cannot_be_read_gets_its_commands_and_a_notice():
    finished = kvferry("serve", "--model", "elsewhere", "--engine", "vllm", "--dry-run")
    assert len(commands(finished)) == 2
    assert "not checked against it" in finished.stderr


def vllm_recipe(folder):
    flags = {
        "tensor-parallel-size": 2, "data-parallel-size": 2, "gpu-memory-utilization": 0.5, "dtype": "half",
        "no-enable-prefix-caching": True, "enable-sleep-mode": True, "a-flag-of-another-version": 1,
        "kv-transfer-config": '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}',
    }  # fmt: skip
    document = recipe("vllm", {}, flags, model={"path": write_model(folder, DENSE)}, resources={"decode_workers": 2})
    return kvferry("serve", "-c", write_yaml(folder, document), "--dry-run")


def test_a_vllm_recipe_runs_on_vllm_with_kvferrys_connector(tmp_path):
    finished = vllm_recipe(tmp_path)
    _, first, _ = commands(finished)
    expected = ["--tensor-parallel-size 2", "--data-parallel-size 2", "--gpu-memory-utilization 0.5", "--dtype float16"]
    assert [flag for flag in [*expected, "--no-enable-prefix-caching", "KVFerryConnector"] if flag not in first] == []
    assert "not applied by the vllm engine: --a-flag-of-another-version, --enable-sleep-mode" in finished.stderr


@pytest.fixture(scope="module")
def ask_vllm():
    """Runs `vllm_arguments.py` in vLLM's own Python."""

    def ask(lines):
        command = [Path(VLLM).parent / "python", Path(__file__).with_name("vllm_arguments.py")]
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        done = subprocess.run(
            command, input=json.dumps(lines), env=inherited | ENVIRONMENT, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    return ask


@pytest.mark.vllm
@pytest.mark.skipif(not VLLM, reason=NO_VLLM)
@pytest.mark.timeout(900)
def test_vllms_own_checks_accept_what_is_printed_and_reject_what_is_refused(tmp_path_factory, ask_vllm):
    printed = {"recipe": commands(vllm_recipe(tmp_path_factory.mktemp("recipe")))[-1]}
    for name, (model, settings, *_) in (FITTED | UNCHANGED).items():
        for line in commands(dry_run(tmp_path_factory.mktemp("case"), model, settings)):
            printed[f"{name}, {'context' if 'kv_producer' in line else 'generation'}"] = line
    draft = "--speculative-config.method mtp --speculative-config.num_speculative_tokens 3"
    wrong = [
        (DENSE, "--no-enable-chunked-prefill --max-num-batched-tokens 128"),
        (HYBRID, "--no-enable-chunked-prefill"),
        (DENSE, "--max-num-batched-tokens 16 --max-num-seqs 64"),
        (DENSE, "--max-model-len 4100"),
        (DENSE, "-tp 2 -ep"),
        (DENSE, "-tp 8"),
        (DENSE, draft),
        (MLA | {"num_nextn_predict_layers": 2}, draft),
        (MLA, "--kv-cache-dtype nvfp4"),
    ]
    refused = [f"vllm serve {write_model(tmp_path_factory.mktemp('wrong'), model)} {flags}" for model, flags in wrong]
    for line in refused:
        assert kvferry("check", "--context", line, "--generation", line, "--plan-only").returncode == 2, line

    answer = ask_vllm([shlex.split(line) for line in [*printed.values(), *refused]])
    errors = dict(zip([*printed, *refused], answer["errors"], strict=True))
    assert {name: errors[name] for name in printed if errors[name]} == {}
    assert [line for line in refused if not errors[line]] == []

    for flag in set(answer["flags"]) - {"--config", "--model", "--dcp-kv-cache-interleave-size"}:
        line = f"vllm serve m {flag}"
        try:
            names = [
                setting.name for setting in load_deployment(None, None, line, line).sides["context"].settings.values()
            ]
        except UsageError as error:
            assert "unknown flag" not in str(error)
        else:
            assert names in ([flag], [flag.replace("--no-", "--")]), "a flag was taken for the start of another"


def test_another_engines_key_is_listed_as_not_applied(tmp_path):
    finished = dry_run(tmp_path, DENSE, {"data_parallel_size": 2})
    assert "not applied by the vllm engine: data_parallel_size" in finished.stderr


def test_a_length_that_is_left_to_vllm_is_not_dropped_in_silence():
    line = "vllm serve elsewhere --max-model-len auto"
    finished = kvferry("serve", "--context", line, "--generation", line, "--dry-run")
    assert "not applied by the vllm engine: --max-model-len=auto" in finished.stderr


def test_the_engine_that_is_asked_for_wins_over_vllms_flags():
    line = "vllm serve elsewhere"
    finished = kvferry("serve", "--context", line, "--generation", line, "--engine", "transformers", "--dry-run")
    assert "--engine transformers" in commands(finished)[0]


def test_workers_get_their_kv_ports_and_names_and_the_timeouts(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFERRY_NAME", "pod")
    flags = ["--kv-port", "5600", "--drain-timeout", "90", "--step-timeout", "40"]
    lines = commands(dry_run(tmp_path, DENSE, {"tp_size": 2}, flags=flags))
    for line, port, name in zip(lines, (5600, 5602), ("pod-context-0", "pod-generation-1"), strict=True):
        words = shlex.split(line)
        extra = json.loads(words[words.index("--kv-transfer-config") + 1])["kv_connector_extra_config"]
        assert extra == {"port": port}
        assert {f"KVFERRY_NAME={name}", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=40"} <= set(words)
        assert "--middleware kvferry.engines.vllm.KVPathMiddleware --shutdown-timeout 90" in line


def test_a_worker_may_serve_on_every_address_if_the_environment_names_one_for_its_ranks(tmp_path, monkeypatch):
    flags = ["--role", "context", "--host", "0.0.0.0", "--port", "8001"]
    assert "KVFERRY_HOST" in dry_run(tmp_path, DENSE, {}, flags=flags).stderr
    monkeypatch.setenv("KVFERRY_HOST", "10.0.0.7")
    (line,) = commands(dry_run(tmp_path, DENSE, {}, flags=flags))
    assert line.count("0.0.0.0") == 1


def test_launched_workers_cannot_share_an_advertised_port(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFERRY_ADVERTISE_PORT", "30001")
    assert "start each with --role" in dry_run(tmp_path, DENSE, {}, flags=["--kv-port", "5600"]).stderr


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("vllm serve", "--reasoning-parser qwen3 --tool-call-parser hermes --enable-auto-tool-choice"),
        ("sglang serve --model-path", "--chat-template chatml --reasoning-parser qwen3 --tool-call-parser qwen"),
    ],
)
def test_flags_that_shape_an_engines_api_reach_that_engine_and_no_other(tmp_path, command, flags):
    line = f"{command} {write_model(tmp_path, DENSE)} {flags}"
    arguments = ["serve", "--context", line, "--generation", line, "--dry-run"]
    assert [flags in started for started in commands(kvferry(*arguments))] == [True, True]
    assert "--reasoning-parser" in kvferry(*arguments, "--engine", "transformers").stderr
