"""Decode requests that come without their media, under a stand-in for vLLM."""

import numpy as np
import pytest

from tests.engines.vllm.engine import NO_OFFER, image

PROMPT = list(range(100, 118))
PLACEHOLDER = image(1, identifier="made up", image_embeds=np.full((2, 8), 7.0))
WITHOUT_MEDIA = pytest.mark.parametrize("features", [[], [PLACEHOLDER]], ids=["tokens only", "placeholder"])


@pytest.fixture
def prefill(start):
    return start()


@pytest.fixture
def decode(start):
    return start()


def assert_refused(decode, request, caplog):
    decode.received.clear()
    assert decode.admit(request) == request.num_tokens
    assert decode.run_until(request.request_id) == "refused"
    assert (decode.failed, decode.recomputes()) == ([request.request_id], [])
    assert "media that only prefill was given" in caplog.text


@WITHOUT_MEDIA
def test_it_loads_and_shares_blocks_only_with_the_same_image_and_salt(prefill, decode, features):
    def hashes(id, name, salt=None):
        params = prefill.prefill(id, PROMPT, mm_features=[image(1, identifier=name)])
        request = decode.add(id, PROMPT, params, mm_features=features, cache_salt=salt)
        assert decode.admit(request) == len(PROMPT)
        assert decode.run_until(id) == "done"
        assert decode.cached(request, "full", range(len(PROMPT))) == PROMPT
        return request.block_hashes

    cat = hashes("a", "cat")
    assert cat == hashes("b", "cat")
    assert cat not in (hashes("c", "dog"), hashes("d", "cat", "tenant"), decode.add("e", PROMPT, None).block_hashes)


@WITHOUT_MEDIA
def test_a_second_sample_needs_the_media_in_the_prefix_cache(prefill, decode, features, caplog):
    params = prefill.prefill("p", PROMPT, mm_features=[image(1)])
    first, hit, miss = (decode.add(id, PROMPT, params, mm_features=features) for id in ("first", "hit", "miss"))
    decode.admit(first)
    decode.run_until("first")
    decode.finish(first)
    assert decode.admit(hit, computed=4) == 0
    assert decode.recomputes() == ["used"]
    assert_refused(decode, miss, caplog)


@WITHOUT_MEDIA
def test_it_is_refused_if_a_preemption_has_lost_the_media(prefill, decode, features, caplog):
    request = decode.add("d", PROMPT, prefill.prefill("p", PROMPT, mm_features=[image(1)]), mm_features=features)
    decode.admit(request)
    decode.run_until("d")
    decode.scheduler.allocated(request, request.blocks, 0)
    decode.preempt(request)
    assert_refused(decode, request, caplog)

    decode.preempt(request)  # under vLLM's `recompute` policy
    assert decode.admit(request) == 0


@WITHOUT_MEDIA
def test_it_is_refused_if_the_offer_is_gone(start, prefill, decode, features, caplog):
    params, rival = prefill.prefill("p", PROMPT, mm_features=[image(1)]), start()
    rival.admit(rival.add("r", PROMPT, params))
    assert rival.run_until("r") == "done"
    request = decode.add("d", PROMPT, params, mm_features=features)
    decode.admit(request)
    assert decode.run_until("d") == "missed"
    assert_refused(decode, request, caplog)
    assert "claimed by another" in caplog.text


@pytest.mark.parametrize("cause", ["last token", "positions", "log-probabilities"])
def test_it_is_refused_and_declined_if_a_load_would_not_do(prefill, decode, cause, caplog):
    decode.vllm_config.model_config.uses_mrope = cause == "positions"
    offset = len(PROMPT) - 2 if cause == "last token" else 1
    params = prefill.prefill("p", PROMPT, mm_features=[image(offset)])
    request = decode.add("d", PROMPT, params, skip_reading_prefix_cache=cause == "log-probabilities")
    assert_refused(decode, request, caplog)
    decode.finish(request, "FINISHED_ERROR")
    decode.step()
    assert prefill.run_until("p") == "declined"


def test_a_placeholder_gives_the_positions(prefill, decode):
    decode.vllm_config.model_config.uses_mrope = True
    decode.admit(
        decode.add("d", PROMPT, prefill.prefill("p", PROMPT, mm_features=[image(1)]), mm_features=[PLACEHOLDER])
    )
    assert decode.run_until("d") == "done"


def test_a_placeholder_is_refused_without_an_offer(decode, caplog):
    assert_refused(decode, decode.add("d", PROMPT, NO_OFFER, mm_features=[PLACEHOLDER]), caplog)


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{}, {"address": 0}, {"image_embeds": np.eye(2, 8)}], ids=str)
def test_another_real_image_is_recomputed(prefill, decode, fields):
    pytest.importorskip("torch", reason="hashes the image")
    params = prefill.prefill("p", PROMPT, mm_features=[image(1)])
    assert decode.admit(decode.add("d", PROMPT, params, mm_features=[image(1, identifier="dog", **fields)])) == 0
    assert decode.recomputes() == ["other_prompt"]
