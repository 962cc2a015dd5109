"""What the front end changes in a request to vLLM and in its answer, and what it does with bad ones. Over stand-ins."""

import asyncio
import json
import logging
from functools import partial

import pytest

from kvferry.serve import dispatcher
from kvferry.serve.worker_events import WorkerLeft
from tests.serve.stand_ins import StandIn, until
from tests.serve.test_sglang_routing import Sglang, VllmWithRoom

CHAT = {"route": "chat/completions", "messages": [{"role": "user", "content": "hello"}]}
PAIR = [StandIn] * 2
TOKENIZED = [StandIn, partial(StandIn, "kvferry")]


def test_both_sides_get_the_clients_body_and_prefills_is_cut_to_one_token(play):
    kept = {"tools": [{"type": "function"}], "tool_choice": "required", "unknown": {"a": None}, "stop": "x"}
    cut = {"max_completion_tokens": 9, "min_tokens": 4, "n": 2}

    async def scenario(post, context, generation):
        status, answer = await post.call(**CHAT, **kept, **cut, stream_options={"include_usage": True}, top_p=None)
        common = kept | {"messages": CHAT["messages"], "model": "its own name"}
        assert context.bodies[0].pop("kv_transfer_params")["do_remote_decode"]
        assert context.bodies == [common | dict.fromkeys(cut, 1) | {"stream": False}]
        assert generation.bodies == [common | cut | {"kv_transfer_params": {"ticket": 1}}]
        assert (status, answer["model"], answer["its_own"], "kv_transfer_params" in answer) == (200, "model", 1, False)

    play(scenario, kinds=PAIR, tokenizer=None)


def test_each_prompt_has_its_own_ticket_and_the_answers_are_joined(play):
    async def scenario(post, _, generation):
        _, answer = await post.call(prompt=["abc", "de"], n=2)
        choices = [(choice["index"], choice["text"]) for choice in answer["choices"]]
        assert choices == list(enumerate(["abc", "abc", "de", "de"]))
        assert answer["usage"] == {"prompt_tokens": 5, "completion_tokens": 10, "total_tokens": 15}
        assert {body["kv_transfer_params"]["ticket"] for body in generation.bodies} == {1, 2}
        assert [post.sample("tokens_total", kind=kind) for kind in ("prompt", "completion")] == [5, 10]

    play(scenario, kinds=PAIR)


@pytest.mark.parametrize("kinds", [PAIR, TOKENIZED])
def test_a_stream_has_one_id_and_only_the_usage_that_was_asked_for(play, kinds):
    async def scenario(post, *_):
        ask = partial(post.call, prompt=["abc", "de"], stream=True)
        _, chunks = await ask()
        assert len({(chunk["id"], chunk["model"]) for chunk in chunks}) == 1
        assert sorted(chunk["choices"][0]["index"] for chunk in chunks) == [0, 0, 0, 1, 1]
        assert not any("usage" in chunk for chunk in chunks)
        assert post.sample("tokens_total", kind="completion") == 5
        *chunks, last = (await ask(stream_options={"include_usage": True, "continuous_usage_stats": True}))[1]
        assert sorted(chunk["usage"]["completion_tokens"] for chunk in chunks) == [1, 1, 2, 2, 3]
        assert (last["choices"], last["usage"]["total_tokens"], last["id"]) == ([], 10, chunks[0]["id"])

    play(scenario, kinds=kinds)


def test_what_needs_the_whole_prompt_computed_skips_prefill(play):
    async def scenario(post, context, generation):
        for fields in ({"echo": True, "logprobs": 0}, {"prompt_logprobs": 0}, {"use_beam_search": True}):
            await post(**fields)
        assert (context.bodies, ["kv_transfer_params" in body for body in generation.bodies]) == ([], [False] * 3)
        await post(echo=True)
        assert "kv_transfer_params" in generation.bodies[-1]

    play(scenario, kinds=PAIR)


def test_a_chat_that_fails_after_its_role_is_retried(play):
    async def scenario(post, _, first, second):
        first.fail_after = 0
        _, chunks = await post.call(**CHAT, stream=True)
        assert [chunk["choices"][0]["delta"]["content"] for chunk in chunks] == ["", *"hello"]

    play(scenario)


def test_a_stream_that_is_cut_short_ends_with_an_error(play):
    class Cut(StandIn):
        async def chunks(self, body):
            yield self.answer(body, [{"text": "h"}], 1)

    async def scenario(post, *_):
        assert "ended the request early" in (await post.call(prompt="hi", stream=True))[1][-1]["error"]["message"]

    play(scenario, kinds=[StandIn, Cut])


def test_an_engines_refusal_keeps_its_status_unless_it_is_of_our_key(play):
    async def scenario(post, _, generation):
        for status, body in [(422, {"error": {"message": "no", "param": "p"}}), (404, {"message": "no", "param": "p"})]:
            generation.refusal = status, body
            error = {"message": "no", "type": "invalid_request_error", "param": "p", "code": None}
            assert await post.call(prompt="a", stream=True) == (status, {"error": error})
        assert len(generation.bodies) == 2
        generation.refusal = 400, {"message": "This model's maximum context length is 100 tokens"}
        assert (await post.call(prompt="a"))[1]["error"]["code"] == "context_length_exceeded"
        generation.refusal = 401, {"error": "Unauthorized"}
        assert (await post())[0] == 503

    play(scenario, kinds=PAIR)


def test_parts_are_bounded_and_hold_up_no_plain_request(play):
    async def scenario(post, _, generation):
        generation.stall_after = 1
        request = asyncio.create_task(post(["abc"] * 6))
        await until(lambda: generation.active == 3)
        assert await post("a") == "a"
        assert len(generation.bodies) == 4
        request.cancel()

    play(scenario, kinds=PAIR, max_requests=2)  # it ends only when no worker has a request left


def test_a_part_that_fails_aborts_the_others(play):
    async def scenario(post, _, first, second):
        first.stall_after, second.refusal = 0, (400, {"message": "no"})
        assert (await post(["abc", "de"]))[0] == 400

    play(scenario)


@pytest.mark.parametrize(("num_departures", "status"), [(4, 200), (5, 503)])
def test_a_worker_that_has_left_costs_no_retry(play, monkeypatch, num_departures, status):
    async def scenario(post, context, *_):
        real, departures = context.client.post, iter(range(num_departures))

        def leave_or_post(*arguments):
            if next(departures, None) is None:
                return real(*arguments)
            raise WorkerLeft("it is draining")

        monkeypatch.setattr(context.client, "post", leave_or_post)
        assert (await post.call(prompt="a"))[0] == status  # one for each of three workers, and then the one retry
        assert post.sample("retries_total") == 1

    play(scenario)


def test_an_offer_that_a_leaving_decode_did_not_take_goes_to_another(play, monkeypatch):
    def leave(*_):
        raise WorkerLeft("it is draining")

    async def scenario(post, context, first, second):
        monkeypatch.setattr(first.client, "post", leave)
        assert await post() == "hello"
        assert (len(context.bodies), second.bodies[0]["kv_transfer_params"]) == (1, {"ticket": 1})

    play(scenario)


@pytest.mark.parametrize("answers", [True, False])
def test_the_offer_of_a_client_that_left_is_declined_or_its_prefill_aborted(play, monkeypatch, answers):
    monkeypatch.setattr(dispatcher, "_DECLINE_S", 10 if answers else 0.01)

    class Slow(StandIn):
        async def complete(self, request):
            self.active += 1
            try:
                await self.go.wait()
                return await super().complete(request)
            finally:
                self.active -= 1

    async def scenario(post, context, generation):
        request = asyncio.create_task(post())
        await until(lambda: context.active)
        request.cancel()
        if answers:
            await asyncio.sleep(0.05)
            context.go.set()
        await until(lambda: not (context.active or context.client.num_requests))
        assert generation.declined == [{"ticket": 1}] * answers

    play(scenario, kinds=[Slow, StandIn])


@pytest.mark.parametrize(("kinds", "stream", "num_gaps"), [(PAIR, True, 2), (PAIR, False, 1), (TOKENIZED, False, 2)])
def test_a_stall_after_the_first_token_counts_between_tokens_and_in_the_whole(play, kinds, stream, num_gaps):
    """Of a relayed answer that is not streamed, only the mean gap is known, and only at its end."""
    names = "first_token", "inter_token", "request"

    async def scenario(post, _, generation):
        generation.stall_after = 1
        request = asyncio.create_task(post("abc", stream=stream))
        await until(lambda: generation.active if num_gaps == 1 else post.sample("first_token_seconds_count"))
        await asyncio.sleep(0.05)
        generation.go.set()
        await request
        assert [post.sample(f"{name}_seconds_count") for name in names] == [1, num_gaps, 1]
        first, gaps, whole = (post.sample(f"{name}_seconds_sum") for name in names)
        assert 0.05 <= gaps * 2 / num_gaps <= whole - first

    play(scenario, kinds=kinds)


def test_between_two_engines_what_only_one_engine_can_do_is_refused_by_name(play):
    async def scenario(post, *_):
        for fields in ({"echo": True, "logprobs": 1}, {"echo": True, "max_tokens": 0}, {"tools": [{}]}):
            status, answer = await post.call(prompt="a", **fields)
            assert (status, answer["error"]["param"]) == (400, next(iter(fields)))
        _, answer = await post.call(prompt=["ab", "c"], n=2, echo=True)
        assert [choice["text"] for choice in answer["choices"]] == ["abab", "abab", "cc", "cc"]

    play(scenario, kinds=[VllmWithRoom, Sglang])


def test_without_a_tokenizer_the_front_end_says_what_it_cannot_do(play):
    async def refused(post, *_):
        assert "tokenizer" in (await post([1]))[1]

    play(refused, kinds=TOKENIZED, tokenizer=None)
    play(refused, kinds=[Sglang] * 2, tokenizer=None)


BAD_FIELDS = [
    *[{name: 1} for name in ("kv_transfer_params", "ec_transfer_params", "bootstrap_room", "disagg_prefill_dp_rank")],
    {"vllm_xargs": {"kv_transfer_params": "a"}},
    *[{"prompt": prompt} for prompt in (None, 5, {}, [], [[]], [[1], []], [1, "a"], ["a", 1], [[[1]]], [None], [1.5])],
    *[{"prompt": prompt} for prompt in ([-1], [1 << 70], [True], "\ud800", ["a"] * 1025)],
    *[{"max_tokens": count} for count in (-1, 1.5, "5", [], 10**30, float("nan"), float("inf"))],
    *[{"n": n} for n in (0, -1, "2", 10**30)],
    *[{name: [[]]} for name in ("stream", "stream_options", "model", "echo", "seed", "logprobs", "min_tokens")],
    {"stream_options": {"include_usage": "yes"}},
    {"seed": 1 << 63},
    {"\udfff": 1},
    {"user": json.loads("[" * 70 + "]" * 70)},
]
BAD_TEXTS = ["[]", "null", '{"prompt": "a"} x', '{"top_p": 1e999}', f'{{"n": {"9" * 5000}}}', '{"a":' * 5000]


@pytest.mark.parametrize("kinds", [PAIR, TOKENIZED, [Sglang] * 2])
def test_a_bad_body_gets_a_400_with_no_traceback_and_reaches_no_worker(play, kinds, caplog):
    async def scenario(post, context, generation):
        for text in [*BAD_TEXTS, *(json.dumps({"prompt": "a"} | fields) for fields in BAD_FIELDS)]:
            status, answer = await post.call(raw=text)
            assert (status, answer["error"]["type"]) == (400, "invalid_request_error"), text[:99]
        assert context.bodies == generation.bodies == []

    play(scenario, kinds=kinds)
    assert not [record for record in caplog.records if record.exc_info or record.levelno > logging.WARNING]


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{{ 1 // 0 }}", "{{ messages + 1 }}", "{% if %}"])
def test_so_does_a_chat_whose_template_raises(play, llama, monkeypatch, template):
    monkeypatch.setattr(llama.tokenizer._tokenizer, "chat_template", template)

    async def scenario(post, *_):
        status, answer = await post.call(**CHAT)
        assert (status, "chat template" in answer["error"]["message"]) == (400, True)

    play(scenario, kinds=TOKENIZED)
