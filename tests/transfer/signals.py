"""Raises a real signal at each point of a call in turn."""

import gc
import itertools
import signal
import sys
from contextlib import contextmanager


class Alarm(Exception):
    pass


KINDS = (KeyboardInterrupt, SystemExit, TimeoutError, ValueError, RuntimeError, TypeError, Alarm)


@contextmanager
def on_signal(handler, number=signal.SIGUSR1):
    before = signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(number, before)


class Timer:
    """Raises from a real timer, and only inside kvferry: its caller's own lines could lose what it has returned."""

    def __init__(self, rng):
        self.rng, self.raised = rng, None

    def __call__(self, _, frame):
        while frame and not frame.f_globals.get("__name__", "").startswith("kvferry."):
            frame = frame.f_back
        if frame:
            self.raised = self.rng.choice(KINDS)("from the timer")
            raise self.raised

    def interrupts(self, call, within_s):
        """Whether it did. This must be the handler of SIGALRM."""
        self.raised = None
        gc.disable()
        signal.setitimer(signal.ITIMER_REAL, self.rng.uniform(1e-6, within_s))
        try:
            call()
        except BaseException as error:
            if error is not self.raised:
                raise
            return True
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            gc.enable()
        assert not self.raised, f"{self.raised!r} was swallowed"
        return False


class Point:
    """The n-th place in a call at which the interpreter may run a handler: a function's start, or a builtin's end."""

    def __init__(self, number):
        self.number, self.where = number, None

    def run(self, call, handler):
        counter = itertools.count()

        def profile(frame, event, _):
            if event in ("call", "c_return") and next(counter) == self.number:
                self.where = f"{event} at {frame.f_code.co_filename}:{frame.f_lineno}"
                signal.raise_signal(signal.SIGUSR1)

        gc.disable()  # Python drops an exception that is raised in a finalizer
        with on_signal(handler):
            try:
                sys.setprofile(profile)
                return call()
            finally:
                sys.setprofile(None)
                gc.enable()

    def interrupt(self, call, kind):
        """The call's result if it has no such point. If it has, None, once the exception has come out of it."""
        error = kind("from the handler")

        def throw():
            raise error

        try:
            result = self.run(call, throw)
        except BaseException as raised:
            assert raised is error, f"{self.where}: {error!r} became {raised!r}"
            return None
        assert not self.where, f"{self.where}: {error!r} was swallowed"
        return result


def points(step=1):
    """Until one lies beyond the end of its call."""
    for number in itertools.count(0, step):
        yield (point := Point(number))
        if not point.where:
            assert number, "the call has no point at all"
            return
