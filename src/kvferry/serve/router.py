"""Chooses among the workers of one section."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvferry.deployment import serving_keys
from kvferry.serve.http import ApiError
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_events import WorkerError


class Router:
    def __init__(self, workers: Sequence[WorkerClient], policy: serving_keys.RouterConfig) -> None:
        self.workers = list(workers)
        self._policy = policy
        self._queue = list(workers)
        """Least recently chosen first."""

    def add(self, worker: WorkerClient) -> None:
        self.workers.append(worker)
        self._queue.append(worker)

    def remove(self, worker: WorkerClient) -> None:
        self.workers.remove(worker)
        self._queue.remove(worker)

    def healthy_workers(self) -> list[WorkerClient]:
        """Raises a 503 if there is none."""
        healthy = [worker for worker in self._queue if worker.healthy]
        if not healthy:
            raise ApiError(503, f"no {self.workers[0].role} worker is healthy", "no_worker")
        return healthy

    @contextmanager
    def choose(
        self, num_tokens: int, tried: set[WorkerClient], source: WorkerClient | None = None
    ) -> Iterator[WorkerClient]:
        """Choose a worker, and count the request in its load until the block ends.

        One in `tried` is a last resort. The chosen one is added to `tried`. `source` is the context worker that it
        will read from.
        """
        healthy = [worker for worker in self.healthy_workers() if source not in worker.cut_off_from]
        if not healthy:
            raise WorkerError(f"no generation worker can reach the {source}")
        untried = [worker for worker in healthy if worker not in tried]
        worker = min(untried or healthy, key=self._load)
        tried.add(worker)
        self._queue.remove(worker)
        self._queue.append(worker)
        worker.num_requests += 1
        worker.num_tokens += num_tokens
        try:
            yield worker
        finally:
            worker.num_requests -= 1
            worker.num_tokens -= num_tokens

    def _load(self, worker: WorkerClient) -> int:
        if self._policy.type == "round_robin":
            return 0
        return worker.num_tokens if self._policy.use_tokens else worker.num_requests
