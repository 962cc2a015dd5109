"""The copy loop for host memory."""

import os
from collections.abc import Callable

from kvferry.copy.copier import Cancel, Copier, Copy, table
from kvferry.copy.crew import Crew, Task
from kvferry.native import _native
from kvferry.reactor import Done, Reactor

_INLINE_BYTES, _INLINE_FRAGMENTS = 128 << 10, 4096  # below both, a copy is quicker than waking a thread


def default_threads() -> int:
    """A few cores fill the memory bus; more would only be taken from the engine."""
    return min(4, len(os.sched_getaffinity(0)))


class HostCopier(Copier):
    device = None

    def __init__(self, reactor: Reactor, threads: int | None) -> None:
        self._reactor = reactor
        self._crew = Crew(reactor, Task.COPY, threads or default_threads())

    def start(self, copy: Copy, done: Done) -> Cancel:
        plan, begin, end, src, dst = copy
        if plan.nbytes > _INLINE_BYTES or plan.fragment_count > _INLINE_FRAGMENTS:
            return self._crew.start(copy, done)
        _native.copy(table(plan), begin, end, src, dst)
        waiting = [done]

        def cancel() -> bool:
            waiting.clear()
            return True

        self._reactor.soon(lambda: done(None) if waiting else None)
        return cancel

    def reach(self, address: int, nbytes: int) -> Callable[[], None]:
        return lambda: None

    def close(self) -> None:
        self._crew.close()
