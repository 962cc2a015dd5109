"""The event loop of one Transceiver, which any thread may drive."""

import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from kvferry.native import _native

log = logging.getLogger("kvferry")
T = TypeVar("T")

Done = Callable[[Exception | None], None]
"""Told once that some work has ended, with its error if it failed."""

TICK_S = 0.05
_NAP_SHARE = 1 / 64


class Reactor:
    """Runs callbacks one at a time, under one lock. `with reactor:` takes that lock.

    A background thread drives it by default. A Python thread can wait milliseconds for the GIL at each wake-up, so
    `step` and `run_until` let the caller's thread do the work instead.
    """

    def __init__(self) -> None:
        self.spin_s = 0.0
        """How long the driver stays awake after an event, without the GIL. A core that has slept answers slowly."""
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._epoll = select.epoll()
        self._standby = select.epoll()  # what the background thread sleeps on; disarmed while a caller drives
        self._standby.register(self._epoll, select.EPOLLIN)
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._handlers: dict[int, Callable[[int], object]] = {}
        self._soon: deque[Callable[[], object]] = deque()
        self._watches: dict[Callable[[], bool], Done] = {}
        self._chores: set[threading.Thread] = set()
        self._driver: int | None = None
        self._active_at = self._tick_at = time.monotonic()
        self._on_tick: Callable[[float], None] = lambda now: None
        self._thread = threading.Thread(target=self._run, name="kvferry", daemon=True)
        self.closed = False
        self.register(self._bell, lambda _: os.eventfd_read(self._bell))

    def start(self, on_tick: Callable[[float], None]) -> None:
        self._on_tick = on_tick
        self._thread.start()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        try:
            self.drain()
        finally:
            self._lock.release()

    @property
    def entered(self) -> bool:
        """Whether this thread is already inside the reactor, as it may be in a signal handler."""
        return self._driver == threading.get_ident() or bool(self._lock._is_owned())  # type: ignore[attr-defined]

    def register(self, fd: int, handler: Callable[[int], object]) -> None:
        """Call `handler` with the epoll events whenever `fd` is readable."""
        self._epoll.register(fd, select.EPOLLIN)
        self._handlers[fd] = handler

    def want_writable(self, fd: int, wanted: bool) -> None:
        self._epoll.modify(fd, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def unregister(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._epoll.unregister(fd)

    def soon(self, callback: Callable[[], object]) -> None:
        """Run `callback` after the current one, before the lock is let go. The caller holds the lock."""
        self._soon.append(callback)

    def drain(self) -> None:
        while self._soon:
            self._guard(self._soon.popleft())

    def watch(self, ready: Callable[[], bool], done: Done) -> None:
        """For work that has no descriptor: poll `ready` until it is true or raises, then call `done`."""
        if not self._watches and threading.get_ident() not in (self._driver, self._thread.ident):
            self._wake()
        self._watches[ready] = done
        self._active_at = time.monotonic()

    def unwatch(self, ready: Callable[[], bool]) -> None:
        self._watches.pop(ready, None)

    def chore(self, work: Callable[[], T], done: Callable[[T | Exception], None], *, join: bool = True) -> None:
        """Run slow `work` on a thread of its own, without the lock, then `done` with it, even after `close`."""

        def run() -> None:
            result: T | Exception
            try:
                result = work()
            except Exception as error:
                result = error
            with self:
                self._guard(partial(done, result))
                self._chores.discard(thread)

        thread = threading.Thread(target=run, name="kvferry-chore", daemon=True)
        thread.start()
        if join:
            self._chores.add(thread)

    def notify(self) -> None:
        """Something that `run_until` may be waiting for has happened."""
        if self._driver is not None:
            self._changed.notify_all()
            if self._driver != threading.get_ident():
                self._wake()

    def step(self) -> None:
        """Do all that can be done without waiting."""
        with self._lock:
            if self.closed:
                return
            events = self._epoll.poll(0, 64)
            for fd, mask in events:
                if handler := self._handlers.get(fd):
                    self._guard(handler, mask)
            self.drain()
            if self._watches:
                self._poll_watches()
            now = time.monotonic()
            if events:
                self._active_at = now
            if now >= self._tick_at:
                self._tick_at = now + TICK_S
                self._guard(self._on_tick, now)
            self.drain()

    def run_until(self, finished: Callable[[], bool], timeout: float | None) -> None:
        """Drive the loop on this thread, or sleep while another caller does."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        try:
            with self._lock:
                self.step()
                while True:
                    if finished() or self.closed or (left := deadline - time.monotonic()) <= 0:
                        return
                    if self._driver is None:
                        break
                    self._changed.wait(min(left, 1.0))
                self._driver, self._active_at = threading.get_ident(), time.monotonic()
                self._standby.modify(self._epoll, 0)
            while not finished() and not self.closed and (left := deadline - time.monotonic()) > 0:
                self._pause(self._epoll, left, spin=True)
                self.step()
        finally:
            if self._driver == threading.get_ident():
                with self._lock:
                    self._standby.modify(self._epoll, select.EPOLLIN)
                    self._driver = None
                    self._changed.notify_all()
                    if self._watches:
                        self._wake()

    def stop(self) -> None:
        """End the loop and wait for its threads. Call it without the lock."""
        with self._lock:
            self.closed = True
            os.eventfd_write(self._bell, 1)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._driver is None)
            self._chores.add(self._thread)
        while self._chores:  # the end of one chore may start another
            with self._lock:
                thread = self._chores.pop() if self._chores else None
            if thread and thread.is_alive() and thread is not threading.current_thread():
                thread.join()

    def close(self) -> None:
        with self._lock:
            self._handlers.clear()
            self._watches.clear()
            self._on_tick = lambda now: None
            self._standby.close()
            self._epoll.close()
            os.close(self._bell)

    def _run(self) -> None:
        while not self.closed:
            self._pause(self._standby, TICK_S, spin=False)
            if self._driver is None:
                self.step()

    def _pause(self, epoll: select.epoll, limit: float, spin: bool) -> None:
        """Watched work is polled at a small share of the time that it has already taken."""
        quiet = time.monotonic() - self._active_at
        if self._watches and (spin or self._driver is None):
            nap = quiet * _NAP_SHARE
            if nap > 0.0005:
                epoll.poll(0.001, 1)
            elif nap > 0.0001 or not spin:
                time.sleep(max(nap, 0.00005))
        elif quiet < self.spin_s and spin == (self._driver is not None):
            _native.spin(epoll.fileno(), min(limit, self.spin_s - quiet))
        else:
            epoll.poll(min(limit, TICK_S), 1)

    def _poll_watches(self) -> None:
        for ready in list(self._watches):
            error = None
            try:
                if ready not in self._watches or not ready():
                    continue
            except Exception as raised:
                error = raised
            self._active_at = time.monotonic()
            if done := self._watches.pop(ready, None):
                self._guard(done, error)

    def _wake(self) -> None:
        if not self.closed:
            os.eventfd_write(self._bell, 1)

    @staticmethod
    def _guard(callback: Callable[..., object], *arguments: object) -> None:
        try:
            callback(*arguments)
        except Exception:
            log.exception("a callback failed; the transfers that it served will time out")
