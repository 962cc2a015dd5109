"""Pairs of real vLLM servers on one GPU must give the bits that one server gives: tokens and log-probabilities.

In bfloat16 the bits depend on how vLLM cuts a prompt into steps, and on what else is in a step. Batch invariance
removes both. Without it, requests go one at a time, and the one server is made to cut the prompt where the pair does.
"""

import itertools
import random
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.engines.vllm.gpu.cases import CASES, CHUNK
from tests.engines.vllm.gpu.gpu_servers import in_worker, on_gpu, post
from tests.engines.vllm.gpu.models import prompt_of, write_model
from tests.engines.vllm.servers import NO_VLLM, VLLM, completion, each, ferry, running, wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.vllm, pytest.mark.timeout(900), pytest.mark.skipif(not VLLM, reason=NO_VLLM)]

SPOILER = Path(__file__).with_name("spoiler.py"), "Spoiler"
NUM_TOKENS = 16


def bits(answer):
    choice = answer["choices"][0]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


class Pair:
    def __init__(self, case, prefill, decode):
        self.case, self.prefill, self.decode = case, prefill, decode
        self._seeds = itertools.count()
        self.period = CHUNK if case.in_chunks else max(block_size(prefill), block_size(decode))

    def answer(self, prompt):
        return bits(self.decode.complete(prompt, self.prefill.prefill(prompt), max_tokens=NUM_TOKENS))

    def expected(self, prompt):
        """One server's answer, for a prompt that the pair has seen."""
        case, salt = self.case, uuid.uuid4().hex
        if case.pads:  # the second pass then starts at the last token, as the pair's decode does
            self.decode.complete(prompt, max_tokens=1, cache_salt=salt)
        elif not case.invariant and not case.in_chunks:
            # From its prefix cache, prefill has the very steps of its offer, and then computes the last token alone.
            return bits(self.prefill.complete(prompt, max_tokens=NUM_TOKENS))
        return bits(self.decode.complete(prompt, max_tokens=NUM_TOKENS, cache_salt=salt))

    def prompt(self, length):
        """A new one, of whole blocks or chunks and one more token."""
        return prompt_of(length + -length % self.period + 1, next(self._seeds))

    @contextmanager
    def loading(self, count):
        """Decode must load so many requests meanwhile. One that it computed would be exact and prove nothing."""

        def loads():
            return self.decode.metric("kvferry_transfers_total", kind="receive", outcome="done")

        before = loads()
        yield
        wait_for(lambda: loads() == before + count, 10, f"{count} loads")

    def wait_for_every_block(self):
        self.decode.wait_for_every_block()
        self.prefill.wait_for_every_block(90)


def block_size(server):
    """Asked of the worker, since vLLM raises it for a model with recurrent state."""
    return int(in_worker(server, "attention_block_size"))


@contextmanager
def started(case, folder):
    model = folder / "model"
    write_model(case.model, model)
    invariance = {"VLLM_BATCH_INVARIANT": str(int(case.invariant))}
    if "ssm" in case.parts:  # or each server picks its state kernels by a timing, and they may round differently
        invariance["VLLM_TRITON_FORCE_FIRST_CONFIG"] = "1"
    servers = {}
    for name, side in (("prefill", case.prefill), ("decode", case.decode)):
        flags = f"{case.flags} {side.flags}".replace("MODEL", str(model))
        servers[name] = side.connector, flags, on_gpu(SPOILER, **invariance | side.environment)
    with running(folder, model, **servers) as (prefill, decode):
        yield Pair(case, prefill, decode)


def check_one_at_a_time(pair):
    prompts = [pair.prompt(length) for length in (64, 500, 2048, 7000)]
    with pair.loading(len(prompts)):
        answers = {len(prompt): pair.answer(prompt) for prompt in prompts}
    assert answers == {len(prompt): pair.expected(prompt) for prompt in prompts}
    if pair.case.decode.connector == ferry():
        assert pair.decode.metric("kvferry_received_bytes_total", transport="CUDA IPC") > 0


def check_many_at_once(pair):
    """Each length around a block's end, and random ones. Without batch invariance, only that all of them load."""
    lengths = [2, 15, 16, 17, 31, 32, 33, 64, *random.Random(0).choices(range(40, 1500), k=56)]
    prompts = [prompt_of(length, index) for index, length in enumerate(lengths)]
    with pair.loading(len(prompts)):
        answers = each(pair.answer, prompts, threads=16)
    if pair.case.invariant:
        assert answers == each(pair.expected, prompts, threads=12)
    pair.wait_for_every_block()


def check_that_a_spoilt_cache_shows(pair):
    """The control: zeros in any one part of the offer, recurrent state too, must change the answer."""
    parts = in_worker(pair.prefill, "cache_parts")
    assert [word for word in pair.case.parts if word not in " ".join(parts)] == []

    def answer(prompt, spoilt=None):
        """With no help from either prefix cache, so that the same prompt takes the same steps again."""
        if spoilt:
            in_worker(pair.prefill, "spoil_next_offer", spoilt)
        salt = uuid.uuid4().hex
        params = pair.prefill.prefill(prompt, cache_salt=salt)
        return bits(pair.decode.complete(prompt, params, max_tokens=NUM_TOKENS, cache_salt=salt))

    prompt = prompt_of(1030, "spoil")  # a sparse indexer must choose, and the last page must hold several tokens
    with pair.loading(len(parts) + 2):
        whole = answer(prompt)
        unnoticed = [part for part in parts if answer(prompt, spoilt=part) == whole]
        assert answer(prompt) == whole
    assert unnoticed == []


def check_aborts(pair):
    def abort(index):
        prompt = prompt_of(300 + 20 * index, "abort")
        body = completion(prompt, pair.prefill.prefill(prompt), max_tokens=2000)
        connection = pair.decode.begin("/v1/completions", body)
        time.sleep(0.05 + 0.01 * (index % 8))
        connection.close()

    each(abort, range(24))
    pair.wait_for_every_block()


def check_sleep(pair):
    """Either side sleeps. Were the old memory still read or written after that, the answers would differ."""
    for server in (pair.prefill, pair.decode, pair.prefill):
        post(server, "/sleep?level=1")
        post(server, "/wake_up?tags=weights")
        post(server, "/wake_up?tags=kv_cache")
        check_one_at_a_time(pair)


@pytest.mark.parametrize("name", CASES)
def test_a_pair_answers_as_one_server_does(name, tmp_path):
    with started(CASES[name], tmp_path) as pair:
        check_one_at_a_time(pair)
        check_that_a_spoilt_cache_shows(pair)
        check_many_at_once(pair)
        check_aborts(pair)
        if "--enable-sleep-mode" in pair.case.flags:
            check_sleep(pair)
