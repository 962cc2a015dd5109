"""Stand-ins for vLLM workers that take open tickets."""

import asyncio
import json

from kvferry.engines.kv_path import Report
from kvferry.engines.ticket import FIELD, FIRST_TOKEN_FIELD
from kvferry.serve.http import json_response
from tests.serve.stand_ins import StandIn, issuer, prompt_of


class Prefill(StandIn):
    """Answers an open ticket once `done` is set. Its token is `text`, or the prompt's first, ahead by `margin`."""

    def __init__(self):
        super().__init__()
        self.done, self.engines = asyncio.Event(), []
        self.text, self.margin, self.finish_reason = None, 1.5, "length"
        self.params = {"do_remote_prefill": False, "do_remote_decode": False, FIELD: None, FIRST_TOKEN_FIELD: True}

    async def complete(self, request):
        body = await request.json()
        if FIELD not in body.get("kv_transfer_params", {}):
            return await super().complete(request)
        self.bodies.append(body)
        self.engines.append(request.headers.get("X-data-parallel-rank"))
        self.active += 1
        try:
            await self.done.wait()
        finally:
            self.active -= 1
        if self.refusal:
            refusal, self.refusal = self.refusal, None
            return json_response(refusal[1], refusal[0])
        choice = {"index": 0, "finish_reason": self.finish_reason} | self.content(body)
        return json_response(self.answer(body, [choice], 1) | {"kv_transfer_params": self.params})

    def content(self, body):
        text = str(prompt_of(body)[0]) if self.text is None else self.text
        values = [-2.0, -2.0 - self.margin]
        if "messages" in body:
            logprobs = {"content": [{"logprob": values[0], "top_logprobs": [{"logprob": value} for value in values]}]}
            content = {"message": {"role": "assistant", "content": text}}
        else:
            logprobs = {"token_logprobs": values[:1], "top_logprobs": [dict(zip("ab", values, strict=True))]}
            content = {"text": text}
        return content | {"logprobs": logprobs if body.get("logprobs") else None}


class Decode(StandIn):
    """Says nothing until `loaded` is set."""

    def __init__(self):
        super().__init__()
        self.loaded = asyncio.Event()

    async def chunks(self, body):
        await self.loaded.wait()
        async for chunk in super().chunks(body):
            yield chunk

    async def tokens(self, body):
        await self.loaded.wait()
        async for token in super().tokens(body):
            yield token


def streamer(play):
    """Runs `scenario(post, prefill, *decodes)` with generation_first."""

    def stream(scenario, kinds=(Prefill, Decode), sources=("only:1",), **options):
        async def with_reports(post, *workers):
            for worker in workers:
                worker.client.report = Report(sources=list(sources), knows_key=True, plain_chat=True)
            await scenario(post, *workers)

        play(with_reports, kinds=kinds, generation_first=True, **options)

    return stream


def ticket_of(body):
    return issuer().read(body["kv_transfer_params"])


async def events_of(post, **fields):
    """Those of a greedy stream, as they come. Closing this disconnects."""
    route = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    async with post.session.post(route, json={"stream": True, "temperature": 0} | fields) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])


def text_of(events):
    choices = [choice for event in events for choice in event.get("choices", ())]
    return "".join(choice["delta"]["content"] if "delta" in choice else choice["text"] for choice in choices)
