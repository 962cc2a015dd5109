"""One prompt, prefilled in one process and answered in another: the work of `kvferry generate`."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field, replace

from kvferry.engines.transformers.engine import Engine, Offer, Receipt, Token
from kvferry.engines.transformers.settings import Sampling, Settings
from kvferry.engines.transformers.text import TextStream, Tokenizer
from kvferry.errors import UsageError


@dataclass
class Answer:
    prompt_tokens: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    receipt: Receipt | None = None
    """None if no cache moved: the run was aggregated, or it ended at its first token."""


def answer(question: str, settings: Settings, max_tokens: int, show: Callable[[str], None]) -> Answer:
    """Generate greedily, calling `show` with each piece of text. Without `settings.transfer`, one engine does all."""
    tokenizer = Tokenizer(settings.source)
    if tokenizer.can_chat:
        prompt = tokenizer.encode(tokenizer.render([{"role": "user", "content": question}]), special=False)
    else:
        prompt = tokenizer.encode(question)
    if not prompt:
        raise UsageError("the prompt is empty")
    settings = replace(settings, pool_tokens=len(prompt))
    result, text = Answer(len(prompt)), TextStream(tokenizer, prompt)

    async def run(engines: list[Engine]) -> None:
        await asyncio.gather(*[engine.start() for engine in engines])
        sampling = Sampling(max_tokens)
        engines[0].check(prompt, sampling, pooled=False)
        events = (
            _hand_off(*engines, prompt=prompt, sampling=sampling)
            if settings.transfer
            else engines[0].generate(prompt, sampling)
        )
        async with aclosing(events):
            async for event in events:
                if isinstance(event, Receipt):
                    result.receipt = event
                else:
                    result.token_ids.append(event.id)
                    result.text += (piece := text.push(event.id, event.finish_reason))
                    show(piece)
        await asyncio.gather(*[engine.stop() for engine in engines])

    with ExitStack() as stack:
        engines = []
        for _ in range(2 if settings.transfer else 1):
            engines.append(engine := Engine(settings))
            stack.callback(engine.kill)
        asyncio.run(run(engines))
    return result


async def _hand_off(
    first: Engine, second: Engine, *, prompt: list[int], sampling: Sampling
) -> AsyncGenerator[Receipt | Token, None]:
    async with aclosing(first.prefill(prompt, sampling)) as prefill:
        async for event in prefill:
            if isinstance(event, Offer):
                async with aclosing(second.decode(event, [], sampling)) as decode:
                    async for decoded in decode:
                        yield decoded
            elif event.finish_reason:
                yield event
