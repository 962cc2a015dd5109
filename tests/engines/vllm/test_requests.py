import logging
import time
from types import SimpleNamespace

import pytest

from kvferry.engines.rooms import prompt_tag
from kvferry.engines.ticket import FIELD, TicketIssuer
from kvferry.keys import Keys
from tests.engines.vllm.engine import CHUNK, NO_OFFER, PREFILL, WINDOW, image

PROMPT = list(range(100, 118))
HYBRID = ("full", "window", "state")


def named(prompt):
    return len(prompt), prompt_tag(prompt)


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
    assert not decode.recomputes()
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


@pytest.mark.parametrize(("length", "computed", "cached"), [(12, 0, []), (14, 0, [2]), (12, 8, [1]), (5, 0, [0])])
def test_a_window_block_loaded_in_part_never_enters_the_prefix_cache(start, length, computed, cached):
    """vLLM caches a load's blocks before it knows whether the request can be scheduled."""
    prefill, decode = start(("window",)), start(("window",))
    request = decode.add("d", PROMPT[:length], prefill.prefill("p", PROMPT[:length]))
    decode.admit(request, computed)
    decode.run_until("d")
    decode.cache.cache_blocks(request, request.num_computed_tokens)
    assert decode.cache.prefix_cache == {request.blocks[0][i] for i in cached}


def test_a_window_block_loaded_in_part_leaves_the_prefix_cache_if_the_last_token_fills_it(start):
    prefill, decode = start(("window",), block=8), start(("window",), block=8)
    request = decode.add("d", PROMPT[:16], prefill.prefill("p", PROMPT[:16]))
    decode.admit(request)
    decode.run_until("d")
    decode.cache.cache_blocks(request, 16)
    assert decode.cache.prefix_cache
    decode.scheduler.allocated(request, (), 0)
    assert not decode.cache.prefix_cache


@pytest.mark.parametrize("kind", ["window", "chunk"])
@pytest.mark.parametrize("max_tokens", [1, 9])
def test_prefill_computes_a_window_models_whole_prompt_and_offers_what_the_last_token_needs(start, kind, max_tokens):
    prefill, decode = start(("full", kind)), start(("full", kind), block=8)
    for length in range(2, len(PROMPT) + 1):
        prompt, last = PROMPT[:length], length - 1
        request = decode.add(f"d{length}", prompt, prefill.prefill(f"p{length}", prompt, max_tokens=max_tokens))
        computed = prefill.requests[f"p{length}"]
        assert (computed.prompt_token_ids, computed.max_tokens) == (prompt, max_tokens)
        assert decode.admit(request) == last
        assert (decode.run_until(f"d{length}"), prefill.run_until(f"p{length}")) == ("done", "done")
        seen = range(max(0, last - WINDOW + 1) if kind == "window" else last // CHUNK * CHUNK, last)
        assert decode.cached(request, kind, seen) == [prompt[t] for t in seen]
        assert not prefill.cache.references


@pytest.mark.parametrize("then", ["resumed", "aborted", "finished"])
def test_a_preempted_prefill_keeps_no_block(start, then):
    """At 13 tokens the window has just left a block. Under async scheduling, a last output may still arrive."""
    prefill, decode, prompt = start(("window",)), start(("window",)), PROMPT[:13]
    request = prefill.add("p", prompt, PREFILL)
    prefill.compute(request, 13)
    prefill.preempt(request)
    prefill.step()
    assert not prefill.cache.references
    if then == "resumed":
        prefill.compute(request, 9)
        prefill.compute(request, 13)
    kept, params = prefill.finish(request, "FINISHED_ABORTED" if then == "aborted" else "FINISHED_LENGTH_CAPPED")
    prefill.step()
    if then == "resumed":
        loaded = decode.add("d", prompt, params)
        decode.admit(loaded)
        assert (decode.run_until("d"), prefill.run_until("p")) == ("done", "done")
        assert decode.cached(loaded, "window", range(7, 12)) == prompt[7:12]
    else:
        assert (kept, params, prefill.commands.forget) == (False, None if then == "aborted" else NO_OFFER, ["p"])
    assert not prefill.cache.references


def test_a_prefill_that_resumes_beyond_its_prompts_window_offers_nothing(start):
    prefill = start(("window",))
    request = prefill.add("p", PROMPT, PREFILL, max_tokens=20)
    prefill.compute(request, len(PROMPT))
    prefill.preempt(request)
    request.num_computed_tokens = 28  # a prefix hit, which covers tokens that it had generated
    prefill.compute(request, 30)
    assert prefill.finish(request, "FINISHED_LENGTH_CAPPED") == (False, NO_OFFER)
    assert not prefill.cache.references


def test_a_step_names_only_the_requests_that_may_be_offered(start):
    engine = start()
    engine.add("plain", PROMPT, None)
    assert not engine.scheduler.take_commands({"plain": 1})
    engine.add("p", PROMPT, PREFILL)
    engine.add("waiting", PROMPT, PREFILL)
    assert engine.scheduler.take_commands({"plain": 1, "p": 1}).computing == ["p"]


@pytest.mark.parametrize("kinds", [("full",), ("full", "window"), HYBRID], ids="+".join)
@pytest.mark.parametrize(
    ("on_prefill", "on_decode"),
    [
        ({"lookahead": 4}, {"lookahead": 4}),
        ({"lookahead": 2}, {"lookahead": 4}),
        ({"lookahead": 4}, {}),
        ({}, {"lookahead": 4}),
        ({}, {"drafted": ["window"]}),
        ({"drafted": ["window"]}, {}),
    ],
    ids=str,
)
def test_the_sides_may_speculate_differently(start, kinds, on_prefill, on_decode):
    prefill, decode = start(kinds, **on_prefill), start(kinds, **on_decode)
    request = decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    num_left = max(len(prefill.kinds) > 1, on_prefill.get("lookahead", 0) - 1)
    num_tokens = decode.admit(request)
    assert (num_tokens, decode.run_until("d")) == (len(PROMPT) - num_left, "done")
    for kind in set(kinds) - {"state"}:
        seen = range(num_tokens - WINDOW + 1 if kind == "window" else 0, num_tokens)
        assert decode.cached(request, kind, seen) == [PROMPT[t] for t in seen]
    if "state" in kinds:
        assert decode.pool[request.blocks[2][-1], 0] == num_tokens


def test_decode_warns_once_that_prefill_has_no_draft_layers(start, caplog):
    prefill, decode = start(), start(drafted=["full"])
    for id in "ab":
        decode.admit(decode.add(id, PROMPT, prefill.prefill(id, PROMPT)))
        assert decode.run_until(id) == "done"
    assert caplog.text.count("fewer drafts") == 1


@pytest.mark.parametrize(
    ("engine", "id", "prompt", "fields"),
    [
        ({"kinds": HYBRID}, "p", PROMPT[:1], {}),
        ({"kinds": HYBRID}, "p", PROMPT, {"mm_features": [image(len(PROMPT) - 2)]}),
        ({"kinds": HYBRID}, "cmpl-x-1-0123abcd", PROMPT, {}),
        ({}, "p", PROMPT, {"skip_reading_prefix_cache": True}),
        ({"role": "kv_consumer"}, "p", PROMPT, {}),
    ],
    ids=["one token", "media at the end", "a later prompt", "prompt log-probabilities", "role"],
)
def test_with_nothing_to_offer_decode_computes_the_prompt(start, engine, id, prompt, fields):
    prefill, decode = start(**engine), start()
    params = prefill.prefill(id, prompt, **fields)
    assert (prefill.kept, params, prefill.requests[id].prompt_token_ids) == (False, NO_OFFER, prompt)
    assert (decode.admit(decode.add("d", prompt, params)), decode.recomputes()) == (0, ["no_offer"])


def test_an_aborted_prefill_offers_nothing(start):
    prefill = start()
    assert prefill.finish(prefill.add("p", PROMPT, PREFILL)) == (False, None)


def test_an_offer_that_nobody_takes_gives_its_blocks_back(start):
    prefill = start(timeout_s=0.2)
    prefill.prefill("p", PROMPT)
    assert prefill.run_until("p") == "failed"


def test_an_offer_that_closing_ends_counts_as_cancelled(start):
    prefill = start()
    prefill.prefill("p", PROMPT)
    prefill.worker.close()
    assert (prefill.run_until("p"), prefill.cache.references) == ("cancelled", {})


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
    params = TicketIssuer(Keys("key"), 60).issue("never sent", prefill.scheduler.address, *named(PROMPT))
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
    decode.admit(
        decode.add("stuck", PROMPT, TicketIssuer(Keys("key"), 60).issue("x", prefill.scheduler.address, *named(PROMPT)))
    )
    request = decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    decode.step()
    decode.admit(request)
    assert (decode.run_until("d"), prefill.run_until("p")) == ("failed", "declined")


@pytest.mark.parametrize("fault", ["forged", "missing", "role"])
def test_a_bad_ticket_fails_its_request_and_dials_nothing(start, fault, caplog):
    prefill, decode = start(), start(role="kv_producer" if fault == "role" else "kv_consumer")
    params, address = prefill.prefill("p", PROMPT), prefill.scheduler.address
    params, reason = {
        "forged": (TicketIssuer(Keys("another key"), 60).issue("p", address, *named(PROMPT)), "signature"),
        "missing": ({"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": 9}, f"no {FIELD}"),
        "role": (params, "kv_role"),
    }[fault]
    assert decode.admit(decode.add("d", PROMPT, params)) > 0
    commands = decode.scheduler.take_commands({})
    assert commands.transfers + commands.holds + commands.declines == []
    decode.worker.run(commands)
    assert decode.run_until("d") == "refused"
    assert decode.failed == ["d"]
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("kinds", "prompt", "fields", "cause"),
    [
        (("full",), PROMPT[::-1], {}, "other_prompt"),
        (("full",), PROMPT, {"lora_request": SimpleNamespace(lora_name="other")}, "other_prompt"),
        (("full",), PROMPT, {"mm_features": [image(1)]}, "other_prompt"),
        (("full",), PROMPT, {"skip_reading_prefix_cache": True}, "prompt_logprobs"),
        (("state",), PROMPT, {}, "other_cache"),
        (("window",), PROMPT, {}, "other_cache"),
    ],
)
def test_a_genuine_ticket_that_is_of_no_use_is_declined(start, kinds, prompt, fields, cause, caplog):
    caplog.set_level(logging.INFO, "vllm.kvferry")
    prefill, decode = start(), start(kinds)
    assert decode.admit(decode.add("d", prompt, prefill.prefill("p", PROMPT), **fields)) == 0
    decode.step()
    assert (prefill.run_until("p"), decode.recomputes()) == ("declined", [cause])
    assert "Request d computes" in caplog.text


def test_a_stale_ticket_recomputes_at_once(start):
    prefill, decode = start(), start()
    params = TicketIssuer(Keys("key"), 60, clock=lambda: 0).issue("p", prefill.scheduler.address, *named(PROMPT))
    samples = [decode.add(id, PROMPT, params) for id in ("0_d", "1_d")]
    assert ([decode.admit(sample) for sample in samples], decode.recomputes()) == ([0, 0], ["expired"] * 2)


@pytest.mark.parametrize(
    "fate", ["taken", "declined", *(pytest.param(fate, marks=pytest.mark.slow) for fate in ("timed out", "forgotten"))]
)
def test_a_load_whose_offer_is_gone_starts_again_without_failing(start, fate):
    timeout_s = 1 if fate in ("timed out", "forgotten") else 60
    prefill, other, decode = (start(HYBRID, timeout_s=timeout_s) for _ in range(3))
    params = prefill.prefill("p", PROMPT)
    if fate == "taken":
        other.admit(other.add("first", PROMPT, params))
    elif fate == "declined":
        other.finish(other.add("first", PROMPT, params))
    other.step()
    prefill.run_until("p")
    if fate == "forgotten":
        params = TicketIssuer(Keys("key"), 60).issue("long ago", prefill.scheduler.address, *named(PROMPT[:-1]))
    request = decode.add("d", PROMPT, params)
    assert decode.admit(request) == len(PROMPT) - 1
    assert decode.run_until("d") == "missed"
    assert (decode.failed, request.num_computed_tokens, decode.cache.references) == ([], 0, {})
    assert (decode.admit(request), decode.recomputes()) == (0, ["offer_gone"])


def test_a_request_that_is_aborted_as_it_misses_its_offer_still_ends(start):
    prefill, other, decode = start(), start(), start()
    params = prefill.prefill("p", PROMPT)
    other.finish(other.add("first", PROMPT, params))
    other.step()
    prefill.run_until("p")
    request = decode.add("d", PROMPT, params)
    decode.admit(request)
    while not decode.worker.records:
        time.sleep(0.001)
        decode.step()
    assert not decode.received, "the scheduler has not answered yet"
    decode.finish(request)
    decode.step()
    assert decode.received == ["d"]


@pytest.mark.parametrize("ids", [("0_d", "1_d"), ("1_d", "0_d"), ("call", "resent"), ("12_alpha", "cmpl-7-0")])
def test_requests_with_one_ticket_share_one_load(start, ids):
    prefill, decode = start(), start()
    params = prefill.prefill("p", PROMPT)
    first = decode.add(ids[0], PROMPT, params)
    assert decode.admit(first) == len(PROMPT)
    second = decode.add(ids[1], PROMPT, params)
    assert decode.scheduler.num_external_tokens(second, 0) is None
    assert decode.run_until(ids[0]) == "done"
    assert decode.scheduler.num_external_tokens(second, 0) is None, "vLLM has not cached the blocks yet"
    decode.scheduler.allocated(first, (), 0)
    assert decode.admit(second, 16) == 0
    assert decode.admit(decode.add("late", PROMPT, params)) == 0
    assert (prefill.run_until("p"), decode.recomputes()) == ("done", ["used", "used"])
    assert not decode.scheduler._loads._loads
    assert not decode.scheduler._loads._claims._claims


@pytest.mark.parametrize("prompt", [PROMPT, [0]], ids=["aborted in the queue", "rejected by the API server"])
def test_a_resent_call_loads_if_the_other_one_leaves_first(start, prompt):
    prefill, decode = start(), start()
    params = prefill.prefill("p", PROMPT)
    first, second = decode.add("first", prompt, params), decode.add("second", PROMPT, params)
    decode.step()
    decode.finish(first)
    decode.step()
    assert (decode.admit(second), decode.run_until("second")) == (len(PROMPT), "done")


def test_a_resent_call_stops_waiting_if_the_load_is_aborted(start):
    prefill, decode = start(), start()
    params = prefill.prefill("p", PROMPT)
    first, second = decode.add("first", PROMPT, params), decode.add("second", PROMPT, params)
    decode.admit(first)
    decode.finish(first)
    assert (decode.admit(second), decode.recomputes()) == (0, ["used"])


def test_n_samples_share_one_offer(start):
    prefill, decode = start(), start()
    params = prefill.prefill("1_p", PROMPT)
    assert (prefill.prefill("0_p", PROMPT), prefill.kept) == (params, False)
    decode.admit(decode.add("d", PROMPT, params))
    assert (decode.run_until("d"), prefill.run_until("1_p")) == ("done", "done")
    assert prefill.prefill("2_p", PROMPT) != params, "that offer has ended"


def test_ids_that_only_look_like_samples_get_an_offer_each(start):
    prefill, decode = start(), start()
    prompts = {"1_alpha": PROMPT, "12_alpha": PROMPT[::-1], "alpha": PROMPT}
    tickets = {id: prefill.prefill(id, prompts[id], arrival_time=n) for n, id in enumerate(prompts)}
    for id, prompt in prompts.items():
        request = decode.add(id, prompt, tickets[id])
        assert (decode.admit(request), decode.run_until(id)) == (len(prompt), "done")
        assert decode.cached(request, "full", range(len(prompt))) == prompt


@pytest.mark.parametrize("pattern", ["cmpl-x-{}", "cmpl-x-7-{}-01234567", "3_cmpl-x-{}-0123abcd"])
def test_a_later_prompt_leaves_the_first_ones_offer_alone(start, pattern):
    """Under data parallelism, the prompts of one call reach different engines."""
    prefill, decode, other = start(), start(), start()
    params = prefill.prefill(pattern.format(0), PROMPT)
    assert other.admit(other.add(pattern.format(10), PROMPT[::-1], params)) == 0
    assert (bool(other.scheduler.take_commands({})), other.recomputes()) == (False, ["later_prompt"])
    assert decode.admit(decode.add(pattern.format(0), PROMPT, params)) == len(PROMPT)


def test_a_rejected_call_frees_prefill_though_its_id_looks_like_a_later_prompts(start):
    prefill, decode = start(), start()
    decode.finish(decode.add("cmpl-job-7", [0], prefill.prefill("p", PROMPT), abort_immediately=True))
    decode.step()
    assert prefill.run_until("p") == "declined"


def test_the_rust_front_end_numbers_no_prompts(start, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    assert start().prefill("cmpl-job-17", PROMPT)["do_remote_prefill"]


@pytest.mark.parametrize("params", [None, "text", ["list"], {}])
def test_other_requests_are_left_alone(start, params):
    engine = start(HYBRID)
    request = engine.add("r", PROMPT, params)
    assert (engine.admit(request), request.num_prompt_tokens) == (0, len(PROMPT))
    assert engine.finish(request, "FINISHED_STOPPED") == (False, None)
