"""The CRC-32 of the bytes that lie in a rank's own blocks."""

import ctypes
import zlib
from collections.abc import Callable
from functools import cached_property

from kvferry.backends.context import Context
from kvferry.backends.ring import Ring
from kvferry.copy.copier import Cancel, Copy
from kvferry.planning.plan import Nest, Part, TransferPlan

_PIECE = 256 << 10  # the sum runs under the reactor's lock, a piece at a time

Summed = Callable[[int | Exception], None]


def destination_half(plan: TransferPlan) -> TransferPlan:
    """A plan that packs what `plan` wrote, in the same order."""
    return TransferPlan(
        Part(Nest(nest.dst, nest.dst, tuple((n, stride, 0) for n, _, stride in nest.loops), nest.run), dst, dst)
        for nest, _, dst in plan.parts
    )


class Checksums:
    """One link's sums. They take turns at one small buffer."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._queue: dict[_Sum, None] = {}
        self._running: Cancel | None = None

    @cached_property
    def _buffer(self) -> Ring:
        return Ring(self._context.copier, 1, _PIECE, on_gpu=False)

    def start(self, plan: TransferPlan, progress: Callable[[], None], done: Summed) -> Cancel:
        job = _Sum(plan, progress, done)

        def cancel() -> bool:
            if self._running and job is next(iter(self._queue)):
                self._running()
                self._running = None
            self._queue.pop(job, None)
            self._context.reactor.soon(self._next)
            return True

        self._queue[job] = None
        self._next()
        return cancel

    def _next(self) -> None:
        if self._queue and not self._running:
            job = next(iter(self._queue))
            copy = Copy(job.plan, job.at, min(job.at + _PIECE, job.plan.nbytes), dst=self._buffer.address)
            self._running = self._context.copier.start(copy, lambda error: self._packed(job, copy.nbytes, error))

    def _packed(self, job: "_Sum", nbytes: int, error: Exception | None) -> None:
        self._running = None
        del self._queue[job]
        job.crc, job.at = zlib.crc32(ctypes.string_at(self._buffer.address, nbytes), job.crc), job.at + nbytes
        if error or job.at == job.plan.nbytes:
            job.done(error or job.crc)
        else:
            self._queue[job] = None
            job.progress()
        self._next()


class _Sum:
    def __init__(self, plan: TransferPlan, progress: Callable[[], None], done: Summed) -> None:
        self.plan, self.progress, self.done = plan, progress, done
        self.at = self.crc = 0
