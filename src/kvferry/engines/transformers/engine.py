"""One instance of a model, as three kinds of request: generate, prefill and decode.

Each is an async generator. Closing or cancelling it frees whatever the request holds. Requests take turns, one
forward pass each; nothing is batched.
"""

import asyncio
import tempfile
import uuid
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from kvferry.engines.transformers.pool import Place
from kvferry.engines.transformers.process import RankProcess
from kvferry.engines.transformers.rank import Card, Outcome
from kvferry.engines.transformers.replica import Replica
from kvferry.engines.transformers.settings import Sampling, Settings
from kvferry.errors import KVFerryError, UsageError
from kvferry.transfer.metrics import Metric

_ASK_INTERVAL_S = 0.002


class HandoffError(KVFerryError):
    """The cache did not get from prefill to decode."""


@dataclass(frozen=True)
class Token:
    id: int
    finish_reason: str | None


@dataclass(frozen=True)
class Offer:
    """All that a decode engine needs to fetch a prefilled cache."""

    id: str
    source: str
    tokens: int
    dp_rank: int | None


@dataclass(frozen=True)
class Receipt:
    nbytes: int
    backend: str
    seconds: float


class Engine:
    """Construct it before the event loop runs, which starts the ranks' processes; then `await start()`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.replicas: list[Replica] = []
        self._folder = tempfile.TemporaryDirectory(prefix="kvferry-") if settings.shards > 1 else None
        rendezvous = f"{self._folder.name}/rendezvous" if self._folder else ""
        self.ranks = [RankProcess(settings, rank, rendezvous) for rank in range(settings.topology.tp)]

    async def start(self) -> None:
        """Wait until the model is loaded and the Transceivers listen."""
        settings = self.settings
        for rank in self.ranks:
            await rank.start()
        self.card: Card = (await asyncio.gather(*[rank.call("card") for rank in self.ranks]))[0]
        self.max_seq_len = min(filter(None, [settings.max_seq_len, self.card.max_positions, 1 << 20]))
        if settings.transfer:
            self._address = await self.ranks[0].call("connect", None)
            await asyncio.gather(*[rank.call("connect", self._address) for rank in self.ranks[1:]])
        for first in range(0, len(self.ranks), settings.shards):
            self.replicas.append(Replica(self.ranks[first : first + settings.shards], settings, self.card.has_state))

    async def stop(self) -> None:
        """Let the ranks tell their peers that they are leaving."""
        if self.replicas:
            with suppress(KVFerryError, TimeoutError):
                await asyncio.wait_for(asyncio.gather(*[rank.call("close") for rank in self.ranks]), 2)

    def kill(self) -> None:
        for rank in self.ranks:
            rank.kill()
        if self._folder:
            self._folder.cleanup()

    async def metrics(self) -> list[Metric]:
        """The engine's load, and every rank's transfers."""
        requests = Metric("kvferry_worker_requests", "gauge", "Requests on the worker now")
        requests.add({}, sum(replica.requests for replica in self.replicas))
        blocks = Metric("kvferry_worker_blocks_held", "gauge", "Blocks of the transfer pool in use")
        blocks.add({}, sum(replica.blocks_held for replica in self.replicas))
        metrics = [requests, blocks]
        if self.settings.transfer:
            for of_rank in await asyncio.gather(*[rank.call("metrics") for rank in self.ranks]):
                metrics += of_rank
        return metrics

    def check(self, prompt: Sequence[int], sampling: Sampling, pooled: bool) -> None:
        """Refuse a request that could never run. `pooled`: its cache must pass through the pool."""
        if not prompt:
            raise UsageError("the prompt is empty")
        if not all(0 <= token < self.card.vocabulary for token in (*prompt, *sampling.logit_bias)):
            raise UsageError(f"a token id is outside the model's vocabulary of {self.card.vocabulary}")
        if len(prompt) + sampling.max_tokens > self.max_seq_len:
            raise UsageError(
                f"a prompt of {len(prompt)} tokens and {sampling.max_tokens} to generate exceed "
                f"the maximum context length of {self.max_seq_len}"
            )
        if pooled and len(prompt) > self.settings.pool_tokens:
            raise UsageError(
                f"the prompt has {len(prompt)} tokens, and the transfer pool holds {self.settings.pool_tokens}: "
                "shorten it, or raise kv_cache_config.max_tokens"
            )

    async def generate(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Token, None]:
        """Prefill and decode here."""
        with self._request(id := uuid.uuid4().hex) as replica:
            async with replica.seats:
                first = await self._prefill(replica, id, prompt, sampling)
                async for token in self._continue(replica, id, first, sampling):
                    yield token

    async def prefill(
        self, prompt: list[int], sampling: Sampling, early: bool = False
    ) -> AsyncGenerator[Token | Offer, None]:
        """Gives the first token and, unless that is also the last, an offer. Ends when the cache has been taken.

        With `early` the offer comes first, the prefill waits for its receivers, and chunks leave as they are computed.
        """
        with self._request(id := uuid.uuid4().hex) as replica:
            dp_rank = self.replicas.index(replica) if self.settings.topology.attention_dp else None
            offer = Offer(id, self._address, len(prompt), dp_rank)
            async with replica.seats, replica.place(id, len(prompt)) as place:
                if early:
                    await replica.call("offer", id, place)
                    yield offer
                    while any(await replica.call("unasked", id)):
                        await asyncio.sleep(_ASK_INTERVAL_S)
                async with replica.prefilling:
                    first = await self._prefill(replica, id, prompt, sampling, place if early else None)
                    yield (token := self._token(first, 1, sampling))
                    if token.finish_reason:
                        return
                    await replica.call("publish", id, place, first)
                if not early:
                    yield offer
                await self._outcomes(replica, id)

    async def decode(
        self, offer: Offer, prompt: list[int], sampling: Sampling
    ) -> AsyncGenerator[Receipt | Token, None]:
        """Fetch a cache and generate from it. `prompt` is read only if the sender, like vLLM, gives no first token."""
        with self._request(id := offer.id) as replica:
            replica.post("hold", id, offer.source)
            async with replica.seats:
                async with replica.place(id, offer.tokens) as place:
                    await replica.call("receive", id, offer.source, place, offer.dp_rank)
                    outcomes = await self._outcomes(replica, id)
                    first = outcomes[0].first_token
                    known = offer.tokens if first is not None else min(offer.tokens, len(prompt) - 1)
                    if known > 0:
                        await replica.call("adopt", id, replace(place, tokens=known))
                backends = "+".join(sorted({outcome.backend for outcome in outcomes}))
                yield Receipt(sum(each.nbytes for each in outcomes), backends, max(each.seconds for each in outcomes))
                if first is None:
                    first = await self._prefill(replica, id, prompt[known:], sampling)
                async for token in self._continue(replica, id, first, sampling):
                    yield token

    def decline(self, offer: Offer) -> None:
        with self._request(offer.id) as replica:
            replica.post("hold", offer.id, offer.source)

    @contextmanager
    def _request(self, id: str) -> Iterator[Replica]:
        replica = min(self.replicas, key=lambda replica: replica.requests)
        replica.requests += 1
        try:
            yield replica
        finally:
            replica.requests -= 1
            replica.post("drop", id)

    async def _prefill(
        self, replica: Replica, id: str, prompt: list[int], sampling: Sampling, publish_to: Place | None = None
    ) -> int:
        size = self.settings.chunk_tokens or len(prompt)
        *chunks, last = (prompt[start : start + size] for start in range(0, len(prompt), size))
        for chunk in chunks:
            await replica.call("prefill", id, chunk, None)
            if publish_to:
                await replica.call("publish", id, publish_to, None)
        return int((await replica.call("prefill", id, last, sampling))[0])

    async def _continue(self, replica: Replica, id: str, first: int, sampling: Sampling) -> AsyncGenerator[Token, None]:
        yield (token := self._token(first, count := 1, sampling))
        while not token.finish_reason:
            chosen = (await replica.call("step", id, token.id, sampling))[0]
            yield (token := self._token(chosen, count := count + 1, sampling))

    def _token(self, id: int, count: int, sampling: Sampling) -> Token:
        if id in self.card.stop_tokens and not sampling.ignore_eos:
            return Token(id, "stop")
        return Token(id, "length" if count >= sampling.max_tokens else None)

    @staticmethod
    async def _outcomes(replica: Replica, id: str) -> list[Outcome]:
        outcomes: list[Outcome] = await replica.call("outcome", id)
        for outcome in outcomes:
            if outcome.error:
                raise HandoffError(f"the KV transfer failed: {outcome.error}")
        return outcomes
