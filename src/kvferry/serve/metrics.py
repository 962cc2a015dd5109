"""The front end's metrics. prometheus_client does the counting, and the library's `render` writes the page."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvferry.serve.worker_client import WorkerClient
from kvferry.transfer.metrics import Metric

_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class FrontEndMetrics:
    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        self.requests = Counter("kvferry_serve_requests", "Requests, by how they ended", ["outcome"], registry=registry)
        self.retries = Counter("kvferry_serve_retries", "Attempts repeated after a worker failed", registry=registry)
        self.tokens = Counter("kvferry_serve_tokens", "Tokens of answered requests", ["kind"], registry=registry)
        self.bytes_moved = Counter(
            "kvferry_serve_moved_bytes", "KV cache that transformers workers received", ["backend"], registry=registry
        )
        self.first_token = Histogram(
            "kvferry_serve_first_token_seconds", "Time to the first token", buckets=_BUCKETS_S, registry=registry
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
