"""Writes the end of each transfer to the log and to the timing file, on the reactor."""

import csv
import logging
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import TextIO

from kvferry.errors import UsageError
from kvferry.native import events
from kvferry.transfer.transfer import STATUSES, Stats, Status, fill_stats

log = logging.getLogger("kvferry")

_TIMING_VARIABLE = "TRTLLM_KVCACHE_TIME_OUTPUT_PATH"
_TIMING_COLUMNS = (
    "timestamp task_type unique_rid peer_rank transfer_size_bytes avg_segment_size_bytes transfer_entry_count "
    "prepare_args_latency_ms queue_latency_ms transfer_latency_ms task_latency_ms throughput_mbs"
)


class Reporter:
    """The core reports each failure. Other ends cost the GIL a turn, so it reports them only where that was asked."""

    def __init__(self, name: str, queue: events.Events) -> None:
        self._timings = _open_timings(name)
        self.writes_timings = self._timings is not None
        queue.subscribe(events.TransferEnded, self._report)

    def close(self) -> None:
        timings, self._timings = self._timings, None
        try:
            if timings:
                timings.close()
        except OSError as error:
            log.warning("cannot close the timing file: %s", error)

    def _report(self, ended: events.TransferEnded) -> None:
        kind, status = "send" if ended.sending else "receive", STATUSES[ended.state]
        if ended.fault:
            level = logging.WARNING if status is Status.FAILED else logging.DEBUG
            log.log(level, "%s %r %s: %s", kind, ended.id, status.value, ended.fault[1])
            return
        stats = fill_stats(Stats(), ended.stats)
        log.debug("%s %r done: %s", kind, ended.id, stats)
        if self._timings:
            self._write_timing(self._timings, kind, ended.id, stats)

    def _write_timing(self, file: TextIO, kind: str, request: str, stats: Stats) -> None:
        peers = ";".join(str(rank) for rank, nbytes in sorted(stats.peers.items()) if nbytes)
        sizes = (stats.nbytes, stats.nbytes // max(stats.fragments, 1), stats.fragments)
        times = (f"{1000 * seconds:.3f}" for seconds in (stats.plan_s, stats.queue_s, stats.copy_s, stats.total_s))
        rate = f"{stats.nbytes / stats.copy_s / 2**20 if stats.copy_s else 0:.1f}"
        try:
            csv.writer(file).writerow((datetime.now(UTC).isoformat(), kind, request, peers, *sizes, *times, rate))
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
