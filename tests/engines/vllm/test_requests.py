import time
from types import SimpleNamespace

import pytest

from kvferry.engines.ticket import FIELD, TicketIssuer
from tests.engines.vllm.engine import PREFILL, WINDOW, StandInVllm

PROMPT = list(range(100, 118))
HYBRID = ("full", "window", "state")


@pytest.fixture
def start():
    engines = []

    def start(*args, **kwargs):
        engines.append(StandInVllm(*args, **kwargs))
        return engines[-1]

    yield start
    for engine in engines:
        engine.worker.transceiver.close()


def test_full_attention_loads_the_whole_prompt(start):
    prefill, decode = start(block=4), start(block=6)
    request = decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    assert prefill.kept
    assert not prefill.sent
    assert decode.admit(request) == len(PROMPT)
    assert (decode.run_until("d"), prefill.run_until("p")) == ("done", "done")
    assert decode.cached(request, "full", range(len(PROMPT))) == PROMPT
    assert decode.scheduler.num_external_tokens(request, 0) == 0, "a preempted request has no offer left"
    assert decode.finish(request, "FINISHED_STOPPED") == (False, None)
    decode.step()
    assert (decode.received, decode.failed) == (["d"], [])


def test_a_prefix_hit_loads_only_the_rest(start):
    prefill, decode = start(), start()
    request = decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    assert decode.admit(request, computed=8) == len(PROMPT) - 8
    decode.run_until("d")
    assert decode.cached(request, "full", range(len(PROMPT))) == [-1] * 8 + PROMPT[8:]


def test_a_whole_prefix_hit_declines_the_offer(start):
    prefill, decode = start(HYBRID), start(HYBRID)
    assert decode.admit(decode.add("d", PROMPT[:17], prefill.prefill("p", PROMPT[:17])), computed=16) == 0
    decode.step()
    assert prefill.run_until("p") == "declined"
    assert not decode.received


@pytest.mark.parametrize(("prefill_block", "decode_block"), [(4, 4), (4, 8), (8, 4)])
def test_decode_gets_what_the_last_token_needs_at_every_length(start, prefill_block, decode_block):
    prefill, decode = start(HYBRID, prefill_block), start(HYBRID, decode_block)
    for length in range(2, len(PROMPT) + 1):
        prompt, last = PROMPT[:length], length - 1
        request = decode.add(f"d{length}", prompt, prefill.prefill(f"p{length}", prompt))
        assert decode.admit(request) == last
        assert decode.run_until(f"d{length}") == "done"
        seen = range(max(0, last - WINDOW + 1), last)
        assert decode.cached(request, "window", seen) == [prompt[t] for t in seen]
        assert decode.cached(request, "full", range(last)) == prompt[:last]
        assert decode.pool[request.blocks[2][-1], 0] == last


@pytest.mark.parametrize(("length", "computed", "partial"), [(12, 0, [1]), (14, 0, []), (12, 8, []), (5, 0, [])])
@pytest.mark.parametrize("aborted", [False, True])
def test_a_window_block_loaded_in_part_leaves_the_prefix_cache(start, length, computed, partial, aborted):
    prefill, decode = start(("window",)), start(("window",))
    request = decode.add("d", PROMPT[:length], prefill.prefill("p", PROMPT[:length]))
    decode.admit(request, computed)
    decode.run_until("d")
    assert not decode.evicted, "vLLM has not cached the blocks yet"
    if aborted:
        decode.finish(request)
    else:
        decode.scheduler.allocated(request, (), 0)
    assert decode.evicted == [request.blocks[0][i] for i in partial]


def test_a_drafter_that_reads_ahead_leaves_more_to_decode(start):
    prefill, decode = start(lookahead=4), start(lookahead=4)
    assert decode.admit(decode.add("d", PROMPT, prefill.prefill("p", PROMPT))) == len(PROMPT) - 3


@pytest.mark.parametrize(
    ("engine", "prompt", "fields"),
    [
        ({"kinds": HYBRID}, PROMPT[:1], {}),
        ({}, PROMPT, {"skip_reading_prefix_cache": True}),
        ({"role": "kv_consumer"}, PROMPT, {}),
    ],
)
def test_with_nothing_to_offer_decode_computes_the_prompt(start, engine, prompt, fields):
    prefill = start(**engine)
    params = prefill.prefill("p", prompt, **fields)
    assert (prefill.kept, params) == (False, {"do_remote_prefill": False, "do_remote_decode": False})


def test_an_aborted_prefill_offers_nothing(start):
    prefill = start()
    assert prefill.finish(prefill.add("p", PROMPT, PREFILL)) == (False, None)


def test_an_offer_that_nobody_takes_gives_its_blocks_back(start):
    prefill = start(timeout_s=0.2)
    prefill.prefill("p", PROMPT)
    assert prefill.run_until("p") == "failed"


def test_a_queued_request_holds_its_offer(start):
    prefill, decode = start(timeout_s=1), start(timeout_s=1)
    request = decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    decode.step()
    time.sleep(1.5)
    decode.admit(request)
    assert decode.run_until("d") == "done"


@pytest.mark.parametrize("prompt", [PROMPT, [0]], ids=["aborted in the queue", "rejected by the API server"])
def test_a_request_that_never_loads_frees_prefill(start, prompt):
    prefill, decode = start(), start()
    decode.finish(decode.add("d", prompt, prefill.prefill("p", PROMPT)))
    decode.step()
    assert prefill.run_until("p") == "declined"
    assert not decode.received


def test_an_abort_ends_a_load_that_is_stuck(start):
    prefill, decode = start(), start()
    params = TicketIssuer("key", 60).issue("never sent", prefill.scheduler.address, PROMPT)
    request = decode.add("d", PROMPT, params)
    decode.admit(request)
    decode.step()
    assert decode.finish(request) == (False, None)
    assert decode.run_until("d") == "cancelled"


def test_a_dead_prefill_fails_the_load_once(start):
    prefill, decode = start(), start(timeout_s=1)
    request = decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    prefill.worker.transceiver.close()
    decode.admit(request)
    assert decode.run_until("d") == "failed"
    assert decode.scheduler.num_external_tokens(request, 0) == 0, "a recompute must not load again"
    decode.finish(request, "FINISHED_ERROR")
    decode.step()
    assert decode.received == decode.failed == ["d"]


def test_a_full_transceiver_fails_one_request(start):
    prefill = start(max_transfers=1)
    prefill.prefill("first", PROMPT)
    prefill.prefill("second", PROMPT)
    assert prefill.sent == ["second"]


def test_a_load_that_cannot_start_gives_up_the_offer_it_held(start):
    prefill, decode = start(), start(max_transfers=1)
    decode.admit(decode.add("stuck", PROMPT, TicketIssuer("key", 60).issue("x", prefill.scheduler.address, PROMPT)))
    request = decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    decode.step()
    decode.admit(request)
    assert (decode.run_until("d"), prefill.run_until("p")) == ("failed", "declined")


@pytest.mark.parametrize("fault", ["forged", "missing", "stale", "replayed", "role"])
def test_a_bad_ticket_fails_its_request_and_dials_nothing(start, fault, caplog):
    prefill, decode = start(), start(role="kv_producer" if fault == "role" else "kv_consumer")
    params, address = prefill.prefill("p", PROMPT), prefill.scheduler.address
    if fault == "replayed":
        decode.admit(decode.add("first", PROMPT, params))
        assert decode.run_until("first") == "done"
    params, reason = {
        "forged": (TicketIssuer("another key", 60).issue("p", address, PROMPT), "signature"),
        "missing": ({"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": 9}, f"no {FIELD}"),
        "stale": (TicketIssuer("key", 60, clock=lambda: 0).issue("p", address, PROMPT), "expired"),
        "replayed": (params, "already used"),
        "role": (params, "kv_role"),
    }[fault]
    assert decode.admit(decode.add("d", PROMPT, params)) > 0
    commands = decode.scheduler.take_commands()
    assert commands.transfers + commands.holds + commands.declines == []
    decode.worker.run(commands)
    assert decode.run_until("d") == "refused"
    assert decode.failed == ["d"]
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("kinds", "prompt", "fields"),
    [
        (("full",), PROMPT[::-1], {}),
        (("full",), PROMPT, {"lora_request": SimpleNamespace(lora_name="other")}),
        (
            ("full",),
            PROMPT,
            {"mm_features": [SimpleNamespace(identifier="cat", mm_position=SimpleNamespace(offset=1))]},
        ),
        (("state",), PROMPT, {}),
    ],
    ids=["another prompt", "another adapter", "another image", "state of the whole prompt"],
)
def test_a_genuine_ticket_for_the_wrong_cache_is_declined(start, kinds, prompt, fields):
    prefill, decode = start(), start(kinds)
    decode.admit(decode.add("d", prompt, prefill.prefill("p", PROMPT), **fields))
    assert (decode.run_until("d"), prefill.run_until("p")) == ("refused", "declined")


def test_n_samples_share_one_offer_and_one_load(start):
    prefill, decode = start(), start()
    params = prefill.prefill("0_p", PROMPT)
    assert prefill.prefill("1_p", PROMPT) == params
    assert not prefill.kept
    first, second = (decode.add(f"{i}_d", PROMPT, params) for i in range(2))
    assert decode.scheduler.num_external_tokens(second, 0) is None
    decode.admit(first)
    assert decode.run_until("0_d") == "done"
    assert decode.scheduler.num_external_tokens(second, 0) is None
    decode.scheduler.allocated(first, (), 0)
    assert decode.scheduler.num_external_tokens(second, 16) == 0
    prefill.run_until("0_p")
    assert not prefill.scheduler._offers


@pytest.mark.parametrize("params", [None, "text", ["list"], {}])
def test_other_requests_are_left_alone(start, params):
    engine = start(HYBRID)
    request = engine.add("r", PROMPT, params)
    assert (engine.admit(request), request.num_prompt_tokens) == (0, len(PROMPT))
    assert engine.finish(request, "FINISHED_STOPPED") == (False, None)
