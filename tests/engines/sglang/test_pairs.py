"""Unlike prefill and decode servers behind SGLang's router give the answers of one server."""

import functools
import json
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.engines.sglang.models import TOLERANCE, difference, tiny_model
from tests.engines.sglang.plugins import dp_attention_on_cpu
from tests.engines.sglang.plugins.spoiler import HALF
from tests.engines.sglang.servers import (
    CPU,
    MARKS,
    Router,
    Server,
    generation,
    hand_over,
    loopback_only,
    started,
    wait_until_up,
)
from tests.engines.vllm.deployments import random_prompt
from tests.engines.vllm.servers import each

pytestmark = MARKS

CHUNKS = "--chunked-prefill-size=64"
RADIX = "--disaggregation-decode-enable-radix-cache"
DP2 = "--attn-dp-size=2 --no-enable-tp-lm-head-all-to-all"  # which has no operator for a CPU
WITH_DP = replace(CPU, plugins=(*CPU.plugins, Path(dp_attention_on_cpu.__file__)))


@dataclass(frozen=True)
class Case:
    model: str
    prefill: str
    decode: str


CASES = {
    "smollm": Case("smollm", f"--page-size=1 {CHUNKS}", f"--page-size=16 {RADIX}"),
    "tp3-to-tp2": Case("llama", f"--tp-size=3 --page-size=32 {CHUNKS}", "--tp-size=2 --page-size=1"),
    "pp2-to-pp3": Case("llama", f"--pp-size=2 --page-size=16 {CHUNKS}", "--pp-size=3 --page-size=4"),
    "dp2-of-tp2-to-one": Case("qwen3", f"--tp-size=4 {DP2} --chunked-prefill-size=128", f"--page-size=8 {RADIX}"),
    "mla-tp2-to-pp2": Case("mla", f"--tp-size=2 --page-size=16 {CHUNKS}", "--pp-size=2 --page-size=1"),
    "mla-to-dp2": Case("mla", f"--page-size=1 {CHUNKS}", f"--tp-size=2 {DP2} --page-size=16"),
    "window-tp2-to-one": Case("window", f"--tp-size=2 --page-size=1 {CHUNKS}", "--page-size=16"),
    "window-to-tp2": Case("window", f"--page-size=16 {CHUNKS}", "--tp-size=2 --page-size=1"),
}
# Around the edges of pages, chunks and the window. The last two begin as the one before them does.
PROMPTS = [random_prompt(length, length) for length in (1, 15, 16, 17, 41, 64, 65, 150)]
PROMPTS += [PROMPTS[-1], PROMPTS[-1][:100] + random_prompt("end", 30)]
SPOILT = random_prompt("spoilt", 30)


@pytest.fixture(scope="module")
def aggregated(request, tmp_path_factory):
    """Gives a model's folder, the flags for it, and one server's answers."""

    @functools.cache
    def answers(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "smollm":
            path, flags = request.getfixturevalue("model"), ""
        else:
            path, flags = tiny_model(folder, name), "--skip-tokenizer-init"
        with loopback_only(), ExitStack() as stack:
            server = started(stack, Server(folder / "one.log", path, None, f"{flags} --disable-radix-cache"))
            wait_until_up(server)
            return path, flags, {tuple(prompt): server.generate(prompt) for prompt in [*PROMPTS, SPOILT]}

    return answers


@pytest.fixture(scope="module", params=CASES)
def pair(request, tmp_path_factory, aggregated):
    case, folder = CASES[request.param], tmp_path_factory.mktemp(request.param)
    path, flags, answers = aggregated(case.model)
    setup = WITH_DP if DP2 in case.prefill + case.decode else CPU
    with loopback_only(), ExitStack() as stack:
        prefill = started(stack, Server(folder / "prefill.log", path, "prefill", f"{flags} {case.prefill}", setup))
        decode = started(stack, Server(folder / "decode.log", path, "decode", f"{flags} {case.decode}", setup))
        wait_until_up(prefill, decode)
        router = started(stack, Router(folder / "router.log", prefill, decode))
        wait_until_up(router)
        yield SimpleNamespace(prefill=prefill, decode=decode, router=router, answers=answers)


def test_one_request_at_a_time_gets_the_answer_of_one_server(pair):
    for prompt in PROMPTS:
        assert difference(pair.router.generate(prompt), pair.answers[tuple(prompt)]) < TOLERANCE, len(prompt)


def test_so_do_many_at_once(pair):
    for prompt, answer in zip(PROMPTS * 2, each(pair.router.generate, PROMPTS * 2, threads=20), strict=True):
        assert difference(answer, pair.answers[tuple(prompt)]) < TOLERANCE, len(prompt)


def test_the_control_with_half_a_cache_does_not(pair):
    _, (status, text) = hand_over(pair.prefill, pair.decode, generation(SPOILT, **pair.prefill.room(HALF)))
    assert status == 200
    assert not difference(json.loads(text), pair.answers[tuple(SPOILT)]) < 10 * TOLERANCE


def test_two_prompts_in_one_room_fail_on_both_sides(pair):
    room = pair.prefill.room()
    bodies = [generation(random_prompt(seed, 70), **room) for seed in "ab"]
    answers = hand_over(pair.prefill, pair.decode, *bodies)
    assert [status for status, _ in answers] == [500, 500]


def test_every_page_comes_back(pair):
    pair.prefill.wait_for_every_page()
    pair.decode.wait_for_every_page()
