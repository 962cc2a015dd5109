"""A rank's metrics as samples, and the one function that writes samples in Prometheus's text format."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from kvferry.backends.registry import names
from kvferry.config import TransceiverConfig
from kvferry.native import _native, events
from kvferry.native.faults import KINDS
from kvferry.transfer.transfer import PHASES, STATUSES, Status

_BUCKETS_S = (0.0005, 0.002, 0.01, 0.05, 0.25, 1.0, 5.0, 30.0)
_MAX_PEERS = 64
_PEER_IDLE_S = 600.0  # after which a peer's label may go to another
_KINDS = ("send", "receive")
_NO_OUTCOMES = {  # Prometheus's `increase` misses the first count of a series that was not there at 0
    (STATUSES.index(Status.DONE), ""): 0,
    (STATUSES.index(Status.CANCELLED), "PeerCancelledError"): 0,
    **{(STATUSES.index(Status.FAILED), error): 0 for error in KINDS},
}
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


def metric_settings(config: TransceiverConfig) -> tuple[Any, ...]:
    """What the core needs to keep its counters, in the order of the struct in csrc/transfers.h."""
    return _BUCKETS_S, ["", *names()], list(KINDS), config.slow_s, _MAX_PEERS, _PEER_IDLE_S


def collect(core: _native.Core, rank: int, name: str | None) -> list[Metric]:
    """A snapshot of the core's counters. Its cost does not depend on the number of transfers in flight."""
    sends, receives, peers, (num_blocks, oldest_s), draining = core.metrics()
    own = {"rank": str(rank)} | ({"name": name} if name else {})
    gauges = (
        ("kvferry_offers", "Sends that have not ended", sends[0]),
        ("kvferry_offer_blocks", "Blocks that those sends hold", num_blocks),
        ("kvferry_oldest_offer_seconds", "Age of the oldest send that has not ended, or 0", oldest_s),
        ("kvferry_draining", "1 once the rank takes no new requests", int(draining)),
    )
    return [
        *_by_kind(own, sends, receives),
        *_by_peer(own, peers),
        *(Metric(gauge, "gauge", text, [(gauge, own, value)]) for gauge, text, value in gauges),
    ]


def _by_kind(own: dict[str, str], *kinds: Any) -> list[Metric]:
    in_flight = Metric("kvferry_in_flight", "gauge", "Transfers that have not ended")
    ended = Metric("kvferry_transfers_total", "counter", "Transfers, by how they ended")
    moved = Metric("kvferry_bytes_total", "counter", "Bytes moved")
    fragments = Metric("kvferry_fragments_total", "counter", "Contiguous fragments moved")
    seconds = Metric("kvferry_transfer_seconds", "histogram", "Duration of the transfers that ended DONE")
    phases = Metric("kvferry_phase_seconds_total", "counter", "Time of the transfers that ended, by where it went")
    slow = Metric("kvferry_slow_transfers_total", "counter", "Transfers that took longer than slow_s")
    for kind, counters in zip(_KINDS, kinds, strict=True):
        num_in_flight, by_status, by_backend, packed_buckets, total_s, by_phase, num_slow = counters
        labels = own | {"kind": kind}
        in_flight.add(labels, num_in_flight)
        for (state, error), count in (_NO_OUTCOMES | dict(by_status)).items():
            ended.add(labels | {"status": STATUSES[state].value, "error": error}, count)
        for backend, (nbytes, num_fragments) in by_backend:
            moved.add(labels | {"backend": backend}, nbytes)
            fragments.add(labels | {"backend": backend}, num_fragments)
        buckets = events.numbers(packed_buckets)
        for bound, count in zip((*_BUCKETS_S, "+Inf"), accumulate(buckets), strict=True):
            seconds.add(labels | {"le": str(bound)}, count, "_bucket")
        seconds.add(labels, total_s, "_sum")
        seconds.add(labels, sum(buckets), "_count")
        for phase, phase_s in zip(PHASES, by_phase, strict=True):
            phases.add(labels | {"phase": phase}, phase_s)
        slow.add(labels, num_slow)
    return [in_flight, ended, moved, fragments, seconds, phases, slow]


def _by_peer(own: dict[str, str], peers: list[tuple[str, Any]]) -> list[Metric]:
    ended = Metric("kvferry_peer_transfers_total", "counter", "Transfers with a peer, by how they ended")
    moved = Metric("kvferry_peer_bytes_total", "counter", "Bytes moved to or from a peer")
    seconds = Metric("kvferry_peer_copy_seconds_total", "counter", "Time that those bytes took, with staging")
    for peer, kinds in peers:
        for kind, counters in zip(_KINDS, kinds, strict=True):
            if counters is None:
                continue
            *counts, nbytes, copy_s = counters
            labels = own | {"kind": kind, "peer": peer}
            for status, count in zip(STATUSES[1:], counts, strict=True):
                ended.add(labels | {"status": status.value}, count)
            moved.add(labels, nbytes)
            seconds.add(labels, copy_s)
    return [ended, moved, seconds]
