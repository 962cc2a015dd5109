"""Real vLLM workers behind a front end with generation_first. The reference is the context worker, asked alone."""

import json
import os
import signal
import time
import uuid
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.engines.vllm.deployments import MARKS
from tests.engines.vllm.servers import CPU, ENVIRONMENT, SMOL, VLLM
from tests.serve import relayed
from tests.serve.service import eventually, serve, write

pytestmark = MARKS

CONFIG = {"dtype": "float32", "max_seq_len": 1024, "max_batch_size": 8, "max_retries": 0, "cuda_graph_config": None}
CONFIG |= {"schedule_style": "generation_first", "generation_servers": {}}
CONFIG["context_servers"] = {"enable_chunked_prefill": True, "max_num_tokens": 64}
CONFIG["cache_transceiver_config"] = {"kv_transfer_timeout_ms": 600_000}  # so that an offer left open shows
FLAGS = f"--gpu-memory-utilization=0.05 --kv-cache-memory-bytes={256 << 20} --block-size=32"
FLAGS += " --enable-prompt-tokens-details"
COUNTING = ", ".join(map(str, range(1, 40))) + ", 4"
"""Three chunks long, and the next token is clear."""
COMPLETION = {"prompt": COUNTING}
CHAT = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    hub = pytest.importorskip("huggingface_hub", reason="downloads the model")
    model = hub.snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    folder = tmp_path_factory.mktemp("streaming")
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    env = inherited | ENVIRONMENT | CPU.environment | {"KVFERRY_VLLM": VLLM}
    env["PATH"] = f"{Path(VLLM).parent}:{env['PATH']}"
    arguments = ["-c", write(folder, CONFIG | {"model": model}), "--engine", "vllm", "--", *FLAGS.split()]
    with (folder / "log").open("w") as log, serve(*arguments, start_s=800, env=env, stderr=log) as service:
        service.log, service.alone = folder / "log", f"http://{service.workers('context')[0]['url']}"
        yield service


@pytest.fixture(autouse=True)
def all_is_streamed_and_every_block_comes_back(service):
    yield
    eventually(lambda: not any(worker["requests"] for worker in service.workers()))
    eventually(lambda: not service.worker_metric("vllm:kv_cache_usage_perc"))
    for warning in ("moves only after its prefill", "has not taken an open ticket", "no longer sent early"):
        assert warning not in service.log.read_text()


def uncached(fields):
    return fields | {"cache_salt": uuid.uuid4().hex}


@contextmanager
def sent(service, fields):
    """The connection of a greedy request. Leaving the block disconnects."""
    route = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    with closing(HTTPConnection(service.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("POST", route, json.dumps(uncached({"temperature": 0, "max_tokens": 6} | fields)))
        yield connection


@contextmanager
def frozen_decode(service):
    """Its API server alone, which then hands its engine no request."""
    pid = service.workers("generation")[0]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def texts(response):
    for line in response:
        if line.startswith(b"data: {"):
            (choice,) = json.loads(line[6:])["choices"]
            if text := choice["delta"]["content"] if "delta" in choice else choice["text"]:
                yield text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", [COMPLETION | {"logprobs": 2}, CHAT | {"logprobs": True}], ids=["text", "chat"])
def test_text_and_log_probabilities_are_one_servers_and_the_cache_moves(service, fields, stream):
    hits = "vllm:external_prefix_cache_hits_total"
    before = service.worker_metric(hits, "generation")
    answer = relayed.ask(service.url, uncached(fields | {"stream": stream}))
    assert answer == pytest.approx(relayed.ask(service.alone, uncached(fields | {"stream": stream})), abs=1e-3)
    eventually(lambda: service.worker_metric(hits, "generation") - before >= answer["/usage/prompt_tokens"] - 1)


@pytest.mark.parametrize("fields", [COMPLETION, CHAT], ids=["text", "chat"])
def test_the_first_token_needs_no_decode_and_is_not_repeated(service, fields):
    alone = relayed.ask(service.alone, fields)
    with frozen_decode(service), sent(service, fields | {"stream": True}) as connection:
        pieces = texts(connection.getresponse())
        first = next(pieces)
        os.kill(service.workers("generation")[0]["pid"], signal.SIGCONT)
        assert (
            first + "".join(pieces) == alone["/choices/0/text" if "prompt" in fields else "/choices/0/message/content"]
        )


def test_a_client_that_leaves_before_decode_has_its_request_leaves_no_block_held(service):
    with frozen_decode(service), sent(service, COMPLETION | {"stream": True}) as connection:
        next(texts(connection.getresponse()))


@pytest.mark.parametrize("stream", [False, True])
def test_nor_does_one_that_leaves_at_any_other_time(service, stream):
    for delay_s in [0, 0.01, 0.05, 0.2, 0.5, 1]:
        with sent(service, COMPLETION | {"max_tokens": 800, "ignore_eos": True, "stream": stream}):
            time.sleep(delay_s)


@pytest.mark.parametrize("fields", [{"min_tokens": 7}, {"top_p": 7}], ids=["by decode", "by both"])
def test_nor_does_a_request_that_is_refused(service, fields):
    assert relayed.send(service.url, uncached(COMPLETION | fields))[0] == 400
