"""The handle of one send or receive.

Its state lives in the core, and each change is one call of it. So a signal handler may raise at any line here.
"""

import asyncio
import enum
import math
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kvferry.cache.blocks import BlockChecker, GivenTables, check_count, is_from_builtin
from kvferry.errors import BusyError, KVFerryError, ProtocolError, UsageError
from kvferry.native import _native
from kvferry.native.faults import to_error
from kvferry.reactor import Reactor
from kvferry.transfer.fences import Fences
from kvferry.transfer.small import decode_small, encode_small


class Status(enum.Enum):
    """The state of a `Transfer`. It leaves PENDING once, and the blocks are then free to reuse.

    Attributes:
        PENDING: It has not ended, and may still read or write its blocks.
        DONE: Every wanted byte has arrived.
        FAILED: It ended for the reason in `Transfer.error`. A receiver's wanted positions may hold anything.
        CANCELLED: This rank cancelled it, or closed. A receiver's wanted positions may hold anything.
    """

    PENDING = "pending"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


STATUSES = tuple(Status)
"""By the core's number for each."""

PHASES = ("peer", "stream", "staging", "plan", "copy")
"""In the order of the struct in csrc/protocol/stopwatch.h."""

_PENDING = Status.PENDING


@dataclass(slots=True)
class Stats:
    """The figures of one transfer, complete once it has ended. A sender's are those that its receivers reported.

    Attributes:
        backend: The backend that carried the bytes, such as `shm`.
        transport: What that backend used, such as `rc_mlx5/mlx5_0:1`.
        planner: The id of the planner.
        nbytes: The bytes that were copied.
        fragments: The number of contiguous pieces that they lay in.
        peers: The bytes for each peer rank.
        queue_s: The seconds spent neither planning nor copying: mostly waiting for the other side.
        plan_s: The seconds spent planning.
        copy_s: The seconds during which reads were open, whether they moved bytes or waited for staging.
        total_s: The seconds from `send` or `receive` to the end.
        phases: `total_s`, split into the seconds of waiting for the `peer`, for a caller's `stream` and for `staging`,
            and those of the `plan` and the `copy`.
    """

    backend: str = ""
    transport: str = ""
    planner: str = ""
    nbytes: int = 0
    fragments: int = 0
    peers: dict[int, int] = field(default_factory=dict)
    queue_s: float = 0.0
    plan_s: float = 0.0
    copy_s: float = 0.0
    total_s: float = 0.0
    phases: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))


def fill_stats(stats: Stats, fields: Any) -> Stats:
    """Set `stats` from the struct of csrc/protocol/transfer.h, and return it."""
    stats.backend, stats.transport, stats.planner, stats.nbytes, stats.fragments, peers, *times, phases = fields
    stats.phases.update(zip(PHASES, phases, strict=True))
    stats.peers.update(peers)
    stats.plan_s, stats.copy_s, stats.total_s = times
    stats.queue_s = max(0.0, stats.total_s - stats.plan_s - stats.copy_s)
    return stats


class Shared(NamedTuple):
    """What all the transfers of one Transceiver use."""

    checker: BlockChecker
    fences: Fences
    reactor: Reactor
    awaiters: dict[int, list[Callable[[], None]]]  # by the number of the transfer


@dataclass(slots=True)
class _Details:
    """A transfer's results, made on first use. If that is before the end, they are filled in when the end is seen."""

    stats: Stats = field(default_factory=Stats)
    aux: dict[str, Any] = field(default_factory=dict)
    skipped: list[tuple[int, str]] = field(default_factory=list)
    filled: bool = False


class Transfer(_native.Handle):
    """The handle of one send or receive, as `Transceiver.send` and `Transceiver.receive` return it.

    It ends exactly once, and its blocks are then the caller's again. Dropping the handle does not cancel it.

    Attributes:
        id: The request's id, as given to `send` or `receive`.
        kind: `"send"` or `"receive"`.
    """

    id: str
    kind: Literal["send", "receive"]
    _shared: Shared
    _status = _PENDING
    _error: KVFerryError | None = None
    _details: _Details | None = None
    _merged_aux: tuple[dict[str, Any], bytes] = ({}, b"")  # a sender's so far, with its encoding; or all that came
    _num_tokens = 0  # these two only of a streaming send
    _advancing: "threading.RLock | None" = None

    @property
    def status(self) -> Status:
        """The current state. Reading it never waits."""
        if self._status is _PENDING and (state := self._state()):
            self._see_end(STATUSES[state])
        return self._status

    @property
    def error(self) -> KVFerryError | None:
        """Why the transfer did not end as DONE. None while it is pending, and after DONE."""
        return None if self.status is _PENDING else self._error

    @property
    def aux(self) -> dict[str, Any]:
        """The senders' `aux`, once a receive is DONE. If two ranks give one key, the higher rank's value counts."""
        return self._look().aux

    @property
    def skipped(self) -> list[tuple[int, str]]:
        """The (layer, role) of optional buffers that were left unfilled."""
        return self._look().skipped

    @property
    def stats(self) -> Stats:
        """The backend, bytes and times, complete once the transfer has ended."""
        return self._look().stats

    def wait(self, timeout: float | None = None) -> Status:
        """Block until the transfer ends, and return its status. A failure is not raised: see `error`.

        Args:
            timeout: The most seconds to wait. If they pass, the status is PENDING and the transfer goes on.
        """
        self._wait(math.inf if timeout is None else timeout)
        return self.status

    def cancel(self) -> None:
        """End the transfer as CANCELLED, without waiting for any peer. It does nothing if the transfer has ended.

        A read that its backend cannot stop, as with `direct=True`, keeps the status PENDING until it is over.
        """
        self._cancel()
        if self.status is _PENDING:  # a Python backend may be able to stop its read
            self._shared.reactor.catch_up()

    def advance(
        self,
        *,
        tokens: int | None = None,
        layers: int | Iterable[int] | None = None,
        blocks: Mapping[str, Any] | None = None,
        append: Mapping[str, Any] | None = None,
        aux: dict[str, Any] | None = None,
        stream: Any = None,
    ) -> None:
        """Mark more of a streaming send as ready to copy.

        A call with neither `tokens` nor `layers` marks nothing. Until all is ready, every call renews `timeout_s` on
        both sides. After the transfer has ended, it does nothing.

        Args:
            tokens: How many tokens, from the first, are ready in `layers`. By default all.
            layers: The numbers of the layers in which they are ready, or a count of layers from 0. By default all.
            blocks: The whole block table so far, for each group whose table has grown.
            append: Only the new slots, for the end of each group's table. Unlike `blocks`, it costs no more as a table
                grows. A call names a group in only one of the two.
            aux: More `aux`. Give it no later than the call that makes all of this rank's layers ready.
            stream: The copy follows the work that is queued on it. As for `Transceiver.send`.

        Raises:
            UsageError: It is not a send with `streaming=True`, an argument is wrong, or `aux` comes too late.
        """
        if not self._advancing:
            raise UsageError(f"request {self.id!r}: advance() is only for a send with streaming=True")
        if self._state():
            self._refuse_late_aux(aux)
            return
        marks = tokens is not None or layers is not None
        if not marks and blocks is None and append is None and aux is None:
            raise UsageError("advance() needs tokens, layers, blocks, append or aux")
        checker, fences, _, _ = self._shared
        num_tokens = self._num_tokens if tokens is None else check_count("tokens", tokens, self._num_tokens)
        listed, below = (None, None) if layers is None else _chosen_layers(layers)
        tables: GivenTables = []
        appended: GivenTables = []
        try:
            if blocks is not None:
                tables = checker.tables(blocks)
            if append is not None:
                appended = checker.tables(append, "append")
            with self._advancing:
                before = self._merged_aux
                merged = before if aux is None else merge_aux(before[0], aux)
                after = fences.after(stream, self)
                try:
                    self._merged_aux = merged  # first, since a handler may raise once the core has it
                    self._advance((marks, num_tokens, listed, below, tables, appended, merged[1]), after)
                except Exception as refusal:
                    if is_from_builtin(refusal):
                        self._merged_aux = before
                        fences.forget(after)
                    raise
        except Exception as error:
            explain(error, checker, tables)
            explain(error, checker, appended, "append")
            raise

    def __await__(self) -> Generator[Any, None, Status]:
        """`await transfer` gives the final status. Cancelling the awaiting task does not cancel the transfer."""
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake() -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(ended.set)

        awaiters = self._shared.awaiters
        awaiters.setdefault(self._number(), []).append(wake)
        if self._await():
            yield from ended.wait().__await__()
        else:
            for other in awaiters.pop(self._number(), ()):
                other()
        return self.status

    def __repr__(self) -> str:
        status = self.status.name
        reason = f", {self.error!r}" if self.error else ""
        return f"<Transfer {self.kind} {self.id!r}: {status}{reason}>"

    def _see_end(self, status: Status) -> None:
        if status is not Status.DONE:
            self._error = to_error(self._fault() or ("", ""))
        elif pieces := self._aux():
            try:
                self._merged_aux = {key: v for _, data in sorted(pieces) for key, v in decode_small(data).items()}, b""
            except ProtocolError as error:
                self._error, status = error, Status.FAILED
        if self._details:
            self._fill(self._details)
        self._status = status

    def _look(self) -> _Details:
        details: _Details = self._details or vars(self).setdefault("_details", _Details())
        if self.status is not _PENDING and not details.filled:
            self._fill(details)
        return details

    def _fill(self, details: _Details) -> None:
        fill_stats(details.stats, self._stats())
        details.aux.update(self._merged_aux[0])
        details.skipped[:] = sorted(self._skipped())
        details.filled = True

    def _refuse_late_aux(self, aux: dict[str, Any] | None) -> None:
        given, encoded = self._merged_aux
        if aux and self.status is Status.DONE and merge_aux(given, aux)[1] != encoded:
            raise UsageError("aux came after the advance() that made all of this rank's layers ready; give it by then")


def merge_aux(given: dict[str, Any], more: object) -> tuple[dict[str, Any], bytes]:
    """Return the merged `aux` and its encoding."""
    if not isinstance(more, dict):
        raise UsageError(f"aux must be a dict, not {type(more).__name__}")
    merged = given | more
    return merged, encode_small("aux", merged) if merged else b""


def explain(error: BaseException, checker: BlockChecker, tables: GivenTables, argument: str = "blocks") -> None:
    """Raise a KVFerryError in place of an error of the core's binding. Any other error is left to the caller."""
    if isinstance(error, MemoryError):
        raise BusyError("this rank is out of memory") from error
    if isinstance(error, TypeError | OverflowError):
        checker.explain(tables, argument)


def _chosen_layers(layers: int | Iterable[int]) -> tuple[list[int] | None, int | None]:
    """Return (the layers' numbers, None), or for a count of layers (None, that count)."""
    if type(layers) is not int and isinstance(layers, Iterable) and getattr(layers, "ndim", None) != 0:
        return [check_count("a layer", layer) for layer in layers], None
    return None, check_count("layers", layers)
