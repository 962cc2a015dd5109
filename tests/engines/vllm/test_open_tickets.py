"""A request with an open ticket, between two stand-ins for vLLM."""

import re
import time
from pathlib import Path

import pytest

from kvferry.engines.names import Place
from kvferry.engines.ticket import FIELD, FIRST_TOKEN_FIELD, TicketIssuer
from kvferry.engines.vllm import chunks, side_worker
from kvferry.engines.vllm.description import layers_in_order
from kvferry.keys import Keys
from tests.engines.vllm.engine import CHUNK, NO_OFFER, WINDOW, step_until

PROMPT = list(range(100, 123))
MANUAL = Path(__file__).parents[3] / "docs/vllm-streaming.md"
TICKETS = TicketIssuer(Keys("key"), 60)


class HandOff:
    def __init__(self, prefill, decode, id="r", prompt=PROMPT, **fields):
        self.prefill, self.decode = prefill, decode
        self.for_prefill, self.for_decode = TICKETS.issue_open(f"open-{id}", prefill.scheduler.address)
        self.loading = decode.add(id, prompt, self.for_decode)
        self.computing = prefill.add(id, prompt, self.for_prefill, **fields)

    def until(self, condition):
        step_until(condition, self.prefill, self.decode)

    def is_waiting(self):
        return self.decode.scheduler.num_external_tokens(self.loading, 0) is None

    def admit(self, computed=0):
        self.until(lambda: not self.is_waiting())
        external = self.decode.admit(self.loading, computed)
        self.decode.step()
        return external

    def finish_prefill(self):
        self.prefill.compute(self.computing, self.computing.num_prompt_tokens)
        return self.prefill.finish(self.computing, "FINISHED_LENGTH_CAPPED")

    def has_arrived(self, positions, kind="full"):
        return self.decode.cached(self.loading, kind, positions) == [PROMPT[t] for t in positions]

    def until_loaded(self, times=1):
        self.until(lambda: len(self.decode.received) == times)

    def until_prefill_is_idle(self):
        self.until(lambda: not self.prefill.worker.side and not self.prefill.cache.references)


def test_each_chunk_crosses_before_the_next_is_computed(start):
    both = HandOff(start(), start())
    both.prefill.compute(both.computing, 10)
    assert both.admit() == len(PROMPT)
    both.until(lambda: both.has_arrived(range(8)))
    both.prefill.compute(both.computing, 17)
    both.until(lambda: both.has_arrived(range(16)))
    assert not both.decode.received
    assert both.finish_prefill() == (False, NO_OFFER | {FIRST_TOKEN_FIELD: True})
    both.until_loaded()
    assert both.has_arrived(range(len(PROMPT)))
    assert not both.decode.failed
    both.until_prefill_is_idle()


def test_each_layer_of_the_last_chunk_crosses_while_the_next_is_computed(start, monkeypatch):
    monkeypatch.setattr(chunks, "_MIN_TOKEN_LAYERS", 1)
    both = HandOff(start(("full", "full")), start(("full", "full")))

    def before_layer(layer):
        if layer == 0:
            both.admit()
        else:
            both.until(lambda: both.has_arrived(range(len(PROMPT))))
            assert not both.decode.received

    both.prefill.compute(both.computing, len(PROMPT), before_layer)
    both.until_loaded()
    last_layer = both.loading.blocks[1]
    assert (both.decode.pool[last_layer].flatten()[: len(PROMPT)] - 1).tolist() == PROMPT


@pytest.mark.parametrize("cuts", [(), (3,), (9, 16), (8, 21), (5, 22)])
@pytest.mark.parametrize("kinds", [("full", "window"), ("chunk", "full"), ("full", "state"), ("window",)])
def test_hybrid_caches_arrive_whole_however_the_prompt_is_cut(start, kinds, cuts):
    both = HandOff(start(kinds, block=4), start(kinds, block=2))
    num_tokens = len(PROMPT) - 1
    for cut in cuts:
        if cut < both.computing.num_prompt_tokens:
            both.prefill.compute(both.computing, cut)
    _, params = both.finish_prefill()
    assert params[FIRST_TOKEN_FIELD] == ("state" not in kinds)
    assert both.admit() == num_tokens
    both.until_loaded()
    first = {"full": 0, "window": num_tokens - WINDOW + 1, "chunk": num_tokens // CHUNK * CHUNK}
    for kind in set(kinds) - {"state"}:
        assert both.has_arrived(range(first[kind], num_tokens), kind)
    if "state" in kinds:
        assert both.decode.pool[both.loading.blocks[1][-1], 0] == num_tokens
    both.until_prefill_is_idle()


def test_a_queued_prefill_outlasts_the_timeout_and_takes_no_block_of_decode(start, monkeypatch):
    monkeypatch.setattr(side_worker, "_RENEW_S", 0)
    both = HandOff(start(timeout_s=0.5), start(timeout_s=0.5))
    deadline = time.monotonic() + 0.8
    both.until(lambda: time.monotonic() > deadline)
    assert both.is_waiting()
    assert not both.decode.cache.references
    both.finish_prefill()
    assert both.admit(computed=8) == len(PROMPT) - 8
    both.until_loaded()
    assert both.has_arrived(range(8, len(PROMPT)))


@pytest.mark.parametrize("is_loading", [False, True])
def test_a_preemption_frees_both_sides_and_the_hand_off_begins_again(start, is_loading):
    both = HandOff(start(), start())
    both.prefill.compute(both.computing, 10)
    if is_loading:
        both.admit()
    both.prefill.preempt(both.computing)
    assert not both.prefill.cache.references
    if not is_loading:
        both.admit()
    both.until_loaded()
    assert both.is_waiting()
    assert not both.decode.cache.references
    assert not both.decode.reserving
    both.finish_prefill()
    assert both.admit() == len(PROMPT)
    both.until_loaded(times=2)
    assert both.has_arrived(range(len(PROMPT)))
    assert not both.decode.failed
    both.until_prefill_is_idle()


def test_a_preemption_after_the_last_chunk_changes_no_byte(start):
    both = HandOff(start(), start())
    both.prefill.compute(both.computing, len(PROMPT))
    assert both.prefill.cache.get_num_common_prefix_blocks("r") == [0]
    both.prefill.preempt(both.computing)
    both.admit()
    both.until_loaded()
    assert both.has_arrived(range(len(PROMPT)))
    both.until_prefill_is_idle()


@pytest.mark.parametrize("num_computed", [0, 10, len(PROMPT)])
def test_decode_recomputes_when_prefill_aborts(start, num_computed):
    both = HandOff(start(), start())
    if num_computed:
        both.prefill.compute(both.computing, num_computed)
        both.until(lambda: not both.is_waiting())
    assert both.prefill.finish(both.computing) == (False, None)
    both.until_prefill_is_idle()
    if num_computed:
        both.admit()
        both.until_loaded()
    assert both.admit() == 0
    assert both.decode.recomputes() == ["offer_gone"]
    assert not both.decode.failed


@pytest.mark.parametrize("stage", ["arrived", "waiting", "noticed", "loading"])
def test_an_abort_on_decode_releases_prefill(start, stage):
    both = HandOff(start(), start())
    if stage != "arrived":
        both.decode.step()
    if stage in ("noticed", "loading"):
        both.prefill.compute(both.computing, 10)
        both.until(lambda: not both.is_waiting())
    if stage == "loading":
        both.admit()
    both.decode.finish(both.loading)
    both.finish_prefill()
    both.until_prefill_is_idle()
    both.until(lambda: not both.decode.worker.side)


def test_an_abort_on_decode_that_crosses_a_preemption_releases_prefill(start):
    both = HandOff(start(), start())
    both.prefill.compute(both.computing, 10)
    both.admit()
    both.prefill.preempt(both.computing)
    both.prefill.step()
    both.decode.finish(both.loading)
    both.finish_prefill()
    both.until_prefill_is_idle()


@pytest.mark.parametrize("is_told", [True, False])
def test_a_step_that_raises_completes_nothing(start, is_told):
    both = HandOff(start(), start())

    def fail(layer):
        both.admit()
        marker = both.prefill.worker.marker
        marker.end_step(has_failed=True) if is_told else marker.begin_step()

    both.prefill.compute(both.computing, len(PROMPT), fail)
    both.until_loaded()
    assert both.admit() == 0


def test_decode_hears_at_once_that_nothing_will_be_offered(start):
    both = HandOff(start(), start(), skip_reading_prefix_cache=True)
    assert both.admit() == 0
    assert both.decode.recomputes() == ["no_offer"]


def test_a_dead_prefill_is_a_failed_load(start):
    both = HandOff(start(), start())
    both.prefill.worker.close()
    both.admit()
    both.until_loaded()
    assert both.decode.failed == ["r"]


def test_decode_recomputes_if_prefill_never_gets_the_request(start):
    prefill, decode = start(), start(timeout_s=0.2)
    request = decode.add("r", PROMPT, TICKETS.issue_open("lost", prefill.scheduler.address)[1])
    step_until(lambda: decode.scheduler.num_external_tokens(request, 0) == 0, decode)
    decode.admit(request)
    assert decode.recomputes() == ["offer_gone"]


def test_an_open_ticket_gives_no_other_prompt_the_cache(start):
    both = HandOff(start(), start())
    both.loading._all_token_ids[3] = 7
    both.finish_prefill()
    assert both.admit() == 0
    assert both.decode.recomputes() == ["other_prompt"]
    both.until_prefill_is_idle()


def test_the_samples_of_a_prompt_share_one_stream(start):
    both = HandOff(start(), start())
    sample = both.decode.add("1_r", PROMPT, both.for_decode)
    both.finish_prefill()
    both.admit()
    assert both.decode.scheduler.num_external_tokens(sample, 0) is None
    both.until_loaded()
    both.decode.scheduler.allocated(both.loading, (), 0)
    assert both.decode.admit(sample, computed=20) == 0


@pytest.mark.parametrize("issuer", [TICKETS, TicketIssuer(Keys("other"), 60)])
def test_a_ticket_that_is_not_for_this_engine_gets_an_ordinary_offer(start, issuer):
    prefill, decode = start(), start()
    source = decode.scheduler.address if issuer is TICKETS else prefill.scheduler.address
    request = prefill.add("r", PROMPT, issuer.issue_open("open", source)[0])
    prefill.compute(request, len(PROMPT))
    kept, params = prefill.finish(request, "FINISHED_LENGTH_CAPPED")
    assert kept
    assert not TICKETS.read(params).is_open


def test_the_manuals_proxy_signs_a_ticket_that_streams(start):
    manual = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1], manual)
    prefill, decode = start(), start()
    for_prefill, for_decode = manual["open_ticket"]("key", prefill.scheduler.address)
    loading = decode.add("r", PROMPT, for_decode)
    prefill.compute(prefill.add("r", PROMPT, for_prefill), 10)
    step_until(lambda: decode.scheduler.num_external_tokens(loading, 0) == len(PROMPT), prefill, decode)
    assert decode.admit(loading) == len(PROMPT)


@pytest.mark.parametrize("fields", [["id"], ["id", "s", 0, None, 0], ["id", "s", -1, "", 0], ["id", "s", 1, "z", 0]])
def test_a_ticket_that_a_proxy_has_got_wrong_fails_only_its_request(start, fields):
    ticket = {FIELD: TICKETS._signed(fields)}
    prefill, decode = start(), start()
    prefill.add("r", PROMPT, ticket | {"do_remote_decode": True})
    decode.admit(decode.add("r", PROMPT, ticket | {"do_remote_prefill": True}))
    assert decode.run_until("r") == "refused"


def test_a_model_whose_encoder_has_a_cache_streams_no_single_layer():
    places = {f"language_model.model.layers.{n}.attn": Place(n, "", False) for n in range(2)}
    assert list(layers_in_order(places).values()) == [0, 1]
    assert not layers_in_order(places | {"whisper_encoder.layers.0.attn": Place(0, "", False)})


def test_a_second_prefill_with_one_open_ticket_leaves_the_first_alone(start):
    both = HandOff(start(), start())
    repeat = both.prefill.add("again", PROMPT, both.for_prefill)
    both.prefill.compute(repeat, len(PROMPT))
    assert both.prefill.finish(repeat, "FINISHED_LENGTH_CAPPED")[1][FIELD] is None
    both.finish_prefill()
    both.admit()
    both.until_loaded()
    assert both.has_arrived(range(len(PROMPT)))
