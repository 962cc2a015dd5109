"""Puts a rank's metrics on the /metrics of an engine that runs prometheus_client in its multiprocess mode.

The engine joins the files in one folder at each scrape. prometheus_client's own metric classes can neither take a
histogram's buckets nor drop a series from there, so a rank writes whole files and swaps them in.
"""

import atexit
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from prometheus_client.mmap_dict import MmapedDict, mmap_key

from kvferry.transfer.metrics import Metric

log = logging.getLogger("kvferry")

_INTERVAL_S = 1.0
_FILE_KINDS = {"gauge": "gauge_mostrecent"}  # in any mode but "all", a gauge gets no label for its process


class MetricFiles:
    """Keeps this process's files up to date from a thread of its own. `labels` are put on every sample."""

    def __init__(self, folder: Path, collect: Callable[[], list[Metric]], labels: dict[str, str]) -> None:
        self._folder, self._collect, self._labels = folder, collect, labels
        self._written: dict[str, dict[str, float]] = {}
        self._is_failing = False
        self._closed = threading.Event()
        self._write()
        self._thread = threading.Thread(target=self._run, name="kvferry-metrics", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        atexit.unregister(self.close)

    def _run(self) -> None:
        while not self._closed.wait(_INTERVAL_S):
            self._write()

    def _write(self) -> None:
        files: dict[str, dict[str, float]] = {}
        for metric in self._collect():
            files.setdefault(_FILE_KINDS.get(metric.type, metric.type), {}).update(_entries(metric, self._labels))
        try:
            for kind, entries in files.items():
                if entries != self._written.get(kind):
                    _replace(self._folder / f"{kind}_kvferry-{os.getpid()}.db", entries)
            self._written, self._is_failing = files, False
        except OSError as error:
            if not self._is_failing:
                log.warning("kvferry's metrics stand still, since they cannot be written: %s", error)
            self._written, self._is_failing = {}, True


def _entries(metric: Metric, extra: dict[str, str]) -> Iterator[tuple[str, float]]:
    """In a file, a counter's family has no `_total`, and a bucket does not count those below it."""
    family = metric.name.removesuffix("_total") if metric.type == "counter" else metric.name
    below = 0.0
    for name, labels, value in metric.samples:
        if metric.type == "histogram" and "le" in labels:
            value, below = value - below, 0 if labels["le"] == "+Inf" else value
        yield _key(family, name, tuple((labels | extra).items()), metric.help), value


@functools.lru_cache(4096)
def _key(family: str, name: str, labels: tuple[tuple[str, str], ...], help: str) -> str:
    return mmap_key(family, name, [label for label, _ in labels], [text for _, text in labels], help)


def _replace(path: Path, entries: dict[str, float]) -> None:
    draft, now = path.with_suffix(".draft"), time.time()
    draft.unlink(missing_ok=True)
    with closing(MmapedDict(draft)) as file:  # type: ignore[no-untyped-call]
        for key, value in entries.items():
            file.write_value(key, value, now)  # type: ignore[no-untyped-call]
    draft.replace(path)
