"""Chooses among the workers of one section."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvferry.deployment.serving_keys import Conditional, Servers
from kvferry.serve.cache_affinity import CacheAffinity, Placement, Reason
from kvferry.serve.conversations import Conversations
from kvferry.serve.http import ApiError
from kvferry.serve.turn import Turn, tokens_in
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_events import WorkerError

log = logging.getLogger(__name__)


class Router:
    """With `conditional`, it says which requests its workers prefill themselves."""

    def __init__(
        self, workers: Sequence[WorkerClient], servers: Servers, conditional: Conditional | None = None
    ) -> None:
        self.workers = list(workers)
        self.conversations = Conversations(servers.router.max_sessions)
        self.num_choices: Counter[Reason] = Counter()
        self._policy = servers.router
        self._conditional = conditional
        self._affinity = CacheAffinity(servers, self.conversations) if servers.router.routes_by_cache else None
        self._warned_of: set[WorkerClient] = set()
        self._queue = list(workers)
        """Least recently chosen first."""

    def add(self, worker: WorkerClient) -> None:
        self.workers.append(worker)
        self._queue.append(worker)

    def remove(self, worker: WorkerClient) -> None:
        self.workers.remove(worker)
        self._queue.remove(worker)
        self._warned_of.discard(worker)
        self.conversations.forget(worker)

    def healthy_workers(self) -> list[WorkerClient]:
        """Raises a 503 if there is none."""
        healthy = [worker for worker in self._queue if worker.healthy]
        if not healthy:
            raise ApiError(503, f"no {self.workers[0].role} worker is healthy", "no_worker")
        return healthy

    def prefills_locally(self, turn: Turn, tried: set[WorkerClient]) -> bool:
        """Whether the worker that `choose` would give now has seen a prefix of the prompt, and little is left."""
        if self._conditional is None:
            return False
        worker, _, num_cached = self._place(turn, tried)
        obstacle = "an SGLang decode server prefills nothing itself" if worker.sglang else worker.prefix_cache.obstacle
        if obstacle and worker not in self._warned_of:
            log.warning("conditional_disagg_config cannot count on the cache of the %s: %s", worker, obstacle)
            self._warned_of.add(worker)
        if worker.sglang or not num_cached:
            return False
        num_left = tokens_in(len(turn.prompt)) - (0 if obstacle else num_cached)
        return num_left <= self._conditional.max_local_prefill_length

    @contextmanager
    def choose(
        self, turn: Turn, num_tokens: int, tried: set[WorkerClient], source: WorkerClient | None = None
    ) -> Iterator[WorkerClient]:
        """Choose a worker, and count the request in its load until the block ends.

        One in `tried` is a last resort. The chosen one is added to `tried`. `source` is the context worker that it
        will read from.
        """
        placement = self._place(turn, tried, source)
        worker = placement.worker
        tried.add(worker)
        self._queue.remove(worker)
        self._queue.append(worker)
        self.num_choices[placement.reason] += 1
        if self._affinity:
            self._affinity.commit(turn, placement, len(self.workers))
            if worker.role == "context":  # at once, so that a burst of one document is computed once
                self.conversations.add(worker, turn)
        worker.num_requests += 1
        worker.num_tokens += num_tokens
        try:
            yield worker
        finally:
            worker.num_requests -= 1
            worker.num_tokens -= num_tokens
            has_cache = worker.role == "generation" and turn.has_begun and not worker.is_leaving
            if has_cache and (self._affinity or turn.ticket):
                self.conversations.add(worker, turn)

    def _place(self, turn: Turn, tried: set[WorkerClient], source: WorkerClient | None = None) -> Placement:
        healthy = [worker for worker in self.healthy_workers() if source not in worker.cut_off_from]
        if not healthy:
            raise WorkerError(f"no generation worker can reach the {source}")
        untried = [worker for worker in healthy if worker not in tried]
        workers = sorted(untried or healthy, key=self._load)
        return self._affinity.place(turn, workers) if self._affinity else Placement(workers[0], "load")

    def _load(self, worker: WorkerClient) -> int:
        if self._policy.type == "round_robin":
            return 0
        return worker.num_tokens if self._policy.use_tokens else worker.num_requests
