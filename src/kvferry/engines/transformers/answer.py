"""One prompt, prefilled in one process and answered in another: the work of `kvferry generate`."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field, replace

from kvferry.engines.transformers.engine import CacheReceived, Engine, Offer, Token
from kvferry.engines.transformers.settings import EngineSettings, Sampling
from kvferry.engines.transformers.text import Detokenizer, Tokenizer
from kvferry.errors import UsageError


@dataclass
class Answer:
    num_prompt_tokens: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    received: CacheReceived | None = None
    """None if no cache moved: the run was aggregated, or it ended at its first token."""


def answer(question: str, settings: EngineSettings, max_tokens: int, show: Callable[[str], None]) -> Answer:
    """Generate greedily, calling `show` with each piece of text. Without `settings.transfer`, one engine does all."""
    tokenizer = Tokenizer(settings.source)
    if tokenizer.can_chat:
        prompt = tokenizer.encode(tokenizer.render([{"role": "user", "content": question}]), special=False)
    else:
        prompt = tokenizer.encode(question)
    if not prompt:
        raise UsageError("the prompt is empty")
    settings = replace(settings, pool_tokens=len(prompt))
    sampling = Sampling(max_tokens)
    detokenizer = Detokenizer(tokenizer, prompt)
    result = Answer(len(prompt))

    async def run(engines: list[Engine]) -> None:
        await asyncio.gather(*[engine.start() for engine in engines])
        engines[0].check(prompt, sampling, uses_pool=False)
        if settings.transfer:
            events = _hand_off(engines[0], engines[1], prompt, sampling)
        else:
            events = engines[0].generate(prompt, sampling)
        async with aclosing(events):
            async for event in events:
                if isinstance(event, CacheReceived):
                    result.received = event
                    continue
                piece = detokenizer.push(event.sampled.id, event.finish_reason)
                result.token_ids.append(event.sampled.id)
                result.text += piece
                show(piece)
        await asyncio.gather(*[engine.stop() for engine in engines])

    with ExitStack() as stack:
        engines = []
        for _ in range(2 if settings.transfer else 1):
            engines.append(Engine(settings))
            stack.callback(engines[-1].kill)
        asyncio.run(run(engines))
    return result


async def _hand_off(
    prefill: Engine, decode: Engine, prompt: list[int], sampling: Sampling
) -> AsyncGenerator[CacheReceived | Token, None]:
    async with aclosing(prefill.prefill(prompt, sampling)) as prefill_events:
        async for event in prefill_events:
            if isinstance(event, Offer):
                async with aclosing(decode.decode(event, [], sampling)) as decode_events:
                    async for decoded in decode_events:
                        yield decoded
            elif event.finish_reason:  # otherwise decode yields the first token
                yield event
