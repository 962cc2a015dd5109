"""Whole deployments: TensorRT-LLM's own files, a real model, workers that are attached, and workers that die."""

import asyncio
import functools
import json
import os
import random
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import pytest
import transformers

from kvferry.cli.commands.generate import DEFAULT_MODEL
from kvferry.serve.http import bind
from tests.engines.transformers import tiny
from tests.serve import lm_eval
from tests.serve.in_process import serve_in_process
from tests.serve.prompts import varied_prompts
from tests.serve.service import COMMAND, CONFIGS, eventually, needs_configs, running, serve, write

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

DEEPSEEK_FILES = [
    path
    for path in sorted(CONFIGS.glob("disagg_*.yaml"))
    if "DeepSeek-V3-Lite" in path.read_text() and "pp2" not in path.name and "conditional" not in path.name
]
# UCX and NIXL do not survive a fork of a process that has used them, and the last file has no context servers.
RUN_BY_COMMAND = [path for path in DEEPSEEK_FILES if path.stem.endswith(("_ucx", "_nixl", "_gen_only"))]
RUN_IN_PROCESS = [path for path in DEEPSEEK_FILES if path not in RUN_BY_COMMAND]


def short_name(path):
    return path.stem.removeprefix("disagg_config_")


def check_deepseek(service, deepseek, path):
    prompts = [f"Request {n}. " + "The cache crosses. " * n for n in range(4)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(service.complete, prompts, [8] * 4)) == [deepseek.text(p, 8) for p in prompts]
    assert bool(service.moved()) == ("gen_only" not in path.name)


@needs_configs
@pytest.mark.parametrize("path", RUN_IN_PROCESS, ids=short_name)
def test_a_deepseek_file_serves_the_aggregated_output(path, deepseek):
    notices = serve_in_process(path, deepseek.folder, lambda service: check_deepseek(service, deepseek, path))
    assert ("speculative_config.decoding_type" in " ".join(notices)) == ("mtp" in path.name)


@needs_configs
@pytest.mark.parametrize("path", RUN_BY_COMMAND, ids=short_name)
def test_the_command_serves_a_deepseek_file_and_gives_its_notices_once(path, deepseek, capfd):
    with serve("-c", str(path), "--model", deepseek.folder) as service:
        check_deepseek(service, deepseek, path)
    assert capfd.readouterr().err.count("disable_overlap_scheduler") == 1


@pytest.fixture(scope="module")
def smollm2_text():
    """Prompt -> the 8 greedy tokens that transformers alone gives, as text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype="float32")

    @functools.cache
    def text(prompt):
        return tokenizer.decode(tiny.greedy(model, tokenizer.encode(prompt), 8), skip_special_tokens=True)

    return text


def check_smollm2(service, smollm2_text, num_prompts):
    prompts = varied_prompts(num_prompts)
    with ThreadPoolExecutor(1) as thread:
        texts = thread.map(service.complete, prompts, [8] * num_prompts)
        expected = [smollm2_text(prompt) for prompt in prompts]
        assert list(texts) == expected
    assert len(set(expected)) > 0.8 * num_prompts
    assert service.moved()


def test_smollm2_gives_the_greedy_text_of_transformers(smollm2_text):
    with serve("--model", DEFAULT_MODEL) as service:
        check_smollm2(service, smollm2_text, 50)


def test_smollm2_gives_the_same_text_after_a_prefill_on_three_ranks(smollm2_text, tmp_path):
    path = Path(write(tmp_path, {"context_servers": {"tensor_parallel_size": 3}, "generation_servers": {}}))
    serve_in_process(path, DEFAULT_MODEL, lambda service: check_smollm2(service, smollm2_text, 4))


@lm_eval.needs_lm_eval
def test_lm_eval_gives_the_scores_of_the_aggregated_server(llama, tmp_path):
    def path(name, context):
        (tmp_path / name).mkdir()
        config = {"schedule_style": "generation_first", "context_servers": context, "generation_servers": {}}
        return Path(write(tmp_path / name, config))

    def compare(split, alone):
        lm_eval.check_same_scores(tmp_path, llama.folder, (split.url, llama.folder), (alone.url, llama.folder))
        assert (bool(split.moved()), bool(alone.moved())) == (True, False)

    chunked = {"enable_chunked_prefill": True, "max_num_tokens": 16}
    with serve("-c", str(path("alone", {"num_instances": 0})), "--model", llama.folder) as alone:
        serve_in_process(path("split", chunked), llama.folder, lambda split: compare(split, alone))


def test_attached_workers_run_generation_first_with_chunks(llama, tmp_path):
    with bind("127.0.0.2", 0) as first, bind("127.0.0.3", 0) as second:
        config = {
            "model": llama.folder,
            "schedule_style": "generation_first",
            "cache_transceiver_config": {"backend": "tcp"},
            "context_servers": {
                "urls": ["{}:{}".format(*first.getsockname())],
                "enable_chunked_prefill": True,
                "max_num_tokens": 50,
            },
            "generation_servers": {"urls": ["{}:{}".format(*second.getsockname())], "max_batch_size": 2},
        }
        path = write(tmp_path, config)
        with (
            running([*COMMAND, "-c", path, "--role", "context"]) as context,
            running([*COMMAND, "-c", path, "--role", "generation"]),
        ):
            with serve("-c", path, "--attach") as service, ThreadPoolExecutor(6) as threads:
                prompts = [f"Chunk {n}. " * 9 * n for n in range(1, 7)]
                assert list(threads.map(service.complete, prompts, [8] * 6)) == [llama.text(p, 8) for p in prompts]
                assert 'moved_bytes_total{backend="tcp"}' in service.get("/metrics")
                assert service.complete(prompts[3], 9, logit_bias={tiny.EOS: 100}) == ""
                eventually(service.idle, 10)
            assert context.poll() is None


def test_a_worker_that_cannot_start_stops_the_service(llama, tmp_path):
    path = write(tmp_path, {"context_servers": {"tensor_parallel_size": 3}, "generation_servers": {}})
    command = [*COMMAND, "-c", path, "--model", llama.folder, "--port", "0"]
    # This returns only when the workers, which share the pipes, have ended too.
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "does not divide" in done.stderr
    assert "Traceback" not in done.stderr


def serve_with_a_spare(role, schedule, llama, folder):
    config = {"schedule_style": schedule, "max_batch_size": 8, "context_servers": {}, "generation_servers": {}}
    config[f"{role}_servers"] = {"num_instances": 2}
    return serve("-c", write(folder, config), "--model", llama.folder)


@pytest.fixture(scope="module")
def two_generation_workers(llama, tmp_path_factory):
    """Shared, so each test must leave its workers healthy and idle."""
    with serve_with_a_spare("generation", "context_first", llama, tmp_path_factory.mktemp("config")) as service:
        yield service


@pytest.fixture
def two_context_workers(llama, tmp_path):
    with serve_with_a_spare("context", "generation_first", llama, tmp_path) as service:
        yield service


def test_a_worker_with_a_frozen_rank_leaves_the_rotation_and_returns(two_generation_workers, llama):
    service = two_generation_workers
    rank = service.first_rank_pid("generation")
    os.kill(rank, signal.SIGSTOP)
    try:
        assert [service.complete("Frozen", 6) for _ in range(2)] == [llama.text("Frozen", 6)] * 2
        assert [worker["healthy"] for worker in service.workers("generation")] == [False, True]
    finally:
        os.kill(rank, signal.SIGCONT)
    eventually(lambda: all(worker["healthy"] for worker in service.workers()))
    eventually(service.idle, 10)


async def storm(service, expected, kill):
    """500 requests, 32 at a time. Every fifth disconnects at some point, and `kill` is called at the 200th."""
    rng, seats, outcomes, latencies = random.Random(0), asyncio.Semaphore(32), Counter(), [0.2]

    async def ask(session, prompt, stream):
        body = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "stream": stream}
        async with session.post("/v1/completions", json=body) as response:
            text = await response.text()
        if text.startswith("data: "):
            *events, done = (line.removeprefix("data: ") for line in text.split("\n\n")[:-1])
            assert done == "[DONE]"
        else:
            events = [text]
        events = [json.loads(event) for event in events]
        if "error" in events[-1]:
            assert events[-1]["error"]["code"] == "worker_failed"
            return "clean error"
        assert "".join(event["choices"][0]["text"] for event in events) == expected[prompt]
        return "right"

    async def one(session, number):
        async with seats:
            if number == 200:
                kill()
            asking = ask(session, rng.choice(list(expected)), rng.random() < 0.5)
            began = time.monotonic()
            patience = rng.uniform(0, latencies[-1]) if number % 5 == 4 else None  # anywhere in a request's life
            try:
                outcomes[await asyncio.wait_for(asking, patience)] += 1
                latencies.append(time.monotonic() - began)
            except TimeoutError:
                outcomes["disconnected"] += 1

    async with aiohttp.ClientSession(service.url) as session:
        await asyncio.gather(*[one(session, number) for number in range(500)])
    return outcomes


@pytest.mark.parametrize("victim", ["generation", "context"])
def test_under_disconnects_and_a_killed_worker_every_answer_is_right_or_a_clean_error(victim, llama, request):
    service = request.getfixturevalue(f"two_{victim}_workers")
    prompts = [f"Storm {n}. " * n for n in range(1, 21)]
    expected = {prompt: llama.text(prompt, 6) for prompt in prompts}
    pid = service.workers(victim)[0]["pid"]
    outcomes = asyncio.run(storm(service, expected, lambda: os.kill(pid, signal.SIGKILL)))
    assert outcomes["clean error"] <= 8, outcomes  # only those that were streaming from the victim
    assert outcomes["right"] >= 392, outcomes
    assert outcomes["disconnected"] > 50, outcomes
    eventually(lambda: all(worker["healthy"] and worker["pid"] != pid for worker in service.workers()), 200)
    eventually(service.idle, 10)
    assert [service.complete(prompt, 6) for prompt in expected] == list(expected.values())
