"""How a server stops: SIGTERM lets its requests finish, and any other signal does not."""

import asyncio
import logging
import signal
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kvferry.process import stop_signals

log = logging.getLogger(__name__)


class Drain:
    """Counts a server's requests in flight.

    It lasts `notice_s` even if there is none, so that those who probe the server stop sending before it closes.
    """

    def __init__(self, timeout_s: float, notice_s: float = 0) -> None:
        self.has_begun = False
        self._timeout_s = timeout_s
        self._notice_s = min(notice_s, timeout_s)
        self._num_requests = 0
        self._idle = asyncio.Event()

    @contextmanager
    def request(self) -> Iterator[None]:
        self._num_requests += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._num_requests -= 1
            if not self._num_requests:
                self._idle.set()

    async def wait(self) -> None:
        """Until the requests in flight have ended, or the time is up."""
        await asyncio.gather(asyncio.sleep(self._notice_s), self._wait_for_requests())

    async def _wait_for_requests(self) -> None:
        if not self._num_requests:
            return
        log.warning("draining %d request(s), for at most %g s", self._num_requests, self._timeout_s)
        try:
            await asyncio.wait_for(self._idle.wait(), self._timeout_s)
        except TimeoutError:
            log.warning("--drain-timeout has passed, so %d request(s) are cut off", self._num_requests)


def run_until_signalled(main: Coroutine[Any, Any, None], drain: Drain) -> None:
    """Run `main`, and cancel it after SIGTERM's drain, or at once on SIGINT or SIGHUP. It may then clean up."""

    async def run() -> None:
        task = asyncio.create_task(main)
        drains: list[asyncio.Task[None]] = []

        def cancel_once(_: object = None) -> None:
            if not task.cancelling():
                task.cancel()

        def begin_drain() -> None:
            if not drain.has_begun:
                drain.has_begun = True
                drains.append(asyncio.create_task(drain.wait()))
                drains[0].add_done_callback(cancel_once)

        for number in stop_signals():
            handler = begin_drain if number == signal.SIGTERM else cancel_once
            asyncio.get_running_loop().add_signal_handler(number, handler)
        with suppress(asyncio.CancelledError):
            await task

    asyncio.run(run())
