"""Shows each rank's latest snapshot of the library's metrics on an API server's /metrics, whatever its families."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import prometheus_client
from prometheus_client.multiprocess import MultiProcessCollector

from kvferry.engines.vllm.commands import logger
from kvferry.transfer.metrics import Metric


@dataclass
class _Snapshot:
    labels: dict[str, str]
    metrics: msgspec.Raw
    """A list of Metric, which only a scrape decodes."""


class RankMetrics:
    """With several API servers a snapshot reaches any one of them, so they share snapshots as files in `folder`."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._snapshots: dict[str, bytes] = {}
        self._has_warned = False

    def update(self, engine: int, rank: str, labels: Mapping[str, str], metrics: bytes) -> None:
        """`metrics` is a list of Metric in MessagePack. Each sample gets `labels` too."""
        name = f"kvferry_{engine}_{rank}.msgpack"
        snapshot = msgspec.msgpack.encode(_Snapshot(dict(labels), msgspec.Raw(metrics)))
        if self._folder is None:
            self._snapshots[name] = snapshot
            return
        draft = self._folder / f"kvferry_{os.getpid()}.draft"
        try:
            draft.write_bytes(snapshot)
            draft.replace(self._folder / name)
        except OSError as error:  # which would stop the server
            if not self._has_warned:
                logger.warning("kvferry's metrics are not kept current: %s", error)
            self._has_warned = True

    def collect(self) -> Iterable[prometheus_client.Metric]:
        families: dict[str, prometheus_client.Metric] = {}
        for data in self._read():
            snapshot = msgspec.msgpack.decode(data, type=_Snapshot)
            for metric in msgspec.msgpack.decode(snapshot.metrics, type=list[Metric]):
                name = metric.name.removesuffix("_total") if metric.type == "counter" else metric.name
                family = families.setdefault(name, prometheus_client.Metric(name, metric.help, metric.type))
                for sample, labels, value in metric.samples:
                    family.add_sample(sample, snapshot.labels | labels, value)
        return families.values()

    def _read(self) -> list[bytes]:
        if self._folder is None:
            return list(self._snapshots.values())  # a scrape runs on another thread
        return [path.read_bytes() for path in sorted(self._folder.glob("kvferry_*.msgpack"))]


@functools.cache
def exported() -> RankMetrics:
    """This process's, on the page that vLLM serves."""
    folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
    ranks = RankMetrics(Path(folder) if folder else None)
    if not folder:
        prometheus_client.REGISTRY.register(ranks)
        return ranks
    collect_own: Callable[..., Iterable[prometheus_client.Metric]] = MultiProcessCollector.collect

    def collect(collector: MultiProcessCollector) -> Iterator[prometheus_client.Metric]:
        yield from collect_own(collector)
        yield from ranks.collect()

    # vLLM then makes registries of its own, which hold only this collector.
    MultiProcessCollector.collect = collect  # type: ignore[method-assign]
    return ranks
