"""What a real decode server keeps for the next turn: how much, for how long, and when it lets go.

The tests run in order, and the last ones stop the servers.
"""

import json
import os
import random
import signal
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

from tests.engines.vllm import pair_checks
from tests.engines.vllm.deployments import GATED, MARKS, TOLERANCE, TinyModel, difference
from tests.engines.vllm.pair_checks import Pair, new_salt, reset_prefix_cache
from tests.engines.vllm.proxy import begin, finish, turn_of
from tests.engines.vllm.servers import each, ferry, running, wait_for

pytestmark = MARKS

BLOCK_SIZE, NUM_BLOCKS = 32, 128
SHORT_S, LONG_S = 8, 900
FLAGS = f"--block-size={BLOCK_SIZE} --num-gpu-blocks-override={NUM_BLOCKS} --max-model-len=4000"
FLAGS += f" --max-num-batched-tokens=256 --shutdown-timeout={LONG_S}"
STAYS = {"do_remote_prefill": False}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """One keeps a turn for longer than any test takes, and the other for a few seconds."""
    folder = tmp_path_factory.mktemp("turns")
    model, setup = TinyModel(folder), replace(GATED, flags=f"{GATED.flags} {FLAGS}")
    arguments = {
        name: (ferry(bidirectional_kv_xfer=True, decoder_kv_blocks_ttl=ttl_s, timeout_s=10), "", setup)
        for name, ttl_s in (("patient", LONG_S), ("brief", SHORT_S))
    }
    with running(folder, model.path, **arguments) as (patient, brief):
        each(lambda server: server.complete([1, 2, 3]), [patient, brief])
        yield model, patient, brief


def pair_of(prefill, decode):
    return Pair(prefill, decode, BLOCK_SIZE, chunk=256, tolerance=TOLERANCE)


@pytest.fixture
def pair(servers):
    """The patient server decodes. A reset succeeds only if it can free every block, so it shows any leak."""
    _, patient, brief = servers
    yield pair_of(brief, patient)
    brief.wait_for_every_block()
    reset_prefix_cache(patient)
    patient.wait_for_every_block()


@pytest.fixture
def brief_pair(servers):
    return pair_of(*servers[1:])


def usage(server):
    return server.metric("kv_cache_usage_perc")


def next_turn(pair, first, **salt):
    """Whether prefill loaded the answer of `first`. Either way, the next answer must be right."""
    second = pair.in_order(first.prompt + first.tokens + pair.tokens(9), first.turn, **salt)
    pair.assert_right(second)
    return second.num_reused > len(first.prompt)


def fill(pair):
    """Leaves more turns than decode may keep, each of 12 blocks."""
    return [pair.in_order(pair.prompt(330), max_tokens=50) for _ in range(8)]


@pytest.mark.parametrize("style", ["in_order", "stream"])
def test_five_turns(pair, style):
    pair_checks.check_five_turns(pair, getattr(pair, style))


@pytest.mark.parametrize("style", ["in_order", "stream"])
def test_edited_histories(pair, style):
    pair_checks.check_edited_histories(pair, getattr(pair, style))


def test_a_loaded_turn_frees_its_blocks_on_decode(pair):
    first, prompt = pair.first_turn(pair.in_order, {})
    assert usage(pair.decode) > 0
    prefilled = finish(pair.begin_prefill(prompt, first.answer["kv_transfer_params"]))
    pair.decode.wait_for_every_block()
    pair.decode.complete(prompt, prefilled["kv_transfer_params"])


def test_a_used_a_forged_and_another_chats_ticket_are_misses(pair):
    first, other = (pair.first_turn(pair.in_order, {})[0] for _ in range(2))
    for wrong in (first.turn.replace("v1.", "v1.A"), "v1.é", 17, other.turn):
        assert not next_turn(pair, replace(first, answer=first.answer | ticket(wrong)), **new_salt())
    assert next_turn(pair, first)
    reset_prefix_cache(pair.prefill)
    assert not next_turn(pair, first)


def ticket(turn):
    return {"kv_transfer_params": {"kvferry_turn": turn}}


def test_only_a_proxied_request_that_ends_by_itself_is_kept(pair):
    assert not turn_of(pair.decode.complete(pair.prompt(100)))
    with closing(begin(pair.decode, pair.prompt(100), STAYS, max_tokens=3000)):
        wait_for(lambda: usage(pair.decode) > 0, 30, "the request to run")
    pair.decode.wait_for_every_block()
    assert turn_of(pair.decode.complete(pair.prompt(100), STAYS))


@pytest.mark.parametrize("with_usage", [False, True])
def test_a_streamed_answer_has_the_ticket_in_its_last_chunk_with_choices(pair, with_usage):
    prompt, options = pair.prompt(40), {"stream": True, "stream_options": {"include_usage": with_usage}}
    with closing(begin(pair.decode, prompt, STAYS, max_tokens=90, **options)) as connection:
        *events, done = connection.getresponse().read().decode().split("data: ")[1:]
    assert done.strip() == "[DONE]"
    chunks = [chunk for chunk in map(json.loads, events) if chunk["choices"]]
    assert [chunk for chunk in chunks if turn_of(chunk)] == chunks[-1:]
    history = prompt + [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    second = pair.in_order(history + pair.tokens(9), turn_of(chunks[-1]))
    assert second.num_reused >= len(history) - BLOCK_SIZE
    pair.assert_right(second)


def test_n_samples_share_a_turn(pair):
    first, prompt = pair.first_turn(pair.stream, {})
    hits = pair.prefill.external_hits()
    second = pair.stream(prompt, first.turn, n=3, temperature=1, top_k=1)
    assert 0 < pair.prefill.external_hits() - hits < len(first.tokens) + BLOCK_SIZE
    expected = pair.expected(prompt)
    for choice in second.answer["choices"]:
        assert difference({"choices": [choice]}, expected) < TOLERANCE


def test_decode_keeps_at_most_half_its_blocks_and_drops_the_oldest_turn(pair):
    turns = fill(pair)
    wait_for(lambda: usage(pair.decode) <= 0.5, 30, "the oldest turns to go")
    assert usage(pair.decode) > 0.35
    assert next_turn(pair, turns[-1])
    assert not next_turn(pair, turns[0])


@pytest.mark.parametrize("need", ["compute", "load", "answer"])
def test_kept_turns_give_way_to_a_request(pair, need):
    """The request takes nine tenths of decode's blocks. An answer grows into the kept ones, and is not preempted."""
    turns, preemptions = fill(pair), pair.decode.metric("num_preemptions_total")
    if need == "compute":
        pair.decode.complete(pair.prompt(3700))
    elif need == "load":
        assert pair.stream(pair.prompt(3700)).was_loaded
    else:
        free = int((1 - usage(pair.decode)) * (NUM_BLOCKS - 1))
        pair.decode.complete(pair.prompt((free - 1) * BLOCK_SIZE), max_tokens=4 * BLOCK_SIZE)
    assert pair.decode.metric("num_preemptions_total") == preemptions
    assert not next_turn(pair, turns[3])  # the oldest that was kept


def test_a_reset_of_the_prefix_cache_drops_the_turns(pair):
    first, _ = pair.first_turn(pair.in_order, {})
    reset_prefix_cache(pair.decode)
    pair.decode.wait_for_every_block()
    assert not next_turn(pair, first)


def test_an_expired_turn(brief_pair):
    pair_checks.check_an_expired_turn(brief_pair, brief_pair.stream, SHORT_S)


def test_no_block_stays_held_after_200_conversations_with_a_fifth_abandoned(servers, brief_pair):
    """A client leaves between two turns, or at some moment of its second one."""
    model, pair = servers[0], brief_pair

    def converse(number):
        rng = random.Random(number)
        ask = rng.choice([pair.stream, pair.in_order])
        first = ask(pair.prompt(rng.randint(2, 100)), max_tokens=BLOCK_SIZE + 2)
        model.check(first.prompt, first.answer)
        prompt = first.prompt + first.tokens + pair.tokens(rng.randint(1, 40))
        if number % 5 == 0:
            if number % 10:
                connections = pair.begin_both(prompt, first.turn, max_tokens=2000)
                for connection in rng.sample(connections, 2):
                    time.sleep(rng.random() / 10)
                    connection.close()
            return "abandoned"
        second = ask(prompt, first.turn, max_tokens=2)
        model.check(prompt, second.answer)
        assert first.was_loaded
        assert second.was_loaded
        return "hit" if second.num_reused > len(first.prompt) else "miss"

    outcomes = Counter(each(converse, range(200)))
    assert outcomes["abandoned"] == 40
    assert outcomes["hit"] >= 120, outcomes  # the others gave way to newer turns
    pair.wait_for_every_block(60)
    for server in (pair.prefill, pair.decode):
        assert server.metric("num_requests_waiting") == server.metric("num_requests_running") == 0
        reset_prefix_cache(server)


def test_sigterm_does_not_wait_for_kept_turns(servers):
    _, patient, brief = servers
    pair = pair_of(brief, patient)
    first, _ = pair.first_turn(pair.in_order, {})
    os.kill(patient.process.pid, signal.SIGTERM)
    wait_for(patient._exited, 60, "decode to exit")
    assert "force killing" not in patient.log.read_text()
    assert not next_turn(pair_of(brief, brief), first)
