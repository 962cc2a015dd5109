"""A trained model on real vLLM servers. In float32, so that no token depends on how TP rounds its sums."""

import json
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from kvferry.engines.ticket import FIELD
from tests.engines.vllm.deployments import MARKS, TOLERANCE, difference
from tests.engines.vllm.proxy import PROXIED, Proxy
from tests.engines.vllm.servers import (
    CPU,
    VLLM,
    Service,
    completion,
    each,
    ferry,
    free_port,
    running,
    wait_for,
)

pytestmark = MARKS

CACHING = f"--dtype=float32 --max-num-batched-tokens=64 {PROXIED}"
FLAGS = f"{CACHING} --no-enable-prefix-caching"
THINGS = """apple bridge candle desk eagle forest garden hammer island jacket kettle lemon mirror needle ocean pencil
    queen river saddle tiger umbrella violin window yacht"""


def look_up(seed):
    """A list of 130 to 220 tokens, a question about one of its first lines, and the answer."""
    rng = random.Random(seed)
    codes = [(thing, rng.randrange(100, 1000)) for thing in rng.sample(THINGS.split(), rng.randint(10, 17))]
    thing, code = codes[rng.randrange(3)]
    lines = "".join(f"The code of the {thing} is {code}.\n" for thing, code in codes)
    return f"{lines}\nAs the list says, the code of the {thing} is", str(code)


PROMPTS, ANSWERS = zip(*map(look_up, range(20)), strict=True)


def texts(answers):
    return [answer["choices"][0]["text"] for answer in answers]


@pytest.fixture(scope="module")
def pair(model, tmp_path_factory):
    """Two TP1 servers with blocks of 128 tokens, and chunks of 64. Only the second has a prefix cache."""
    servers = {"first": (ferry(), FLAGS), "second": (ferry("kv_consumer"), CACHING)}
    with running(tmp_path_factory.mktemp("pair"), model, **servers) as started:
        yield started


@pytest.fixture(scope="module")
def aggregated(pair):
    """What one server answers by itself. It finds most codes, so the text depends on early context."""
    answers = each(pair[0].complete, PROMPTS)
    assert sum(code in text for code, text in zip(ANSWERS, texts(answers), strict=True)) >= 12, texts(answers)
    return answers


def check(prefill, decode, aggregated):
    before = decode.external_hits()
    answers = each(lambda prompt: decode.complete(prompt, prefill.prefill(prompt)), PROMPTS)
    assert texts(answers) == texts(aggregated)
    assert decode.external_hits() - before == sum(answer["usage"]["prompt_tokens"] for answer in aggregated)
    prefill.wait_for_every_block()
    decode.wait_for_every_block()


def check_streamed(prefill, decode, aggregated):
    """The salt keeps decode from the blocks that it has loaded before."""
    proxy, before, expected = Proxy(prefill, decode), decode.external_hits(), aggregated[:6]
    exchanges = each(lambda prompt: proxy.stream(prompt, cache_salt="streamed"), PROMPTS[:6])
    answers = [exchange.answer for exchange in exchanges]
    assert texts(answers) == texts(expected)
    assert max(map(difference, answers, expected)) < TOLERANCE
    assert all(exchange.was_loaded for exchange in exchanges)
    assert decode.external_hits() - before == sum(answer["usage"]["prompt_tokens"] for answer in expected)
    prefill.wait_for_every_block()
    decode.wait_for_every_block()


def test_one_pair_gives_the_aggregated_text_and_counts_its_transfers(pair, aggregated):
    check(*pair, aggregated)
    prefill, decode = pair
    assert prefill.metric("kvferry_transfers_total", kind="send", outcome="done") == len(PROMPTS)
    assert decode.metric("kvferry_receive_seconds_count") == len(PROMPTS)
    assert decode.metric("kvferry_received_bytes_total", transport="shared memory") >= decode.external_hits() * 46080


def test_a_streamed_cache_gives_the_aggregated_text_and_log_probabilities(pair, aggregated):
    check_streamed(*pair, aggregated)


def test_a_prefix_hit_loads_only_the_rest(pair):
    prefill, decode = pair
    prompt = list(range(1000, 1200))
    decode.complete(prompt[:130])
    hits, nbytes = decode.external_hits(), decode.metric("kvferry_received_bytes_total")
    assert texts([decode.complete(prompt, prefill.prefill(prompt))]) == texts([prefill.complete(prompt)])
    assert decode.external_hits() - hits == 200 - 128
    assert 0 < decode.metric("kvferry_received_bytes_total") - nbytes <= 128 * 46080


def test_n_samples_load_the_prompt_once(pair):
    prefill, decode = pair
    prompt, options = list(range(2000, 2140)), {"n": 3, "temperature": 1, "top_k": 1}
    hits, local = decode.external_hits(), decode.metric("prefix_cache_hits_total")
    answer = decode.complete(prompt, prefill.prefill(prompt, **options), **options)
    assert [choice["text"] for choice in answer["choices"]] == texts([prefill.complete(prompt)]) * 3
    assert (decode.external_hits() - hits, decode.metric("prefix_cache_hits_total") - local) == (140, 2 * 128)
    prefill.wait_for_every_block()


def test_a_forged_ticket_fails_alone_and_a_useless_one_recomputes(pair):
    prefill, decode = pair
    prompt = list(range(3000, 3020))
    params = prefill.prefill(prompt)
    forged = params | {FIELD: params[FIELD].replace("v1.", "v1.A")}
    assert decode.call("/v1/completions", completion(prompt, forged))[0] == 500
    used = decode.metric("kvferry_recomputes_total", cause="used")
    for own, ticket in [(prompt, params), (prompt, params), (prompt[::-1], prefill.prefill(prompt))]:
        assert texts([decode.complete(own, ticket)]) == texts([prefill.complete(own)])
    assert decode.metric("kvferry_transfers_total", outcome="refused") == 1
    assert decode.metric("kvferry_recomputes_total", cause="used") - used == 1
    assert decode.metric("kvferry_recomputes_total", cause="other_prompt") == 1
    prefill.wait_for_every_block()
    decode.wait_for_every_block()


def test_a_rejected_request_frees_prefill(pair):
    prefill, decode = pair
    prompt = list(range(4000, 4020))
    assert decode.call("/v1/completions", completion(prompt, prefill.prefill(prompt), max_tokens=10**6))[0] == 400
    prefill.wait_for_every_block(timeout_s=20)


def test_vllm_router_drives_the_pair_unchanged(pair, tmp_path):
    router = shutil.which("vllm-router", path=Path(VLLM).parent) or shutil.which("vllm-router")
    if not router:
        pytest.skip("needs the vllm-router package")
    (prefill, decode), port = pair, free_port()
    command = [router, "--host=127.0.0.1", f"--port={port}", "--vllm-pd-disaggregation"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    command += ["--prefill", f"http://127.0.0.1:{prefill.port}", "--decode", f"http://127.0.0.1:{decode.port}"]
    service = Service(command, port, tmp_path / "router.log")
    try:
        wait_for(service.healthy, 120, "the router to start")
        prompt, hits = look_up(100)[0], decode.external_hits()
        answer = service.complete(prompt)
        assert texts([answer]) == texts([prefill.complete(prompt)])
        assert decode.external_hits() - hits == answer["usage"]["prompt_tokens"]
        chat = {"model": "m", "messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 4}
        hits, (status, text) = decode.external_hits(), service.call("/v1/chat/completions", chat)
        assert status == 200
        assert decode.external_hits() - hits == json.loads(text)["usage"]["prompt_tokens"]
    finally:
        service.kill()


# On a CPU, vLLM makes a pipeline stage's input buffers only in its warm-up, which eager mode skips.
WARM_UP = '--no-enforce-eager --compilation-config={"mode":2,"backend":"eager"} --max-num-batched-tokens=128'
OTHERS = {
    "tp3": "--tensor-parallel-size=3",
    "block96": "--block-size=96",
    "pp2": f"--pipeline-parallel-size=2 {WARM_UP}",
}


@pytest.mark.parametrize("flags", OTHERS.values(), ids=OTHERS)
def test_unlike_servers_give_the_aggregated_text_in_both_directions(model, pair, aggregated, flags, tmp_path):
    with running(tmp_path, model, other=(ferry(), f"{FLAGS} {flags}")) as (other,):
        check(pair[0], other, aggregated)
        check(other, pair[0], aggregated)
        check_streamed(pair[0], other, aggregated)
        check_streamed(other, pair[0], aggregated)


def test_another_version_of_vllm_gives_the_aggregated_text_in_both_directions(model, pair, aggregated, tmp_path):
    vllm = os.environ.get("KVFERRY_OTHER_VLLM")
    if not vllm:
        pytest.skip("needs the `vllm` of another version in KVFERRY_OTHER_VLLM")
    with running(tmp_path, model, other=(ferry(), FLAGS, replace(CPU, vllm=vllm))) as (other,):
        assert other.call("/version") != pair[0].call("/version")
        check(pair[0], other, aggregated)
        check(other, pair[0], aggregated)
