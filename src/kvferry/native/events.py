"""What the core tells Python. csrc/protocol/events.h describes each event, and has them in the same order."""

import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from kvferry.native import _native
from kvferry.native.faults import Fault

log = logging.getLogger("kvferry")
E = TypeVar("E")


class Log(NamedTuple):
    level: int
    text: str


class Control(NamedTuple):
    connection: int
    body: bytes


class Closed(NamedTuple):
    connection: int
    fault: Fault


class Released(NamedTuple):
    connection: int


class NeedRoutes(NamedTuple):
    instance: str
    entry: str
    serial: int
    groups: bytes


class NeedAborts(NamedTuple):
    instance: str
    entry: str
    id: str
    fault: Fault
    told: list[str]


class NeedPlan(NamedTuple):
    instance: str
    serial: int
    connection: int
    tokens: tuple[int, int, int]  # start, stop, and the prompt's length
    dst_start: int
    selection: tuple[bytes | None, bytes, bytes]  # layers, and the views that each side excludes
    src_tables: list[bytes | None]
    dst_tables: list[bytes | None]


class WatchFence(NamedTuple):
    fence: int


class StartJob(NamedTuple):
    mover: int
    job: int
    tag: int
    parts: list[Any]
    begin: int
    end: int
    src: int
    dst: int


class CancelJob(NamedTuple):
    job: int


class Discard(NamedTuple):
    mover: int
    nbytes: int


class CopyEnded(NamedTuple):
    copy: int
    fault: Fault | None


class TransferEnded(NamedTuple):
    id: str
    sending: bool
    state: int
    fault: Fault | None
    stats: Any
    notes: tuple[str | None, bool, int]  # the engine's id, whether it is logged, and the number of its span
    began: float  # by `time.monotonic`
    num_tokens: int
    peers: list[str]
    slow: bool


class WakeAwaiters(NamedTuple):
    transfer: int


class Closing(NamedTuple):
    pass


class NeedSockets(NamedTuple):
    mover: int
    num_sockets: int


_KINDS: tuple[Any, ...] = (
    Log,
    Control,
    Closed,
    Released,
    NeedRoutes,
    NeedAborts,
    NeedPlan,
    WatchFence,
    StartJob,
    CancelJob,
    Discard,
    CopyEnded,
    TransferEnded,
    WakeAwaiters,
    Closing,
    NeedSockets,
)


def numbers(words: bytes) -> list[int]:
    return memoryview(words).cast("q").tolist()


class Events:
    """Hands each of a core's events to the one handler of its kind. Call `dispatch` when its `event_fd` is readable."""

    def __init__(self, core: _native.Core) -> None:
        self._core = core
        self._handlers: dict[type, Callable[[Any], object]] = {
            Log: lambda event: log.log(event.level, "%s", event.text)
        }

    def subscribe(self, kind: type[E], handler: Callable[[E], object]) -> None:
        self._handlers[kind] = handler

    def dispatch(self) -> None:
        for index, fields in self._take():
            kind = _KINDS[index]
            try:
                self._handlers[kind](kind(*fields))
            except BaseException:  # not even a plug-in's SystemExit may cost the other events
                log.exception("cannot handle %s; the transfers that it served will time out", kind.__name__)

    def _take(self) -> list[tuple[int, Any]]:
        """No event may be lost, so the core keeps them until there is memory to hand them over."""
        while True:
            try:
                return self._core.take_events()
            except MemoryError:
                time.sleep(0.01)

    def close(self) -> None:
        self._handlers.clear()
