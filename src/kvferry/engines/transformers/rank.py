"""One rank of an engine: its share of the model, the caches of its requests, its pool and its Transceiver."""

import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import kvferry as kf
from kvferry.engines.transformers.model import Model
from kvferry.engines.transformers.pool import Place, Pool
from kvferry.engines.transformers.sampler import sample
from kvferry.engines.transformers.settings import Sampling, Settings
from kvferry.transfer.metrics import Metric

_AT_ONCE = SimpleNamespace(query=lambda: True)  # an event that has passed


@dataclass(frozen=True)
class Card:
    """What the engine needs to know about the model."""

    vocabulary: int
    max_positions: int | None
    stop_tokens: frozenset[int]
    has_state: bool


@dataclass(frozen=True)
class Outcome:
    """How a transfer ended on one rank. `error` is None if it is DONE."""

    error: str | None
    first_token: int | None = None
    nbytes: int = 0
    backend: str = ""
    seconds: float = 0.0


@dataclass
class _Request:
    cache: Any = None
    computed: int = 0
    published: int = 0
    generated: list[int] = field(default_factory=list)
    transfer: kf.Transfer | None = None
    streams: bool = False
    held_at: str | None = None
    began: float = 0.0


class Rank:
    """Does what it is told, in order, and decides nothing. Whoever names a request's id must `drop` it."""

    def __init__(self, settings: Settings, rank: int, rendezvous: str = "") -> None:
        self._settings = settings
        self._rank = rank
        self._requests: dict[str, _Request] = defaultdict(_Request)
        self._waiters = ThreadPoolExecutor(settings.max_batch_size)
        self.model = Model.load(settings, rank, rendezvous)
        if settings.transfer:
            blocks = -(-settings.pool_tokens // settings.tokens_per_block)
            self.pool = Pool(self.model, blocks, settings.tokens_per_block)

    def card(self) -> Card:
        config = self.model.config
        has_state = self._settings.transfer is not None and self.pool.has_state
        return Card(
            config.vocab_size, getattr(config, "max_position_embeddings", None), self.model.stop_tokens, has_state
        )

    def connect(self, leader: str | None) -> str:
        settings = self._settings
        self._ferry = kf.Transceiver(
            self.pool.table,
            model=f"{settings.source.name}@{settings.source.revision or 'main'}",
            topology=settings.topology,
            rank=self._rank,
            leader=leader,
            architecture=type(self.model.module).__name__,
            config=settings.transfer,
        )
        return self._ferry.address

    def prefill(self, id: str, tokens: list[int], sampling: Sampling | None) -> int | None:
        """Extend the request's cache by `tokens`. With `sampling`, choose the next token."""
        request = self._requests[id]
        logits, request.cache = self.model.forward(tokens, request.cache)
        request.computed += len(tokens)
        return sample(logits, sampling, request.generated) if sampling else None

    def step(self, id: str, token: int, sampling: Sampling) -> int | None:
        self._requests[id].generated.append(token)
        return self.prefill(id, [token], sampling)

    def offer(self, id: str, place: Place) -> None:
        """Open the transfer before the prefill, so that each chunk can leave as soon as it is published."""
        request = self._requests[id]
        request.transfer = self._ferry.send(id, blocks=self.pool.blocks(place), tokens=place.tokens, streaming=True)
        request.streams = True

    def renew(self) -> None:
        """Keep receivers from timing out while their prefill queues or runs. Any thread may call it."""
        for id, request in self._requests.copy().items():
            if request.streams and request.transfer and self._ferry.receivers_waiting(id):
                request.transfer.advance(tokens=0, stream=_AT_ONCE)

    def unasked(self, id: str) -> bool:
        """Whether an open offer still waits for its receivers."""
        transfer = self._requests[id].transfer
        return transfer is not None and transfer.status is kf.Status.PENDING and not self._ferry.receivers_waiting(id)

    def publish(self, id: str, place: Place, first_token: int | None) -> None:
        """Copy what has been computed since the last call into the pool, and let the receivers have it."""
        request = self._requests[id]
        self.pool.store(request.cache, place, request.published, request.computed)
        request.published = request.computed
        aux = {"first_token": first_token} if first_token is not None else None
        if request.transfer is None:
            request.transfer = self._ferry.send(id, blocks=self.pool.blocks(place), tokens=place.tokens, aux=aux)
        else:
            request.transfer.advance(tokens=request.computed, aux=aux)
        if request.computed == place.tokens:
            request.cache = None

    def hold(self, id: str, source: str) -> None:
        self._ferry.hold(id, source)
        self._requests[id].held_at = source

    def receive(self, id: str, source: str, place: Place, source_dp_rank: int | None) -> None:
        request = self._requests[id]
        request.began = time.perf_counter()
        request.transfer = self._ferry.receive(
            id, source=source, blocks=self.pool.blocks(place), tokens=place.tokens, source_dp_rank=source_dp_rank
        )
        request.held_at = None

    def outcome(self, id: str) -> Future[Outcome]:
        """Resolves when the request's transfer has ended. The rank works on meanwhile."""
        request = self._requests[id]
        return self._waiters.submit(_wait, request.transfer, request.began)

    def adopt(self, id: str, place: Place) -> None:
        """Make a received cache the request's own, which frees its place."""
        self._requests[id].cache = self.pool.load(place)

    def release(self, id: str) -> None:
        """End the request's transfer. When this returns, nothing touches its place."""
        if transfer := self._requests[id].transfer:
            transfer.cancel()
            transfer.wait()
            self._ferry.poll()

    def drop(self, id: str) -> None:
        if source := self._requests.pop(id, _Request()).held_at:
            self._ferry.decline(id, source)

    def metrics(self) -> list[Metric]:
        return self._ferry._collect_metrics()

    def close(self) -> None:
        if hasattr(self, "_ferry"):
            self._ferry.close()


def _wait(transfer: kf.Transfer | None, began: float) -> Outcome:
    if transfer is None or transfer.wait() is not kf.Status.DONE:
        return Outcome(str((transfer and transfer.error) or "the transfer was cancelled"))
    stats = transfer.stats
    return Outcome(
        None, (transfer.aux or {}).get("first_token"), stats.nbytes, stats.backend, time.perf_counter() - began
    )
