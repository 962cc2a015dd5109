"""How processes end: with their parent, or on a signal."""

import ctypes
import os
import signal
from types import FrameType
from typing import Self

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def die_with(parent: int, how: signal.Signals) -> None:
    """Have the kernel signal this process when `parent` ends, however it ends."""
    _prctl(_PR_SET_PDEATHSIG, how)
    if os.getppid() != parent:
        os._exit(1)


def stop_signals() -> list[signal.Signals]:
    """The signals that ask a command to stop. SIGHUP is not one of them under `nohup`."""
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        return [signal.SIGINT, signal.SIGTERM]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


class Interrupted(Exception):
    """A SignalTrap has caught a signal."""


class SignalTrap:
    """Inside `with`, the stop signals are only recorded, so that none can cut a clean-up short."""

    def __init__(self) -> None:
        self.caught: signal.Signals | None = None
        """The first signal that came."""

    def __enter__(self) -> Self:
        self._earlier_handlers = {number: signal.signal(number, self._record) for number in stop_signals()}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)

    def check(self) -> None:
        """Raises Interrupted if a signal has come. Call it where it is safe to stop."""
        if self.caught:
            raise Interrupted

    def _record(self, number: int, _: FrameType | None) -> None:
        self.caught = self.caught or signal.Signals(number)
