"""The front end over stand-ins for SGLang, alone and beside stand-ins for vLLM."""

import asyncio
import json
from functools import partial
from pathlib import Path

import pytest
from aiohttp import web

from kvferry.engines import rooms
from kvferry.engines.ticket import TicketIssuer
from kvferry.keys import Keys
from kvferry.serve.http import event_stream, json_response
from tests.serve.stand_ins import StandIn, until

ROOM = {"bootstrap_host": "127.0.0.1", "bootstrap_port": 7001, "bootstrap_room": 5}


class Sglang(StandIn):
    """Echoes the prompt, two tokens an event. With `abort`, a status code, it ends each request so."""

    def __init__(self, incremental=True, **further_info):
        super().__init__("sglang")
        self.incremental, self.abort = incremental, None
        info = {"disaggregation_mode": "null", "disaggregation_transfer_backend": "kvferry", "max_req_len": 50}

        async def server_info(_):
            return json_response(info | further_info | {"disaggregation_bootstrap_port": 7000})

        self.routes += [web.post("/generate", self.generate), web.get("/server_info", server_info)]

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


@pytest.mark.parametrize("incremental", [True, False])
def test_both_sides_get_one_new_room_and_the_sampling_settings(play, incremental):
    async def scenario(post, context, generation):
        assert await post(temperature=0.5, seed=7, logit_bias={"3": 1}) == await post() == "hello"
        first, second = map(room_of, context.bodies)
        assert [first, second] == [room_of(body) for body in generation.bodies]
        assert (first["bootstrap_host"], first["bootstrap_port"]) == ("127.0.0.1", 7000)
        assert first["bootstrap_room"] != second["bootstrap_room"]
        wanted = {"temperature": 0.5, "sampling_seed": 7, "logit_bias": {"3": 1}, "top_k": -1}
        for worker in (context, generation):
            assert worker.bodies[0]["sampling_params"].items() >= wanted.items()

        logprobs = json.loads((await post(logprobs=1))[1])["choices"][0]["logprobs"]
        assert logprobs["token_logprobs"] == [-1, -2, -3, -4, -5]
        assert logprobs["top_logprobs"][1] == {"h": -9999, "e": -2}
        assert context.bodies[-1]["top_logprobs_num"] == 1

    play(scenario, kinds=[partial(Sglang, incremental)] * 2)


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


def test_a_token_outside_the_vocabulary_never_reaches_sglang(play, llama):
    size = json.loads((Path(llama.folder) / "config.json").read_text())["vocab_size"]

    async def scenario(post, context, generation):
        status, text = await post([5, size])
        assert (status, f"vocabulary of {size}" in text, context.bodies, generation.bodies) == (400, True, [], [])
        await post([5, size - 1])
        assert generation.bodies[0]["input_ids"] == [5, size - 1]

    play(scenario, kinds=[Sglang] * 2)


@pytest.mark.parametrize(("info", "limit"), [({"max_req_input_len": 40}, 46), ({}, 50)])
def test_the_tokens_reserved_for_drafts_shorten_the_longest_request(play, info, limit):
    async def scenario(post, *_):
        assert await post(max_tokens=limit - 5) == "hello"
        assert f"length is {limit} tokens" in (await post(max_tokens=limit - 4))[1]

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

    play(scenario, kinds=[Sglang, SglangWithLateReason])
