"""The front end over stand-in workers that answer as vLLM does, and fail on demand."""

import asyncio
import json
from functools import partial

import pytest

from kvferry.serve import worker_client
from tests.serve.stand_ins import StandIn, until


@pytest.fixture(params=["vllm", "kvferry"], ids=["relayed", "tokenized"])
def play(play, request):
    return partial(play, kinds=[StandIn, *[partial(StandIn, request.param)] * 2])


def test_round_robin_passes_prefills_params_to_decode(play):
    async def scenario(post, context, first, second):
        assert [await post() for _ in range(4)] == ["hello"] * 4
        for body in context.bodies:
            assert body["max_tokens"] == 1
            assert body["kv_transfer_params"]["do_remote_decode"]
        assert [body["kv_transfer_params"]["ticket"] for body in first.bodies] == [1, 3]
        assert [body["kv_transfer_params"]["ticket"] for body in second.bodies] == [2, 4]
        assert first.bodies[0]["model"] == "its own name"

    play(scenario)


@pytest.mark.parametrize(("use_tokens", "shares"), [(False, [2, 2]), (True, [1, 3])])
def test_load_balancing_counts_requests_or_tokens(play, use_tokens, shares):
    async def scenario(post, _, first, second):
        first.stall_after = second.stall_after = 0
        tasks = []
        for prompt in ["a long prompt", "b", "c", "d"]:
            tasks.append(asyncio.create_task(post(prompt)))
            await until(lambda: first.active + second.active == len(tasks))
        assert [first.active, second.active] == shares
        second.go.set()
        await until(lambda: not second.client.num_requests)
        assert [await post(), await post()] == ["hello"] * 2  # round robin would send one to the stalled worker
        first.go.set()
        await asyncio.gather(*tasks)

    play(scenario, type="load_balancing", use_tokens=use_tokens)


def test_a_failure_is_retried_only_while_nothing_was_streamed(play):
    async def scenario(post, context, first, second):
        first.fail_after = 2
        assert await post() == "hello"
        assert len(context.bodies) == 2
        status, text = await post(stream=True)
        assert status == 200
        assert text.count('"text"') == 2
        assert "out of luck" in text
        assert len(context.bodies) == 3
        first.fail_after = second.fail_after = 0
        status, text = await post(stream=True)
        assert status == 503
        assert json.loads(text)["error"]["code"] == "worker_failed"
        assert len(context.bodies) == 5

    play(scenario)


def test_a_frozen_worker_leaves_the_rotation_and_returns(play, monkeypatch):
    monkeypatch.setattr(worker_client, "PROBE_TIMEOUT_S", 0.5)

    async def scenario(post, context, first, second):
        first.stall_after = 1
        request = asyncio.create_task(post())
        await until(lambda: first.active)
        first.alive.clear()
        assert [await request, await post(), await post()] == ["hello"] * 3
        assert (len(first.bodies), len(second.bodies)) == (1, 3)
        first.alive.set()
        first.go.set()
        await until(lambda: first.client.healthy)
        assert await post() == "hello"
        assert len(first.bodies) == 2
        context.alive.clear()
        await until(lambda: not context.client.healthy)
        status, text = await post()
        assert status == 503
        assert "no context worker is healthy" in text

    play(scenario)


def test_overload_gets_429_and_a_disconnect_makes_room(play):
    async def scenario(post, _, first, second):
        first.stall_after = 0
        request = asyncio.create_task(post())
        await until(lambda: first.active)
        assert (await post())[0] == 429
        request.cancel()
        await until(lambda: not first.active and post.sample("requests_total", outcome="disconnected"))
        assert await post() == "hello"

    play(scenario, max_requests=1)
