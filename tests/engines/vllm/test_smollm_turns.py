"""Chats with a trained model on two real servers, behind these tests' proxy and behind vLLM's own."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.engines.vllm.deployments import MARKS, TOLERANCE, difference, python_with
from tests.engines.vllm.pair_checks import Pair
from tests.engines.vllm.proxy import PROXIED, turn_of
from tests.engines.vllm.servers import Service, each, ferry, free_port, running, wait_for

pytestmark = MARKS

BLOCK_SIZE, ANSWER_LENGTH = 32, 48
FLAGS = f"--dtype=float32 --block-size={BLOCK_SIZE} --max-num-batched-tokens=32 {PROXIED}"
QUESTIONS = [
    "Tell me a long story about a lighthouse keeper.",
    "Describe the storm that came next, in detail.",
    "Who was on the ship? Describe each of them.",
    "Explain step by step how they were saved.",
    "Now tell the whole story again.",
]
CHAT = {"max_tokens": ANSWER_LENGTH, "min_tokens": ANSWER_LENGTH, "ignore_eos": False}
EXAMPLE = "examples/disaggregated/disaggregated_serving/disagg_proxy_multiturn.py"


@pytest.fixture(scope="module")
def pair(model, tmp_path_factory):
    servers = {role: (ferry(role, bidirectional_kv_xfer=True), FLAGS) for role in ("kv_producer", "kv_consumer")}
    with running(tmp_path_factory.mktemp("turns"), model, **servers) as started:
        yield Pair(*started, BLOCK_SIZE, chunk=32, tolerance=TOLERANCE)


def user(text):
    return {"role": "user", "content": text}


def reply(answer):
    return {"role": "assistant", "content": answer["choices"][0]["message"]["content"]}


def assert_right(pair, exchange):
    expected = pair.expected(exchange.prompt, **CHAT)
    assert reply(exchange.answer) == reply(expected)
    assert difference(exchange.answer, expected) < TOLERANCE
    assert exchange.was_loaded


def test_in_five_turns_prefill_computes_the_new_tokens_and_at_most_a_block(pair):
    messages, turn, num_old, exchanges = [], None, 0, []
    for number, question in enumerate(QUESTIONS):
        ask = pair.stream if number % 2 else pair.in_order
        exchange = ask([*messages, user(question)], turn, cache_salt="five", **CHAT)
        assert exchange.num_reused >= num_old - BLOCK_SIZE, question
        messages, turn = [*exchange.prompt, reply(exchange.answer)], exchange.turn
        num_old = exchange.answer["usage"]["total_tokens"]
        exchanges.append(exchange)
    each(lambda exchange: assert_right(pair, exchange), exchanges)


def test_an_edited_answer_is_loaded_up_to_the_edit(pair):
    first = pair.stream([user(QUESTIONS[0])], cache_salt="edited", **CHAT)
    edited = reply(first.answer)
    edited["content"] = edited["content"].rsplit(" ", 4)[0] + " zebra crossing."
    second = pair.stream([*first.prompt, edited, user(QUESTIONS[1])], first.turn, cache_salt="edited", **CHAT)
    old, new = first.answer["prompt_token_ids"] + first.tokens, second.answer["prompt_token_ids"]
    num_same = next(n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    assert len(first.answer["prompt_token_ids"]) < num_same - BLOCK_SIZE <= second.num_reused <= num_same
    assert_right(pair, second)


def test_an_answer_that_a_stop_string_ends_is_not_kept(pair):
    exchange = pair.in_order([user(QUESTIONS[0])], stop=[" "], max_tokens=ANSWER_LENGTH)
    assert exchange.answer["choices"][0]["stop_reason"] == " "
    assert not turn_of(exchange.answer)


@pytest.fixture(scope="module")
def example(pair, tmp_path_factory):
    python = python_with("fastapi, httpx, uvicorn", "httpx")
    find = "import importlib.util; print(importlib.util.find_spec('vllm').origin)"
    script = Path(subprocess.check_output([python, "-c", find], text=True).strip()).parent.parent / EXAMPLE
    if not script.exists():
        pytest.skip("needs a vLLM that runs from its source tree, which has the example")
    port = free_port()
    command = [python, str(script), "--host=127.0.0.1", f"--port={port}"]
    command += ["--prefiller-host=127.0.0.1", f"--prefiller-port={pair.prefill.port}"]
    command += ["--decoder-host=127.0.0.1", f"--decoder-port={pair.decode.port}"]
    service = Service(command, port, tmp_path_factory.mktemp("example") / "proxy.log")
    try:
        wait_for(service.healthy, 60, "the proxy to start")
        yield service
    finally:
        service.kill()


@pytest.mark.parametrize("stream", [False, True])
def test_vllms_multi_turn_proxy_drives_the_pair_unchanged(pair, example, stream):
    chat = f"example {stream}"

    def ask(messages):
        body = {"model": "m", "messages": messages, "temperature": 0, "stream": stream} | CHAT
        status, text = example.call("/v1/chat/completions", body | {"conversation_id": chat, "cache_salt": chat})
        assert status == 200, text
        if not stream:
            return reply(json.loads(text))
        chunks = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
        return {"role": "assistant", "content": "".join(c["choices"][0]["delta"].get("content", "") for c in chunks)}

    messages = [user(QUESTIONS[0])]
    messages += [ask(messages), user(QUESTIONS[1])]
    hits = pair.prefill.external_hits()
    second = ask(messages)
    assert pair.prefill.external_hits() - hits >= ANSWER_LENGTH - BLOCK_SIZE
    assert second == reply(pair.expected(messages, **CHAT))
