"""The handle of one send or receive."""

import asyncio
import enum
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from kvferry.errors import KVFerryError, UsageError
from kvferry.reactor import Reactor
from kvferry.transfer.readiness import refuse_late_aux


class Status(enum.Enum):
    PENDING = "pending"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass(slots=True)
class Stats:
    """Complete once the transfer has ended. A sender's figures are those that its receivers reported."""

    backend: str = ""
    transport: str = ""
    planner: str = ""
    nbytes: int = 0
    fragments: int = 0
    peers: dict[int, int] = field(default_factory=dict)
    """Bytes by peer rank."""
    queue_s: float = 0.0
    """All the time that was neither planning nor copying: mostly waiting for the other side."""
    plan_s: float = 0.0
    copy_s: float = 0.0
    total_s: float = 0.0


class Transfer:
    """Made by `Transceiver.send` and `receive`. It ends exactly once, and then its blocks are the caller's again."""

    def __init__(self, reactor: Reactor, request: str, kind: Literal["send", "receive"]) -> None:
        self.id, self.kind = request, kind
        self.status = Status.PENDING
        self.error: KVFerryError | None = None
        self.aux: dict[str, Any] = {}
        self.skipped: list[tuple[int, str]] = []
        """The (layer, role) of optional buffers that were left unfilled."""
        self.stats = Stats()
        self._reactor, self._began = reactor, time.perf_counter()
        self._cancelled = False
        self._cancel: Callable[[], None] | None = None
        self._advance: Callable[..., None] | None = None
        self._callbacks: list[Callable[[], object]] = []

    def wait(self, timeout: float | None = None) -> Status:
        """Drive progress on this thread until the transfer ends or `timeout` seconds have passed."""
        if self.status is Status.PENDING:
            self._reactor.run_until(lambda: self.status is not Status.PENDING, timeout)
        return self.status

    def cancel(self) -> None:
        """End it now, without waiting for any peer. Does nothing if it has ended."""
        with self._reactor:
            if cancel := self._cancel:
                self._cancelled = True
                cancel()

    def advance(
        self,
        *,
        tokens: int | None = None,
        layers: int | Iterable[int] | None = None,
        blocks: Mapping[str, Any] | None = None,
        aux: dict[str, Any] | None = None,
        stream: Any = None,
    ) -> None:
        """Mark more of a streaming send as ready, once the work queued on `stream` has finished.

        The first `tokens` tokens (by default all) are ready in `layers` (by default all): global layer numbers, or a
        count of layers from 0. A call with neither marks nothing. `blocks` replaces the tables that it names. Give
        `aux` by the call that completes the offer. Until then every call renews both sides' `timeout_s`.
        """
        if not self._advance:
            raise UsageError(f"request {self.id!r}: advance() is only for a send with streaming=True")
        with self._reactor:
            if self.status is Status.PENDING:
                self._advance(tokens, layers, blocks, aux, stream)
            elif self.status is Status.DONE:
                refuse_late_aux(self.aux, aux)

    def __await__(self) -> Generator[Any, None, Status]:
        """Cancelling the awaiting task does not cancel the transfer."""
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake() -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(ended.set)

        with self._reactor:
            if self.status is not Status.PENDING:
                return self.status
            self._callbacks.append(wake)
        yield from ended.wait().__await__()
        return self.status

    def __repr__(self) -> str:
        return f"<Transfer {self.kind} {self.id!r}: {self.status.name}{f', {self.error!r}' if self.error else ''}>"

    def _end(self, error: KVFerryError | None) -> None:
        stats = self.stats
        stats.total_s = time.perf_counter() - self._began
        stats.queue_s = max(0.0, stats.total_s - stats.plan_s - stats.copy_s)
        self._cancel, self._advance = None, self._advance and _ended
        self.error = error
        self.status = Status.DONE if not error else Status.CANCELLED if self._cancelled else Status.FAILED
        while self._callbacks:
            self._reactor.soon(self._callbacks.pop())
        self._reactor.notify()


def _ended(*_: object) -> None:
    """Stands in for `advance` so that an ended transfer holds on to nothing."""
