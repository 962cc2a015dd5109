"""Real SGLang workers behind the front end, on both sides or opposite vLLM, give the answers of one model."""

import functools
import http.client
import json
import os
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from kvferry.engines import rooms
from kvferry.engines.ticket import TicketIssuer
from kvferry.keys import Keys
from kvferry.serve import sglang_api
from kvferry.serve.http import bind
from tests.engines.sglang import servers as sglang
from tests.engines.sglang.models import TINY, TOLERANCE
from tests.engines.transformers import tiny
from tests.engines.vllm import servers as vllm
from tests.engines.vllm.conftest import model
from tests.engines.vllm.deployments import TinyModel
from tests.serve.plugins import spoil_by_length
from tests.serve.prompts import varied_prompts
from tests.serve.service import COMMAND, eventually, fetch, metric, running, serve, write

__all__ = ["model"]
pytestmark = sglang.MARKS

KEY = "a test key"
CONFIG = {"dtype": "float32", "max_seq_len": 1024, "max_batch_size": 8, "max_retries": 0, "cuda_graph_config": None}
CONFIG["cache_transceiver_config"] = {"kv_transfer_timeout_ms": 40_000}
CHUNKED = {"enable_chunked_prefill": True, "max_num_tokens": 32}
SIDES = {
    ("sglang", "context"): CHUNKED | {"kv_cache_config": {"max_tokens": 4096, "tokens_per_block": 1}},
    ("sglang", "generation"): {"kv_cache_config": {"max_tokens": 4096, "tokens_per_block": 4}},
    ("vllm", "context"): CHUNKED,
    ("vllm", "generation"): {},
    ("transformers", "context"): {},
    ("transformers", "generation"): {},
}
ARGUMENTS = {
    "sglang": "-- --device=cpu --attention-backend=torch_native --mem-fraction-static=0.9 --sleep-on-idle"
    " --disaggregation-decode-retraction-backup=cpu_tensor",
    # The RoPE kernel of vLLM 0.32 for CPUs takes the wrong stride for MLA's query.
    "vllm": f"-- --gpu-memory-utilization=0.05 --kv-cache-memory-bytes={256 << 20}"
    ' --compilation-config={"custom_ops":["none"]}',
    "transformers": "--device=cpu",
}
WITH_VLLM = [pytest.mark.vllm, pytest.mark.skipif(not vllm.VLLM, reason=vllm.NO_VLLM)]
CASES = [
    pytest.param((name, *engines), id=f"{name}-{'-to-'.join(engines)}", marks=WITH_VLLM if "vllm" in engines else ())
    for name, *engines in [
        ("smollm", "sglang", "sglang"),
        ("smollm", "vllm", "sglang"),
        ("smollm", "sglang", "vllm"),
        ("smollm", "transformers", "sglang"),
        ("smollm", "sglang", "transformers"),
        ("mla", "sglang", "sglang"),
        ("mla", "vllm", "sglang"),
        ("mla", "sglang", "vllm"),
    ]
]
PROMPTS = ["A", *varied_prompts(5)]
DELAYS_S = (0.01, 0.05, 0.2, 1)
"""After which clients leave. Only their requests may find an offer gone."""


class Aggregated:
    """The whole model in this process."""

    def __init__(self, path):
        self.path = str(path)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype="float32")

    @functools.cache  # noqa: B019
    def answer(self, prompt, count):
        """The greedy tokens, their text, and the two largest log-probabilities at each."""
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt)
        tokens = tiny.greedy(self.model, ids, count)
        with torch.no_grad():
            logits = self.model(torch.tensor([ids + tokens[:-1]])).logits[0, len(ids) - 1 :]
        return tokens, self.tokenizer.decode(tokens, skip_special_tokens=True), logits.log_softmax(1).topk(2)[0].numpy()


@pytest.fixture(scope="module")
def aggregated(tmp_path_factory, model):
    @functools.cache
    def load(name):
        if name == "smollm":
            return Aggregated(model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        model_type, fields = TINY[name]
        fields = fields | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
        path = TinyModel(tmp_path_factory.mktemp(name), model_type, tie_word_embeddings=False, **fields).path
        tokenizer.save_pretrained(path)
        return Aggregated(path)

    return load


def environment(folder):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    setup = replace(sglang.CPU, plugins=(Path(spoil_by_length.__file__),))
    return inherited | vllm.ENVIRONMENT | vllm.CPU.environment | sglang.environment(folder, setup)


@pytest.fixture(scope="module", params=CASES)
def service(request, tmp_path_factory, aggregated):
    name, *names = request.param
    engines = dict(zip(["context", "generation"], names, strict=True))
    folder, reference = tmp_path_factory.mktemp("service"), aggregated(name)
    env = environment(folder)
    with sglang.loopback_only(), ExitStack() as stack:
        config = CONFIG | {"model": reference.path}
        for role, engine in engines.items():
            config[f"{role}_servers"] = dict(SIDES[engine, role])
        if set(names) == {"sglang"}:
            arguments = ["--engine", "sglang", *ARGUMENTS["sglang"].split()]
        else:
            arguments = ["--attach"]
            for role in engines:
                _, port = stack.enter_context(bind("127.0.0.1", 0)).getsockname()
                config[f"{role}_servers"]["urls"] = [f"127.0.0.1:{port}"]
        path = write(folder, config)
        for role, engine in engines.items() if "--attach" in arguments else ():
            worker = ["--role", role, "--api-key", KEY, "--engine", engine, *ARGUMENTS[engine].split()]
            stack.enter_context(running([*COMMAND, "-c", path, *worker], env=env))
        service = stack.enter_context(serve("-c", path, *arguments, key=KEY, start_s=900, env=env))
        service.engines, service.reference = engines, reference
        yield service


def choices(service, route="completions", **fields):
    """The one choice of the answer, or of each of its chunks."""
    status, text = fetch(f"{service.url}/v1/{route}", {"temperature": 0, "max_tokens": 6} | fields, KEY)
    assert status == 200, text
    bodies = [line[6:] for line in text.splitlines() if line.startswith("data: {")] if fields.get("stream") else [text]
    return [json.loads(body)["choices"][0] for body in bodies]


def difference(service, prompt, max_tokens=6, **fields):
    """The largest gap to the aggregated run's log-probabilities. Infinite for other text."""
    parts = choices(service, prompt=prompt, max_tokens=max_tokens, logprobs=2, **fields)
    _, text, expected = service.reference.answer(prompt, max_tokens)
    if "".join(part["text"] for part in parts) != text:
        return np.inf
    parts = [part for part in parts if part["logprobs"]]
    chosen = [value for part in parts for value in part["logprobs"]["token_logprobs"]]
    likeliest = [sorted(top.values(), reverse=True) for part in parts for top in part["logprobs"]["top_logprobs"]]
    return max(np.abs(expected[:, 0] - chosen).max(), np.abs(expected - likeliest).max())


@pytest.mark.parametrize("stream", [False, True])
def test_completions_are_the_aggregated_ones(service, stream):
    for prompt in PROMPTS:
        assert difference(service, prompt, stream=stream) < TOLERANCE, prompt


def test_so_are_many_at_once(service):
    assert max(vllm.each(lambda prompt: difference(service, prompt), PROMPTS * 2)) < TOLERANCE


def test_the_control_with_a_spoilt_cache_is_not(service):
    ids = service.reference.tokenizer.encode(" ".join(reversed(PROMPTS)))
    assert difference(service, tuple(ids[1 : spoil_by_length.NUM_TOKENS])) < TOLERANCE
    assert difference(service, tuple(ids[: spoil_by_length.NUM_TOKENS])) > 10 * TOLERANCE


@pytest.mark.parametrize("stream", [False, True])
def test_chat(service, stream):
    messages = [{"role": "user", "content": "Say hi."}]
    prompt = service.reference.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    _, text, expected = service.reference.answer(prompt, 6)
    parts = choices(service, "chat/completions", messages=messages, logprobs=True, stream=stream)
    assert "".join(part["delta" if stream else "message"].get("content") or "" for part in parts) == text
    logprobs = [token["logprob"] for part in parts if part["logprobs"] for token in part["logprobs"]["content"]]
    assert logprobs == pytest.approx(expected[:, 0].tolist(), abs=TOLERANCE)


def test_an_answer_may_end_at_its_first_or_second_token(service):
    prompt, tokenizer = PROMPTS[2], service.reference.tokenizer
    assert max(difference(service, prompt, count) for count in (1, 2)) < TOLERANCE
    _, first, _ = service.reference.answer(prompt, 1)
    for fields in ({"stop": first}, {"logit_bias": {tokenizer.eos_token_id: 100}}):
        [choice] = choices(service, prompt=prompt, **fields)
        assert (choice["text"], choice["finish_reason"]) == ("", "stop"), fields


def test_sampling_settings_hold_from_the_first_token_on(service):
    prompt, word = PROMPTS[2], service.reference.tokenizer.encode(" ferry")[0]
    assert service.complete(prompt, 3, logit_bias={word: 100}) == service.reference.tokenizer.decode([word] * 3)
    assert difference(service, prompt, temperature=1.5, top_k=1) < TOLERANCE
    # No seed: SGLang needs a compiled kernel for it.
    assert len({service.complete(prompt, 6, temperature=2, ignore_eos=True) for _ in range(3)}) > 1


def test_clients_that_leave_harm_nobody(service):
    body = json.dumps({"prompt": PROMPTS[1] * 2, "max_tokens": 500, "ignore_eos": True})
    for delay_s in DELAYS_S:
        with closing(http.client.HTTPConnection(service.url.removeprefix("http://"))) as connection:
            connection.request("POST", "/v1/completions", body, {"Authorization": f"Bearer {KEY}"})
            time.sleep(delay_s)
    assert difference(service, PROMPTS[1]) < TOLERANCE


def test_every_page_comes_back_and_prompts_were_not_recomputed(service):
    for role, engine in service.engines.items():
        url = f"http://{service.workers(role)[0]['url']}"
        if engine == "sglang":  # it flushes only when no request is left, and stops if a page is then missing
            eventually(lambda url=url: fetch(f"{url}/flush_cache", key=KEY)[0] == 200)
        else:
            gauge = "vllm:kv_cache_usage_perc" if engine == "vllm" else "kvferry_worker_blocks_held"
            # A vLLM prefill keeps the offer of a client that has left until it times out.
            eventually(lambda gauge=gauge, role=role: not service.worker_metric(gauge, role), 60)
            page = fetch(f"{url}/metrics", key=KEY)[1]
            assert metric(page, "vllm:kvferry_recomputes_total") <= len(DELAYS_S)


def test_a_vllm_decode_that_recomputes_ends_sglangs_prefill(service):
    if service.engines != {"context": "sglang", "generation": "vllm"}:
        pytest.skip("only a vLLM decode recomputes")
    prefill, decode = (f"http://{worker['url']}" for worker in service.workers())
    port = json.loads(fetch(f"{prefill}/server_info", key=KEY)[1])["disaggregation_bootstrap_port"]
    offered, other = [5, 6, 7], [5, 6, 8]
    ticket = TicketIssuer(Keys(), 60).issue("9", f"127.0.0.1:{port}", 3, rooms.prompt_tag(offered))
    calls = {
        f"{prefill}/generate": sglang.generation(offered, stream=True, **rooms.request_fields("127.0.0.1", port, 9)),
        f"{decode}/v1/completions": {"prompt": other, "max_tokens": 2, "kv_transfer_params": ticket},
    }
    (_, events), (status, _) = vllm.each(lambda url: fetch(url, calls[url], KEY), calls)
    error = sglang_api.EventReader()(events.splitlines()[0].removeprefix("data: ").encode()).error
    assert (status, error["handoff_ended"]) == (200, True)
    assert "no progress" not in error["message"]


def test_sglang_serves_a_file_without_context_servers(aggregated, tmp_path):
    reference = aggregated("smollm")
    sides = {"context_servers": {"num_instances": 0}, "generation_servers": SIDES["sglang", "generation"]}
    arguments = ["-c", write(tmp_path, CONFIG | sides | {"model": reference.path}), "--engine", "sglang"]
    flags = ARGUMENTS["sglang"].split()[:-1]
    with sglang.loopback_only(), serve(*arguments, *flags, key=KEY, start_s=900, env=environment(tmp_path)) as service:
        service.reference = reference
        assert max(difference(service, prompt) for prompt in PROMPTS) < TOLERANCE
