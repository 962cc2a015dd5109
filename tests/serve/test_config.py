"""What a serving file becomes, and what is refused, without starting a worker."""

import json
import shlex
import socket

import pytest

from kvferry.deployment.load import load_deployment
from kvferry.errors import UsageError
from kvferry.serve import transformers_engine, vllm_engine
from kvferry.serve.options import Options
from kvferry.serve.plan import plan
from kvferry.serve.validation import validate
from tests.deployment.support import kvferry, recipe, write_yaml
from tests.serve.service import CONFIGS, needs_configs, write


@pytest.fixture
def options(tmp_path):
    def make(context=None, generation=None, engine="transformers", attach=False, **top):
        path = tmp_path / write(
            tmp_path, {"context_servers": context or {}, "generation_servers": generation or {}} | top
        )
        return Options(load_deployment(path), ("-c", str(path)), "model", engine, "auto", attach)

    return make


def test_all_that_cannot_be_honoured_is_listed_with_its_way_out(options):
    context = {"pipeline_parallel_size": 2, "urls": ["localhost:8001"]}
    generation = {"kv_cache_config": {"dtype": "fp8", "max_attention_window": [8]}, "urls": ["localhost:8001"]}
    with pytest.raises(UsageError) as caught:
        validate(
            options(context, generation, conditional_disagg_config={"max_local_prefill_length": 9}, enable_lora=True)
        )
    problems = dict(line.strip().split(": ", 1) for line in str(caught.value).splitlines()[1:])
    assert set(problems) == {
        "conditional_disagg_config", "enable_lora", "context_servers.pipeline_parallel_size",
        "generation_servers.kv_cache_config.dtype", "generation_servers.urls",
        "generation_servers.kv_cache_config.max_attention_window",
    }  # fmt: skip
    assert "--engine vllm" in problems["context_servers.pipeline_parallel_size"]
    assert "kv_cache_aware" in problems["conditional_disagg_config"]


@pytest.mark.parametrize(
    "old",
    [
        {"kv_cache_dtype": "fp8"},
        {"kv_cache_dtype": "fp8", "kv_cache_config": {"dtype": "auto"}},
        {"pytorch_backend_config": {"kv_cache_dtype": "fp8"}, "kv_cache_dtype": "auto"},
    ],
)
def test_the_old_spelling_of_the_cache_dtype_counts(options, old):
    with pytest.raises(UsageError, match=r"generation_servers\.(pytorch_backend_config\.)?kv_cache_dtype: "):
        validate(options(old, old))
    on_vllm = options(old, old, "vllm")
    assert "dtype" not in " ".join(validate(on_vllm))
    for worker in plan(on_vllm, [], dry_run=True):
        assert (str(worker).count("--kv-cache-dtype"), "--kv-cache-dtype fp8" in str(worker)) == (1, True)


@pytest.mark.parametrize(
    "setting",
    [
        {"model_kwargs": {"num_hidden_layers": 2}},
        {"quant_config": {"quant_algo": "FP8"}},
        {"chat_template": "x"},
        {"max_beam_width": 4},
        {"internal_request_auth_key": "x"},
        {"served_model_name": ["a", "b"]},
    ],
)
def test_what_would_change_the_answers_or_who_may_ask_is_refused(options, setting):
    with pytest.raises(UsageError, match=f"{next(iter(setting))}: "):
        validate(options(**setting))


def test_sections_whose_caches_cannot_match_are_refused_or_get_a_notice(options):
    with pytest.raises(UsageError, match="dtype: is bfloat16 on context and float32 on generation"):
        validate(options({"dtype": "bfloat16"}, {"dtype": "float32"}))
    assert "revision is v2 on context and main on generation" in validate(options({"revision": "v2"}))[0]
    assert "on context" not in " ".join(validate(options(dtype="float32", max_beam_width=1)))


def test_a_model_identity_reaches_both_engines_and_must_be_the_same_on_both_sides(options):
    stated = {"cache_transceiver_config": {"backend": "auto", "model_identity": "ours"}}
    assert transformers_engine.settings(options(stated, stated), "context", "127.0.0.1").model_identity == "ours"
    _, arguments = vllm_engine.command(options(stated, stated, "vllm"), "generation", "127.0.0.1", 8000)
    assert json.loads(arguments[-1])["kv_connector_extra_config"]["model_identity"] == "ours"
    assert not [notice for notice in validate(options(stated | {"revision": "v2"}, stated)) if "identity" in notice]
    with pytest.raises(UsageError, match="model_identity: differs between the sides"):
        validate(options(stated))


def test_the_served_name_is_the_models_unless_the_file_gives_one(options):
    assert (options().served_name, options(served_model_name="short").served_name) == ("model", "short")


def test_what_only_tunes_speed_is_listed_once(options):
    both = {"speculative_config": {"decoding_type": "MTP"}, "max_batch_size": 3, "enable_lora": False}
    *_, notice = validate(options(both, both, disable_overlap_scheduler=True))
    assert notice.endswith(": disable_overlap_scheduler, enable_lora, speculative_config.decoding_type")


def test_attach_needs_urls_and_leaves_the_engine_to_the_workers(options):
    with pytest.raises(UsageError, match=r"generation_servers\.urls: is missing"):
        validate(options({"urls": ["127.0.0.1:1"]}, attach=True))
    attached = options({"urls": ["127.0.0.1:1"], "pipeline_parallel_size": 2}, {"urls": ["127.0.0.1:2"]}, attach=True)
    assert validate(attached) == ["left to the attached workers: pipeline_parallel_size"]


def test_the_transformers_engine_gets_the_sections_settings(options):
    context = {
        "tensor_parallel_size": 2,
        "enable_attention_dp": True,
        "enable_chunked_prefill": True,
        "max_num_tokens": 99,
        "cache_transceiver_config": {"backend": "tcp", "kv_transfer_timeout_ms": 1500},
    }
    settings = transformers_engine.settings(options(context, revision="v2", max_seq_len=700), "context", "127.0.0.2")
    assert (settings.topology.tp, settings.chunk_tokens, settings.pool_tokens) == (2, 99, 700)
    assert (settings.transfer.backend, settings.transfer.timeout_s, settings.transfer.host) == ("tcp", 1.5, "127.0.0.2")
    assert settings.topology.attention_dp
    assert settings.source.revision == "v2"


def test_workers_take_the_gpus_in_turn(options, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    notices = []
    workers = plan(options({"tensor_parallel_size": 2}, {"num_instances": 2}), notices)
    assert [worker.variables["CUDA_VISIBLE_DEVICES"] for worker in workers] == ["4,5,6", "6,4,5", "4,5,6"]
    assert (len({worker.address for worker in workers}), notices) == (3, ["4 ranks share 3 GPU(s)"])


def test_a_workers_port_must_be_free(options):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UsageError, match="already in use"):
        plan(options({"urls": [f"127.0.0.1:{taken.getsockname()[1]}"]}), [])


def test_dry_run_prints_vllms_own_flags(tmp_path):
    config = {
        "model": "model",
        "speculative_config": {"decoding_type": "MTP", "num_nextn_predict_layers": 2},
        "context_servers": {
            "tensor_parallel_size": 2, "pipeline_parallel_size": 2, "pp_partition": [3, 1], "cuda_graph_config": None,
            "disable_overlap_scheduler": True, "enable_chunked_prefill": True, "max_num_tokens": 256,
            "urls": ["localhost:8001"], "cache_transceiver_config": {"backend": "NIXL"},
        },
        "generation_servers": {
            "tensor_parallel_size": 4, "enable_attention_dp": True, "moe_expert_parallel_size": 4,
            "kv_cache_config": {"enable_block_reuse": False, "tokens_per_block": 64},
            "cuda_graph_config": {"batch_sizes": [1, 8]},
        },
    }  # fmt: skip
    finished = kvferry("serve", "-c", write(tmp_path, config), "--engine", "vllm", "--dry-run", "--", "--seed", "3")
    _, context, _, generation = finished.stdout.splitlines()
    for flags in ["VLLM_PP_LAYER_PARTITION=3,1", "vllm serve model --host localhost --port 8001", "--enforce-eager",
                  "--tensor-parallel-size 2 --pipeline-parallel-size 2", "--no-async-scheduling",
                  "--enable-chunked-prefill", "--max-num-batched-tokens 256"]:  # fmt: skip
        assert flags in context
        assert flags not in generation
    for flags in ["--data-parallel-size 4", "--enable-expert-parallel", "--no-enable-prefix-caching", "--block-size 64",
                  "--cudagraph-capture-sizes 1 8", '{"method": "mtp", "num_speculative_tokens": 2}']:  # fmt: skip
        assert flags in generation
    *_, connector, extra, value = shlex.split(context)
    assert (extra, value, json.loads(connector)["kv_role"]) == ("--seed", "3", "kv_producer")
    assert json.loads(connector)["kv_connector_extra_config"]["backend"] == "nixl"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no model is named"),
        (["--model", "m", "--attach"], "--attach needs the address of every worker"),
        (["--model", "m", "--role", "context"], "--role needs --port"),
        (["--model", "m", "--role", "context", "--max-requests", "2"], "is for the front end"),
        (["--model", "m", "--role", "context", "--port", "1", "--host", "0.0.0.0"], "cannot dial 0.0.0.0"),
        (["--model", "m", "--role", "context", "--engine", "vllm", "--no-access-log"], "has no access log"),
        (["--model", "m", "--role", "context", "--engine", "sglang", "--drain-timeout", "9"], "has no effect"),
        (["--model", "m", "serve.yaml"], "'serve.yaml' is not expected"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(arguments, message):
    finished = kvferry("serve", *arguments)
    assert finished.returncode == 2
    assert message in finished.stderr


def test_transformers_workers_read_each_sides_own_file_again(tmp_path):
    context, generation = write_yaml(tmp_path, {"tp_size": 2}, "ctx.yaml"), write_yaml(tmp_path, {}, "gen.yaml")
    sides = f"--context {context} --generation {generation}"
    assert kvferry("serve", *sides.split(), "--model", "m", "--dry-run").stdout.count(sides) == 2


@pytest.mark.parametrize(
    ("flags", "error"),
    [({"data-parallel-size": 2}, "no data-parallel groups"), ({"hf-overrides": "{a: 1}"}, "config.json is loaded")],
)
def test_an_engines_flag_that_cannot_be_honoured_is_refused(tmp_path, flags, error):
    path = write_yaml(tmp_path, recipe("vllm", {}, flags))
    assert error in kvferry("serve", "-c", path, "--model", "m", "--engine", "transformers", "--dry-run").stderr


def test_a_recipes_variables_are_listed_as_not_set(tmp_path):
    document = recipe("trtllm", {}, {})
    document["backend"]["decode_environment"] = {"UCX_TLS": "tcp"}
    assert (
        "do not get: UCX_TLS"
        in kvferry("serve", "-c", write_yaml(tmp_path, document), "--model", "m", "--dry-run").stderr
    )


@needs_configs
def test_tensorrt_files_with_pipeline_parallelism_point_to_vllm():
    paths = sorted(CONFIGS.glob("*pp2*"))
    assert len(paths) == 3
    for path in paths:
        with pytest.raises(UsageError, match=r"pipeline_parallel_size: .* --engine vllm"):
            validate(Options(load_deployment(path), ("-c", str(path)), "m", "transformers", "auto"))
        notices = validate(Options(load_deployment(path), ("-c", str(path)), "m", "vllm", "auto"))
        assert "speculative_config" not in " ".join(notices)
