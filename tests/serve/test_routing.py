"""The front end over stand-in workers that answer as vLLM does, and fail on demand."""

import asyncio
import contextlib
import json

import aiohttp
import pytest
from aiohttp import web

from kvferry.deployment import serving_keys
from kvferry.serve import worker_client
from kvferry.serve.dispatcher import Dispatcher
from kvferry.serve.frontend import FrontEnd
from kvferry.serve.http import ApiError, bind, event_stream, json_response, serving
from kvferry.serve.metrics import FrontEndMetrics
from kvferry.serve.router import Router
from kvferry.serve.worker_client import WorkerClient


class StandIn:
    """Echoes the prompt. It stalls after `stall_after` tokens until `go` is set, and fails after `fail_after`."""

    def __init__(self):
        self.bodies, self.active = [], 0
        self.stall_after = self.fail_after = None
        self.go, self.alive = asyncio.Event(), asyncio.Event()
        self.alive.set()
        card = {"id": "its own name", "owned_by": "vllm", "max_model_len": 100}

        async def health(_):
            await self.alive.wait()
            return json_response({"data": [card]})

        self.routes = [
            web.post("/v1/completions", self.complete),
            web.get("/health", health),
            web.get("/v1/models", health),
        ]

    async def complete(self, request):
        body = await request.json()
        self.bodies.append(body)
        if not body["stream"]:
            choice = {"token_ids": [0], "finish_reason": "length"}
            return json_response({"choices": [choice], "kv_transfer_params": {"ticket": len(self.bodies)}})

        async def produce(stream):
            for count, token in enumerate(body["prompt"]):
                if count == self.stall_after:
                    await self.go.wait()
                if count == self.fail_after:
                    raise ApiError(500, "out of luck")
                reason = "length" if count + 1 == len(body["prompt"]) else None
                await stream.send({"choices": [{"token_ids": [token], "finish_reason": reason}]})

        self.active += 1
        try:
            async with event_stream(request) as stream:
                await produce(stream)
            return stream.response
        finally:
            self.active -= 1


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.fixture
def play(llama, monkeypatch):
    """Runs `scenario(post, context, first, second)` against one context and two generation stand-ins."""
    monkeypatch.setattr(worker_client, "PROBE_INTERVAL_S", 0.02)

    async def main(scenario, max_requests, policy):
        async with contextlib.AsyncExitStack() as stack, asyncio.timeout(20):

            async def listen(routes):
                listener = bind("127.0.0.1", 0)
                await stack.enter_async_context(serving(routes, listener, None))
                return f"127.0.0.1:{listener.getsockname()[1]}"

            workers = [StandIn() for _ in range(3)]
            for worker, role in zip(workers, ["context", "generation", "generation"], strict=True):
                worker.client = WorkerClient(role, await listen(worker.routes), None)
                stack.callback(asyncio.create_task(worker.client.watch()).cancel)
            clients = [worker.client for worker in workers]
            dispatcher = Dispatcher(Router(clients[:1], policy), Router(clients[1:], policy), False, FrontEndMetrics())
            front = FrontEnd("model", llama.tokenizer, dispatcher, 1, max_requests)
            front.started = True
            session = await stack.enter_async_context(aiohttp.ClientSession(f"http://{await listen(front.routes)}"))

            async def post(prompt="hello", **fields):
                async with session.post("/v1/completions", json={"prompt": prompt} | fields) as response:
                    text = await response.text()
                    plain = response.status == 200 and not fields.get("stream")
                    return json.loads(text)["choices"][0]["text"] if plain else (response.status, text)

            await until(lambda: all(client.healthy for client in clients))
            await scenario(post, *workers)
            await until(lambda: not any(w.active or w.client.num_requests or w.client.num_tokens for w in workers))

    return lambda scenario, max_requests=9, **policy: asyncio.run(
        main(scenario, max_requests, serving_keys.RouterConfig(**policy))
    )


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
        await until(lambda: not first.active)
        assert await post() == "hello"

    play(scenario, max_requests=1)
