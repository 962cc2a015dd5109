import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from kvferry.deployment.load import load_deployment
from kvferry.errors import UsageError
from kvferry.models.resolve import PRESETS
from kvferry.tools.check.plan_only import plan
from kvferry.tools.check.run import transfer_and_verify
from kvferry.tools.check.scenario import Scenario, build_scenario
from tests.deployment.support import DENSE, DENSE_TOKEN_BYTES, MLA, MLA_LAYER_BYTES, SPARSE, kvferry, write_model

ROOT = Path(__file__).parents[3]
LITE = 30 * 576 * 2
TINY = 22 * 2 * 4 * 64 * 2
UNEVEN = "tensor_parallel_size: 2, pipeline_parallel_size: 2, enable_chunked_prefill: true"
HELIX = "context_parallel_size: 2, kv_cache_config: {tokens_per_block: 48, enable_block_reuse: true}"
MTP = "speculative_config: {decoding_type: MTP}"


@pytest.fixture
def config(tmp_path):
    def write(context="", generation="", top=""):
        path = tmp_path / "config.yaml"
        path.write_text(f"{top}\ncontext_servers: {{{context}}}\ngeneration_servers: {{{generation}}}\n")
        return path

    return write


def scenario(path, model, tokens=200, backend="shm", device="cpu"):
    return build_scenario(load_deployment(path, backend), model, tokens, device)


def test_it_prints_who_reads_what_and_lists_unused_keys_once(config):
    path = config(
        "tensor_parallel_size: 2, print_iter_log: 1", "print_iter_log: 1, max_batch_size: 4", "model: tinyllama"
    )
    result = kvferry("check", path, "--tokens", 64)
    assert result.returncode == 0, result.stderr
    assert f"0 ({32 * TINY:,}), 1 ({32 * TINY:,})" in result.stdout
    assert f"OK: {64 * TINY:,} bytes" in result.stdout
    assert "backend shm" in result.stdout
    assert "do not affect the transfer: max_batch_size, print_iter_log\n" in result.stderr


def test_the_request_reaches_every_dp_group_of_both_sides(config):
    path = config("tensor_parallel_size: 2", "tensor_parallel_size: 3", f"enable_attention_dp: true\n{MTP}")
    result = kvferry("check", path, "--model", "deepseek-v3-lite", "--tokens", 64, "--backend", "tcp", "--json")
    report = json.loads(result.stdout)
    assert (report["ok"], report["backend"], report["planner"]) == (True, "tcp", "kvferry.deepseek_mla_latent")
    assert report["bytes_moved"] == 64 * 31 * 576 * 2
    assert [(read["receiver"], *read["senders"]) for read in report["reads"]] == [(n, str(n % 2)) for n in range(3)]
    assert "stand-in" in result.stderr


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_plans_between_unlike_sides(config, preset):
    result = plan(scenario(config(UNEVEN, f"tensor_parallel_size: 3, {HELIX}", MTP), preset))
    assert not result.errors
    assert len(result.reads) == 6


@pytest.mark.parametrize(
    "preset", [name if name == "gpt-oss" else pytest.param(name, marks=pytest.mark.slow) for name in PRESETS]
)
def test_every_preset_moves_what_was_planned(config, preset):
    case = scenario(config(UNEVEN, f"{HELIX}, {MTP}", "schedule_style: generation_first"), preset)
    moved = transfer_and_verify(case).summary()
    assert (moved["errors"], moved["streamed"], moved["reused_tokens"]) == ([], True, 67)
    assert moved["bytes_moved"] == pytest.approx(plan(case).summary()["bytes_moved"], rel=0.1)


@pytest.mark.parametrize(
    ("context", "generation", "top", "nbytes"),
    [
        ("", "", "kv_cache_config: {dtype: fp8}", 384 * LITE // 2),
        ("", "", "kv_cache_config: {enable_block_reuse: true, enable_partial_reuse: false}", 256 * LITE),
        ("", "", "bounded_replay_on_generation: true", 288 * LITE),
        (MTP, "", "", 384 * LITE),
        ("", MTP, "", 384 * LITE),
        ("num_instances: 0", "tensor_parallel_size: 2", "", 2 * 384 * LITE),
        ("", "context_parallel_size: 2", "", 384 * LITE),
        ("", "context_parallel_size: 2, cp_config: {cp_type: ULYSSES}", "", 2 * 384 * LITE),
    ],
)
def test_settings_change_what_moves(config, context, generation, top, nbytes):
    summary = plan(scenario(config(context, generation, top), "deepseek-v3-lite", 384)).summary()
    assert (summary["ok"], summary["bytes_moved"]) == (True, nbytes)


def test_bounded_replay_leaves_the_tail_and_the_windows_alone(config):
    summary = transfer_and_verify(scenario(config(top="bounded_replay_on_generation: true"), "gpt-oss", 128)).summary()
    assert (summary["ok"], summary["bytes_moved"]) == (True, 96 * 18 * 2 * 8 * 64 * 2)


def test_bounded_replay_says_when_it_leaves_nothing_to_move(config):
    path = config(top="bounded_replay_on_generation: true\nkv_cache_config: {max_attention_window: [64]}")
    assert any("leaves nothing to move" in notice for notice in scenario(path, "tinyllama").notices)


def test_a_narrower_window_on_context_fails_even_where_the_request_fits_in_it(tmp_path):
    def check(context, generation):
        path = tmp_path / "windows.yaml"
        path.write_text(json.dumps({"context_servers": context, "generation_servers": generation}))
        return kvferry("check", path, "--model", "llama-3.1-8b", "--plan-only")

    narrow = {"kv_cache_config": {"max_attention_window": [4096]}}
    result = check(narrow, {})
    assert (result.returncode, "prompts of over 4095 tokens" in result.stderr) == (1, True)
    assert check({}, narrow).returncode == check(narrow | {"max_seq_len": 4096}, {}).returncode == 0


def test_cuda_ipc_without_a_gpu_device_is_a_wrong_flag(config):
    with pytest.raises(UsageError, match="--device cuda"):
        transfer_and_verify(scenario(config(), "tinyllama", backend="cuda_ipc"))


@pytest.mark.parametrize("flags", [[], ["--plan-only"]])
def test_caches_that_do_not_line_up_fail_and_say_why(config, flags):
    result = kvferry("check", config("kv_cache_config: {dtype: fp8}"), "--model", "tinyllama", "--json", *flags)
    assert result.returncode == 1
    assert not json.loads(result.stdout)["ok"]
    assert all(word in result.stderr for word in ("dtype", "float8_e4m3fn", "bfloat16"))


def test_wrong_bytes_fail_the_check(config, monkeypatch):
    monkeypatch.setattr(Scenario, "sent", property(lambda self: replace(self.request, seed=99)))
    (error,) = transfer_and_verify(scenario(config(), "tinyllama")).errors
    assert "layer 0 key" in error
    assert "wrong" in error


@pytest.mark.parametrize(
    ("cache", "starts"),
    [
        ("", [0, 67]),
        ("enable_partial_reuse: false", [0, 64]),
        ("enable_block_reuse: true", [67]),
        ("enable_block_reuse: false", [0]),
    ],
)
def test_block_reuse_is_on_unless_the_file_turns_it_off(config, cache, starts):
    case = scenario(config(generation=f"kv_cache_config: {{{cache}}}"), "tinyllama")
    assert [request.start for request, _, _ in case.trips] == starts
    assert len(plan(case).reads) == 1


def test_wrong_bytes_after_a_prefix_hit_fail_the_check(config, monkeypatch):
    monkeypatch.setattr(Scenario, "sent", property(lambda self: replace(self.request, seed=0, start=0)))
    result = transfer_and_verify(scenario(config(), "tinyllama"))
    assert len(result.reads) == 1
    assert "wrong" in result.errors[0]


def test_a_prompt_too_short_for_a_hit_gets_a_notice(config):
    path = config(top="kv_cache_config: {enable_block_reuse: true, enable_partial_reuse: false}")
    assert "needs more --tokens" in scenario(path, "tinyllama", 64).notices[-1]


@pytest.mark.parametrize("old", ["kv_cache_dtype: fp8", "pytorch_backend_config: {kv_cache_dtype: FP8}"])
def test_the_old_spellings_of_the_cache_dtype_count(config, old):
    assert "dtype differs" in plan(scenario(config(old), "tinyllama")).errors[0]
    both = scenario(config("kv_cache_config: {tokens_per_block: 64}", top=old), "tinyllama", 64)
    assert plan(both).summary()["bytes_moved"] == 64 * TINY // 2
    assert "kv_cache_dtype" not in str(both.notices)
    with pytest.raises(UsageError, match="kv_cache_dtype: is fp8, but"):
        load_deployment(config(f"{old}, kv_cache_config: {{dtype: nvfp4}}"))


def test_unknown_keys_are_not_called_harmless(config):
    path = config("model_kwargs: {num_hidden_layers: 4}, print_iter_log: true, router: {track_routed_blocks: true}")
    harmless, unknown = scenario(path, "tinyllama").notices
    assert harmless.endswith("transfer: print_iter_log, router.track_routed_blocks")
    assert "does not know" in unknown
    assert unknown.endswith(": model_kwargs")


def test_a_suggestion_means_what_was_written(config):
    with pytest.raises(UsageError, match=r"(?s)mean context_parallel_size.*mean tokens_per_block"):
        load_deployment(config("cp_size: 2", "kv_cache_config: {block_size: 64}"))


def test_both_sides_stages_are_reported_at_once(config):
    path = config("pipeline_parallel_size: 23", "pipeline_parallel_size: 2, pp_partition: [1, 1]")
    with pytest.raises(UsageError, match=r"(?s)context_servers.pipeline_par.*generation_servers.pp_partition"):
        scenario(path, "tinyllama")


def test_a_deployment_too_large_to_run_can_be_planned(config):
    path = config("tensor_parallel_size: 8", "tensor_parallel_size: 16, kv_cache_config: {enable_block_reuse: false}")
    huge = scenario(path, "deepseek-v3", 2**20)
    with pytest.raises(UsageError, match="--plan-only"):
        transfer_and_verify(huge)
    assert plan(huge).summary()["bytes_moved"] == 16 * 2**20 * 70_272


@pytest.mark.parametrize(
    ("context", "flags", "words"),
    [
        ("", [], "names no model"),
        ("pipeline_parallel_size: 23", ["--model", "tinyllama"], "context_servers.pipeline_parallel_size: 22 layers"),
        ("", ["--model", "tinyllama", "--device", "tpu"], "cpu, cuda"),
        ("", ["--model", "tinyllama", "--backend", "pigeon", "--plan-only"], "pigeon"),
    ],
)
def test_a_mistake_is_one_error_and_no_traceback(config, context, flags, words):
    result = kvferry("check", config(context), "--json", *flags)
    assert result.returncode == 2
    assert words in result.stderr
    assert json.loads(result.stdout)["ok"] is False


@pytest.mark.gpu
def test_a_hybrid_model_streams_between_gpu_pools(config):
    path = config("tensor_parallel_size: 2, enable_chunked_prefill: true", MTP)
    summary = transfer_and_verify(scenario(path, "qwen3-next", backend="auto", device="cuda")).summary()
    assert (summary["errors"], summary["backend"]) == ([], "cuda_ipc")


@pytest.mark.parametrize(("vanilla", "num_draft_layers"), [("false", 1), ("true", 3)])
def test_draft_layers_are_the_checkpoints_unless_each_draft_has_its_own(config, tmp_path, vanilla, num_draft_layers):
    path = config(top=f"speculative_config: {{decoding_type: MTP, max_draft_len: 3, use_mtp_vanilla: {vanilla}}}")
    summary = plan(scenario(path, write_model(tmp_path, MLA), 64)).summary()
    assert summary["bytes_moved"] == 64 * (4 + num_draft_layers) * MLA_LAYER_BYTES


def test_auto_follows_the_checkpoints_cache_dtype_and_says_so(config, tmp_path):
    model = write_model(tmp_path, DENSE | {"quantization_config": {"kv_cache_quant_algo": "FP8"}})
    summary = plan(scenario(config("kv_cache_config: {dtype: fp8}"), model, 64)).summary()
    assert (summary["errors"], summary["bytes_moved"]) == ([], 64 * DENSE_TOKEN_BYTES // 2)
    assert "auto means fp8" in " ".join(summary["notices"])


@pytest.mark.parametrize(("algorithm", "notice"), [("dsa", "do not affect"), ("rocket", "does not know")])
def test_sparse_attention_is_harmless_only_as_the_models_own(config, tmp_path, algorithm, notice):
    path = config(top=f"sparse_attention_config: {{algorithm: {algorithm}}}")
    assert notice in scenario(path, write_model(tmp_path, SPARSE)).notices[-1]


def test_a_routers_file_alone_gets_a_warning_first(config):
    path = config("urls: ['localhost:1']", "urls: ['localhost:2']")
    assert scenario(path, "tinyllama").notices[0].startswith("warning: the settings of the context and generation")


@pytest.mark.parametrize("page", ["check.md", "deployment-files.md"])
def test_the_manuals_examples_pass(tmp_path, page):
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        (tmp_path / "example.yaml").write_text(example)
        assert plan(scenario(tmp_path / "example.yaml", None)).errors == []


def test_the_manual_lists_every_preset_and_marks_the_stand_ins():
    manual = (ROOT / "docs/models.md").read_text()
    starred = {name: bool(config.get("stand_in")) for name, config in PRESETS.items()}
    assert {name: f"`{name}`\\*" in manual for name in PRESETS if f"`{name}`" in manual} == starred
