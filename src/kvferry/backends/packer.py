"""The sender's end of a link: packs what the receiver asks for, a chunk at a time."""

import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kvferry.backends.backend import Outlet
from kvferry.backends.checksum import Checksums
from kvferry.backends.context import Context
from kvferry.backends.messages import WINDOW, Bounds, Digest, Gather, Message, Packed, Release
from kvferry.copy.copier import NO_PLAN, Cancel, Copy
from kvferry.errors import ProtocolError
from kvferry.planning.plan import TransferPlan

_MAX_GATHERS = 1 << 18


@dataclass(eq=False, slots=True)
class _Gather:
    request: str
    read: int
    plan: TransferPlan
    at: int = 0


@dataclass(eq=False, slots=True)
class _Chunk:
    gather: _Gather
    copy: Copy  # its `dst` is the ring slot, if there is one
    packed: bool
    cancel: Cancel | None = field(default=None)  # of work that reads the pool


class Packer:
    """Requests take turns by the chunk. `broken` is told of any failure, and must close the link."""

    def __init__(
        self,
        context: Context,
        outlet: Outlet,
        chunk_bytes: int,
        tell: Callable[[Message], None],
        progress: Callable[[str], None],
        broken: Callable[[Exception], None],
    ) -> None:
        self._copier, self._outlet, self._chunk_bytes = context.copier, outlet, min(chunk_bytes, context.chunk_bytes)
        self._tell, self._progress, self._broken = tell, progress, broken
        self._bounds, self._checksums = Bounds(context.table.layout), Checksums(context)
        self._turns: OrderedDict[str, deque[_Gather]] = OrderedDict()
        self._packing: deque[_Chunk] = deque()
        self._lent: dict[int, _Chunk] = {}  # by tag, until the receiver releases it
        self._sums: dict[str, dict[int, Cancel]] = defaultdict(dict)
        self._tags = itertools.count()
        self._gathers = self._bytes_out = 0

    def gather(self, message: Gather) -> None:
        plan = self._bounds.plan(message.parts)
        if self._gathers >= _MAX_GATHERS or message.read in self._sums.get(message.id, ()):
            raise ProtocolError("the receiver has too many reads open, or one twice")
        self._gathers += 1
        if message.checksum:
            progress, done = partial(self._progress, message.id), partial(self._summed, message)
            self._sums[message.id][message.read] = self._checksums.start(plan, progress, done)
        else:
            self._turns.setdefault(message.id, deque()).append(_Gather(message.id, message.read, plan))
            self._pack()

    def release(self, message: Release) -> None:
        if chunk := self._lent.pop(message.tag, None):
            self._progress(chunk.gather.request)
            self._free(chunk)
            self._pack()

    def drop(self, request: str) -> None:
        """Afterwards nothing reads the request's blocks."""
        sums = self._sums.pop(request, {})
        self._gathers -= len(self._turns.pop(request, ())) + len(sums)
        for cancel in sums.values():
            cancel()
        for chunk in self._lent.values():
            if chunk.gather.request == request:
                self._stop(chunk)
        if dropped := [chunk for chunk in self._packing if chunk.gather.request == request]:
            self._packing = deque(chunk for chunk in self._packing if chunk not in dropped)
            for chunk in dropped:
                self._free(chunk)
            self._pack()

    def close(self) -> None:
        chunks = [*self._packing, *self._lent.values()]
        self._turns.clear()
        self._packing.clear()
        self._lent.clear()
        for request in list(self._sums):
            self.drop(request)
        for chunk in chunks:
            self._stop(chunk)
        self._outlet.close()
        for chunk in chunks:
            self._free(chunk)

    def _pack(self) -> None:
        try:
            ring = self._outlet.ring
            while self._turns and self._has_room():
                if (slot := ring.take(self._pack) if ring else 0) is None:
                    break
                chunk = self._next_chunk(slot)
                self._packing.append(chunk)
                if slot:
                    chunk.cancel = self._copier.start(chunk.copy, partial(self._finished, chunk))
            while self._packing and self._packing[0].packed:
                self._lend(self._packing.popleft())
        except Exception as error:
            self._broken(error)

    def _has_room(self) -> bool:
        chunks = len(self._packing) + len(self._lent)
        return chunks < self._outlet.max_chunks and self._bytes_out <= (WINDOW - 1) * self._chunk_bytes

    def _next_chunk(self, slot: int) -> _Chunk:
        request, gathers = next(iter(self._turns.items()))
        gather = gathers[0]
        begin, gather.at = gather.at, min(gather.at + self._chunk_bytes, gather.plan.nbytes)
        self._bytes_out += gather.at - begin
        if gather.at == gather.plan.nbytes:
            gathers.popleft()
            self._gathers -= 1
        if gathers:
            self._turns.move_to_end(request)
        else:
            del self._turns[request]
        return _Chunk(gather, Copy(gather.plan, begin, gather.at, dst=slot), packed=not slot)

    def _lend(self, chunk: _Chunk) -> None:
        tag, copy, slot = next(self._tags), chunk.copy, chunk.copy.dst
        self._lent[tag] = chunk
        dense = Copy(NO_PLAN, 0, copy.nbytes, src=slot) if slot else copy
        cancel = self._outlet.post(dense, tag, partial(self._finished, chunk))
        chunk.cancel = None if slot else cancel
        self._tell(Packed(chunk.gather.read, tag, copy.nbytes, slot))

    def _finished(self, chunk: _Chunk, error: Exception | None) -> None:
        chunk.cancel = None
        if error:
            self._broken(error)
        elif not chunk.packed:
            chunk.packed = True
            self._pack()

    def _summed(self, message: Gather, crc: int | Exception) -> None:
        del self._sums[message.id][message.read]
        self._gathers -= 1
        if isinstance(crc, Exception):
            self._broken(crc)
        else:
            self._tell(Digest(message.read, crc))

    @staticmethod
    def _stop(chunk: _Chunk) -> None:
        if cancel := chunk.cancel:
            chunk.cancel = None
            cancel()

    def _free(self, chunk: _Chunk) -> None:
        self._stop(chunk)
        self._bytes_out -= chunk.copy.nbytes
        if self._outlet.ring:
            self._outlet.ring.give(chunk.copy.dst)
