"""One rank of an engine: its share of the model, the caches of its requests, its pool and its Transceiver."""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import msgspec

import kvferry as kf
from kvferry.engines.identity import MODEL
from kvferry.engines.rank_config import config_of_rank
from kvferry.engines.rooms import FIRST_TOKEN, SampledToken
from kvferry.engines.transformers.model import CausalLM
from kvferry.engines.transformers.pool import Allocation, TransferPool
from kvferry.engines.transformers.sampler import sample, with_logprobs
from kvferry.engines.transformers.settings import EngineSettings, Sampling
from kvferry.transfer.metrics import Metric

_COMPLETED_EVENT = SimpleNamespace(query=lambda: True)


@dataclass(frozen=True)
class ModelInfo:
    """What the engine needs to know about the model."""

    vocab_size: int
    max_positions: int | None
    stop_tokens: frozenset[int]
    has_state: bool
    has_window: bool


@dataclass(frozen=True)
class TransferResult:
    """How a transfer ended on one rank. `error` is None if it is DONE."""

    error: str | None = None
    first_token: SampledToken | None = None
    nbytes: int = 0
    backend: str = ""
    seconds: float = 0.0


@dataclass
class _Sequence:
    cache: Any = None
    num_computed: int = 0
    num_published: int = 0
    generated: list[int] = field(default_factory=list)
    prompt_logprobs: list[SampledToken] = field(default_factory=list)
    transfer: kf.Transfer | None = None
    streaming: bool = False
    held_source: str | None = None
    receive_began: float = 0.0


class ModelRunner:
    """Runs the engine's calls in order, and schedules nothing itself.

    A request's state is made by the first call that names its id, and is kept until `drop`.
    """

    def __init__(self, settings: EngineSettings, rank: int, rendezvous: str = "") -> None:
        self._settings = settings
        self._rank = rank
        self._sequences: dict[str, _Sequence] = defaultdict(_Sequence)
        self._waiters = ThreadPoolExecutor(settings.max_batch_size)
        self.model = CausalLM.load(settings, rank, rendezvous)
        if settings.transfer:
            self.pool = TransferPool(self.model, settings.num_pool_blocks, settings.tokens_per_block)
            self._identity = self.model.identity(settings)

    def model_info(self) -> ModelInfo:
        config = self.model.config
        max_positions = getattr(config, "max_position_embeddings", None)
        has_state = self._settings.transfer is not None and self.pool.has_state
        has_window = self._settings.transfer is not None and any(group.window for group in self.pool.table.groups)
        return ModelInfo(config.vocab_size, max_positions, self.model.stop_tokens, has_state, has_window)

    def connect(self, leader: str | None) -> str:
        """Start the Transceiver, and return its address."""
        settings = self._settings
        self._transceiver = kf.Transceiver(
            self.pool.table,
            model=MODEL,
            topology=settings.topology,
            rank=self._rank,
            leader=leader,
            architecture=type(self.model.module).__name__,
            facts=self.pool.facts,
            config=settings.transfer and config_of_rank(settings.transfer, self._rank, settings.topology.size),
        )
        return self._transceiver.address

    def prefill(
        self, id: str, tokens: list[int], sampling: Sampling | None, targets: Sequence[int] = (), num_top: int = 0
    ) -> SampledToken | None:
        """Extend the request's cache by `tokens`. With `sampling`, choose the next token.

        `targets` are the prompt's tokens that follow each of these. They are scored for `prompt_logprobs`.
        """
        sequence = self._sequences[id]
        rows, sequence.cache = self.model.forward_rows(tokens, sequence.cache, len(tokens) if targets else 1)
        sequence.num_computed += len(tokens)
        sequence.prompt_logprobs += [with_logprobs(token, rows[at], num_top) for at, token in enumerate(targets)]
        if sampling is None:
            return None
        return with_logprobs(sample(rows[-1], sampling, sequence.generated), rows[-1], sampling.logprobs)

    def prompt_logprobs(self, id: str) -> list[SampledToken]:
        return self._sequences[id].prompt_logprobs

    def step(self, id: str, token: int, sampling: Sampling) -> SampledToken | None:
        """Append a generated token, and choose the next."""
        self._sequences[id].generated.append(token)
        return self.prefill(id, [token], sampling)

    def start_streaming(self, id: str, allocation: Allocation, tag: bytes) -> None:
        """Start the send before the prefill, so that each chunk can leave as soon as it is published."""
        sequence = self._sequences[id]
        blocks = self.pool.block_tables(allocation)
        aux = self._identity.aux(self._rank)
        sequence.transfer = self._transceiver.send(
            id, blocks=blocks, tokens=allocation.num_tokens, tag=tag, aux=aux, streaming=True
        )
        sequence.streaming = True

    def keep_alive(self) -> None:
        """Keep receivers from timing out while their prefill queues or runs. Any thread may call it."""
        for id, sequence in self._sequences.copy().items():
            if sequence.streaming and sequence.transfer and self._transceiver.receivers_waiting(id):
                sequence.transfer.advance(tokens=0, stream=_COMPLETED_EVENT)

    def needs_receivers(self, id: str) -> bool:
        """Whether the request's send is pending, and its receivers have yet to ask for it."""
        transfer = self._sequences[id].transfer
        if transfer is None or transfer.status is not kf.Status.PENDING:
            return False
        return not self._transceiver.receivers_waiting(id)

    def publish(self, id: str, allocation: Allocation, tag: bytes, first_token: SampledToken | None) -> None:
        """Copy what has been computed since the last call into the pool, and let the receivers have it."""
        sequence = self._sequences[id]
        self.pool.store(sequence.cache, allocation, sequence.num_published, sequence.num_computed)
        sequence.num_published = sequence.num_computed
        aux = {FIRST_TOKEN: msgspec.to_builtins(first_token)} if first_token is not None else None
        if sequence.transfer is None:
            blocks = self.pool.block_tables(allocation)
            aux = self._identity.aux(self._rank) | (aux or {})
            sequence.transfer = self._transceiver.send(
                id, blocks=blocks, tokens=allocation.num_tokens, tag=tag, aux=aux
            )
        else:
            sequence.transfer.advance(tokens=sequence.num_computed, aux=aux)
        if sequence.num_computed == allocation.num_tokens:
            sequence.cache = None

    def hold(self, id: str, source: str) -> None:
        """Claim an offer. `drop` declines it, unless `receive` comes first."""
        self._transceiver.hold(id, source)
        self._sequences[id].held_source = source

    def receive(self, id: str, source: str, allocation: Allocation, tag: bytes, source_dp_rank: int | None) -> None:
        sequence = self._sequences[id]
        sequence.receive_began = time.perf_counter()
        blocks = self.pool.block_tables(allocation)
        sequence.transfer = self._transceiver.receive(
            id, source=source, blocks=blocks, tokens=allocation.num_tokens, tag=tag, source_dp_rank=source_dp_rank
        )
        sequence.held_source = None

    def transfer_result(self, id: str) -> Future[TransferResult]:
        """Resolves when the request's transfer has ended. The runner takes other calls meanwhile."""
        sequence = self._sequences[id]
        return self._waiters.submit(self._wait, sequence.transfer, sequence.receive_began)

    def load_cache(self, id: str, allocation: Allocation) -> None:
        """Copy a received cache out of the pool. The allocation may then be freed."""
        self._sequences[id].cache = self.pool.load(allocation)

    def end_transfer(self, id: str) -> None:
        """Cancel the request's transfer if it is pending. When this returns, nothing touches its allocation."""
        if transfer := self._sequences[id].transfer:
            transfer.cancel()
            transfer.wait()
            self._transceiver.poll()

    def drop(self, id: str) -> None:
        sequence = self._sequences.pop(id, None)
        if sequence and sequence.held_source:
            self._transceiver.decline(id, sequence.held_source)

    def metrics(self) -> list[Metric]:
        return self._transceiver._collect_metrics()

    def close(self) -> None:
        if hasattr(self, "_transceiver"):
            self._transceiver.close()

    def _wait(self, transfer: kf.Transfer | None, began: float) -> TransferResult:
        if transfer is None:
            return TransferResult("the transfer was cancelled")
        if transfer.wait() is not kf.Status.DONE:
            return TransferResult(str(transfer.error or "the transfer was cancelled"))
        if transfer.kind == "receive" and (mismatch := self._identity.mismatch(transfer.aux, self._rank)):
            return TransferResult(mismatch.reason)
        first_token = msgspec.convert(transfer.aux.get(FIRST_TOKEN), SampledToken | None)
        seconds = time.perf_counter() - began
        return TransferResult(None, first_token, transfer.stats.nbytes, transfer.stats.backend, seconds)
