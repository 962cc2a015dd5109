"""`kvferry generate`, as a user runs it."""

import json
import multiprocessing
import re
import shutil
import subprocess
import sys

import pytest
import torch

from kvferry.cli.commands.generate import DEFAULT_MODEL, command
from kvferry.engines.transformers.answer import answer
from kvferry.engines.transformers.pool import TransferPool
from kvferry.engines.transformers.settings import EngineSettings, ModelSource
from kvferry.engines.transformers.text import Tokenizer
from kvferry.errors import UsageError
from tests.engines.transformers import tiny

QUESTION = "Why is the sky blue?"


def generate(*arguments, before=""):
    program = f"{before}\nfrom kvferry.cli import main; main()"
    return subprocess.run(
        [sys.executable, "-c", program, "generate", *arguments], capture_output=True, text=True, check=False
    )


def as_json(*arguments):
    done = generate(QUESTION, "--json", "--max-tokens", "10", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def in_process(name, **settings):
    return answer(QUESTION, EngineSettings(ModelSource(name), device="cpu", **settings), 10, lambda text: None)


def chat_prompt(name):
    tokenizer = Tokenizer(ModelSource(name))
    return tokenizer.encode(tokenizer.render([{"role": "user", "content": QUESTION}]), special=False)


@pytest.mark.timeout(600)  # the first run downloads the model
@pytest.mark.slow
def test_a_real_model_gives_the_aggregated_tokens_and_a_zeroed_cache_does_not(monkeypatch):
    split = as_json("--device", "cpu")
    assert set(split) == {"text", "token_ids", "prompt_tokens", "bytes_moved", "backend"}
    assert "blue" in split["text"]
    assert split["backend"] == "shm"
    assert split["bytes_moved"] >= split["prompt_tokens"] * 30 * 2 * 3 * 64 * 4
    assert in_process(DEFAULT_MODEL, transfer=None).token_ids == split["token_ids"]

    if torch.version.cuda:
        pytest.skip("the control patches forked ranks, and a CUDA build of torch spawns them")
    store = TransferPool.store

    def store_zeros(pool, cache, allocation, start, stop):
        store(pool, cache, allocation, start, stop)
        if stop == split["prompt_tokens"]:
            for tensor in pool._tensors:
                tensor.zero_()

    monkeypatch.setattr(TransferPool, "store", store_zeros)
    zeroed = in_process(DEFAULT_MODEL).token_ids
    assert zeroed[0] == split["token_ids"][0]
    assert zeroed != split["token_ids"]


def test_the_answer_closes_with_bytes_backend_and_time(folder_of):
    done = generate(QUESTION, "--model", folder_of("llama"), "--backend", "tcp", "--max-tokens", "5")
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"moved [\d,]+ bytes of KV cache over tcp in [\d.]+ ms; 5 tokens generated", done.stdout)


def test_aggregated_moves_nothing_and_agrees_with_transformers(folder_of, capsys):
    command(QUESTION, model=folder_of("llama"), device="cpu", max_tokens=10, as_json=True, aggregated=True)
    result = json.loads(capsys.readouterr().out)
    assert result["token_ids"] == tiny.greedy(tiny.build("llama"), chat_prompt(folder_of("llama")), 10)
    assert (result["bytes_moved"], result["backend"]) == (0, None)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_ranks_can_be_spawned_as_they_are_for_cuda(folder_of, monkeypatch):
    expected = tiny.greedy(tiny.build("llama"), chat_prompt(folder_of("llama")), 10)
    spawn = multiprocessing.get_context("spawn")
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: spawn)
    assert in_process(folder_of("llama")).token_ids == expected


def test_a_reader_that_leaves_halfway_ends_the_answer_quietly(folder_of, caplog):
    shown = []

    def show(text):
        shown.append(text)
        if len(shown) == 3:
            raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        answer(QUESTION, EngineSettings(ModelSource(folder_of("llama")), device="cpu"), 10, show)
    assert not caplog.text


def test_a_truncated_checkpoint_is_named(folder_of, tmp_path):
    weights = shutil.copytree(folder_of("llama"), tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(UsageError, match=r"cannot load the model .*cut"):
        answer(QUESTION, EngineSettings(ModelSource(str(weights.parent)), device="cpu"), 1, print)


def test_an_answer_of_one_token_moves_nothing(folder_of):
    result = answer(QUESTION, EngineSettings(ModelSource(folder_of("llama")), device="cpu"), 1, lambda text: None)
    assert (len(result.token_ids), result.received) == (1, None)


@pytest.mark.parametrize(
    ("arguments", "before", "status", "message"),
    [
        ([" "], "", 2, "the prompt is empty"),
        ([b"\xff"], "", 2, "not valid UTF-8"),
        (["hi", "--device", "tpu"], "", 2, "use auto, cpu, cuda or cuda:N"),
        (["hi", "--backend", "pigeon"], "", 2, "pigeon"),
        (["hi", "--aggregated", "--backend", "tcp"], "", 2, "takes no --backend"),
        (["hi"], "import sys; sys.modules['torch'] = None", 1, "needs torch: pip install 'kvferry[hf]'"),
    ],
)
def test_a_mistake_gets_one_line(arguments, before, status, message):
    done = generate(*arguments, before=before)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1)
    assert message in done.stderr


@pytest.mark.gpu
@pytest.mark.timeout(400)
def test_on_a_gpu_the_cache_moves_by_cuda_ipc_and_the_tokens_are_those_of_transformers(folder_of):
    result = as_json("--model", folder_of("llama"), "--device", "cuda")
    assert result["backend"] == "cuda_ipc"
    assert result["bytes_moved"] >= result["prompt_tokens"] * 4 * 2 * 2 * 16 * 4
    assert result["token_ids"] == tiny.greedy(tiny.build("llama").cuda(), chat_prompt(folder_of("llama")), 10)
