"""Ctrl-C, noticed only where it is safe to stop."""

import signal
from types import FrameType

TICK_S = 0.1


class Interrupted(Exception):
    pass


class Interrupt:
    """Inside `with`, SIGINT, SIGTERM and SIGHUP only set `signal`, so even a second one cannot cut a clean-up short."""

    def __init__(self) -> None:
        self.signal = 0

    def __enter__(self) -> "Interrupt":
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup
            numbers.append(signal.SIGHUP)
        self._before = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def check(self) -> None:
        if self.signal:
            raise Interrupted

    def _note(self, number: int, _: FrameType | None) -> None:
        self.signal = self.signal or number
