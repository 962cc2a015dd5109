"""One instance of a model, which takes three kinds of request: generate, prefill and decode.

Each is an async generator. Closing or cancelling it frees whatever the request holds. Requests take turns, one
forward pass each; nothing is batched.
"""

import asyncio
import itertools
import tempfile
import uuid
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from kvferry.engines import rooms
from kvferry.engines.rooms import SampledToken
from kvferry.engines.transformers.pool import Allocation
from kvferry.engines.transformers.process import RunnerProcess
from kvferry.engines.transformers.replica import Replica
from kvferry.engines.transformers.runner import ModelInfo, TransferResult
from kvferry.engines.transformers.settings import EngineSettings, Sampling
from kvferry.errors import KVFerryError, UsageError
from kvferry.transfer.metrics import Metric

_POLL_INTERVAL_S = 0.002
_MAX_SEQ_LEN = 1 << 20
_MAX_SCORED_CHUNK = 128
"""To score a prompt, a rank holds the logits of a whole chunk: its tokens times the vocabulary."""


class HandoffError(KVFerryError):
    """The cache did not get from prefill to decode."""


@dataclass(frozen=True)
class Token:
    sampled: SampledToken
    finish_reason: str | None
    prompt_logprobs: list[SampledToken] | None = None
    """With the first token, if they were asked for."""


@dataclass(frozen=True)
class Offer:
    """All that a decode engine needs to fetch a prefilled cache."""

    id: str
    source: str
    num_tokens: int
    tag: bytes
    dp_rank: int | None


@dataclass(frozen=True)
class CacheReceived:
    """A decode engine has the cache. The figures cover all its ranks."""

    nbytes: int
    backend: str
    seconds: float


class Engine:
    """Construct it before the event loop runs, which starts the ranks' processes; then `await start()`.

    The owner must call `kill`, whether or not `stop` has run.
    """

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.replicas: list[Replica] = []
        self.addresses: list[str] = []
        """Of the ranks' Transceivers, once started."""
        self._folder = tempfile.TemporaryDirectory(prefix="kvferry-") if settings.num_shards > 1 else None
        rendezvous = f"{self._folder.name}/rendezvous" if self._folder else ""
        self.ranks = [RunnerProcess(settings, rank, rendezvous) for rank in range(settings.topology.tp)]

    async def start(self) -> None:
        """Wait until the model is loaded and the Transceivers listen."""
        settings = self.settings
        for rank in self.ranks:
            await rank.start()
        infos = await asyncio.gather(*[rank.call("model_info") for rank in self.ranks])
        self._model: ModelInfo = infos[0]
        limits = [settings.max_seq_len, self._model.max_positions, _MAX_SEQ_LEN]
        self.max_seq_len = min(limit for limit in limits if limit)
        if settings.transfer:
            leader = await self.ranks[0].call("connect", None)
            self.addresses = [leader, *await asyncio.gather(*[rank.call("connect", leader) for rank in self.ranks[1:]])]
        for first in range(0, len(self.ranks), settings.num_shards):
            ranks = self.ranks[first : first + settings.num_shards]
            self.replicas.append(Replica(ranks, settings, self._model.has_state))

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
        requests.add({}, sum(replica.num_requests for replica in self.replicas))
        blocks = Metric("kvferry_worker_blocks_held", "gauge", "Blocks of the transfer pool in use")
        blocks.add({}, sum(replica.num_blocks_held for replica in self.replicas))
        metrics = [requests, blocks]
        if self.settings.transfer:
            for rank_metrics in await asyncio.gather(*[rank.call("metrics") for rank in self.ranks]):
                metrics += rank_metrics
        return metrics

    def check(self, prompt: Sequence[int], sampling: Sampling, uses_pool: bool) -> None:
        """Raise UsageError for a request that could never run."""
        if not prompt:
            raise UsageError("the prompt is empty")
        if not all(0 <= token < self._model.vocab_size for token in (*prompt, *sampling.logit_bias)):
            raise UsageError(f"a token id is outside the model's vocabulary of {self._model.vocab_size}")
        if len(prompt) + sampling.max_tokens > self.max_seq_len:
            raise UsageError(
                f"a prompt of {len(prompt)} tokens and {sampling.max_tokens} to generate exceed "
                f"the maximum context length of {self.max_seq_len}"
            )
        if uses_pool and len(prompt) > self.settings.pool_tokens:
            raise UsageError(
                f"the prompt has {len(prompt)} tokens, and the transfer pool holds {self.settings.pool_tokens}: "
                "shorten it, or raise kv_cache_config.max_tokens"
            )

    async def generate(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Token, None]:
        """Prefill and decode here, with no transfer."""
        id = uuid.uuid4().hex
        with self._assign_replica(id) as replica:
            async with replica.batch_slots:
                first_token = await self._run_prefill(replica, id, prompt, sampling)
                async for token in self._run_decode(replica, id, first_token, sampling):
                    yield token

    async def prefill(
        self, prompt: list[int], sampling: Sampling, streaming: bool = False
    ) -> AsyncGenerator[Token | Offer, None]:
        """Yield the first token and, unless that is also the last, an offer. Ends when the cache has been taken.

        With `streaming` the offer comes first, prefill waits for its receivers, and each chunk leaves once computed.
        """
        id = rooms.transfer_id(rooms.new_room())
        with self._assign_replica(id) as replica:
            dp_rank = self.replicas.index(replica) if self.settings.topology.attention_dp else None
            offer = Offer(id, self.addresses[0], len(prompt), rooms.prompt_tag(prompt), dp_rank)
            async with replica.batch_slots, replica.allocate(id, len(prompt)) as allocation:
                if streaming:
                    await replica.call("start_streaming", id, allocation, offer.tag)
                    yield offer
                    while any(await replica.call("needs_receivers", id)):
                        await asyncio.sleep(_POLL_INTERVAL_S)
                async with replica.prefill_lock:
                    publish_to = (allocation, offer.tag) if streaming else None
                    first_token = await self._run_prefill(replica, id, prompt, sampling, publish_to)
                    yield first_token
                    if first_token.finish_reason:
                        return
                    await replica.call("publish", id, allocation, offer.tag, first_token.sampled)
                if not streaming:
                    yield offer
                await _wait_for_transfer(replica, id)

    async def decode(
        self, offer: Offer, prompt: list[int], sampling: Sampling
    ) -> AsyncGenerator[CacheReceived | Token, None]:
        """Fetch a cache and generate from it. `prompt` is read only if the sender gives no first token."""
        id = offer.id
        with self._assign_replica(id) as replica:
            replica.post("hold", id, offer.source)
            async with replica.batch_slots:
                async with replica.allocate(id, offer.num_tokens) as allocation:
                    await replica.call("receive", id, offer.source, allocation, offer.tag, offer.dp_rank)
                    results = await _wait_for_transfer(replica, id)
                    first_token = results[0].first_token
                    if first_token and first_token.logprob is None and sampling.logprobs is not None:
                        first_token = None
                    num_cached = offer.num_tokens
                    if first_token is None:  # the last prompt token must be run again, to sample from it
                        num_cached = min(num_cached, len(prompt) - 1)
                    if num_cached < offer.num_tokens and (self._model.has_state or self._model.has_window):
                        raise HandoffError("prefill gave no first token, and a window or a state cannot step back")
                    if num_cached > 0:
                        await replica.call("load_cache", id, replace(allocation, num_tokens=num_cached))
                yield CacheReceived(
                    nbytes=sum(result.nbytes for result in results),
                    backend="+".join(sorted({result.backend for result in results})),
                    seconds=max(result.seconds for result in results),
                )
                if first_token is None:
                    sampling = replace(sampling, prompt_logprobs=None)
                    first = await self._run_prefill(replica, id, prompt[num_cached:], sampling)
                else:
                    first = self._token(first_token, 1, sampling)
                async for token in self._run_decode(replica, id, first, sampling):
                    yield token

    def decline(self, offer: Offer) -> None:
        """Give an offer up, so that its sender frees the blocks now."""
        with self._assign_replica(offer.id) as replica:
            replica.post("hold", offer.id, offer.source)  # dropping the request declines what it holds

    @contextmanager
    def _assign_replica(self, id: str) -> Iterator[Replica]:
        """The least busy replica. Leaving drops the request from its ranks."""
        replica = min(self.replicas, key=lambda replica: replica.num_requests)
        replica.num_requests += 1
        try:
            yield replica
        finally:
            replica.num_requests -= 1
            replica.post("drop", id)

    async def _run_prefill(
        self,
        replica: Replica,
        id: str,
        prompt: list[int],
        sampling: Sampling,
        publish_to: tuple[Allocation, bytes] | None = None,
    ) -> Token:
        """Run the prompt in chunks, and return the first token. All but the last chunk go to `publish_to`."""
        size = self.settings.chunk_tokens or len(prompt)
        num_top = sampling.prompt_logprobs
        if num_top is not None:
            size = min(size, _MAX_SCORED_CHUNK)
        for start in range(0, len(prompt), size):
            stop = start + size
            is_last = stop >= len(prompt)
            scoring = () if num_top is None else (prompt[start + 1 : stop + 1], num_top)
            by_rank = await replica.call("prefill", id, prompt[start:stop], sampling if is_last else None, *scoring)
            if publish_to and not is_last:
                await replica.call("publish", id, *publish_to, None)
        token = self._token(by_rank[0], 1, sampling)
        if num_top is None:
            return token
        return replace(token, prompt_logprobs=(await replica.call("prompt_logprobs", id))[0])

    async def _run_decode(
        self, replica: Replica, id: str, token: Token, sampling: Sampling
    ) -> AsyncGenerator[Token, None]:
        """Yield `token`, which is the first, and all that follow it."""
        for num_generated in itertools.count(2):
            yield token
            if token.finish_reason:
                return
            token_by_rank = await replica.call("step", id, token.sampled.id, sampling)
            token = self._token(token_by_rank[0], num_generated, sampling)

    def _token(self, sampled: SampledToken, num_generated: int, sampling: Sampling) -> Token:
        finish_reason = None
        if sampled.id in self._model.stop_tokens and not sampling.ignore_eos:
            finish_reason = "stop"
        elif num_generated >= sampling.max_tokens:
            finish_reason = "length"
        return Token(sampled, finish_reason)


async def _wait_for_transfer(replica: Replica, id: str) -> list[TransferResult]:
    results: list[TransferResult] = await replica.call("transfer_result", id)
    for result in results:
        if result.error:
            raise HandoffError(f"the KV transfer failed: {result.error}")
    return results
