"""Writes the end of each transfer to the log, the timing file and the tracer, on the reactor."""

import csv
import logging
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from kvferry.config import TransceiverConfig
from kvferry.errors import UsageError
from kvferry.native import events
from kvferry.reactor import Reactor
from kvferry.transfer.transfer import STATUSES, Stats, Status, fill_stats

if TYPE_CHECKING:
    from kvferry.transfer.tracing import Tracer

log = logging.getLogger("kvferry")

_MAX_TEXT = 256
_SLOW_LINES, _SLOW_WINDOW_S = 10, 60.0
_TIMING_VARIABLE = "TRTLLM_KVCACHE_TIME_OUTPUT_PATH"
_TIMING_COLUMNS = (
    "timestamp task_type unique_rid peer_rank transfer_size_bytes avg_segment_size_bytes transfer_entry_count "
    "prepare_args_latency_ms queue_latency_ms transfer_latency_ms task_latency_ms throughput_mbs"
)


Notes = tuple[str | None, bool, int]
"""The struct of csrc/protocol/transfer.h."""


class Reporter:
    """The core reports failed and slow transfers. Others cost the GIL a turn, so only where `notes` asked for it."""

    def __init__(
        self, stem: str, config: TransceiverConfig, tracer: "Tracer | None", reactor: Reactor, queue: events.Events
    ) -> None:
        self._name, self._slow_s, self._tracer, self._reactor = config.name, config.slow_s, tracer, reactor
        self._timings = _open_timings(stem)
        self._num_slow = 0  # in this window
        queue.subscribe(events.TransferEnded, self._report)

    def notes(self, request_id: object, traceparent: object) -> Notes | None:
        """On the caller's thread, which must not take logging's lock: a signal handler's exception would keep it."""
        logged = self._timings is not None or log.getEffectiveLevel() <= logging.DEBUG
        escaped = None if request_id is None else _escape(str(request_id))
        span = self._tracer.begin(traceparent) if self._tracer else 0  # last, so that no interrupt loses the number
        return (escaped, logged, span) if logged or span or escaped is not None else None

    def forget(self, notes: Notes | None) -> None:
        """For a call that gave its caller no transfer."""
        if notes and self._tracer:
            self._tracer.forget(notes[2])

    def close(self) -> None:
        self._end_window()
        self._close_timings()

    def _report(self, ended: events.TransferEnded) -> None:
        _, logged, span = ended.notes
        status = STATUSES[ended.state]
        if logged or ended.slow or status is Status.FAILED:
            self._write(ended, status)
        if span and self._tracer:
            self._tracer.end(ended)

    def _write(self, ended: events.TransferEnded, status: Status) -> None:
        kind, stats = "send" if ended.sending else "receive", fill_stats(Stats(), ended.stats)
        level, outcome = logging.DEBUG, status.value
        if status is Status.FAILED:
            level = logging.WARNING
        elif ended.slow and self._admit_slow():
            level, outcome = logging.WARNING, f"{outcome}, but slow"
        if log.isEnabledFor(level):
            reason = f": {_one_line(ended.fault[1])}" if ended.fault else ""
            log.log(level, "%s %r %s%s (%s)", kind, ended.id, outcome, reason, self._describe(ended, stats))
        if self._timings and status is Status.DONE:
            self._write_timing(self._timings, kind, ended.id, stats)

    def _describe(self, ended: events.TransferEnded, stats: Stats) -> str:
        request_id = ended.notes[0]
        peers = " and ".join(map(_escape, ended.peers)) or "no peer"
        facts = (
            request_id is not None and f"request_id '{request_id}'",
            self._name and f"on {self._name}",
            f"{'to' if ended.sending else 'from'} {peers}",
            f"{ended.num_tokens} tokens",
            stats.nbytes and f"{stats.nbytes} bytes by {_escape(stats.backend)}",
        )
        phases = ", ".join(f"{phase} {seconds:.3f}" for phase, seconds in stats.phases.items())
        return f"{', '.join(fact for fact in facts if isinstance(fact, str))}; {stats.total_s:.3f} s: {phases}"

    def _admit_slow(self) -> bool:
        if not self._num_slow:
            self._reactor.call_later(_SLOW_WINDOW_S, self._end_window)
        self._num_slow += 1
        return self._num_slow <= _SLOW_LINES

    def _end_window(self) -> None:
        num_unlogged, self._num_slow = self._num_slow - _SLOW_LINES, 0
        if num_unlogged > 0:
            log.warning("%d more transfers took longer than slow_s (%g s)", num_unlogged, self._slow_s)

    def _close_timings(self) -> None:
        timings, self._timings = self._timings, None
        try:
            if timings:
                timings.close()
        except OSError as error:
            log.warning("cannot close the timing file: %s", error)

    def _write_timing(self, file: TextIO, kind: str, request: str, stats: Stats) -> None:
        peers = ";".join(str(rank) for rank, nbytes in sorted(stats.peers.items()) if nbytes)
        sizes = (stats.nbytes, stats.nbytes // max(stats.fragments, 1), stats.fragments)
        times = (f"{1000 * seconds:.3f}" for seconds in (stats.plan_s, stats.queue_s, stats.copy_s, stats.total_s))
        rate = f"{stats.nbytes / stats.copy_s / 2**20 if stats.copy_s else 0:.1f}"
        try:
            csv.writer(file).writerow((datetime.now(UTC).isoformat(), kind, request, peers, *sizes, *times, rate))
        except OSError as error:
            log.warning("cannot write the timing file, which ends here: %s", error)
            self._close_timings()


def _escape(text: str) -> str:
    """Make a client's or a peer's text fit to stand between single quotes on one line."""
    return repr(text[:_MAX_TEXT] + '"')[1:-2]  # with a double quote in it, `repr` escapes the single ones


def _one_line(text: str) -> str:
    """For a reason, which a peer or a plug-in may have worded."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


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
