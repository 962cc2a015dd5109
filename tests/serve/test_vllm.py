"""Real vLLM workers behind the front end."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import transformers

from kvferry.cli.commands.generate import DEFAULT_MODEL
from kvferry.serve.http import bind
from tests.engines.transformers import tiny
from tests.engines.vllm.servers import CPU, ENVIRONMENT, NO_VLLM, VLLM
from tests.serve.prompts import varied_prompts
from tests.serve.service import COMMAND, eventually, running, serve, write

pytestmark = [pytest.mark.vllm, pytest.mark.skipif(not VLLM, reason=NO_VLLM), pytest.mark.timeout(900)]

CONFIG = {
    "model": DEFAULT_MODEL,
    "dtype": "float32",
    "max_seq_len": 1024,
    "max_batch_size": 8,
}
ENGINE = ["--engine", "vllm", "--", "--gpu-memory-utilization=0.05", f"--kv-cache-memory-bytes={256 << 20}"]
EAGER = {"cuda_graph_config": None}
PROMPTS = varied_prompts(5)


@pytest.fixture
def environment():
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return inherited | ENVIRONMENT | CPU.environment | {"PATH": f"{Path(VLLM).parent}:{os.environ['PATH']}"}


@pytest.fixture(scope="module")
def expected():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype="float32")
    tokens = [tiny.greedy(model, tokenizer.encode(prompt), 8) for prompt in PROMPTS]
    return [tokenizer.decode(ids, skip_special_tokens=True) for ids in tokens], sum(
        len(tokenizer.encode(p)) for p in PROMPTS
    )


def check(service, expected):
    texts, prompt_tokens = expected
    assert [service.complete(prompt, 8) for prompt in PROMPTS] == texts
    hits = "vllm:external_prefix_cache_hits_total"  # decode would give the same text after a prefill of its own
    eventually(lambda: service.worker_metric(hits, "generation") >= prompt_tokens - len(PROMPTS))


def test_vllm_with_no_tokenizer_and_with_pipeline_parallelism_on_context(expected, environment, tmp_path):
    # On a CPU, vLLM 0.32 runs a pipeline only after a warm-up that --enforce-eager skips. Tracing alone is quickest.
    traced = '--compilation-config={"mode": 2, "backend": "eager"}'
    context = {"pipeline_parallel_size": 2, "enable_chunked_prefill": True, "max_num_tokens": 32}
    path = write(tmp_path, CONFIG | {"context_servers": context, "generation_servers": EAGER})
    flags = [*ENGINE, traced, "--skip-tokenizer-init"]
    with serve("-c", path, *flags, key="a test key", start_s=800, env=environment) as service:
        check(service, expected)
        assert service.complete(PROMPTS[0], 1) == expected[0][0][:1]
        eventually(lambda: not service.worker_metric("vllm:kv_cache_usage_perc"))


def test_a_transformers_prefill_feeds_a_vllm_decode(expected, environment, tmp_path):
    with ExitStack() as stack:
        first, second = (
            {"urls": ["{}:{}".format(*stack.enter_context(bind("127.0.0.1", 0)).getsockname())]} for _ in "12"
        )
        path = write(tmp_path, CONFIG | EAGER | {"context_servers": first, "generation_servers": second})
        stack.enter_context(running([*COMMAND, "-c", path, "--role", "context"], env=environment))
        stack.enter_context(running([*COMMAND, "-c", path, "--role", "generation", *ENGINE], env=environment))
        with serve("-c", path, "--attach", start_s=800) as service:
            check(service, expected)
            eventually(lambda: not service.worker_metric("kvferry_worker_blocks_held", "context"), 5)
