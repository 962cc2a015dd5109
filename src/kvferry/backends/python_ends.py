"""Runs the core's jobs on inlets and outlets that are written in Python: each takes a hop through the GIL."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kvferry.backends.backend import Inlet, Outlet
from kvferry.backends.copier import Cancel, Copy
from kvferry.errors import BackendError, KVFerryError, PeerLostError
from kvferry.native import _native, events
from kvferry.native.faults import to_fault
from kvferry.planning.plan import from_native


class _End(NamedTuple):
    end: Inlet | Outlet
    mover: int
    broken: Callable[[KVFerryError], None]


class PythonEnds:
    """All of it runs under the reactor's lock."""

    def __init__(self, core: _native.Core, queue: events.Events) -> None:
        self._core = core
        self._ends: dict[int, _End] = {}
        self._names = itertools.count()
        self._cancels: dict[int, Cancel | None] = {}  # of each job that is running
        queue.subscribe(events.StartJob, self._start)
        queue.subscribe(events.CancelJob, self._cancel)
        queue.subscribe(events.Discard, self._discard)

    def add(self, end: Inlet | Outlet, broken: Callable[[KVFerryError], None]) -> tuple[int, Callable[[], None]]:
        """The core's number for it, and the function that closes it. `broken` must close its connection."""
        name = next(self._names)
        mover = self._core.add_plugin(name)
        self._ends[name] = _End(end, mover, broken)
        return mover, partial(self._close, name)

    def _close(self, name: int) -> None:
        end, mover, _ = self._ends.pop(name)
        self._core.close_mover(mover)
        end.close()

    def _start(self, job: events.StartJob) -> None:
        self._cancels[job.job] = None
        done = partial(self._end, job.job)
        if job.mover not in self._ends:
            return done(PeerLostError("the link is closed"))
        if job.begin == job.end:
            return done(None)
        end, _, broken = self._ends[job.mover]
        copy = Copy(from_native(job.parts), job.begin, job.end, job.src, job.dst)
        try:
            cancel = (
                _read(end, copy, job.tag, done) if isinstance(end, Inlet) else _post(end, copy, job.tag, done, broken)
            )
        except Exception as error:
            return done(error)
        if job.job in self._cancels:
            self._cancels[job.job] = cancel

    def _cancel(self, event: events.CancelJob) -> None:
        cancel = self._cancels.get(event.job)
        if cancel and cancel():
            self._end(event.job, None)

    def _discard(self, event: events.Discard) -> None:
        entry = self._ends.get(event.mover)
        if entry and isinstance(entry.end, Inlet):
            try:
                entry.end.discard(event.nbytes)
            except Exception as error:
                entry.broken(_as_own(error))

    def _end(self, job: int, error: Exception | None) -> None:
        self._cancels.pop(job, None)
        self._core.end_plugin_job(job, to_fault(_as_own(error)) if error else None)


def _read(inlet: Inlet, copy: Copy, tag: int, done: Callable[[Exception | None], None]) -> Cancel:
    if inlet.staged:
        copy = copy._replace(src=inlet.locate(copy.src, copy.nbytes))
    return inlet.read(copy, tag, done)


def _post(
    outlet: Outlet,
    copy: Copy,
    tag: int,
    done: Callable[[Exception | None], None],
    broken: Callable[[KVFerryError], None],
) -> Cancel | None:
    """Only a push that reads the pool stays a job. A slot is kept until the receiver has read it anyway."""

    def pushed(error: Exception | None) -> None:
        if error:
            broken(_as_own(error))
        done(error)

    cancel = outlet.post(copy, tag, pushed)
    if outlet.ring or not cancel:
        done(None)
    return cancel


def _as_own(error: Exception) -> KVFerryError:
    if isinstance(error, KVFerryError):
        return error
    return (
        PeerLostError(str(error)) if isinstance(error, ConnectionError) else BackendError(f"a copy failed: {error!r}")
    )
