"""What the two ends of a link say to each other. Tags 20 to 39 of the wire protocol are theirs."""

from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from kvferry.cache.layout import CacheLayout
from kvferry.errors import ProtocolError
from kvferry.native import _native
from kvferry.planning.plan import MAX_LOOPS, Nest, Part, TransferPlan

MAX_ID_LENGTH = 512
Id = Annotated[str, Meta(max_length=MAX_ID_LENGTH)]
Number = Annotated[int, Meta(ge=0, le=1 << 62)]
Count = Annotated[int, Meta(ge=1, le=1 << 62)]

WINDOW = 4
"""Full chunks that a link has between being packed and being released."""


class Message(Struct, array_like=True, gc=False):
    pass


class SourcePart(Struct, array_like=True, gc=False):
    run: Count
    loops: Annotated[list[tuple[Count, Number]], Meta(max_length=MAX_LOOPS)]
    bases: bytes
    offsets: bytes


class Gather(Message, tag=20):
    """The source half of a plan. The sender packs it in chunks or, with `checksum`, answers with its Digest."""

    id: Id
    read: int
    parts: list[SourcePart]
    checksum: bool = False


class Packed(Message, tag=21):
    read: int
    tag: Number
    nbytes: Count
    address: Number


class Release(Message, tag=22):
    tag: int


class Digest(Message, tag=23):
    read: int
    crc: int


def source_half(plan: TransferPlan) -> list[SourcePart]:
    return [
        SourcePart(nest.run, [loop[:2] for loop in nest.loops], nest.src.tobytes(), src.tobytes())
        for nest, src, _ in plan.parts
    ]


class Bounds:
    """Checks a peer's plan against the memory that this rank registered."""

    def __init__(self, layout: CacheLayout) -> None:
        self._edges = np.array([(start, start + size) for start, size in layout.regions], np.int64).tobytes()

    def plan(self, parts: list[SourcePart]) -> TransferPlan:
        """A plan that can only be packed: its destination half means nothing."""
        plan = TransferPlan(map(self._part, parts))
        if not 0 < plan.nbytes < 1 << 50:
            raise ProtocolError(f"the receiver asked for {plan.nbytes} bytes")
        return plan

    def _part(self, part: SourcePart) -> Part:
        if not part.bases or not part.offsets or len(part.bases) % 8 or len(part.offsets) % 8:
            raise ProtocolError("the receiver sent a malformed plan")
        extent, runs = part.run, 1
        for count, stride in part.loops:
            extent, runs = extent + (count - 1) * stride, runs * count
        if max(extent, runs) >= 1 << 60 or not _native.inside(self._edges, part.bases, part.offsets, extent):
            raise ProtocolError("the receiver asked for bytes outside the registered pools")
        bases, offsets = np.frombuffer(part.bases, np.int64), np.frombuffer(part.offsets, np.int64)
        loops = tuple((count, stride, 0) for count, stride in part.loops)
        return Part(Nest(bases, bases, loops, part.run), offsets, offsets)
