"""Where transfers end: the list that `poll` drains, the log, the metrics and the timing file."""

import bisect
import csv
import logging
import os
from collections import Counter, deque
from datetime import UTC, datetime
from pathlib import Path
from typing import TextIO

from kvferry.backends.registry import names
from kvferry.errors import KVFerryError, UsageError
from kvferry.transfer.transfer import Status, Transfer

log = logging.getLogger("kvferry")

_BUCKETS_S = (0.0005, 0.002, 0.01, 0.05, 0.25, 1.0, 5.0, 30.0)
_TIMING_VARIABLE = "TRTLLM_KVCACHE_TIME_OUTPUT_PATH"
_TIMING_COLUMNS = (
    "timestamp task_type unique_rid peer_rank transfer_size_bytes avg_segment_size_bytes transfer_entry_count "
    "prepare_args_latency_ms queue_latency_ms transfer_latency_ms task_latency_ms throughput_mbs"
)


class Ledger:
    def __init__(self, name: str, keep: int) -> None:
        self.in_flight: Counter[str] = Counter(send=0, receive=0)
        self._ended: deque[Transfer] = deque(maxlen=keep)  # bounded, for callers that only wait
        self._polled = False
        self._outcomes: Counter[tuple[str, str, str]] = Counter()
        self._moved: Counter[tuple[str, str, str]] = Counter()
        self._backends = {"", *names()}  # a sender's label is its receiver's word
        self._buckets = {kind: [0] * (len(_BUCKETS_S) + 1) for kind in self.in_flight}
        self._seconds = dict.fromkeys(self.in_flight, 0.0)
        self._timings = _open_timings(name)

    def begin(self, transfer: Transfer) -> None:
        self.in_flight[transfer.kind] += 1
        log.debug("%s %r began", transfer.kind, transfer.id)

    def end(self, transfer: Transfer, error: KVFerryError | None) -> None:
        if self._polled and len(self._ended) == self._ended.maxlen:
            log.warning("poll() has fallen %d transfers behind, and will not list the oldest", len(self._ended))
            self._polled = False
        self._ended.append(transfer)
        transfer._end(error)
        kind, stats = transfer.kind, transfer.stats
        self.in_flight[kind] -= 1
        self._outcomes[kind, transfer.status.value, type(error).__name__ if error else ""] += 1
        if error:
            level = logging.WARNING if transfer.status is Status.FAILED else logging.DEBUG
            log.log(level, "%s %r %s: %s", kind, transfer.id, transfer.status.value, error)
            return
        log.debug("%s %r done: %s", kind, transfer.id, stats)
        backend = stats.backend if stats.backend in self._backends else "other"
        self._moved["bytes", kind, backend] += stats.nbytes
        self._moved["fragments", kind, backend] += stats.fragments
        self._buckets[kind][bisect.bisect_left(_BUCKETS_S, stats.total_s)] += 1
        self._seconds[kind] += stats.total_s
        if self._timings:
            self._write_timing(self._timings, transfer)

    def drain(self) -> list[Transfer]:
        self._polled = True
        ended = list(self._ended)
        self._ended.clear()
        return ended

    def metrics(self, labels: str) -> str:
        """Prometheus text. `labels` goes into every sample."""
        lines = ["# TYPE kvferry_in_flight gauge"]
        lines += [f'kvferry_in_flight{{{labels},kind="{kind}"}} {count}' for kind, count in self.in_flight.items()]
        lines.append("# TYPE kvferry_transfers_total counter")
        for (kind, status, error), count in self._outcomes.items():
            lines.append(f'kvferry_transfers_total{{{labels},kind="{kind}",status="{status}",error="{error}"}} {count}')
        for unit in ("bytes", "fragments"):
            lines.append(f"# TYPE kvferry_{unit}_total counter")
            moved = ((kind, backend, count) for (of, kind, backend), count in self._moved.items() if of == unit)
            lines += [f'kvferry_{unit}_total{{{labels},kind="{k}",backend="{b}"}} {count}' for k, b, count in moved]
        lines.append("# TYPE kvferry_transfer_seconds histogram")
        for kind, buckets in self._buckets.items():
            own = f'{labels},kind="{kind}"'
            for n, bound in enumerate((*_BUCKETS_S, "+Inf")):
                lines.append(f'kvferry_transfer_seconds_bucket{{{own},le="{bound}"}} {sum(buckets[: n + 1])}')
            lines.append(f"kvferry_transfer_seconds_sum{{{own}}} {self._seconds[kind]}")
            lines.append(f"kvferry_transfer_seconds_count{{{own}}} {sum(buckets)}")
        return "\n".join(lines) + "\n"

    def close(self) -> None:
        timings, self._timings = self._timings, None
        try:
            if timings:
                timings.close()
        except OSError as error:
            log.warning("cannot close the timing file: %s", error)

    def _write_timing(self, file: TextIO, transfer: Transfer) -> None:
        stats = transfer.stats
        peers = ";".join(str(rank) for rank, nbytes in sorted(stats.peers.items()) if nbytes)
        sizes = (stats.nbytes, stats.nbytes // max(stats.fragments, 1), stats.fragments)
        times = (f"{1000 * seconds:.3f}" for seconds in (stats.plan_s, stats.queue_s, stats.copy_s, stats.total_s))
        rate = f"{stats.nbytes / stats.copy_s / 2**20 if stats.copy_s else 0:.1f}"
        try:
            csv.writer(file).writerow(
                (datetime.now(UTC).isoformat(), transfer.kind, transfer.id, peers, *sizes, *times, rate)
            )
        except OSError as error:
            log.warning("cannot write the timing file, which ends here: %s", error)
            self.close()


def _open_timings(name: str) -> TextIO | None:
    if not (folder := os.environ.get(_TIMING_VARIABLE)):
        return None
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        file = (Path(folder) / f"{name}.csv").open("w", buffering=1, encoding="utf-8", newline="")
        csv.writer(file).writerow(_TIMING_COLUMNS.split())
    except OSError as error:
        raise UsageError(f"{_TIMING_VARIABLE} must name a folder that can be written: {error}") from error
    return file
