"""With generation_first, vLLM workers get a request at once, under a ticket that the front end signs."""

import asyncio
import json

import pytest

from kvferry import TransceiverConfig
from kvferry.engines.kv_path import ROUTE, KvPathMiddleware, Question, Report, prove
from kvferry.engines.ticket import FIELD
from kvferry.errors import UsageError
from kvferry.serve import kv_watch
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_events import WorkerLeft
from tests.serve.stand_ins import until
from tests.serve.streaming import Decode, Prefill, events_of, streamer, ticket_of

NOTICE = "a cache moves only after its prefill"


@pytest.fixture
def stream(play):
    return streamer(play)


def error(status, message="no"):
    return status, {"error": {"message": message}}


@pytest.mark.parametrize("reads_text", [True, False])
def test_both_sides_have_the_request_before_either_answers(stream, caplog, reads_text):
    async def scenario(post, prefill, decode):
        decode.client.reads_text = reads_text
        request = asyncio.create_task(post.call(prompt=[[5, 6], [7, 8]], max_tokens=2))
        await until(lambda: prefill.active == decode.active == 2)
        tickets = [{tuple(body["prompt"]): ticket_of(body) for body in side.bodies} for side in (prefill, decode)]
        assert tickets[0] == tickets[1]
        assert len({ticket.id for ticket in tickets[0].values()}) == 2
        assert {(ticket.is_open, ticket.source) for ticket in tickets[0].values()} == {(True, "only:1")}
        for side, max_tokens, flag in [(prefill, 1, "do_remote_decode"), (decode, 2, "do_remote_prefill")]:
            assert (side.bodies[0]["max_tokens"], side.bodies[0]["kv_transfer_params"][flag]) == (max_tokens, True)
        prefill.done.set()
        await until(lambda: not prefill.active)
        decode.loaded.set()
        status, answer = await request
        assert (status, len(answer["choices"]), prefill.engines, decode.declined) == (200, 2, [None, None], [])

    stream(scenario)
    assert NOTICE not in caplog.text


def test_the_usage_says_what_prefill_found_cached_and_what_it_computed(stream):
    async def scenario(post, prefill, decode):
        prefill.prompt_details = {"cached_tokens": 1, "created_cache_tokens": 2}
        decode.prompt_details = {"cached_tokens": 3, "created_cache_tokens": 0}
        prefill.done.set()
        events = events_of(post, prompt=[5, 6, 7], max_tokens=2, stream_options={"include_usage": True})
        await anext(events)  # prefill's token
        decode.loaded.set()
        *_, last = [event async for event in events]
        assert last["usage"]["prompt_tokens_details"] == prefill.prompt_details

    stream(scenario)


def test_a_request_is_pinned_to_the_engine_that_its_ticket_names_and_that_has_the_least_work(stream):
    sources = ["first:1", "second:1"]

    async def scenario(post, prefill, decode):
        requests = []

        async def start():
            requests.append(asyncio.create_task(post()))
            await until(lambda: len(prefill.engines) == len(requests))

        for _ in range(3):
            await start()
        for request in requests[0], requests[2]:
            request.cancel()
        await until(lambda: prefill.client.num_requests == 1)
        await start()
        assert prefill.engines == ["0", "1", "0", "0"]
        assert [ticket_of(body).source for body in prefill.bodies] == [sources[int(rank)] for rank in prefill.engines]
        decode.loaded.set()
        assert await asyncio.gather(requests[1], requests[3]) == ["hello"] * 2

    stream(scenario, sources=sources)


def no_key():
    raise UsageError("no home directory")


@pytest.mark.parametrize(
    ("reports", "fields", "options", "reason"),
    [
        ({0: Report()}, {}, {}, "older kvferry"),
        ({1: Report()}, {}, {}, "older kvferry"),
        ({0: Report(knows_key=True)}, {}, {}, "names no source"),
        ({1: Report(knows_key=False)}, {}, {}, "does not hold the front end's key"),
        ({}, {}, {"tickets": no_key}, "no key to sign with: no home directory"),
        ({}, {"prompt_embeds": ["a", "b"]}, {}, "several in prompt_embeds"),
    ],
)
def test_what_cannot_stream_goes_to_prefill_first_and_is_warned_of_once(
    stream, caplog, reports, fields, options, reason
):
    async def scenario(post, *workers):
        for number, report in reports.items():
            workers[number].client.report = report
        workers[1].loaded.set()
        assert [await post(**fields) for _ in range(2)] == ["hello"] * 2
        assert [body["kv_transfer_params"] for body in workers[1].bodies] == [{"ticket": 1}, {"ticket": 2}]

    stream(scenario, **options)
    (notice,) = (message for message in caplog.messages if NOTICE in message)
    assert reason in notice


def test_a_prefill_that_refuses_aborts_decode(stream):
    async def scenario(post, prefill, decode):
        prefill.refusal = error(400)
        request = asyncio.create_task(post())
        await until(lambda: decode.active)
        prefill.done.set()
        assert (await request)[0] == 400

    stream(scenario)


def test_a_decode_that_refuses_aborts_prefill_and_the_ticket_is_declined(stream):
    async def scenario(post, prefill, decode):
        decode.refusal = error(400)
        assert (await post())[0] == 400
        assert decode.declined == [decode.bodies[0]["kv_transfer_params"]]

    stream(scenario)


@pytest.mark.parametrize("fault", ["prefill fails", "decode fails", "decode has left"])
def test_a_retry_goes_to_prefill_first_since_the_source_may_be_stale(stream, monkeypatch, fault):
    def leave(*_):
        raise WorkerLeft("it is draining")

    async def scenario(post, prefill, first, second):
        second.loaded.set()
        if fault == "prefill fails":
            prefill.refusal = error(500)
            prefill.done.set()
        elif fault == "decode fails":
            first.refusal = error(500)
        else:
            monkeypatch.setattr(first.client, "post", leave)
        assert await post() == "hello"
        assert second.bodies[0]["kv_transfer_params"].keys() == {"ticket"}
        assert len(second.declined) == (fault != "prefill fails")
        assert post.sample("retries_total") == (fault != "decode has left")

    stream(scenario, kinds=[Prefill, Decode, Decode])


def test_an_ordinary_offer_in_answer_to_an_open_ticket_is_redeemed(stream, caplog):
    async def scenario(post, prefill, decode):
        prefill.params = {"do_remote_prefill": True, FIELD: "its own"}
        request = asyncio.create_task(post())
        await until(lambda: decode.active)
        prefill.done.set()
        await until(lambda: len(decode.bodies) == 2 and decode.active == 1)
        decode.loaded.set()
        assert (await request, decode.bodies[1]["kv_transfer_params"]) == ("hello", prefill.params)

    stream(scenario)
    assert "has not taken an open ticket" in caplog.text


@pytest.mark.parametrize("has_prefilled", [False, True])
def test_a_client_that_leaves_aborts_both_sides_and_its_ticket_is_declined(stream, has_prefilled):
    async def scenario(post, prefill, decode):
        request = asyncio.create_task(post())
        await until(lambda: prefill.active and decode.active)
        if has_prefilled:
            prefill.done.set()
            await until(lambda: not prefill.active)
        request.cancel()
        await until(lambda: not decode.active)
        assert decode.declined == [decode.bodies[0]["kv_transfer_params"]]

    stream(scenario)


class Route(KvPathMiddleware):
    def __init__(self, keys):
        super().__init__(None)
        self.keys, self.names = keys, ["before:1"]

    def api_keys(self, scope):
        return []

    def config(self, scope):
        return TransceiverConfig(key=self.keys)

    def sources(self):
        return self.names

    async def ask(self, question):
        sent = []

        async def receive():
            return {"body": json.dumps({name: getattr(question, name) for name in question.__struct_fields__}).encode()}

        async def send(message):
            sent.append(message)

        await self({"type": "http", "method": "POST", "path": ROUTE, "headers": []}, receive, send)
        return Report(**json.loads(sent[1]["body"]))


@pytest.mark.parametrize(
    ("proof", "knows_key"), [(prove("old"), True), (prove("other"), False), ("ä", False), ("", None)]
)
def test_a_worker_says_whether_it_holds_the_key_that_is_proved(proof, knows_key):
    assert asyncio.run(Route(["new", "old"]).ask(Question(key_proof=proof))).knows_key is knows_key


def test_the_sources_of_a_prefill_that_restarts_are_forgotten_and_learned_again(monkeypatch):
    monkeypatch.setenv("KVFERRY_KEY", "the key of this test")
    monkeypatch.setattr(kv_watch, "_LOOK_S", 0.001)
    route = Route(["the key of this test"])
    monkeypatch.setattr(WorkerClient, "answers", True)

    async def scenario():
        worker = WorkerClient("context", "127.0.0.1:1", None)
        worker.ask_kv_path = route.ask
        watch = asyncio.create_task(kv_watch.KvWatch(proves_key=True).watch(worker))
        await until(lambda: worker.report.sources == ["before:1"] and worker.report.knows_key)
        worker.answers, route.names = False, ["after:1"]
        await until(lambda: not worker.report.sources)
        worker.answers = True
        await until(lambda: worker.report.sources == ["after:1"])
        watch.cancel()
        await worker._session.close()

    asyncio.run(asyncio.wait_for(scenario(), 20))
