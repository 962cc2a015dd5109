"""A chat of several turns through the front end and real vLLM workers."""

import json
import os
from pathlib import Path

import pytest
import transformers

from kvferry.cli.commands.generate import DEFAULT_MODEL
from tests.engines.transformers import tiny
from tests.engines.vllm.deployments import MARKS
from tests.engines.vllm.servers import CPU, ENVIRONMENT, VLLM
from tests.serve.service import eventually, fetch, metric, serve, write

pytestmark = MARKS

BLOCK, ANSWER_TOKENS = 32, 48
CONFIG = {
    "model": DEFAULT_MODEL,
    "dtype": "float32",
    "max_seq_len": 1024,
    "max_batch_size": 4,
    "max_retries": 0,
    "cuda_graph_config": None,
    "schedule_style": "generation_first",
    "kv_cache_config": {"tokens_per_block": BLOCK},
    "cache_transceiver_config": {"bidirectional_kv_xfer": True},
    "conditional_disagg_config": {"max_local_prefill_length": 16},
    "context_servers": {},
    "generation_servers": {"router": {"type": "kv_cache_aware"}},
}
FLAGS = ["--gpu-memory-utilization=0.05", f"--kv-cache-memory-bytes={128 << 20}"]
COMPUTED = "vllm:request_prefill_kv_computed_tokens_sum"


class Chat:
    """Checks each answer against transformers'."""

    def __init__(self, service):
        self.service, self.messages, self.num_tokens = service, [], 0
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype="float32")

    def say(self, text, stream=False):
        """The tokens that are new in the prompt, and those that prefill and decode have computed of it."""
        self.messages.append({"role": "user", "content": text})
        prompt = self.tokenizer.apply_chat_template(self.messages, add_generation_prompt=True)["input_ids"]
        before = self.computed()
        answer = self.ask(stream)
        assert answer == self.tokenizer.decode(tiny.greedy(self.model, prompt, ANSWER_TOKENS))
        self.messages.append({"role": "assistant", "content": answer})
        num_new, self.num_tokens = len(prompt) - self.num_tokens, len(prompt) + ANSWER_TOKENS
        return num_new, *(now - then for now, then in zip(self.computed(), before, strict=True))

    def ask(self, stream):
        body = {"messages": self.messages, "max_tokens": ANSWER_TOKENS, "temperature": 0, "stream": stream}
        status, text = fetch(f"{self.service.url}/v1/chat/completions", body)
        assert (status, "kvferry_turn" in text) == (200, False), text
        if not stream:
            return json.loads(text)["choices"][0]["message"]["content"]
        chunks = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
        return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)

    def computed(self):
        return [self.service.worker_metric(COMPUTED, role) for role in ("context", "generation")]


@pytest.fixture
def service(tmp_path):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    env = inherited | ENVIRONMENT | CPU.environment | {"KVFERRY_VLLM": VLLM, "TORCHDYNAMO_DISABLE": "1"}
    env["PATH"] = f"{Path(VLLM).parent}:{env['PATH']}"
    with serve("-c", write(tmp_path, CONFIG), "--engine", "vllm", "--", *FLAGS, start_s=800, env=env) as service:
        yield service


def test_no_turn_is_computed_twice(service):
    chat = Chat(service)
    num_new, on_prefill, _ = chat.say("Tell me a long story about a ferry that crosses a wide river.")
    assert on_prefill == num_new

    num_new, on_prefill, _ = chat.say(
        "Now describe the captain of that ferry in as much detail as you can.", stream=True
    )
    assert num_new <= on_prefill <= num_new + BLOCK

    num_new, on_prefill, on_decode = chat.say("Go on.", stream=True)
    assert on_prefill == 0
    assert num_new <= on_decode <= num_new + BLOCK

    num_new, on_prefill, _ = chat.say("Write a long description of the weather on the day of the last crossing.")
    assert num_new <= on_prefill <= num_new + BLOCK

    page = service.get("/metrics")
    assert metric(page, "kvferry_serve_local_prefills_total") == 1
    assert metric(page, 'kvferry_serve_turn_tickets_total{event="passed"}') == 2
    eventually(lambda: not service.worker_metric("vllm:kv_cache_usage_perc", "context"))
