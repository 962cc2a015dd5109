"""The receiver's end of a staged link: brings in each chunk that the sender has packed, and scatters it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kvferry.backends.backend import Inlet
from kvferry.backends.context import Context
from kvferry.backends.messages import Message, Packed, Release
from kvferry.copy.copier import NO_PLAN, Cancel, Copy
from kvferry.errors import BackendError, ProtocolError
from kvferry.planning.plan import TransferPlan
from kvferry.reactor import TICK_S, Done


@dataclass(eq=False, slots=True)
class _Read:
    plan: TransferPlan
    progress: Callable[[], None]
    done: Done
    announced: int = 0
    arrived: int = 0
    running: dict["_Chunk", Cancel] = field(default_factory=dict)  # work that writes to the pool


@dataclass(eq=False, slots=True)
class _Chunk:
    message: Packed
    begin: int
    slot: int = 0
    released: bool = False


class Unpacker:
    """`broken` is told of any failure, and must close the link."""

    def __init__(
        self, context: Context, inlet: Inlet, tell: Callable[[Message], None], broken: Callable[[Exception], None]
    ) -> None:
        self._context, self._inlet, self._tell, self._broken = context, inlet, tell, broken
        self._reads: dict[int, _Read] = {}
        self._announced: deque[_Chunk] = deque()
        self._borrowed = 0
        self._starved_ticks = 0  # spent waiting for a chunk, since one last arrived

    def expect(self, number: int, plan: TransferPlan, progress: Callable[[], None], done: Done) -> Cancel:
        self._reads[number] = _Read(plan, progress, done)
        return partial(self._cancel, number)

    def packed(self, message: Packed) -> None:
        read = self._reads.get(message.read)
        left = read.plan.nbytes - read.announced if read else message.nbytes
        if self._borrowed >= self._inlet.max_chunks or message.nbytes > min(left, self._context.chunk_bytes):
            raise ProtocolError("the sender packed more than it was asked for")
        self._borrowed += 1
        self._announced.append(_Chunk(message, read.announced if read else 0))
        if read:
            read.announced += message.nbytes
        self._fetch()

    def tick(self) -> None:
        """The data path can die alone, while heartbeats pass. Later requests must then get a new link."""
        self._starved_ticks += self._borrowed > 0
        if self._starved_ticks * TICK_S > (limit := self._context.config.timeout_s):
            self._broken(BackendError(f"no chunk has arrived by {self._inlet.transport} for {limit:g} s"))

    def close(self) -> None:
        self._announced.clear()
        for number in list(self._reads):
            self._cancel(number)

    def _cancel(self, number: int) -> bool:
        if read := self._reads.pop(number, None):
            for cancel in read.running.values():
                cancel()
            for chunk in read.running:
                self._retire(chunk)
        return True

    def _fetch(self) -> None:
        inlet = self._inlet
        try:
            while self._announced:
                message = self._announced[0].message
                source = inlet.locate(message.address, message.nbytes)
                if (slot := inlet.ring.take(self._fetch) if inlet.ring else 0) is None:
                    return
                chunk = self._announced.popleft()
                chunk.slot = slot
                if slot:
                    self._fill_slot(chunk, source)
                elif read := self._reads.get(message.read):
                    copy = Copy(read.plan, chunk.begin, chunk.begin + message.nbytes, src=source)
                    read.running[chunk] = inlet.read(copy, message.tag, partial(self._unpacked, read, chunk))
                else:
                    inlet.discard(message.nbytes)
                    self._retire(chunk)
        except Exception as error:
            self._broken(error)

    def _fill_slot(self, chunk: _Chunk, source: int) -> None:
        """The slot stays taken until the read has ended, whatever becomes of the request or the link."""
        copy = Copy(NO_PLAN, 0, chunk.message.nbytes, source, chunk.slot)
        try:
            self._inlet.read(copy, chunk.message.tag, partial(self._landed, chunk))
        except Exception:
            self._retire(chunk)
            raise

    def _landed(self, chunk: _Chunk, error: Exception | None) -> None:
        if not error and (read := self._reads.get(chunk.message.read)):
            self._release(chunk)
            copy = Copy(read.plan, chunk.begin, chunk.begin + chunk.message.nbytes, src=chunk.slot)
            try:
                read.running[chunk] = self._context.copier.start(copy, partial(self._unpacked, read, chunk))
                return
            except Exception as raised:
                error = raised
        if error:
            self._broken(error)
        self._retire(chunk)

    def _unpacked(self, read: _Read, chunk: _Chunk, error: Exception | None) -> None:
        del read.running[chunk]
        self._starved_ticks = 0
        if error:
            self._broken(error)
        self._retire(chunk)
        if not error and chunk.message.read in self._reads:
            read.arrived += chunk.message.nbytes
            if read.arrived < read.plan.nbytes:
                read.progress()
            else:
                del self._reads[chunk.message.read]
                read.done(None)

    def _release(self, chunk: _Chunk) -> None:
        if not chunk.released:
            chunk.released = True
            self._borrowed -= 1
            self._tell(Release(chunk.message.tag))

    def _retire(self, chunk: _Chunk) -> None:
        self._release(chunk)
        if self._inlet.ring:
            self._inlet.ring.give(chunk.slot)
