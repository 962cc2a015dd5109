"""The front end over stand-ins for SGLang, alone and beside stand-ins for vLLM."""

import asyncio
import json
import re
from functools import partial
from pathlib import Path

import pytest
import transformers
from aiohttp import web

from kvferry.engines import rooms
from kvferry.engines.ticket import TicketIssuer
from kvferry.engines.transformers.settings import ModelSource
from kvferry.engines.transformers.text import Tokenizer
from kvferry.keys import Keys
from kvferry.serve.http import event_stream, json_response
from tests.serve.stand_ins import StandIn, until

ROOM = {"bootstrap_host": "127.0.0.1", "bootstrap_port": 7001, "bootstrap_room": 5}


class Sglang(StandIn):
    """Echoes the prompt, on /generate two tokens an event. With `abort`, a status code, it ends each request so."""

    def __init__(self, incremental=True, **further_info):
        super().__init__("sglang")
        self.incremental, self.abort = incremental, None
        info = {"disaggregation_mode": "null", "disaggregation_transfer_backend": "kvferry", "max_req_len": 50}

        async def server_info(_):
            return json_response(info | further_info | {"disaggregation_bootstrap_port": 7000})

        self.routes += [web.post("/generate", self.generate), web.get("/server_info", server_info)]

    async def complete(self, request):
        if self.abort:
            self.refusal = self.abort, {"object": "error", "message": "out of luck", "code": self.abort}
        return await super().complete(request)

    def whole(self, body, tokens):
        answer = super().whole(body, tokens)
        if body.get("logprobs"):  # only prefill, which is asked for one token, has the prompt's
            scored = list(body["prompt"].upper()) if body.get("echo") and body["max_tokens"] == 1 else []
            answer["choices"][0]["logprobs"] = {"tokens": scored + tokens}
        return answer

    async def generate(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.active += 1
        try:
            async with event_stream(request) as stream:
                if self.stall_after is not None:
                    await self.go.wait()
                for event in self.events(body):
                    await stream.send(event)
            return stream.response
        finally:
            self.active -= 1

    def events(self, body):
        if self.abort:
            reason = {"type": "abort", "message": "out of luck", "status_code": self.abort}
            yield {"output_ids": [], "meta_info": {"finish_reason": reason}}
            return
        tokens = body["input_ids"][: body["sampling_params"]["max_new_tokens"]]
        for start in range(0, len(tokens), 2):
            stop = min(start + 2, len(tokens))
            positions = range(start if self.incremental else 0, stop)
            meta = {"completion_tokens": stop, "finish_reason": {"type": "length"} if stop == len(tokens) else None}
            if body.get("return_logprob"):
                meta["output_token_logprobs"] = [[-1.0 - n, tokens[n], None] for n in positions]
                meta["output_top_logprobs"] = [[[None, tokens[0], None]] for _ in positions]
            yield {"output_ids": [tokens[n] for n in positions], "meta_info": meta}


class SglangWithLateReason(Sglang):
    def events(self, body):
        tokens = body["input_ids"]
        yield {"output_ids": tokens, "meta_info": {"completion_tokens": len(tokens)}}
        yield {"output_ids": [], "meta_info": {"completion_tokens": len(tokens), "finish_reason": {"type": "length"}}}


class VllmWithRoom(StandIn):
    async def complete(self, request):
        self.bodies.append(await request.json())
        return json_response({"choices": [], "kv_transfer_params": {"kvferry_ticket": "t"} | ROOM})


def room_of(body):
    return {name: body[name] for name in ROOM if name in body}


def test_both_sides_get_one_new_room_and_the_sampling_settings(play):
    async def scenario(post, context, generation):
        assert await post(temperature=0.5, seed=7, logit_bias={"3": 1}, top_k=0) == await post() == "hello"
        first, second = map(room_of, context.bodies)
        assert [first, second] == [room_of(body) for body in generation.bodies]
        assert (first["bootstrap_host"], first["bootstrap_port"]) == ("127.0.0.1", 7000)
        assert first["bootstrap_room"] != second["bootstrap_room"]
        wanted = {"temperature": 0.5, "seed": 7, "logit_bias": {"3": 1}, "top_k": -1}
        for worker in (context, generation):
            assert worker.bodies[0].items() >= wanted.items()

    play(scenario, kinds=[Sglang] * 2)


@pytest.mark.parametrize("incremental", [True, False])
def test_after_another_engine_sglang_gets_tokens_and_the_sampling_settings(play, incremental):
    async def scenario(post, _, generation):
        assert await post(temperature=0.5, seed=7, logit_bias={"3": 1}) == "hello"
        wanted = {"temperature": 0.5, "sampling_seed": 7, "logit_bias": {"3": 1}, "top_k": -1}
        assert generation.bodies[0]["sampling_params"].items() >= wanted.items()

        logprobs = json.loads((await post(logprobs=1))[1])["choices"][0]["logprobs"]
        assert logprobs["token_logprobs"] == [-1, -2, -3, -4, -5]
        assert logprobs["top_logprobs"][1] == {"h": -9999, "e": -2}
        assert generation.bodies[-1]["top_logprobs_num"] == 1

    play(scenario, kinds=[VllmWithRoom, partial(Sglang, incremental)])


def test_each_sample_of_each_prompt_has_its_room_and_its_seed(play):
    async def scenario(post, context, generation):
        _, answer = await post.call(prompt=["abc", "de"], n=2, seed=(1 << 63) - 1, rid="r", cache_salt=["s", "t"])
        choices = [(choice["index"], choice["text"]) for choice in answer["choices"]]
        assert choices == list(enumerate(["abc", "abc", "de", "de"]))
        assert answer["usage"] == {"prompt_tokens": 5, "completion_tokens": 10, "total_tokens": 15}
        rooms_by_side = [{b["rid"]: b["bootstrap_room"] for b in worker.bodies} for worker in (context, generation)]
        assert rooms_by_side[0] == rooms_by_side[1]
        assert len(set(rooms_by_side[0].values())) == 4
        assert {(b["prompt"], b["cache_salt"], b["n"]) for b in generation.bodies} == {("abc", "s", 1), ("de", "t", 1)}
        assert {body["seed"] for body in generation.bodies} == {(1 << 63) - 1, 0x1E3779B97F4A7C14}

    play(scenario, kinds=[Sglang] * 2)


@pytest.mark.parametrize("context_kind", [Sglang, VllmWithRoom])
def test_each_call_gets_the_requests_id_in_a_rid_that_begins_no_other(play, context_kind):
    async def scenario(post, context, generation):
        for _ in range(2):
            await post.call(prompt="abc", n=6, headers={"X-Request-Id": "HEALTH_CHECK"})
        rids = [body["rid"] for body in generation.bodies]
        assert all(re.fullmatch(r"[0-9a-f]{32}-HEALTH_CHECK-\d+", rid) for rid in rids)
        assert len({rid[:32] for rid in rids}) == 12
        assert {"rid" in body for body in context.bodies} == {context_kind is Sglang}

    play(scenario, kinds=[context_kind, Sglang])


def test_the_prompts_logprobs_come_from_prefill_even_if_it_answers_last(play):
    async def scenario(post, context, generation):
        context.stall_after = 0
        request = asyncio.create_task(post.call(prompt="abc", echo=True, logprobs=1, max_tokens=2))
        await until(lambda: generation.bodies and not generation.active)
        context.go.set()
        assert (await request)[1]["choices"][0]["logprobs"]["tokens"] == list("ABCab")

    play(scenario, kinds=[Sglang] * 2)


def test_a_prefill_that_has_answered_leaves_the_load(play):
    async def scenario(post, context, generation):
        generation.stall_after = 1
        request = asyncio.create_task(post(min_tokens=3))
        await until(lambda: generation.active and not context.client.num_requests)
        generation.go.set()
        assert await request == "hello"
        assert [worker.bodies[0]["min_tokens"] for worker in (context, generation)] == [1, 3]

    play(scenario, kinds=[Sglang] * 2)


def test_prefill_answers_a_single_token_alone_and_the_pool_limits_the_length(play):
    async def scenario(post, context, generation):
        assert await post(max_tokens=1) == "h"
        assert (room_of(context.bodies[0]), generation.bodies) == ({}, [])
        assert "length is 50 tokens" in (await post(max_tokens=60))[1]

    play(scenario, kinds=[Sglang] * 2)


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize(("abort", "status", "num_attempts"), [(400, 400, 1), (500, 503, 2)])
def test_a_failure_of_either_side_aborts_the_other(play, failing, abort, status, num_attempts):
    async def scenario(post, *workers):
        workers[failing].abort = abort
        workers[1 - failing].stall_after = 0
        answer = await post()
        assert (answer[0], "out of luck" in answer[1]) == (status, True)
        assert len({body["bootstrap_room"] for body in workers[failing].bodies}) == num_attempts

    play(scenario, kinds=[Sglang] * 2)  # it ends only when no worker has a request left


def test_a_vllm_decode_gets_a_ticket_for_sglangs_room(play):
    async def scenario(post, context, generation):
        context.stall_after = 0  # as when decode never asks
        assert await post() == "hello"
        await until(lambda: context.bodies)
        ticket = TicketIssuer(Keys("key"), 60).redeem(generation.bodies[0]["kv_transfer_params"])
        prompt, room = context.bodies[0]["input_ids"], context.bodies[0]["bootstrap_room"]
        assert (ticket.id, ticket.source) == (rooms.transfer_id(room), "127.0.0.1:7000")
        assert (ticket.num_tokens, ticket.tag) == (len(prompt), rooms.prompt_tag(prompt))

    play(scenario, kinds=[Sglang, StandIn])


def test_a_vllm_decode_outlives_a_hand_off_that_ended_but_not_one_that_never_began(play):
    async def scenario(post, context, generation):
        context.abort, generation.stall_after = 503, 0
        assert (await post())[0] == 503
        context.abort = 500
        context.bodies.clear()
        request = asyncio.create_task(post())
        await until(lambda: context.bodies and not context.active)
        await asyncio.sleep(0.05)
        generation.go.set()
        assert await request == "hello"
        assert len(context.bodies) == 1

    play(scenario, kinds=[Sglang, StandIn])


def test_an_sglang_decode_gets_the_room_of_vllms_offer(play):
    async def scenario(post, context, generation):
        assert (await post(logprobs=2, top_k=3))[0] == 200
        assert context.bodies[0].items() >= {"logprobs": 2, "top_k": 3, "max_tokens": 1}.items()
        assert room_of(generation.bodies[0]) == ROOM
        status, text = await post(logprobs=0, logit_bias={"3": 1})
        assert (status, "logit_bias is not supported with logprobs" in text) == (400, True)

    play(scenario, kinds=[VllmWithRoom, Sglang])


def test_an_offer_without_a_room_is_not_sent_to_sglang(play):
    async def scenario(post, _, generation):
        assert "needs the cache of the whole prompt" in (await post())[1]
        assert not generation.bodies

    play(scenario, kinds=[StandIn, Sglang])


@pytest.mark.parametrize("kinds", [[Sglang, StandIn], [VllmWithRoom, Sglang], [Sglang, Sglang]])
def test_a_cache_that_cannot_cross_is_refused_only_between_two_engines(play, kinds):
    async def scenario(post, context, _):
        answer = await post()
        if kinds == [Sglang, Sglang]:
            assert answer == "hello"
        else:
            assert (answer[0], "it has a window" in answer[1], context.bodies) == (501, True, [])

    play(scenario, kinds=kinds, obstacle="it has a window")


@pytest.mark.parametrize("kinds", [[Sglang, Sglang], [Sglang, StandIn]])
def test_a_token_outside_the_vocabulary_never_reaches_sglang(play, llama, kinds):
    size = json.loads((Path(llama.folder) / "config.json").read_text())["vocab_size"]

    async def scenario(post, context, generation):
        for prompt in ([5, size], [[5], [size]]):
            status, text = await post(prompt)
            assert (status, f"vocabulary of {size}" in text, context.bodies, generation.bodies) == (400, True, [], [])
        await post([5, size - 1])
        assert generation.bodies[0]["prompt"] == [5, size - 1]

    play(scenario, kinds=kinds)


def test_nor_does_one_in_a_text_or_a_number_that_would_stop_it(play, llama, tmp_path):
    wider = transformers.AutoTokenizer.from_pretrained(llama.folder)
    wider.add_tokens([f"<extra {n}>" for n in range(8)])
    wider.save_pretrained(tmp_path)
    llama.model.config.save_pretrained(tmp_path)
    halves = [{"type": "text", "text": "<extra"}, {"type": "text", "text": " 7>"}]

    async def scenario(post, context, generation):
        for fields in [
            {"messages": [{"role": "user", "content": "a <extra 7>"}]},
            {"messages": [{"role": "user", "content": halves}]},
            {"input_ids": [264]},
            {"input_ids": [-1]},
            {"input_ids": []},
            {"input_ids": ["264"]},
            {"repetition_penalty": 1e-300},
            {"temperature": 1e300},
            {"n": 129},
            {"stop_regex": ["a", "("]},
        ]:
            body = {"messages": [{"role": "user", "content": "a"}]} | fields
            assert (await post.call("chat/completions", **body))[0] == 400, fields
        assert [(await post(prompt))[0] for prompt in ("<extra 7>", "", [[1], []], [1, "264"])] == [400] * 4
        assert context.bodies == generation.bodies == []
        assert await post("<extra 6>") == "<extra 6>"

    play(scenario, kinds=[Sglang] * 2, tokenizer=Tokenizer(ModelSource(str(tmp_path))))


@pytest.mark.parametrize(("info", "limit"), [({"max_req_input_len": 40}, 46), ({}, 50)])
def test_the_tokens_reserved_for_drafts_shorten_the_longest_request(play, info, limit):
    async def scenario(post, *_):
        assert await post([1, 2, 3, 4, 5], max_tokens=limit - 5) == "12345"
        assert f"length is {limit} tokens" in (await post([1, 2, 3, 4, 5], max_tokens=limit - 4))[1]

    play(scenario, kinds=[partial(Sglang, speculative_algorithm="EAGLE", **info)] * 2)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_seed_that_speculation_would_drop_is_refused(play, deterministic):
    async def scenario(post, *_):
        assert await post() == await post(seed=1, temperature=0) == await post(seed=1, top_k=1) == "hello"
        answer = await post(seed=1)
        if deterministic:
            assert answer == "hello"
        else:
            assert (answer[0], "--enable-deterministic-inference" in answer[1]) == (400, True)

    drafting = partial(Sglang, speculative_algorithm="EAGLE", enable_deterministic_inference=deterministic)
    play(scenario, kinds=[Sglang, drafting])


def test_a_finish_reason_may_follow_the_last_token(play):
    async def scenario(post, *_):
        assert await post(stop="o!") == "hello"  # the last letter is held back until the end

    play(scenario, kinds=[VllmWithRoom, SglangWithLateReason])
