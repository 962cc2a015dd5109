"""A copy in factored form: loop nests that are compiled once for each peer, times one request's offsets."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kvferry.cache.blocks import NO_SLOTS, Int64s
from kvferry.errors import UsageError

Loop = tuple[int, int, int]
"""(count, source stride, destination stride)"""


class Nest:
    """A loop nest: at each pair of base addresses, `loops` (outer to inner) copy contiguous runs of `run` bytes."""

    def __init__(self, src: ArrayLike, dst: ArrayLike, loops: tuple[Loop, ...], run: int) -> None:
        self.src, self.dst = np.ascontiguousarray(src, np.int64), np.ascontiguousarray(dst, np.int64)
        self.loops, self.run = loops, run
        self.fragment_count = len(self.src) * math.prod(count for count, _, _ in loops)
        self.nbytes = self.fragment_count * run


class Part(NamedTuple):
    """A nest, run once at each pair of byte offsets."""

    nest: Nest
    src: Int64s
    dst: Int64s


class TransferPlan:
    """The bytes that one receiving rank copies from one sending rank.

    A planner gets one from `from_fragments`, or from the default planner's `pair`. `TransferPlan()` copies nothing.

    Args:
        parts: The plan in factored form, whose type is private. Their bytes are staged in the order: part, base
            address, pair of offsets, loops.

    Attributes:
        nbytes: The number of bytes to copy.
        fragment_count: The number of contiguous pieces.
    """

    def __init__(self, parts: Iterable[Part] = ()) -> None:
        self.parts = [part for part in parts if len(part.src) and part.nest.nbytes]
        # Best aligned first: an odd run early on would misalign all later parts in a staging buffer.
        self.parts.sort(key=lambda part: -math.gcd(part.nest.run, 16))
        self.nbytes = self.fragment_count = 0
        for nest, src, _ in self.parts:
            self.nbytes += nest.nbytes * len(src)
            self.fragment_count += nest.fragment_count * len(src)

    @classmethod
    def from_fragments(cls, sources: ArrayLike, destinations: ArrayLike, sizes: ArrayLike) -> "TransferPlan":
        """Make a plan from a list of contiguous pieces. Such a plan is slow if they are many and small.

        Args:
            sources: Each piece's address in the sender's pool.
            destinations: Its address in the receiver's pool.
            sizes: Its size in bytes.

        Raises:
            UsageError: They are not three flat arrays of one length, or a size is negative.
        """
        src, dst, size = (np.asarray(values, np.int64) for values in (sources, destinations, sizes))
        if src.ndim != 1 or not src.shape == dst.shape == size.shape or (size < 0).any():
            raise UsageError("fragments are three flat arrays of one length, with no negative size")
        runs = np.unique(size).tolist()
        return cls(Part(Nest([0], [0], (), run), src[size == run], dst[size == run]) for run in runs)

    def fragments(self) -> tuple[Int64s, Int64s, Int64s]:
        """Return the source address, destination address and size of every contiguous piece, as three arrays."""
        sources, destinations, sizes = [NO_SLOTS], [NO_SLOTS], [NO_SLOTS]
        for nest, src, dst in self.parts:
            src, dst = np.add.outer(nest.src, src), np.add.outer(nest.dst, dst)
            for count, src_stride, dst_stride in nest.loops:
                steps = np.arange(count)
                src, dst = np.add.outer(src, steps * src_stride), np.add.outer(dst, steps * dst_stride)
            sources.append(src.ravel())
            destinations.append(dst.ravel())
            sizes.append(np.full(src.size, nest.run))
        return np.concatenate(sources), np.concatenate(destinations), np.concatenate(sizes)

    def __repr__(self) -> str:
        return f"<TransferPlan: {self.nbytes} bytes in {self.fragment_count} fragments>"


def merged_fragments(src: Int64s, dst: Int64s, size: Int64s) -> Int64s:
    """Rows of (source, destination, size), in which fragments that follow each other on both sides are one."""
    begins_run = np.ones(len(size), bool)
    begins_run[1:] = (np.diff(src) != size[:-1]) | (np.diff(dst) != size[:-1])
    firsts = np.flatnonzero(begins_run)
    return np.column_stack([src[firsts], dst[firsts], np.add.reduceat(size, firsts)])


def to_native(plan: TransferPlan) -> list[tuple[Any, ...]]:
    """Its parts as the struct of csrc/planning/plan.h."""
    return [
        (nest.run, nest.loops, nest.src.tobytes(), nest.dst.tobytes(), src.tobytes(), dst.tobytes())
        for nest, src, dst in plan.parts
    ]


def from_native(parts: Iterable[Any]) -> TransferPlan:
    made = []
    for run, loops, *arrays in parts:
        src_bases, dst_bases, src, dst = (np.frombuffer(words, np.int64) for words in arrays)
        made.append(Part(Nest(src_bases, dst_bases, tuple(loops), run), src, dst))
    return TransferPlan(made)


class LanePlan(TransferPlan):
    """A plan that the core made. Its parts are converted to arrays only on first use."""

    def __init__(self) -> None:
        self._native: list[Any] = []
        self.nbytes = self.fragment_count = 0

    def add(self, parts: list[Any], nbytes: int, fragment_count: int) -> None:
        self._native += parts
        self.nbytes += nbytes
        self.fragment_count += fragment_count

    @cached_property
    def parts(self) -> list[Part]:  # type: ignore[override]
        return from_native(self._native).parts
