"""What an offer waits for, and a worker that lets go of its cache for a while."""

import time

import kvferry as kf
from kvferry.engines.vllm.step_events import StepEvents
from tests.engines.vllm.engine import PREFILL, StandInVllm

PROMPT = list(range(10))


class Event:
    passed = False

    def query(self):
        return self.passed


def test_a_request_has_the_event_of_the_last_step_that_computed_it():
    events = StepEvents(iter(range(1, 9)).__next__)
    for request_ids in (["a", "b"], [], ["b"], ["c"]):
        events.begin_step(request_ids)
        events.end_step()
    assert [events.take(request_id) for request_id in "abca"] == [1, 2, 3, None]


def test_a_step_whose_end_was_not_seen_leaves_no_older_event():
    events = StepEvents(Event)
    events.begin_step(["a"])
    events.end_step()
    events.begin_step(["a"])
    assert events.take("a") is None


def test_an_offer_waits_for_its_own_step_and_not_for_the_next():
    prefill, decode = StandInVllm(), StandInVllm()
    own, following = Event(), Event()
    prefill.worker.events = StepEvents(iter([own, following]).__next__)
    requests = [prefill.add(name, PROMPT, dict(PREFILL)) for name in "ab"]
    for request in requests:
        prefill.compute(request, len(PROMPT))
        prefill.worker.events.end_step()
    _, params = prefill.finish(requests[0], "FINISHED_LENGTH_CAPPED")
    prefill.step()
    decode.admit(decode.add("a", PROMPT, params))
    for _ in range(20):
        decode.step()
        time.sleep(0.001)
    assert decode.received == []
    own.passed = True
    assert decode.run_until("a") == "done"
    prefill.worker.close()
    decode.worker.close()


def test_closing_ends_an_offer_and_a_reopened_worker_offers_again():
    prefill, decode = StandInVllm(), StandInVllm()
    prefill.prefill("before", PROMPT)
    prefill.worker.close()
    table = kf.PageTable([kf.LayerGroup("full.0", [kf.Buffer(prefill.pool, "block token", 0, "key")])])
    prefill.worker.reopen(kf.Transceiver(table, model="m"))
    prefill.scheduler.address = prefill.worker.transceiver.address
    assert prefill.run_until("before") != "done"

    request = decode.add("after", PROMPT, prefill.prefill("after", PROMPT))
    decode.admit(request)
    assert decode.run_until("after") == "done"
    assert decode.cached(request, "full", range(len(PROMPT))) == PROMPT
    prefill.worker.close()
    decode.worker.close()
