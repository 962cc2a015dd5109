"""A rank's metrics as samples, and the one function that writes samples in Prometheus's text format."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from kvferry.backends.registry import names
from kvferry.native import _native, events
from kvferry.native.faults import KINDS
from kvferry.transfer.transfer import STATUSES

_BUCKETS_S = (0.0005, 0.002, 0.01, 0.05, 0.25, 1.0, 5.0, 30.0)
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


@dataclass
class Metric:
    """A Prometheus metric. Each sample is a full name, its labels and its value."""

    name: str
    type: str
    help: str
    samples: list[tuple[str, dict[str, str], float]] = field(default_factory=list)

    def add(self, labels: dict[str, str], value: float, suffix: str = "") -> None:
        self.samples.append((self.name + suffix, labels, value))


def render(metrics: Iterable[Metric]) -> str:
    """The text of a /metrics page. Metrics of one name, as from several ranks, are joined under one heading."""
    lines_by_metric: dict[str, list[str]] = {}
    for metric in metrics:
        heading = [f"# HELP {metric.name} {metric.help}\n", f"# TYPE {metric.name} {metric.type}\n"]
        lines = lines_by_metric.setdefault(metric.name, heading)
        for name, labels, value in metric.samples:
            pairs = ",".join(f'{label}="{text.translate(_LABEL_ESCAPES)}"' for label, text in labels.items())
            lines.append(f"{name}{{{pairs}}} {value}\n" if pairs else f"{name} {value}\n")
    return "".join(line for lines in lines_by_metric.values() for line in lines)


def metric_settings() -> tuple[Any, ...]:
    """What the core needs to keep its counters, in the order of the struct in csrc/transfers.h."""
    return _BUCKETS_S, ["", *names()], list(KINDS)


def collect(core: _native.Core, rank: int) -> list[Metric]:
    """A snapshot of the core's counters."""
    in_flight = Metric("kvferry_in_flight", "gauge", "Transfers that have not ended")
    ended = Metric("kvferry_transfers_total", "counter", "Transfers, by how they ended")
    moved = Metric("kvferry_bytes_total", "counter", "Bytes moved")
    fragments = Metric("kvferry_fragments_total", "counter", "Contiguous fragments moved")
    seconds = Metric("kvferry_transfer_seconds", "histogram", "Duration of the transfers that ended DONE")
    for kind, counters in zip(("send", "receive"), core.metrics(), strict=True):
        num_in_flight, by_status, by_backend, packed_buckets, total_s = counters
        labels = {"rank": str(rank), "kind": kind}
        in_flight.add(labels, num_in_flight)
        for (state, error), count in by_status:
            ended.add(labels | {"status": STATUSES[state].value, "error": error}, count)
        for backend, (nbytes, num_fragments) in by_backend:
            moved.add(labels | {"backend": backend}, nbytes)
            fragments.add(labels | {"backend": backend}, num_fragments)
        buckets = events.numbers(packed_buckets)
        for bound, count in zip((*_BUCKETS_S, "+Inf"), accumulate(buckets), strict=True):
            seconds.add(labels | {"le": str(bound)}, count, "_bucket")
        seconds.add(labels, total_s, "_sum")
        seconds.add(labels, sum(buckets), "_count")
    return [in_flight, ended, moved, fragments, seconds]
