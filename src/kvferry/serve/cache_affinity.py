"""How the `conversation` and `kv_cache_aware` routers choose a worker."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

from kvferry.deployment.serving_keys import Servers
from kvferry.serve.conversations import Conversations, Found
from kvferry.serve.prefix_table import Match
from kvferry.serve.turn import Turn, tokens_in
from kvferry.serve.worker_client import WorkerClient

Reason = Literal["conversation", "prefix", "load"]

_CONVERSATION_BLOCK = 128
_MAX_BATCH_SIZE = 64
_RECENT_PER_WORKER = 32
"""How many of the latest new conversations count towards the workers' shares, for each worker."""
_SHARE_SLACK = 4


class Placement(NamedTuple):
    worker: WorkerClient
    reason: Reason
    num_cached_tokens: int = 0
    """Of the prompt, on that worker. 0 for less than a block, unless it is the turn before."""


class CacheAffinity:
    def __init__(self, servers: Servers, conversations: Conversations) -> None:
        policy = servers.router
        self._policy, self._conversations = policy, conversations
        self._by_conversation = policy.type == "conversation"
        default_block = _CONVERSATION_BLOCK if self._by_conversation else servers.tokens_per_block
        self._block = policy.tokens_per_block or default_block
        self._max_requests = policy.load_cap * (policy.max_batch_size or servers.max_batch_size or _MAX_BATCH_SIZE)
        self._recent: deque[str] = deque()
        """The addresses of the workers that the latest new conversations went to."""
        self._shares: Counter[str] = Counter()

    def place(self, turn: Turn, workers: Sequence[WorkerClient]) -> Placement:
        """`workers` has the least loaded first. This changes nothing."""
        workers = [worker for worker in workers if worker.num_requests < self._max_requests] or workers
        found = [(worker, match) for worker, match in self._conversations.find(turn) if worker in workers]
        reason: Reason = "conversation"
        chosen = self._own_worker(turn, workers, found)
        if chosen is None:
            chosen, reason = self._by_prefix(turn, workers, found)
        own = (match for worker, match in found if worker is chosen)
        lengths = (match.length for match in own if match.is_next_turn or tokens_in(match.length) >= self._block)
        return Placement(chosen, reason, tokens_in(max(lengths, default=0)))

    def commit(self, turn: Turn, placement: Placement, num_workers: int) -> None:
        """The request has gone there."""
        if turn.conversation:
            self._conversations.pin(turn.conversation, placement.worker)
        if placement.reason == "conversation":
            return
        self._recent.append(placement.worker.address)
        self._shares[placement.worker.address] += 1
        while len(self._recent) > _RECENT_PER_WORKER * num_workers:
            self._shares -= Counter([self._recent.popleft()])

    def _own_worker(self, turn: Turn, workers: Sequence[WorkerClient], found: list[Found]) -> WorkerClient | None:
        for worker in workers:
            if turn.conversation and self._conversations.is_pinned(turn.conversation, worker):
                return worker
        return next((worker for worker, match in found if match.is_next_turn), None)

    def _by_prefix(
        self, turn: Turn, workers: Sequence[WorkerClient], found: list[Found]
    ) -> tuple[WorkerClient, Reason]:
        within_share = self._within_share(workers)
        blocks = dict.fromkeys(workers, 0)
        for worker, match in found:
            if worker in within_share:
                blocks[worker] = max(blocks[worker], self._num_blocks(turn, match))
        weight = 0 if self._by_conversation else self._policy.load_weight
        chosen = max(workers, key=lambda worker: blocks[worker] - weight * worker.num_requests)
        return chosen, "prefix" if blocks[chosen] else "load"

    def _num_blocks(self, turn: Turn, match: Match) -> int:
        """What a match is worth."""
        num_shared = tokens_in(match.length)
        if match.is_same_conversation:
            return num_shared // self._block + 1
        if self._by_conversation:
            skipped = self._policy.hash_skip_count
            if num_shared - skipped < self._policy.match_threshold * (tokens_in(len(turn.prompt)) - skipped):
                return 0
            return max(0, num_shared - skipped) // self._block
        return num_shared // self._block

    def _within_share(self, workers: Sequence[WorkerClient]) -> set[WorkerClient]:
        """Those that have not had over twice the new conversations of a less loaded one.

        Otherwise a system prompt would draw every conversation to the first worker that saw it, and keep it there.
        """
        within, least = set(), math.inf
        for worker in workers:
            share = self._shares[worker.address]
            least = min(least, share)
            if share < 2 * least + _SHARE_SLACK:
                within.add(worker)
        return within
