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
    """Echoes the prompt. It stalls after `stall_after` tokens until `go` is set, and fails after `fail_after`.

    A token is a letter of a text. With `refusal`, a status and a body, it answers every request so.
    """

    def __init__(self, owned_by="vllm"):
        self.bodies, self.declined, self.active = [], [], 0
        self.stall_after = self.fail_after = self.refusal = self.prompt_details = None
        self.go, self.alive = asyncio.Event(), asyncio.Event()
        self.alive.set()
        card = {"id": "its own name", "owned_by": owned_by, "max_model_len": 100}

        async def health(_):
            await self.alive.wait()
            return json_response({"data": [card]})

        self.routes = [
            web.post("/v1/completions", self.complete),
            web.post("/v1/chat/completions", self.complete),
            web.get("/health", health),
            web.get("/v1/models", health),
        ]

    async def complete(self, request):
        body = await request.json()
        if body.get("max_tokens") == 0 and "kv_transfer_params" in body:
            self.declined.append(body["kv_transfer_params"])
            raise ApiError(400, "max_tokens must be at least 1")
        self.bodies.append(body)
        if self.refusal:
            return json_response(self.refusal[1], self.refusal[0])
        if body.get("kv_transfer_params", {}).get("do_remote_decode"):
            choice = {"token_ids": [0], "finish_reason": "length"}
            return json_response({"choices": [choice], "kv_transfer_params": {"ticket": len(self.bodies)}})
        self.active += 1
        try:
            if not body.get("stream"):
                return json_response(self.whole(body, [token async for token, _ in self.tokens(body)]))
            async with event_stream(request) as stream:
                async for chunk in self.chunks(body):
                    await stream.send(chunk)
            return stream.response
        finally:
            self.active -= 1

    async def tokens(self, body):
        tokens = prompt_of(body)[: body.get("max_tokens") or body.get("max_completion_tokens")]
        for count, token in enumerate(tokens):
            if count == self.stall_after:
                await self.go.wait()
            if count == self.fail_after:
                raise ApiError(500, "out of luck")
            yield token, "length" if count + 1 == len(tokens) else None

    def whole(self, body, tokens):
        text, n = "".join(map(str, tokens)), body.get("n", 1)
        choices = [{"index": index, "text": text, "finish_reason": "length"} for index in range(n)]
        return self.answer(body, choices, n * len(tokens)) | {"kv_transfer_params": None}

    async def chunks(self, body):
        if "messages" in body:
            yield self.answer(body, [{"index": 0, "delta": {"role": "assistant", "content": ""}}], 0)
        count = 0
        async for token, reason in self.tokens(body):
            count += 1
            if body.get("return_token_ids"):
                content = {"token_ids": [token]}
            else:
                content = {"delta": {"content": token}} if "messages" in body else {"text": str(token)}
            yield self.answer(body, [{"index": 0, "finish_reason": reason} | content], count)
        yield self.answer(body, [], count)

    def answer(self, body, choices, num_tokens):
        counts = {"prompt_tokens": len(prompt_of(body)), "completion_tokens": num_tokens}
        usage = counts | {"total_tokens": sum(counts.values())}
        if self.prompt_details:
            usage["prompt_tokens_details"] = self.prompt_details
        return {"id": f"id {id(body)}", "model": body["model"], "choices": choices, "usage": usage, "its_own": 1}


def prompt_of(body):
    return body["prompt"] if "prompt" in body else body["messages"][-1]["content"]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def issuer():
    return TicketIssuer(Keys("key"), 60)


def player(llama, monkeypatch):
    """Runs `scenario(post, context, *generation)`, by default against one context and two generation stand-ins."""
    monkeypatch.setattr(worker_client, "PROBE_INTERVAL_S", 0.02)

    async def main(scenario, max_requests, policy, kinds, obstacle, tokenizer, generation_first, tickets):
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
            dispatcher = Dispatcher(*routers, generation_first, FrontEndMetrics(), tickets, obstacle)
            front = FrontEnd("model", tokenizer, dispatcher, 1, max_requests)
            front.started = True
            session = await stack.enter_async_context(aiohttp.ClientSession(f"http://{await listen(front.routes)}"))

            async def post(prompt="hello", **fields):
                async with session.post("/v1/completions", json={"prompt": prompt} | fields) as response:
                    text = await response.text()
                    plain = response.status == 200 and not fields.keys() & {"stream", "logprobs"}
                    return json.loads(text)["choices"][0]["text"] if plain else (response.status, text)

            async def call(route="completions", headers=None, **body):
                """The status, and the answer or a stream's events."""
                data = body.get("raw") or json.dumps(body)
                async with session.post(f"/v1/{route}", data=data, headers=headers) as response:
                    if response.content_type != "text/event-stream":
                        return response.status, await response.json()
                    lines = (await response.text()).splitlines()
                    return response.status, [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

            def sample(name, **labels):
                return dispatcher.metrics._registry.get_sample_value(f"kvferry_serve_{name}", labels)

            post.call, post.sample, post.session = call, sample, session
            await until(lambda: all(client.healthy for client in clients))
            await scenario(post, *workers)
            await until(lambda: not any(w.active or w.client.num_requests or w.client.num_tokens for w in workers))

    def play(
        scenario,
        max_requests=9,
        kinds=(StandIn,) * 3,
        obstacle=None,
        tokenizer=llama.tokenizer,
        generation_first=False,
        tickets=issuer,
        **policy,
    ):
        policy = serving_keys.Servers(router=serving_keys.RouterConfig(**policy))
        asyncio.run(main(scenario, max_requests, policy, kinds, obstacle, tokenizer, generation_first, tickets))

    return play
