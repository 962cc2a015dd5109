"""A front end, and stand-in workers that answer as vLLM does and fail on demand."""

import asyncio
import contextlib
import json

import aiohttp
from aiohttp import web

from kvferry.deployment import serving_keys
from kvferry.engines.ticket import TicketIssuer
from kvferry.keys import Keys
from kvferry.serve import worker_client
from kvferry.serve.dispatcher import Dispatcher
from kvferry.serve.frontend import FrontEnd
from kvferry.serve.http import ApiError, bind, event_stream, json_response, serving
from kvferry.serve.metrics import FrontEndMetrics
from kvferry.serve.router import Router
from kvferry.serve.worker_client import WorkerClient


class StandIn:
    """Echoes the prompt. It stalls after `stall_after` tokens until `go` is set, and fails after `fail_after`."""

    def __init__(self, owned_by="vllm"):
        self.bodies, self.active = [], 0
        self.stall_after = self.fail_after = None
        self.go, self.alive = asyncio.Event(), asyncio.Event()
        self.alive.set()
        card = {"id": "its own name", "owned_by": owned_by, "max_model_len": 100}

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


def player(llama, monkeypatch):
    """Runs `scenario(post, context, *generation)`, by default against one context and two generation stand-ins."""
    monkeypatch.setattr(worker_client, "PROBE_INTERVAL_S", 0.02)

    async def main(scenario, max_requests, policy, kinds, obstacle):
        async with contextlib.AsyncExitStack() as stack, asyncio.timeout(20):

            async def listen(routes):
                listener = bind("127.0.0.1", 0)
                await stack.enter_async_context(serving(routes, listener, None))
                return f"127.0.0.1:{listener.getsockname()[1]}"

            workers = [kind() for kind in kinds]
            for worker in workers:
                role = "context" if worker is workers[0] else "generation"
                worker.client = WorkerClient(role, await listen(worker.routes), None)
                stack.callback(asyncio.create_task(worker.client.watch()).cancel)
            clients = [worker.client for worker in workers]
            routers = Router(clients[:1], policy), Router(clients[1:], policy)
            dispatcher = Dispatcher(*routers, False, FrontEndMetrics(), lambda: TicketIssuer(Keys("key"), 60), obstacle)
            front = FrontEnd("model", llama.tokenizer, dispatcher, 1, max_requests)
            front.started = True
            session = await stack.enter_async_context(aiohttp.ClientSession(f"http://{await listen(front.routes)}"))

            async def post(prompt="hello", **fields):
                async with session.post("/v1/completions", json={"prompt": prompt} | fields) as response:
                    text = await response.text()
                    plain = response.status == 200 and not fields.keys() & {"stream", "logprobs"}
                    return json.loads(text)["choices"][0]["text"] if plain else (response.status, text)

            await until(lambda: all(client.healthy for client in clients))
            await scenario(post, *workers)
            await until(lambda: not any(w.active or w.client.num_requests or w.client.num_tokens for w in workers))

    return lambda scenario, max_requests=9, kinds=(StandIn,) * 3, obstacle=None, **policy: asyncio.run(
        main(scenario, max_requests, serving_keys.RouterConfig(**policy), kinds, obstacle)
    )
