"""Other kinds of cache on real vLLM servers: tiny models with random weights, compared by log-probability."""

import json
import os
import random
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.engines.vllm.deployments import MARKS, TOLERANCE, TinyModel, difference
from tests.engines.vllm.proxy import PROXIED, Proxy
from tests.engines.vllm.servers import CPU, ENVIRONMENT, completion, each, ferry, running, wait_for
from tests.engines.vllm.test_smollm import WARM_UP

pytestmark = MARKS

TIMEOUT_S = 45
MLA = {"first_k_dense_replace": 2, "q_lora_rank": 64, "kv_lora_rank": 512, "num_key_value_heads": 4}
MAMBA = {"head_dim": 32, "mamba_d_ssm": 128, "mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16}
MAMBA |= {"mamba_n_groups": 1, "mamba_chunk_size": 32}
WINDOW = {"head_dim": 32, "sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
CHUNKED = {"head_dim": 32, "attention_chunk_size": 64, "no_rope_layers": [1, 0], "intermediate_size_mlp": 256}
CHUNKED |= {"moe_layers": [], "interleave_moe_layer_step": 0, "num_local_experts": 2}
DELTA = {"head_dim": 128, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
DELTA |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
TP2, PP2 = "--tensor-parallel-size=2", f"--pipeline-parallel-size=2 {WARM_UP}"
# Two faults of vLLM 0.32's CPU kernels, with or without a connector: RoPE takes the wrong stride for MLA's query,
# and the Mamba scan cannot checkpoint inside a chunk of more than one block.
TORCH_OPS = '--compilation-config={"custom_ops":["none"]}'
CHUNKS = "--block-size={0} --max-num-batched-tokens={0}"
FLAGS = f"--dtype=float32 --skip-tokenizer-init --kv-cache-memory-bytes={128 << 20} {PROXIED}"


@dataclass(frozen=True)
class Case:
    model_type: str
    fields: dict
    first_flags: str
    second_flags: str
    policy: str = "fail"  # of the second server
    left: int = 1  # tokens left to decode
    unknown: str = ""  # see unknown_layout.py


CASES = {
    "mla": Case("deepseek_v3", MLA, TORCH_OPS, f"{TORCH_OPS} {TP2}", left=0),
    "mamba": Case("falcon_h1", MAMBA, CHUNKS.format(32), f"{CHUNKS.format(64)} {TP2}", policy="recompute"),
    "window": Case("llama", WINDOW, "--block-size=32", "--block-size=64"),
    "chunked": Case("llama4_text", CHUNKED, "--block-size=32", "--block-size=64"),
    "opaque-state": Case("falcon_h1", MAMBA, CHUNKS.format(32), CHUNKS.format(64), unknown="MambaSpec"),
    "opaque-pages": Case("llama", WINDOW, "--block-size=32", f"--block-size=32 {PP2}", unknown="Spec"),
}


def prompt_of(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(3, 512), k=length)


def alone(server, prompt, **options):
    """The answer of one server, with no help from its prefix cache."""
    return server.complete(prompt, cache_salt=str(random.random()), **options)


def start(folder, case):
    """A context of the case's two servers."""
    model = TinyModel(folder, case.model_type, **case.fields)
    shutil.copy(Path(__file__).with_name("unknown_layout.py"), folder)
    path = os.pathsep.join([ENVIRONMENT["PYTHONPATH"], str(folder)])
    environment = CPU.environment | {"PYTHONPATH": path, "UNKNOWN_SPEC": case.unknown}
    setup = replace(CPU, flags=f"{CPU.flags} {FLAGS}", environment=environment)
    module = {"kv_connector_module_path": "unknown_layout"} if case.unknown else {}
    first = ferry(timeout_s=TIMEOUT_S) | module, case.first_flags, setup
    second = ferry(policy=case.policy, timeout_s=TIMEOUT_S) | module, case.second_flags, setup
    return running(folder, model.path, first=first, second=second)


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    case = CASES[request.param]
    with start(tmp_path_factory.mktemp(request.param), case) as (first, second):
        yield SimpleNamespace(first=first, second=second, **vars(case))


def test_one_line_says_that_pages_are_opaque(case):
    assert case.first.log.read_text().count("as opaque pages") == bool(case.unknown)


def test_the_answer_depends_on_early_context(case):
    prompt = prompt_of(130)
    assert difference(alone(case.first, prompt), alone(case.first, [7, *prompt[1:]])) > 5 * TOLERANCE


@pytest.mark.parametrize("backwards", [False, True])
def test_every_length_across_two_blocks_gives_the_aggregated_answer(case, backwards):
    prefill, decode = (case.second, case.first) if backwards else (case.first, case.second)
    prompts, hits = [prompt_of(length, backwards) for length in range(1, 131)], decode.external_hits()

    def gap(prompt):
        answer = decode.complete(prompt, prefill.prefill(prompt), max_tokens=3)
        return difference(answer, alone(case.first, prompt, max_tokens=3))

    gaps = each(gap, prompts)
    assert {len(prompt): gap for prompt, gap in zip(prompts, gaps, strict=True) if not gap < TOLERANCE} == {}
    assert decode.external_hits() - hits == sum(len(prompt) - case.left for prompt in prompts)


@pytest.mark.parametrize("backwards", [False, True])
def test_a_streamed_cache_gives_the_aggregated_answer(case, backwards):
    proxy = Proxy(case.second, case.first) if backwards else Proxy(case.first, case.second)
    prompts = [prompt_of(length, f"streamed {backwards}") for length in (2, 32, 33, 64, 65, 66, 129, 200, 333)]
    for exchange in each(proxy.stream, prompts):
        assert exchange.was_loaded
        assert difference(exchange.answer, alone(case.first, exchange.prompt)) < TOLERANCE


def test_loaded_blocks_make_a_sound_prefix_cache(case):
    """At 120 tokens the window begins inside the second block of 64, and at 80 inside the first."""
    for length in (80, 120, 129):
        prompt = prompt_of(length, "prefix")
        case.second.complete(prompt, case.first.prefill(prompt))
        for shared in (65, length):
            other = prompt[:shared] + prompt_of(9)
            assert difference(case.second.complete(other), alone(case.first, other)) < TOLERANCE
            other = prompt[:shared] + prompt_of(70)
            answer = case.second.complete(other, case.first.prefill(other))
            assert difference(answer, alone(case.first, other)) < TOLERANCE


def test_decode_survives_aborts_and_a_killed_prefill(case):
    """Last of a case: it ends the first server."""
    prefill, decode = case.first, case.second
    prompts = [prompt_of(40 + i, "abort") for i in range(120)]
    expected = each(lambda prompt: alone(prefill, prompt), prompts)

    def ask(i, params):
        if i % 2:
            connection = decode.begin("/v1/completions", completion(prompts[i], params, max_tokens=2000))
            time.sleep(i % 10 * 0.02)
            return connection.close()
        return decode.call("/v1/completions", completion(prompts[i], params))

    def is_right(i, reply):
        return reply[0] == 200 and difference(json.loads(reply[1]), expected[i]) < TOLERANCE

    replies = each(lambda i: ask(i, prefill.prefill(prompts[i])), range(100), threads=32)
    assert all(is_right(i, replies[i]) for i in range(0, 100, 2))
    decode.wait_for_every_block()
    prefill.wait_for_every_block(TIMEOUT_S + 15)

    # Frozen, prefill cannot finish any load, so all of them are under way when it dies.
    tickets = each(prefill.prefill, prompts[100:])
    prefill.signal(signal.SIGSTOP)
    with ThreadPoolExecutor(20) as pool:
        replies = pool.map(ask, range(100, 120), tickets)
        wait_for(lambda: decode.metric("num_requests_kv_fetch_by_stage", stage="in_progress") == 10, 30, "the loads")
        prefill.kill()
        replies = dict(zip(range(100, 120), replies, strict=True))
    for i in range(100, 120, 2):
        if case.policy == "recompute":
            assert is_right(i, replies[i])
        else:
            assert replies[i][0] == 500
    decode.wait_for_every_block()
    assert decode.metric("kvferry_transfers_total", kind="receive", outcome="failed") >= 10
    assert difference(decode.complete(prompts[100]), expected[100]) < TOLERANCE


def test_gated_delta_net_moves_as_opaque_pages_but_is_not_resharded(tmp_path):
    """The CPU runs it only in bfloat16. With these lengths a server takes the same steps whether or not it loads."""
    flags = "--dtype=bfloat16 --max-num-batched-tokens=64 --no-enable-prefix-caching"
    with start(tmp_path, Case("qwen3_next", DELTA, flags, f"{flags} {TP2}")) as (prefill, decode):
        for server in (prefill, decode):
            assert server.log.read_text().count("as opaque pages") == 1
            for prompt in (prompt_of(65), prompt_of(129)):
                assert difference(server.complete(prompt, server.prefill(prompt)), alone(server, prompt)) == 0
            assert server.external_hits() == 64 + 128

        prompt = prompt_of(70)
        status, _ = decode.call("/v1/completions", completion(prompt, prefill.prefill(prompt)))
        assert status == 500
        failure = re.search(r"receive of .* failed: (.*)", decode.log.read_text())[1]
        assert "--tensor-parallel-size=1" in failure
        assert "--tensor-parallel-size=2" in failure
        decode.wait_for_every_block()
        prefill.wait_for_every_block(TIMEOUT_S + 15)
