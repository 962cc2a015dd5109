"""The front end's Prometheus metrics."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from kvferry.serve.link import Link

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        prefix = "kvferry_serve_"
        self.requests = Counter(f"{prefix}requests", "Requests, by how they ended", ["outcome"], registry=registry)
        self.retries = Counter(f"{prefix}retries", "Attempts repeated after a worker failed", registry=registry)
        self.tokens = Counter(f"{prefix}tokens", "Tokens of answered requests", ["kind"], registry=registry)
        self.bytes_moved = Counter(
            f"{prefix}moved_bytes", "KV cache that transformers workers received", ["backend"], registry=registry
        )
        self.first_token = Histogram(
            f"{prefix}first_token_seconds", "Time to the first token", buckets=_SECONDS, registry=registry
        )
        labels = ["role", "url"]
        self._healthy = Gauge(f"{prefix}worker_healthy", "1 while in the rotation", labels, registry=registry)
        self._active = Gauge(f"{prefix}worker_requests", "Requests on the worker now", labels, registry=registry)

    def render(self, links: Sequence[Link]) -> bytes:
        for link in links:
            self._healthy.labels(link.role, link.address).set(link.healthy)
            self._active.labels(link.role, link.address).set(link.requests)
        return generate_latest(self._registry)
