"""The core's counters, in Prometheus's text format."""

from typing import Any

from kvferry.backends.registry import names
from kvferry.native import _native, events
from kvferry.native.faults import KINDS
from kvferry.transfer.transfer import STATUSES

_BUCKETS_S = (0.0005, 0.002, 0.01, 0.05, 0.25, 1.0, 5.0, 30.0)


def metric_settings() -> tuple[Any, ...]:
    """The struct of csrc/transfers.h."""
    return _BUCKETS_S, ["", *names()], list(KINDS)


def render_metrics(core: _native.Core, rank: int) -> str:
    types = {"in_flight": "gauge", "transfers_total": "counter", "bytes_total": "counter", "fragments_total": "counter"}
    samples: dict[str, list[str]] = {name: [] for name in (*types, "transfer_seconds")}
    for kind, (in_flight, outcomes, moved, words, seconds) in zip(("send", "receive"), core.metrics(), strict=True):
        labels = f'rank="{rank}",kind="{kind}"'
        samples["in_flight"].append(f"{{{labels}}} {in_flight}")
        for (state, error), count in outcomes:
            samples["transfers_total"].append(f'{{{labels},status="{STATUSES[state].value}",error="{error}"}} {count}')
        for backend, (nbytes, fragments) in moved:
            samples["bytes_total"].append(f'{{{labels},backend="{backend}"}} {nbytes}')
            samples["fragments_total"].append(f'{{{labels},backend="{backend}"}} {fragments}')
        buckets = events.numbers(words)
        for n, bound in enumerate((*_BUCKETS_S, "+Inf")):
            samples["transfer_seconds"].append(f'_bucket{{{labels},le="{bound}"}} {sum(buckets[: n + 1])}')
        samples["transfer_seconds"] += [f"_sum{{{labels}}} {seconds}", f"_count{{{labels}}} {sum(buckets)}"]
    lines = []
    for name, family in samples.items():
        lines.append(f"# TYPE kvferry_{name} {types.get(name, 'histogram')}")
        lines += [f"kvferry_{name}{sample}" for sample in family]
    return "\n".join(lines) + "\n"
