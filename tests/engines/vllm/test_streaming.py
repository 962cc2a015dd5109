"""A prompt's cache streams between two real servers, while requests queue, abort and are preempted.

The tests run in order, and the last one kills prefill.
"""

import time
import uuid
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from kvferry.engines.ticket import FIELD, FIRST_TOKEN_FIELD
from tests.engines.vllm import pair_checks
from tests.engines.vllm.deployments import GATED, MARKS, TOLERANCE, TinyModel, difference, transfers
from tests.engines.vllm.gates import gate, slowed
from tests.engines.vllm.pair_checks import Pair
from tests.engines.vllm.proxy import Exchange, begin, finish, num_cached
from tests.engines.vllm.servers import each, ferry, running, wait_for

pytestmark = MARKS

CHUNK, NUM_LAYERS = 128, 5  # enough work that layers cross before their step ends
TIMEOUT_S = 8
NUM_SEQS = 4
FLAGS = f"--max-model-len=1024 --max-num-seqs={NUM_SEQS} --enable-log-requests"
# Prefill admits more prompts than its blocks hold, and computes two of them in each step.
PREFILL = f"--block-size=32 --num-gpu-blocks-override=36 --max-num-batched-tokens={CHUNK}"
PREFILL += f" --long-prefill-token-threshold={CHUNK // 2} --no-scheduler-reserve-full-isl"
DECODE = "--block-size=64 --num-gpu-blocks-override=30"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streaming")
    model = TinyModel(folder, num_hidden_layers=NUM_LAYERS)
    setup = replace(GATED, flags=f"{GATED.flags} {FLAGS}")
    prefill = ferry("kv_producer", timeout_s=TIMEOUT_S), PREFILL, setup
    decode = ferry("kv_consumer", timeout_s=TIMEOUT_S), DECODE, setup
    with running(folder, model.path, prefill=prefill, decode=decode) as started:
        each(lambda server: server.complete([1, 2, 3]), started)
        yield Pair(*started, block_size=64, chunk=CHUNK, tolerance=TOLERANCE)


@pytest.fixture
def pair(servers):
    """Afterwards every block is back, and not because an offer has timed out."""
    timeouts = transfers(servers.prefill, "send", "failed")
    yield servers
    servers.wait_for_every_block()
    assert transfers(servers.prefill, "send", "failed") == timeouts


@contextmanager
def busy(prefill):
    """Long answers take all of the server's places, so that a new request queues while the engine steps."""
    with slowed(prefill, 0.04), closing(begin(prefill, [3, 4, 5], max_tokens=250, n=NUM_SEQS, temperature=1)):
        wait_for_requests(prefill, "running", NUM_SEQS)
        yield


def wait_for_requests(server, state, count=1):
    wait_for(lambda: server.metric(f"num_requests_{state}") == count, 30, f"{count} {state} requests")


def abort(server, connection, request_id):
    connection.close()
    wait_for(lambda: f"Aborted request(s) cmpl-{request_id}" in server.log.read_text(), 30, "the abort")


@contextmanager
def held_at(stage, pair, prompt, request_id):
    """Yields the connections to prefill and decode, while prefill cannot go past this stage of a prompt."""
    if stage == "queued":
        with busy(pair.prefill):
            connections = pair.begin_both(prompt, request_id=request_id)
            wait_for_requests(pair.prefill, "waiting")
            wait_for_requests(pair.decode, "waiting")
            yield connections
        return
    step, layer = {"first chunk": (0, 0), "third chunk": (2, 0), "last layer": (len(prompt) // CHUNK - 1, -1)}[stage]
    with gate(pair.prefill, step, layer) as reached:
        connections = pair.begin_both(prompt, request_id=request_id)
        reached()
        wait_for(lambda: pair.decode.metric("kv_cache_usage_perc") > 0, 30, "decode to take its blocks")
        yield connections


STAGES = ["queued", "first chunk", "third chunk", "last layer"]


def test_prompts_of_several_chunks_and_prefix_hits(pair):
    pair_checks.check_streams(pair)


def test_chunks_and_layers_cross_while_prefill_computes(pair):
    pair_checks.check_what_crosses_during_prefill(pair)


def test_many_at_once(pair):
    pair_checks.check_many_streams(pair)


def test_prefills_answer_offers_nothing_and_has_the_first_token(pair):
    exchange = pair.stream(pair.prompt(150))
    params = exchange.prefilled["kv_transfer_params"]
    assert (params["do_remote_prefill"], params[FIELD], params[FIRST_TOKEN_FIELD]) == (False, None, True)
    assert exchange.prefilled["choices"][0]["token_ids"] == exchange.tokens[:1]


def test_n_samples_load_the_prompt_once(pair):
    prompt, hits = pair.prompt(200), pair.decode.external_hits()
    choices = pair.stream(prompt, n=3, temperature=1, top_k=1).answer["choices"]
    expected = pair.expected(prompt)
    assert [difference({"choices": [choice]}, expected) < TOLERANCE for choice in choices] == [True] * 3
    assert pair.decode.external_hits() - hits == len(prompt)


def test_either_side_may_hear_of_the_request_first(pair):
    prompt, (for_prefill, for_decode) = pair.prompt(150), pair.open_tickets()
    prefilled = finish(pair.begin_prefill(prompt, for_prefill))
    pair.assert_right(Exchange(prompt, prefilled, pair.decode.complete(prompt, for_decode)))

    prompt, (for_prefill, for_decode) = pair.prompt(150), pair.open_tickets()
    decoding = begin(pair.decode, prompt, for_decode)
    wait_for_requests(pair.decode, "waiting")
    pair.assert_right(Exchange(prompt, finish(pair.begin_prefill(prompt, for_prefill)), finish(decoding)))


def test_a_queued_prefill_holds_no_block_on_decode_and_may_outlast_the_timeout(pair):
    prompt = pair.prompt(5 * CHUNK)
    with held_at("queued", pair, prompt, "queued") as (prefilling, decoding):
        deadline = time.monotonic() + TIMEOUT_S + 2
        while time.monotonic() < deadline:
            assert pair.decode.metric("kv_cache_usage_perc") == 0
            time.sleep(0.5)
    pair.assert_right(Exchange(prompt, finish(prefilling), finish(decoding)))


@pytest.mark.parametrize("stage", STAGES)
def test_an_abort_on_decode_frees_prefill(pair, stage):
    prompt, request_id = pair.prompt(6 * CHUNK), uuid.uuid4().hex
    loads = transfers(pair.decode, "receive", "done")
    with held_at(stage, pair, prompt, request_id) as (prefilling, decoding):
        abort(pair.decode, decoding, request_id)
        wait_for_requests(pair.decode, "waiting", 0)
        pair.decode.wait_for_every_block()
    finish(prefilling)
    assert transfers(pair.decode, "receive", "done") == loads
    # What had crossed must not be found as a prefix.
    answer = pair.decode.complete(prompt)
    assert num_cached(answer) == 0
    assert difference(answer, pair.expected(prompt)) < TOLERANCE


@pytest.mark.parametrize("stage", STAGES)
def test_after_an_abort_on_prefill_decode_recomputes(pair, stage):
    prompt, request_id = pair.prompt(6 * CHUNK), uuid.uuid4().hex
    recomputes = pair.decode.metric("kvferry_recomputes_total")
    with held_at(stage, pair, prompt, request_id) as (prefilling, decoding):
        abort(pair.prefill, prefilling, request_id)
        if stage == "queued":
            wait_for_requests(pair.prefill, "waiting", 0)
    answer = finish(decoding)
    assert difference(answer, pair.expected(prompt)) < TOLERANCE
    if stage != "last layer":  # where the step that ends the load is under way, so either may win
        assert (num_cached(answer), pair.decode.metric("kvferry_recomputes_total")) == (0, recomputes + 1)


@pytest.mark.parametrize("stage", STAGES)
def test_both_sides_abort(pair, stage):
    prompt, request_id = pair.prompt(6 * CHUNK), uuid.uuid4().hex
    with held_at(stage, pair, prompt, request_id) as (prefilling, decoding):
        abort(pair.prefill, prefilling, request_id)
        abort(pair.decode, decoding, request_id)
    pair.wait_for_every_block()
    pair.assert_right(pair.stream(prompt))


def test_decode_recomputes_a_request_that_prefill_never_gets(pair):
    prompt = pair.prompt(150)
    answer = pair.decode.complete(prompt, pair.open_tickets()[1])
    assert num_cached(answer) == 0
    assert difference(answer, pair.expected(prompt)) < TOLERANCE


def test_decode_recomputes_if_prefill_got_another_prompt(pair):
    prompt, (for_prefill, for_decode) = pair.prompt(150), pair.open_tickets()
    decoding = begin(pair.decode, prompt, for_decode)
    finish(pair.begin_prefill([*prompt[:100], 5, *prompt[101:]], for_prefill))
    answer = finish(decoding)
    assert num_cached(answer) == 0
    assert difference(answer, pair.expected(prompt)) < TOLERANCE


def test_prefill_lets_go_of_a_request_that_decode_never_gets(servers):
    finish(servers.begin_prefill(servers.prompt(150), servers.open_tickets()[0]))
    assert servers.prefill.metric("kv_cache_usage_perc") > 0
    servers.prefill.wait_for_every_block(2 * TIMEOUT_S + 30)


def test_a_preempted_prefill_starts_its_hand_off_again(pair):
    """Prefill's blocks hold one of these prompts, but not two."""
    preemptions = pair.prefill.metric("num_preemptions_total")
    with slowed(pair.prefill, 0.002):
        exchanges = each(pair.stream, [pair.prompt(700 + 13 * n) for n in range(6)])
    assert pair.prefill.metric("num_preemptions_total") > preemptions
    for exchange in exchanges:
        pair.assert_right(exchange)


def test_a_killed_prefill_fails_its_requests_and_frees_decode(servers):
    """One request is being loaded, and one waits to hear of its blocks."""
    pair, prompt = servers, servers.prompt(6 * CHUNK)
    expected = pair.expected(prompt)
    with held_at("third chunk", pair, prompt, "killed") as (prefilling, decoding), closing(prefilling):
        waiting = begin(pair.decode, pair.prompt(100), pair.open_tickets()[1])
        wait_for_requests(pair.decode, "waiting", 2)
        pair.prefill.kill()
    for connection in (decoding, waiting):
        with pytest.raises(RuntimeError, match="HTTP 500"):
            finish(connection)
    pair.decode.wait_for_every_block()
    assert difference(pair.decode.complete(prompt), expected) < TOLERANCE
