"""The front end's metrics. prometheus_client does the counting, and the library's `render` writes the page."""

import time
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvferry.serve.worker_client import WorkerClient
from kvferry.transfer.metrics import Metric

_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_GAP_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)


class FrontEndMetrics:
    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        self.requests = Counter("kvferry_serve_requests", "Requests, by how they ended", ["outcome"], registry=registry)
        for outcome in ("answered", "refused", "failed", "disconnected"):  # or `rate` would miss the first of each
            self.requests.labels(outcome)
        self.retries = Counter("kvferry_serve_retries", "Attempts repeated after a worker failed", registry=registry)
        self.tokens = Counter("kvferry_serve_tokens", "Tokens of answered requests", ["kind"], registry=registry)
        self.bytes_moved = Counter(
            "kvferry_serve_moved_bytes", "KV cache that transformers workers received", ["backend"], registry=registry
        )
        self.first_token = Histogram(
            "kvferry_serve_first_token_seconds", "Time to the first token", buckets=_BUCKETS_S, registry=registry
        )
        self.inter_token = Histogram(
            "kvferry_serve_inter_token_seconds", "Time between tokens", buckets=_GAP_BUCKETS_S, registry=registry
        )
        self.duration = Histogram(
            "kvferry_serve_request_seconds", "Time to the end of an answer", buckets=_BUCKETS_S, registry=registry
        )

    def collect(self, workers: Sequence[WorkerClient]) -> Iterator[Metric]:
        for family in self._registry.collect():
            # In the text format a counter's name ends in _total, and its creation time is a gauge of its own.
            name = f"{family.name}_total" if family.type == "counter" else family.name
            values = Metric(name, family.type, family.documentation)
            created = Metric(f"{family.name}_created", "gauge", "When the count began")
            for sample in family.samples:
                metric = created if sample.name == created.name else values
                metric.samples.append((sample.name, sample.labels, sample.value))
            yield from (values, created)
        healthy = Metric("kvferry_serve_worker_healthy", "gauge", "1 while in the rotation")
        active = Metric("kvferry_serve_worker_requests", "gauge", "Requests on the worker now")
        for worker in workers:
            labels = {"role": worker.role, "url": worker.address}
            healthy.add(labels, int(worker.healthy))
            active.add(labels, worker.num_requests)
        yield from (healthy, active)


class RequestTimer:
    """Times one request from its arrival. It has one first token, however many choices and attempts it has."""

    def __init__(self, metrics: FrontEndMetrics) -> None:
        self._metrics = metrics
        self._began = time.perf_counter()
        self._progress: dict[int, tuple[float, float]] = {}
        """Each choice's number of tokens, and when it reached that."""

    def advance(self, choice: int, num_tokens: float, at: float | None = None) -> None:
        """The choice has `num_tokens` now, or had them `at`. Tokens that come together count as one mean gap."""
        at = at or time.perf_counter()
        num_before, before = self._progress.get(choice, (0, at))
        if num_tokens == num_before:
            return
        if not self._progress:
            self._metrics.first_token.observe(at - self._began)
        if 0 < num_before < num_tokens:
            self._metrics.inter_token.observe((at - before) / (num_tokens - num_before))
        self._progress[choice] = num_tokens, at

    def finish(self) -> None:
        self._metrics.duration.observe(time.perf_counter() - self._began)
