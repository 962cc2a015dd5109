"""Prefill's first token goes ahead of decode's answer, where that cannot change what the client reads."""

import asyncio

import pytest

from kvferry.engines.ticket import FIRST_TOKEN_FIELD
from kvferry.serve.early_token import EarlyToken
from kvferry.serve.worker_events import WorkerEvent
from tests.serve.stand_ins import until
from tests.serve.streaming import Decode, Prefill, events_of, streamer, text_of

COMPLETION = {"prompt": "hello"}
CHAT = {"messages": [{"role": "user", "content": "hello"}]}
GREEDY = {"stream": True, "temperature": 0}
both_routes = pytest.mark.parametrize("request_", [COMPLETION, CHAT], ids=["completion", "chat"])


@pytest.fixture
def stream(play):
    return streamer(play)


async def until_text(events):
    seen = []
    while not text_of(seen):
        seen.append(await anext(events))
    return seen


@both_routes
@pytest.mark.parametrize("token", ["h", "hel", "hello"])
def test_the_token_comes_before_decode_has_spoken_and_comes_once(stream, request_, token):
    async def scenario(post, prefill, decode):
        prefill.text = token
        prefill.done.set()
        events = events_of(post, **request_, stream_options={"include_usage": True})
        early = await until_text(events)
        assert text_of(early) == token
        decode.loaded.set()
        *chunks, last = early + [event async for event in events]
        choices = [chunk["choices"][0] for chunk in chunks]
        assert (text_of(chunks), last["usage"]["completion_tokens"]) == ("hello", 5)
        assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["length"]
        assert [choice["delta"]["role"] for choice in choices if "role" in choice.get("delta", ())] == ["assistant"] * (
            request_ is CHAT
        )
        assert len({chunk["id"] for chunk in chunks}) == 1
        assert not any(chunk.get("usage") or chunk["choices"][0].get("logprobs") for chunk in chunks)
        assert "logprobs" not in decode.bodies[0]
        assert post.sample("first_token_seconds_count") == 1

    stream(scenario)


@both_routes
@pytest.mark.parametrize("fail_after", [0, 1])
def test_a_decode_that_fails_after_the_early_token_is_retried(stream, request_, fail_after):
    async def scenario(post, prefill, first, second):
        first.fail_after = fail_after
        prefill.done.set()
        events = events_of(post, **request_)
        early = await until_text(events)
        first.loaded.set()
        second.loaded.set()
        assert text_of(early + [event async for event in events]) == "hello"
        assert post.sample("retries_total") == 1

    stream(scenario, kinds=[Prefill, Decode, Decode])


def test_one_that_fails_after_text_of_its_own_is_not(stream):
    async def scenario(post, prefill, decode):
        decode.fail_after = 2
        prefill.done.set()
        events = events_of(post, **COMPLETION)
        early = await until_text(events)
        decode.loaded.set()
        rest = [event async for event in events]
        assert (text_of(early + rest), "out of luck" in rest[-1]["error"]["message"]) == ("he", True)

    stream(scenario)


@pytest.mark.parametrize("token", ["x", "hex", "hello!"])
def test_another_token_from_decode_is_an_error_and_no_more_are_sent_early(stream, caplog, token):
    async def scenario(post, prefill, decode):
        prefill.text = token
        prefill.done.set()
        events = events_of(post, **COMPLETION)
        await until_text(events)
        decode.loaded.set()
        (last,) = [event async for event in events]
        assert "does not begin with prefill's first token" in last["error"]["message"]
        assert text_of([event async for event in events_of(post, **COMPLETION)]) == "hello"

    stream(scenario)
    assert caplog.text.count("no longer sent early") == 1


def test_a_prefill_that_refuses_log_probabilities_costs_no_request(stream, caplog):
    async def scenario(post, prefill, first, second):
        prefill.refusal = 400, {"error": {"message": "Requested sample logprobs of 2, which is too many"}}
        prefill.done.set()
        second.loaded.set()
        assert text_of([event async for event in events_of(post, **COMPLETION)]) == "hello"
        assert ["logprobs" in body for body in prefill.bodies] == [True, False]
        assert not post.sample("retries_total")

    stream(scenario, kinds=[Prefill, Decode, Decode])
    assert "no longer sent early" in caplog.text


def test_a_refusal_that_only_quotes_them_is_the_clients(stream):
    async def scenario(post, prefill, _):
        prefill.refusal = 400, {"error": {"message": "1 validation error: top_p, in {'top_p': 'x', 'logprobs': 2}"}}
        prefill.done.set()
        assert (await post.call(**GREEDY, **COMPLETION, top_p="x"))[0] == 400
        assert prefill.client.gives_early_tokens

    stream(scenario)


def test_a_client_that_leaves_after_the_early_token_has_its_ticket_declined(stream):
    async def scenario(post, prefill, decode):
        prefill.done.set()
        events = events_of(post, **COMPLETION)
        await until_text(events)
        await until(lambda: decode.active)
        await events.aclose()
        await until(lambda: not decode.active)
        assert decode.declined == [decode.bodies[0]["kv_transfer_params"]]

    stream(scenario)


@pytest.mark.parametrize("side", [0, 1])
def test_a_parser_on_either_side_keeps_only_a_chats_token_back(stream, side):
    async def scenario(post, prefill, decode):
        (prefill, decode)[side].client.report.plain_chat = False
        requests = [asyncio.create_task(post.call(**GREEDY, **COMPLETION))]
        requests.append(asyncio.create_task(post.call("chat/completions", **GREEDY, **CHAT)))
        await until(lambda: prefill.active == 2)
        assert {"prompt" in body: "logprobs" in body for body in prefill.bodies} == {True: True, False: False}
        decode.loaded.set()
        assert [text_of(events) for _, events in await asyncio.gather(*requests)] == ["hello"] * 2

    stream(scenario)


@pytest.mark.parametrize(
    ("fields", "is_harmless"),
    [
        ({"n": 1, "repetition_penalty": 1.0, "stop": "x", "ignore_eos": True}, True),
        ({"stream": False}, False),
        ({"temperature": 0.1}, False),
        ({"n": 2}, False),
        ({"logprobs": 0}, False),
        ({"echo": True}, False),
        ({"repetition_penalty": 1.1}, False),
        ({"logit_bias": {"5": 1}}, False),
        ({"tools": [{}]}, False),
        ({"stop": [5]}, False),
        ({"a_field_of_tomorrow": 0}, False),
    ],
    ids=str,
)
def test_only_a_greedy_stream_with_known_fields_may_have_one(fields, is_harmless):
    assert bool(EarlyToken.of(GREEDY | COMPLETION | fields, is_chat=False)) == is_harmless


@pytest.mark.parametrize(
    ("part", "is_harmless"),
    [
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}, True),
        ({"type": "image_url", "image_url": {"url": "http://camera.invalid/now.png"}}, False),
        ({"video_url": "http://camera.invalid/now.mp4"}, False),
        ({"audio_url": {"url": 5}}, False),
    ],
    ids=str,
)
def test_media_that_each_side_fetches_may_differ(part, is_harmless):
    body = GREEDY | {"messages": [{"role": "user", "content": ["What is this?", part]}]}
    assert bool(EarlyToken.of(body, is_chat=True)) == is_harmless


def test_a_request_without_a_temperature_has_the_servers_and_may_sample():
    assert not EarlyToken.of({"stream": True} | COMPLETION, is_chat=False)


@both_routes
@pytest.mark.parametrize(
    ("changes", "fields", "is_sent"),
    [
        ({"margin": 1.0}, {"stop": ["b c", "x"]}, True),
        ({"margin": 0.9}, {}, False),
        ({"margin": 0}, {}, False),
        ({"margin": -3}, {}, False),
        ({}, {"logprobs": False}, False),
        ({"text": ""}, {}, False),
        ({"text": "a\ufffd"}, {}, False),
        ({}, {"stop": "c!"}, False),
        ({}, {"stop": ["x", "b"]}, False),
        ({"finish_reason": "stop"}, {}, False),
        ({"params": {FIRST_TOKEN_FIELD: False}}, {}, False),
    ],
    ids=str,
)
def test_only_a_clear_choice_of_final_text_is_sent(request_, changes, fields, is_sent):
    prefill = Prefill()
    vars(prefill).update({"text": "abc"} | changes)
    early = EarlyToken.of(GREEDY | request_ | {"stop": fields.get("stop", [])}, is_chat=request_ is CHAT)
    body = request_ | {"model": "m"} | early.prefill_fields | fields
    answer = prefill.answer(body, [{"finish_reason": prefill.finish_reason} | prefill.content(body)], 1)
    events = early.take(prefill, WorkerEvent(kv_transfer_params=prefill.params, relayed=answer))
    assert text_of(event.relayed for event in events) == "abc" * is_sent
