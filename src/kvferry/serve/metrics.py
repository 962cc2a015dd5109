"""The front end's metrics. prometheus_client does the counting, and the library's `render` writes the page."""

import time
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvferry.serve.cache_affinity import Reason
from kvferry.serve.router import Router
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
        self.local_prefills = Counter(
            "kvferry_serve_local_prefills", "Attempts that stayed on a generation worker", registry=registry
        )
        self.turn_tickets = Counter(
            "kvferry_serve_turn_tickets", "Tickets for what decode keeps of a turn", ["event"], registry=registry
        )
        for event in ("offered", "passed"):
            self.turn_tickets.labels(event)
        self.first_token = Histogram(
            "kvferry_serve_first_token_seconds", "Time to the first token", buckets=_BUCKETS_S, registry=registry
        )
        self.inter_token = Histogram(
            "kvferry_serve_inter_token_seconds", "Time between tokens", buckets=_GAP_BUCKETS_S, registry=registry
        )
        self.duration = Histogram(
            "kvferry_serve_request_seconds", "Time to the end of an answer", buckets=_BUCKETS_S, registry=registry
        )

    def collect(self, routers: Mapping[str, Router]) -> Iterator[Metric]:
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
        routed = Metric("kvferry_serve_routed_total", "counter", "Choices of a worker, by what decided them")
        table_bytes = Metric("kvferry_serve_routing_table_bytes", "gauge", "Memory of the remembered turns")
        for role, router in routers.items():
            for worker in router.workers:
                labels = {"role": role, "url": worker.address}
                healthy.add(labels, int(worker.healthy))
                active.add(labels, worker.num_requests)
            for reason in get_args(Reason):
                routed.add({"role": role, "by": reason}, router.num_choices[reason])
            table_bytes.add({"role": role}, router.conversations.nbytes)
        yield from (healthy, active, routed, table_bytes)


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
