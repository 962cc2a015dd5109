"""The Python thread of one Transceiver. It meets peers and runs plug-ins; a caller's thread never does its work."""

import heapq
import itertools
import logging
import mmap
import os
import select
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from kvferry.errors import BusyError

log = logging.getLogger("kvferry")
T = TypeVar("T")

Done = Callable[[Exception | None], None]
"""Told once that some work has ended, with its error if it failed."""

_NAP_SHARE = 1 / 64
_SHORTEST_NAP_S, _LONGEST_NAP_S = 0.00005, 0.001
_LONGEST_SLEEP_S = 60.0
_THREAD_BYTES = 10 << 20  # a stack, and its first frames


@dataclass(slots=True)
class Timer:
    callback: Callable[[], object] | None

    def cancel(self) -> None:
        self.callback = None


class _Wakeup:
    """A descriptor that closes with its last user. A lock would deadlock a signal handler that waits for `close`."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False


class Reactor:
    """Runs callbacks one at a time, under one lock. `with reactor:` takes that lock, which most methods need."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        with ExitStack() as undo:
            self._epoll = undo.enter_context(select.epoll())
            wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            undo.pop_all()
        self._wakeup: _Wakeup | None = _Wakeup(wakeup_fd)
        self._handlers: dict[int, Callable[[int], object]] = {}
        self._soon: deque[Callable[[], object]] = deque()
        self._watches: dict[Callable[[], bool], Done] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._timer_numbers = itertools.count()
        self._workers: set[threading.Thread] = set()
        self._thread: threading.Thread | None = None
        self._num_turns = 0
        self._active_at = self._sweep_s = 0.0
        self.closed = False
        self.register(wakeup_fd, lambda _: os.eventfd_read(wakeup_fd))

    def run(self) -> None:
        """Serve on this thread until `stop`."""
        self._thread = threading.current_thread()
        while not self.closed:
            try:
                self._turn(self._pause())
            except MemoryError:
                time.sleep(_LONGEST_NAP_S)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        try:
            self._drain()
        finally:
            self._lock.release()

    @property
    def is_current(self) -> bool:
        """Whether this thread is the reactor's own, or holds its lock, and so must not wait for it."""
        thread = threading.current_thread()
        return thread is self._thread or thread in self._workers or self._lock._is_owned()  # type: ignore[attr-defined]

    def register(self, fd: int, handler: Callable[[int], object]) -> None:
        """Call `handler` with the epoll events whenever `fd` is readable."""
        self._epoll.register(fd, select.EPOLLIN)
        self._handlers[fd] = handler

    def want_writable(self, fd: int, wanted: bool) -> None:
        """Also call a registered handler whenever `fd` is writable."""
        self._epoll.modify(fd, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def unregister(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._epoll.unregister(fd)

    def soon(self, callback: Callable[[], object]) -> None:
        """Run `callback` after the current one, before the lock is let go."""
        self._soon.append(callback)
        self._wake()

    def call_later(self, delay_s: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._timers, (time.monotonic() + delay_s, next(self._timer_numbers), timer))
        self._wake()
        return timer

    def watch(self, ready: Callable[[], bool], done: Done) -> None:
        """For work that has no descriptor: poll `ready` until it is true or raises, then call `done`."""
        self._watches[ready] = done
        self._active_at = time.monotonic()
        self._wake()

    def unwatch(self, ready: Callable[[], bool]) -> None:
        self._watches.pop(ready, None)

    def run_in_thread(self, work: Callable[[], T], done: Callable[[T | Exception], None], *, join: bool = True) -> None:
        """Run slow `work` on a thread of its own, without the lock, then `done` with it, even after `stop`.

        If no thread can be started, `done` gets a BusyError.
        """

        def run() -> None:
            result: T | Exception
            try:
                result = work()
            except Exception as error:
                result = error
            with self:
                _guard(done, result)
                self._workers.discard(thread)

        thread = threading.Thread(target=run, name="kvferry-setup", daemon=True)
        if join:
            self._workers.add(thread)
        try:
            require_room_for_thread()
            thread.start()
        except (RuntimeError, MemoryError, OSError) as error:
            self._workers.discard(thread)
            self.soon(partial(done, BusyError(f"cannot start a thread: {error}")))

    chore = run_in_thread  # its name in the first release

    def clean_up(self, work: Callable[[], object]) -> None:
        """Let go of something that may take a while: on a thread of its own, or here if none can be started."""

        def ended(result: object) -> None:
            if isinstance(result, BusyError):
                work()
            elif isinstance(result, Exception):
                log.warning("cannot clean up after a peer: %s", result)

        self.run_in_thread(work, ended)

    def catch_up(self) -> None:
        """Wait until all that was ready at this call has been handled. Call it without the lock."""
        turn = self._num_turns + 2
        while self._num_turns < turn and not self.closed and not self.is_current:
            self._wake()
            time.sleep(_SHORTEST_NAP_S)

    def stop(self) -> None:
        self.closed = True
        self._wake()

    def join_workers(self) -> None:
        """Call it without the lock. The end of one may start another."""
        while True:
            with self:
                worker = next(iter(self._workers), None)
            if not worker:
                return
            worker.join()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._handlers.clear()
            self._watches.clear()
            self._timers.clear()
            self._epoll.close()
            self._wakeup = None

    def _turn(self, events: list[tuple[int, int]]) -> None:
        """Descriptors come before timers, so a timeout never overlooks what came while another thread had the GIL."""
        with self:
            for fd, mask in events:
                if handler := self._handlers.get(fd):
                    _guard(handler, mask)
            self._drain()
            self._poll_watches()
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                if callback := heapq.heappop(self._timers)[2].callback:
                    _guard(callback)
        self._num_turns += 1

    def _pause(self) -> list[tuple[int, int]]:
        """Watched work is polled at a small share of the time that it has taken, and never for most of the time."""
        now = time.monotonic()
        with self._lock:
            timeout_s = min(self._timers[0][0] - now, _LONGEST_SLEEP_S) if self._timers else _LONGEST_SLEEP_S
        if self._watches:
            nap_s = max(min((now - self._active_at) * _NAP_SHARE, _LONGEST_NAP_S), 4 * self._sweep_s, _SHORTEST_NAP_S)
            if nap_s < _LONGEST_NAP_S / 2:  # epoll counts in milliseconds
                time.sleep(nap_s)
                nap_s = 0
            timeout_s = min(timeout_s, nap_s)
        return self._epoll.poll(max(timeout_s, 0))

    def _poll_watches(self) -> None:
        began = time.thread_time()
        ended: list[tuple[Callable[[], bool], Exception | None]] = []
        for ready in list(self._watches):
            try:
                if ready in self._watches and ready():
                    ended.append((ready, None))
            except BaseException as error:  # not even a SystemExit may end this thread
                ended.append((ready, error if isinstance(error, Exception) else RuntimeError(repr(error))))
        self._sweep_s = time.thread_time() - began
        for ready, failure in ended:
            self._active_at = time.monotonic()
            if done := self._watches.pop(ready, None):
                _guard(done, failure)

    def _drain(self) -> None:
        while self._soon:
            _guard(self._soon.popleft())

    def _wake(self) -> None:
        wakeup = self._wakeup
        try:
            if wakeup and threading.current_thread() is not self._thread:
                os.eventfd_write(wakeup.fd, 1)
        finally:
            del wakeup  # an interrupt's traceback would keep the descriptor open


def require_room_for_thread() -> None:
    """Raises OSError. A thread with no memory for its first frame dies unseen, and `Thread.start` waits for ever."""
    mmap.mmap(-1, _THREAD_BYTES, mmap.MAP_PRIVATE).close()


def _guard(callback: Callable[..., object], *arguments: object) -> None:
    try:
        callback(*arguments)
    except BaseException:
        log.exception("a callback failed; the transfers that it served will time out")
