"""Decode's offer of a prompt and its answer to the next turn's prefill, between two stand-ins for vLLM."""

import time
from types import SimpleNamespace

import pytest

from kvferry.engines.ticket import FIELD, TURN_FIELD
from kvferry.engines.vllm import side_transfers
from tests.engines.vllm.engine import NUM_BLOCKS, PREFILL, WINDOW, image, step_until

ON = {"bidirectional_kv_xfer": True}
HISTORY = list(range(100, 151))
NEXT = [*HISTORY, 7, 8, 9]
NUM_KEPT = len(HISTORY) - 1


def answer(decode, tokens=HISTORY, id="turn", status="FINISHED_STOPPED", **fields):
    """The kv_transfer_params of an answer that ends with the last of `tokens`."""
    request = decode.add(id, tokens[:10], {"do_remote_prefill": False}, **fields)
    request._all_token_ids = list(tokens)
    decode.compute(request, len(tokens) - 2)
    decode.compute(request, len(tokens) - 1)
    kept, params = decode.finish(request, status)
    assert not kept
    decode.step()
    return params


def follow(prefill, decode, params, prompt=NEXT, computed=0, id="next", **fields):
    """The next turn's request on prefill, once it may compute, and its outcome in the metrics."""
    request = prefill.add(id, prompt, params, **fields)
    if prefill.admit(request, computed):
        step_until(lambda: id in prefill.received, prefill, decode)
        prefill.scheduler.allocated(request, (), 0)
    prefill.step()
    assert not prefill.failed
    return request, *prefill.recomputes()


def until_nothing_is_held(decode, *others):
    step_until(lambda: not decode.cache.references, decode, *others)


@pytest.mark.parametrize("computed", [0, 16])
def test_prefill_loads_prompt_and_answer_across_block_sizes_and_roles(start, computed):
    prefill, decode = start(block=8, role="kv_producer", turns=ON), start(block=2, role="kv_consumer", turns=ON)
    request, outcome = follow(prefill, decode, answer(decode), computed=computed)
    assert (outcome, request.num_computed_tokens) == ("loaded", NUM_KEPT)
    assert prefill.cached(request, "full", range(computed, NUM_KEPT)) == HISTORY[computed:NUM_KEPT]
    until_nothing_is_held(decode)


@pytest.mark.parametrize(
    ("prompt", "num_loaded"),
    [
        ([*HISTORY[:40], 1, *NEXT[41:]], 32),
        ([*HISTORY[:31], 1, *NEXT[32:]], 16),
        ([1, *NEXT[1:]], 0),
        (HISTORY[:35], 32),
        (HISTORY[:32], 28),
        (HISTORY[:NUM_KEPT], 48),
    ],
)
def test_only_the_tokens_that_match_are_loaded(start, prompt, num_loaded):
    prefill, decode = start(turns=ON), start(turns=ON)
    request, _ = follow(prefill, decode, answer(decode), prompt)
    assert request.num_computed_tokens == num_loaded
    assert prefill.cached(request, "full", range(num_loaded)) == prompt[:num_loaded]
    assert prefill.pool.astype(bool).sum() == num_loaded
    until_nothing_is_held(decode, prefill)


@pytest.mark.parametrize(
    ("before", "after", "num_loaded"),
    [
        ({"cache_salt": "a"}, {"cache_salt": "a"}, NUM_KEPT),
        ({"cache_salt": "a"}, {"cache_salt": "b"}, 0),
        ({}, {"lora_request": SimpleNamespace(lora_name="x")}, 0),
        ({"mm_features": [image(20)]}, {"mm_features": [image(20), image(52)]}, NUM_KEPT),
        ({"mm_features": [image(20)]}, {"mm_features": [image(20, identifier="dog")]}, 16),
        ({"mm_features": [image(30, 5), image(40)]}, {"mm_features": [image(30, 5)]}, 28),
    ],
)
def test_equal_tokens_do_not_match_under_another_salt_adapter_or_image(start, before, after, num_loaded):
    prefill, decode = start(turns=ON), start(turns=ON)
    request, _ = follow(prefill, decode, answer(decode, **before), **after)
    assert request.num_computed_tokens == num_loaded


@pytest.mark.parametrize("kind", ["window", "state"])
def test_windows_and_state_come_whole_or_not_at_all(start, kind):
    prefill, decode = start(("full", kind), turns=ON), start(("full", kind), turns=ON)
    _, outcome = follow(prefill, decode, answer(decode), [*HISTORY[:40], *NEXT], id="edited")
    assert outcome == "no_match"
    request, outcome = follow(prefill, decode, answer(decode, id="again"))
    assert (outcome, request.num_computed_tokens) == ("loaded", NUM_KEPT)
    if kind == "state":
        assert prefill.pool[request.blocks[1][-1], 0] == NUM_KEPT
    else:
        window = range(NUM_KEPT - WINDOW + 1, NUM_KEPT)
        assert prefill.cached(request, kind, window) == [HISTORY[t] for t in window]
    until_nothing_is_held(decode, prefill)


def test_a_loaded_state_is_not_cached_as_that_of_its_blocks_end(start):
    prefill, decode = start(("state",), turns=ON), start(("state",), turns=ON)
    request = prefill.add("next", NEXT, answer(decode))
    prefill.admit(request)
    prefill.run_until("next")
    loaded = request.blocks[0][-1]
    prefill.cache.allocate(request, NUM_KEPT, len(NEXT) - 1)
    prefill.cache.cache_blocks(request, len(NEXT) - 1)
    prefill.scheduler.allocated(request, (), 0)
    assert loaded not in prefill.cache.prefix_cache


@pytest.mark.parametrize("fault", ["expired", "dead", "model", "forged", "ordinary", "used"])
def test_a_ticket_of_no_use_is_a_miss_and_never_a_failure(start, fault):
    prefill = start(turns=ON, label="one")
    decode = start(turns=ON | {"decoder_kv_blocks_ttl": 0.05 if fault == "expired" else 60}, label=None)
    if fault != "model":
        prefill = start(turns=ON)
    params = answer(decode)
    if fault == "expired":
        until_nothing_is_held(decode)
    elif fault == "dead":
        decode.worker.close()
    elif fault == "forged":
        params[TURN_FIELD] += "0"
    elif fault == "ordinary":
        params[TURN_FIELD] = decode.prefill("other", HISTORY)[FIELD]
    elif fault == "used":
        follow(prefill, decode, params, id="first")
    request, outcome = follow(prefill, decode, params)
    assert request.num_computed_tokens == 0
    assert outcome == {"forged": "invalid", "ordinary": "invalid", "used": "used"}.get(fault, "offer_gone")


def test_a_turns_ticket_gives_a_decode_nothing(start):
    other, decode = start(), start(turns=ON)
    request = other.add("r", NEXT, {"do_remote_prefill": True, FIELD: answer(decode)[TURN_FIELD]})
    assert other.admit(request) == 0


def test_fewer_tokens_than_the_threshold_are_computed(start):
    prefill, decode = start(turns=ON | {"kv_recompute_threshold": 20}), start(turns=ON)
    assert follow(prefill, decode, answer(decode), computed=32)[1] == "not_needed"
    until_nothing_is_held(decode, prefill)


def test_a_prefill_without_the_setting_warns_once(start, caplog):
    prefill, decode = start(), start(turns=ON)
    params = answer(decode)
    assert [prefill.admit(prefill.add(id, NEXT, params)) for id in "ab"] == [0, 0]
    assert caplog.text.count("lacks bidirectional_kv_xfer") == 1


def test_only_an_answer_to_a_request_with_params_is_kept(start):
    decode = start(turns=ON)
    assert answer(start()) is None
    assert answer(decode, status="FINISHED_ABORTED") is None
    assert decode.finish(decode.add("plain", HISTORY, None), "FINISHED_STOPPED") == (False, None)
    assert not decode.cache.references
    assert TURN_FIELD not in decode.prefill("p", HISTORY)
    assert answer(decode).items() >= PREFILL.items()


def test_an_offer_outlasts_the_timeout_while_the_engine_rests(start, monkeypatch):
    prefill, decode = start(turns=ON), start(turns=ON, timeout_s=0.1)
    params = answer(decode)
    decode.scheduler.takes_snapshot({})
    monkeypatch.setattr(side_transfers, "POLL_S", 60)
    assert not decode.scheduler.needs_step
    monkeypatch.setattr(side_transfers, "POLL_S", 0.2)
    time.sleep(0.3)
    assert decode.scheduler.needs_step
    assert follow(prefill, decode, params)[1] == "loaded"


def test_the_oldest_offers_make_way_within_the_bound(start):
    prefill, decode = start(turns=ON), start(turns=ON | {"decoder_kv_blocks_fraction": 30 / NUM_BLOCKS})
    oldest, _, newest = (answer(decode, id=id) for id in "abc")
    step_until(lambda: len(decode.cache.references) == 26, decode)
    assert answer(decode, list(range(200)), id="too long") is None
    assert follow(prefill, decode, oldest, id="a")[1] == "offer_gone"
    assert follow(prefill, decode, newest, id="c")[1] == "loaded"


def test_offers_are_given_up_until_a_request_fits(start):
    decode = start(turns=ON)
    for n in range(20):
        answer(decode, id=f"r{n}")
    needed = NUM_BLOCKS - len(decode.cache.references) + 5 * 13
    assert decode.cache.allocate_slots(needed) is None
    assert decode.scheduler.turn_offers.is_freeing
    step_until(lambda: decode.cache.allocate_slots(needed) is not None, decode)
    assert len(decode.cache.references) >= 10 * 13


def test_a_reset_of_the_prefix_cache_takes_the_offers_and_reuses_no_block_too_soon(start):
    prefill, decode = start(turns=ON), start(turns=ON)
    params = answer(decode)
    assert decode.cache.reset_prefix_cache()
    assert decode.cache.allocate_slots(1) is None
    step_until(lambda: decode.cache.allocate_slots(1) is not None, decode)
    assert follow(prefill, decode, params)[1] == "offer_gone"
