"""From indices along an axis to byte offsets, and from lists of offsets back to loops."""

import numpy as np

from kvferry.cache.blocks import Int64s
from kvferry.cache.layout import Axis
from kvferry.planning.plan import Loop

Walk = tuple[list[tuple[int, int]], list[Loop]]
"""Pairs of (source, destination) offsets, and the loops to run at each."""


def offsets(axis: Axis, indices: Int64s) -> Int64s:
    """The byte offset of each local index."""
    if len(axis.digits) == 1:
        return indices * axis.digits[0][1]
    result = np.zeros_like(indices)
    for count, stride in reversed(axis.digits):
        indices, digit = np.divmod(indices, count)
        result += digit * stride
    return result


def walk(src: Axis, src_first: int, dst: Axis, dst_first: int, count: int) -> Walk:
    """Step through `count` indices of an axis on both sides at once, however each side splits it."""
    if len(src.digits) == len(dst.digits) == 1:
        src_stride, dst_stride = src.digits[0][1], dst.digits[0][1]
        return [(src_first * src_stride, dst_first * dst_stride)], [(count, src_stride, dst_stride)]
    steps = np.arange(count)
    pairs = np.stack([offsets(src, src_first + steps), offsets(dst, dst_first + steps)], axis=1)
    loops: list[Loop] = []
    while (inner := _even_run(pairs)) > 1:
        src_stride, dst_stride = (pairs[1] - pairs[0]).tolist()
        loops.append((inner, src_stride, dst_stride))
        pairs = pairs[::inner]
    return [(a, b) for a, b in pairs.tolist()], loops


def _even_run(pairs: Int64s) -> int:
    """The longest length that cuts `pairs` into runs which all have one forward step."""
    steps = np.diff(pairs, axis=0)
    if not len(steps) or (steps[0] < 0).any():
        return 1
    breaks = np.flatnonzero((steps != steps[0]).any(axis=1)) + 1
    return int(np.gcd.reduce(breaks, initial=len(pairs)))


def repeats(axis: Axis, tile: int) -> bool:
    """Whether every run of `tile` indices has the same pattern of offsets."""
    if len(axis.digits) == 1:
        return True
    tiles = offsets(axis, np.arange(axis.size)).reshape(-1, tile)
    return bool((tiles - tiles[:, :1] == tiles[0]).all())
