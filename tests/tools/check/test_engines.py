"""A side given as the flags of vLLM or SGLang gets that engine's layout and rules."""

import pytest

from kvferry import Topology
from kvferry.deployment.load import load_deployment
from kvferry.tools.check.run import transfer_and_verify
from kvferry.tools.check.scenario import build_scenario
from tests.deployment.support import DENSE, HYBRID, MLA, SPARSE, kvferry, recipe, write_model, write_yaml
from tests.models.configs import ALTERNATING, PLAIN, V4

VLLM, SGLANG = "vllm serve", "sglang serve"
FERRIED = f"{SGLANG} --disaggregation-transfer-backend kvferry"
MTP = "--speculative-config.method mtp --speculative-config.num_speculative_tokens"
EXTRA = "--kv-transfer-config.kv_connector_extra_config"
FERRY = "--kv-transfer-config.kv_connector KVFerryConnector --kv-transfer-config.kv_role"
IDENTITY = f"{FERRY} kv_both {EXTRA}.model_identity"
NO_HYBRID = "--disable-hybrid-kv-cache-manager"
MINIMAX_M3 = DENSE | {
    "model_type": "minimax_m3",
    "sparse_attention_config": {"sparse_attention_freq": [0, 0, 1, 1, 1, 1, 1], "sparse_index_dim": 64},
}


@pytest.fixture
def scenario(tmp_path):
    def build(context, generation, model=DENSE):
        deployment = load_deployment(None, "shm", context, generation)
        return build_scenario(deployment, write_model(tmp_path, model), 200, "cpu")

    return build


@pytest.fixture
def check(tmp_path):
    def run(context, generation, model=DENSE):
        sides = ["--context", context, "--generation", generation]
        return kvferry("check", *sides, "--model", write_model(tmp_path, model), "--plan-only")

    return run


@pytest.mark.parametrize(
    ("line", "model", "layout"),
    [
        (f"{VLLM} -pp 4", DENSE, (16, "NHD", False, (2, 2, 2, 1))),
        (f"{VLLM} -pp 3 --block-size 64", DENSE, (64, "NHD", False, (2, 3, 2))),
        (f"VLLM_KV_CACHE_LAYOUT=BLHNC VLLM_PP_LAYER_PARTITION=6,1 {VLLM} -pp 2", DENSE, (16, "HND", True, (6, 1))),
        (VLLM, SPARSE, (64, "NHD", False, (4,))),
        (f"{SGLANG} --pp-size 3", DENSE, (1, "NHD", False, (2, 2, 3))),
        (f"{SGLANG} --attention-backend flashmla", MLA, (64, "NHD", False, (4,))),
        (f"{SGLANG} --page-size 16", SPARSE, (64, "NHD", False, (4,))),
    ],
)
def test_pools_are_laid_out_as_the_engine_does(scenario, line, model, layout):
    side = scenario(line, line, model).sending.side
    assert (side.block, side.layout, side.block_major, side.stages) == layout


@pytest.mark.parametrize(("line", "dtype"), [(VLLM, "bfloat16"), (SGLANG, "float32")])
def test_recurrent_state_has_the_engines_default_dtype(scenario, line, dtype):
    groups = scenario(line, line, HYBRID).sending.geometry.groups
    assert [cache.dtype for group in groups for cache in group.caches if cache.role == "ssm"] == [dtype]


@pytest.mark.parametrize(("line", "streams"), [(VLLM, False), (SGLANG, True)])
def test_chunks_are_streamed_only_where_the_engine_does(scenario, line, streams):
    assert (scenario(line, line).chunk_tokens is not None) == streams


@pytest.mark.parametrize(
    ("line", "model", "words"),
    [
        (f"{VLLM} -tp 8", DENSE, "12 attention heads do not divide among 8"),
        (f"{VLLM} -tp 3", DENSE, "4 KV heads neither divide"),
        (f"{VLLM} -pp 8", DENSE, "7 layers cannot fill"),
        (f"{VLLM} --block-size 8", DENSE, "a multiple of 16"),
        (f"{VLLM} --block-size 32", SPARSE, "a multiple of 64"),
        (f"{VLLM} --kv-cache-dtype nvfp4", MLA, "no such cache for MLA"),
        (f"{VLLM} --kv-cache-dtype int8_per_token_head", DENSE, "is not known"),
        (f"{VLLM} --no-enable-chunked-prefill --max-num-batched-tokens 128", DENSE, "a request of 4096 tokens"),
        (f"{VLLM} --no-enable-chunked-prefill", HYBRID, "recurrent state"),
        (f"{VLLM} --max-num-batched-tokens 128 --max-num-seqs 256", DENSE, "at least --max-num-seqs"),
        (f"{VLLM} --max-model-len 5000", DENSE, "the model's 4096 tokens"),
        (f"{VLLM} -ep", DENSE, "no experts"),
        (f"{VLLM} {MTP} 1", DENSE, "no MTP module"),
        (f"{VLLM} {MTP} 3", MLA | {"num_nextn_predict_layers": 2}, "checkpoint's 2 MTP modules"),
        (f"PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True {VLLM} {FERRY} kv_both", DENSE, "--enable-cumem-allocator"),
        (f"{VLLM} {FERRY} kv_both {EXTRA}.num_thread 4", DENSE, "has no setting num_thread"),
        (f"{VLLM} {IDENTITY} ''", DENSE, "model_identity: must not be empty"),
        (f"{VLLM} -ac '{{\"hisparse_config\": {{}}}}'", SPARSE, "partly on the host"),
        (f"{VLLM} -pcp 2", DENSE, "only for MLA"),
        (f"{VLLM} -tp 4 -pcp 2 -dcp 4", SPARSE, "vLLM takes only [1, 2, 8]"),
        (f"{VLLM} {FERRY} kv_producer", DENSE, "a generation worker cannot be kv_producer"),
        (f"{SGLANG} --tp 3", DENSE, "4 KV heads neither divide"),
        (f"{SGLANG} --tp 2 --dcp-size 2", DENSE, "only for MLA"),
        (f"{SGLANG} --tp 2 --attn-cp-size 2", MLA, "1 on decode"),
        (f"{FERRIED} --tp 3", DENSE, "4 KV heads neither divide"),
        (f"{FERRIED} --dp-size 2", DENSE, "--dp-size: kvferry does not support it on prefill"),
        (f"{FERRIED} --tp 2 --dcp-size 2", MLA, "--dcp-size: kvferry does not support context parallelism"),
        (f"{FERRIED} --tp 2 --attn-cp-size 2", MLA, "--attn-cp-size: kvferry does not support context parallelism"),
        (f"{FERRIED} --max-ep-size 8", DENSE, "--max-ep-size: kvferry does not support"),
        (f"{FERRIED} --enable-memory-saver", DENSE, "--enable-memory-saver: kvferry does not support"),
        (f"{FERRIED} --enable-pd-role-switch", DENSE, "--enable-pd-role-switch: kvferry does not support"),
        (f"{FERRIED} --enable-unified-memory", DENSE, "--enable-unified-memory: kvferry does not support"),
        (f"{FERRIED} --disaggregation-enable-kv-checksum", DENSE, "set checksums"),
        (f"{FERRIED} --kv-cache-dtype nvfp4", DENSE, "FP4 pools"),
        (FERRIED, V4, "cannot move SGLang's pool"),
        (FERRIED, MINIMAX_M3, "cannot move SGLang's pool"),
        (f"SGLANG_DISAGG_STAGING_BUFFER=1 {FERRIED}", DENSE, "stages by itself"),
        (f"KVFERRY_SGLANG_CONFIG=tcp {FERRIED}", DENSE, "must be a JSON object"),
        (f"""KVFERRY_SGLANG_CONFIG='{{"ports": 1}}' {FERRIED}""", DENSE, "has no setting ports"),
        (f"""KVFERRY_SGLANG_CONFIG='{{"timeout_s": "1"}}' {FERRIED}""", DENSE, "KVFERRY_SGLANG_CONFIG: timeout_s"),
    ],
)
def test_what_would_keep_a_worker_from_starting_is_a_wrong_flag(check, line, model, words):
    finished = check(line, line, model)
    assert finished.returncode == 2
    assert words in finished.stderr


@pytest.mark.parametrize(
    ("context", "generation", "model", "words"),
    [
        (f"{VLLM} --kv-cache-dtype fp8", f"{VLLM} --kv-cache-dtype fp8_e5m2", DENSE, "dtype differs"),
        (VLLM, f"{VLLM} {IDENTITY} a", DENSE, "model_identity is not set on context and a on generation"),
        (f"{VLLM} --kv-cache-dtype fp8", f"{VLLM} --kv-cache-dtype fp8 --dtype half", DENSE, "--dtype is bfloat16"),
        (VLLM, f"{VLLM} -tp 2 -dcp 2", V4, "opaque pages, but --decode-context-parallel-size is 1 on context"),
        (VLLM, f"{VLLM} {NO_HYBRID}", PLAIN | ALTERNATING, f"give context {NO_HYBRID} too"),
        (SGLANG, f"{SGLANG} --page-size 16", DENSE, "same --page-size"),
        (SGLANG, f"{SGLANG} --disaggregation-transfer-backend nixl", DENSE, "mooncake on prefill and nixl on decode"),
        (SGLANG, f"{SGLANG} --pp-size 2", DENSE, "1 or prefill's"),
        (f"{SGLANG} --tp 2", f"{SGLANG} --tp 3", DENSE | {"num_key_value_heads": 6}, "to divide the other's"),
        (VLLM, SGLANG, DENSE, "only with SGLang"),
        (FERRIED, SGLANG, DENSE, "kvferry on prefill and mooncake on decode"),
        (FERRIED, f"{FERRIED} --kv-cache-dtype fp8_e4m3", DENSE, "dtype differs"),
        (VLLM, FERRIED, HYBRID, "recurrent state, and only full attention and MLA cross"),
        (FERRIED, VLLM, PLAIN | ALTERNATING, "a sliding window, and only full attention and MLA cross"),
        (f"{VLLM} {IDENTITY} a", FERRIED, DENSE, "model_identity is a on context and not set on generation"),
    ],
)
def test_sides_that_each_start_but_cannot_exchange_a_cache_fail(check, context, generation, model, words):
    finished = check(context, generation, model)
    assert finished.returncode == 1
    assert words in finished.stderr


def test_an_empty_model_identity_in_a_serving_file_is_none(tmp_path):
    sections = {
        "context_servers": {"cache_transceiver_config": {"backend": "auto", "model_identity": ""}},
        "generation_servers": {"cache_transceiver_config": {"backend": "auto"}},
    }
    finished = kvferry("check", write_yaml(tmp_path, sections), "--model", write_model(tmp_path, DENSE), "--plan-only")
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize(
    ("context", "generation", "model"),
    [
        (f"{FERRIED} --tp 2", f"{FERRIED} --tp 3 --pp-size 2 --page-size 16", DENSE | {"num_key_value_heads": 6}),
        (f"{FERRIED} --tp 4 --attn-dp-size 2", f"{FERRIED} --dp-size 2", MLA),
        (f"{FERRIED} --tp 2 --dp-size 2 --enable-dp-attention", FERRIED, HYBRID),
        (FERRIED, f"{VLLM} -tp 2", MLA),
        (f"{VLLM} {IDENTITY} a", f"""KVFERRY_SGLANG_CONFIG='{{"model_identity": "a"}}' {FERRIED}""", DENSE),
        (f"{SGLANG} --dp-size 2 --enable-memory-saver", f"SGLANG_DISAGG_STAGING_BUFFER=1 {SGLANG}", DENSE),
    ],
)
def test_each_transfer_backend_of_sglang_has_only_its_own_rules(check, context, generation, model):
    finished = check(context, generation, model)
    assert finished.returncode == 0, finished.stderr


def test_kvferrys_settings_in_sglang_are_followed():
    line = f"""KVFERRY_SGLANG_CONFIG='{{"backend": "tcp", "timeout_s": 5, "staging_mb": 8}}' {FERRIED}"""
    deployment = load_deployment(None, None, line, line)
    config = deployment.transceiver_config(deployment.sides["generation"])
    assert (config.backend, config.timeout_s, config.staging_mb) == ("tcp", 5, 8)


def test_vllm_may_differ_in_what_sglang_may_not(check):
    assert check(f"{VLLM} -tp 2", f"{VLLM} -pp 2 --block-size 64").returncode == 0


@pytest.mark.parametrize(
    ("context", "generation", "model"),
    [
        ("-tp 2", "-tp 4 -dcp 4", MLA),
        ("-tp 2 --kv-cache-dtype nvfp4", "--kv-cache-dtype nvfp4", DENSE),
        ("-tp 2", "--block-size 512", V4),
        ("-tp 2 -dcp 2", "-tp 4 -dcp 2", V4),
        ("-tp 2", "", MINIMAX_M3),
        ("", "--speculative-config.method ngram", HYBRID),
        (NO_HYBRID, "", PLAIN | ALTERNATING),
        ("", NO_HYBRID, DENSE),
        ("--served-model-name a", "--served-model-name b", DENSE),
        (f"{IDENTITY} a --kv-cache-dtype fp8", f"{IDENTITY} a --kv-cache-dtype fp8 --dtype half -q fp8", DENSE),
    ],
)
def test_what_the_connector_supports_passes_without_a_warning(check, context, generation, model):
    finished = check(f"{VLLM} {context}", f"{VLLM} {generation}", model)
    assert finished.returncode == 0, finished.stderr
    assert "warning" not in finished.stderr


@pytest.mark.parametrize(("dcp", "tp", "cp"), [(1, 8, 1), (2, 4, 2), (8, 1, 8)])
def test_prefill_context_parallelism_adds_ranks_that_repeat_the_cache(scenario, dcp, tp, cp):
    topology = scenario(f"{VLLM} -tp 4 -pcp 2 -dcp {dcp}", VLLM, SPARSE).sending.side.topology
    assert (topology.tp, topology.cp) == (tp, cp)


@pytest.mark.parametrize("flag", ["--revision", "--quantization"])
def test_sides_that_may_load_other_weights_get_a_warning(check, flag):
    finished = check(VLLM, f"{VLLM} {flag} x")
    assert finished.returncode == 0
    assert f"warning: {flag} is not set on context and x on generation" in finished.stderr
    assert "warning" not in check(f"{VLLM} {flag} x", f"{VLLM} {flag} x").stderr


def test_a_recipe_for_another_connector_or_version_gets_warnings_and_is_still_checked(tmp_path):
    flags = {"block-size": 1, "attention-config": '{"hisparse_config": {"device_buffer_size": 4096}}'}
    path = write_yaml(tmp_path, recipe("vllm", {}, flags))
    finished = kvferry("check", path, "--model", write_model(tmp_path, MLA), "--plan-only")
    assert finished.returncode == 0
    assert "warning: backend.vllm_config.decode.attention-config.hisparse_config: KVFerryConnector" in finished.stderr
    assert "warning: backend.vllm_config.decode.block-size: " in finished.stderr


def test_a_flag_that_may_change_the_cache_is_not_called_harmless(check):
    line = f"{VLLM} --hf-overrides {{}}"
    harmless, unknown = check(line, f"{line} --port 1").stderr.splitlines()
    assert harmless.endswith("do not affect the transfer: --port")
    assert unknown.endswith("leaves them out: --hf-overrides")


def test_a_request_arrives_whole_in_vllms_layout(scenario):
    result = transfer_and_verify(scenario(f"{VLLM} -tp 2", f"{VLLM} -dp 4 --block-size 48"))
    assert result.errors == []


@pytest.mark.parametrize(
    ("flags", "topology", "num_instances"),
    [
        ("--tp 8 --attn-dp-size 2", Topology(tp=8, attention_dp=True, attention_tp=4), 1),
        ("--tp 8 --dp-size 2 --enable-dp-attention", Topology(tp=8, attention_dp=True, attention_tp=4), 1),
        ("--tp 4 --attn-dp-size 4", Topology(tp=4, attention_dp=True), 1),
        ("--tp 8 --attn-dp-size 2 --dcp-size 2", Topology(4, 1, 2, True, 1, attention_tp=2), 1),
        ("--tp 4 --dp-size 2", Topology(tp=4), 2),
    ],
)
def test_sglangs_attention_dp_groups_are_one_instance(scenario, flags, topology, num_instances):
    built = scenario(SGLANG, f"{SGLANG} {flags}", MLA)
    assert (built.receiving.side.topology, built.num_receiving_instances) == (topology, num_instances)


def test_a_request_arrives_whole_in_each_of_sglangs_dp_groups(scenario):
    result = transfer_and_verify(scenario(SGLANG, f"{SGLANG} --tp 4 --attn-dp-size 2"))
    assert result.errors == []
    assert [(read.trip, read.receiver) for read in result.reads] == [(0, 0), (0, 1), (1, 2), (1, 3)]
    assert "tp 4 with attention DP in groups of 2" in "".join(result.lines())
