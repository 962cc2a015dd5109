"""Native threads that run copies without the GIL."""

import logging
import os
from enum import IntEnum

from kvferry.copy.copier import Cancel, Copy, table
from kvferry.native import _native
from kvferry.reactor import Done, Reactor

log = logging.getLogger("kvferry")

_STREAMING_BYTES = 4 << 20


class Task(IntEnum):
    COPY = 0
    """Memory to memory. Copies take turns."""
    SEND = 1
    """The source side of each copy into a blocking socket, in order. A cancelled copy still sends as many bytes."""
    RECEIVE = 2
    """A blocking socket into the destination side of each copy, in order. A cancelled copy still drains its bytes."""


class Crew:
    """Its threads start with the first job. `close` shuts the socket down, but leaves it to its owner to close."""

    def __init__(self, reactor: Reactor, task: Task, threads: int = 1, socket: int = -1) -> None:
        self._reactor = reactor
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._handle = _native.open(task, threads, socket, self._bell)
        self._waiting: dict[int, Done] = {}
        self._in_place = task is Task.SEND
        reactor.register(self._bell, self._collect)

    def start(self, copy: Copy, done: Done) -> Cancel:
        if not self._handle:
            raise ConnectionAbortedError("the link is closed")
        plan, begin, end, src, dst = copy
        streaming = not dst and plan.nbytes >= _STREAMING_BYTES
        job = _native.submit(self._handle, table(plan), begin, end, src, dst, streaming)
        live = True

        def report(error: Exception | None) -> None:
            if live:
                done(error)

        def cancel() -> bool:
            nonlocal live
            live = False
            if self._waiting.get(job) is report:
                del self._waiting[job]
                _native.cancel(self._handle, job)
            return True

        if job:
            self._waiting[job] = report
        else:
            self._reactor.soon(lambda: report(None))
        return cancel

    def drain(self, nbytes: int) -> None:
        """Read and drop bytes from the socket."""
        _native.submit(self._handle, b"", 0, nbytes, 0, 0, False)

    def close(self) -> None:
        """Jobs that have not ended are told so."""
        if self._handle:
            self._reactor.unregister(self._bell)
            _native.close(self._handle)
            self._handle = 0
            os.close(self._bell)
            for job in list(self._waiting):
                self._report(job, ConnectionAbortedError("the link is closed"))

    def _collect(self, _: int) -> None:
        for job, errno in _native.collect(self._handle):
            self._report(job, OSError(errno, os.strerror(errno)) if errno else None)
        if self._in_place and (errno := _native.refusal(self._handle)):
            self._in_place = False
            log.warning("tcp packs what it could send in place: cannot splice through a pipe: %s", os.strerror(errno))

    def _report(self, job: int, error: Exception | None) -> None:
        if report := self._waiting.pop(job, None):
            self._reactor.soon(lambda: report(error))
