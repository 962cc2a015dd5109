"""Wakes an idle engine, which otherwise looks at its connector only when a client calls."""

import threading
from collections.abc import Callable
from typing import Any

from kvferry.engines.vllm.side_transfers import POLL_S


class Waker:
    """The engine steps once woken, if `needs_step` is still true."""

    def __init__(self, core_process: Any, needs_step: Callable[[], bool]) -> None:
        self._core_process = core_process
        self._needs_step = needs_step
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="kvferry-waker", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        from vllm.v1.engine import EngineCoreRequestType

        while not self._stopped.wait(POLL_S / 2):
            if self._needs_step():
                self._core_process.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))
