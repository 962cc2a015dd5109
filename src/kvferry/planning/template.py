"""Compiles matched buffers into as few and as long runs as their two layouts allow."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kvferry.cache.layout import Axis, BufferLayout, Form
from kvferry.planning.plan import MAX_LOOPS, Loop, Nest
from kvferry.planning.shares import Box
from kvferry.planning.strides import walk

Match = tuple[BufferLayout, BufferLayout, Box]
"""A source buffer, a destination buffer, and a box to copy."""

_Runs = dict[tuple[Loop, ...], list[tuple[int, int, int]]]  # loops -> (destination, source, run)


class Locator(NamedTuple):
    """Turns (slot, row) into a byte offset. `token` is None where every tile starts at row 0."""

    block: Axis
    token: Axis | None


Template = dict[tuple[Locator, Locator], list[Nest]]
"""Nests that copy one tile, by the source and destination locators that place it."""


def compile_template(matches: Iterable[Match], tile: int) -> Template:
    """`tile` is the number of entries that one pair copies."""
    alike: dict[tuple[Form, Form, Box], list[tuple[int, int]]] = defaultdict(list)
    for src, dst, box in matches:
        alike[src.form, dst.form, box].append((src.address, dst.address))
    lanes: dict[tuple[Locator, Locator], _Runs] = defaultdict(lambda: defaultdict(list))
    for (src_form, dst_form, box), bases in alike.items():
        starts, loops = _intersect(src_form, dst_form, box, tile)
        merged, run = merge_loops(loops, dst_form.itemsize)
        runs = lanes[_locator(src_form, tile), _locator(dst_form, tile)][merged]
        runs += [(dst + dst_start, src + src_start, run) for src, dst in bases for src_start, dst_start in starts]
    return {locators: _nests(_merge_neighbours(runs)) for locators, runs in lanes.items()}


def _locator(form: Form, tile: int) -> Locator:
    return Locator(form.block, form.token if form.token and form.token.size > tile else None)


def _intersect(src: Form, dst: Form, box: Box, tile: int) -> tuple[list[tuple[int, int]], list[Loop]]:
    src_axes, dst_axes = ({axis.name: axis for axis in form.axes} for form in (src, dst))
    walks = [walk(src.token, 0, dst.token, 0, tile)] if src.token and dst.token else []
    for name, start, stop in box:
        a, b = src_axes[name], dst_axes[name]
        walks.append(walk(a, start - a.start, b, start - b.start, stop - start))
    corners = itertools.product(*(starts for starts, _ in walks))
    starts = [(sum(a for a, _ in corner), sum(b for _, b in corner)) for corner in corners]
    return starts, [loop for _, loops in walks for loop in loops]


def merge_loops(loops: Iterable[Loop], run: int) -> tuple[tuple[Loop, ...], int]:
    """Order the loops so that writes go forward, and join those that continue each other on both sides."""
    merged = [(run, 1, 1)]
    for count, src_stride, dst_stride in sorted(loops, key=lambda loop: loop[2]):
        inner, src_step, dst_step = merged[-1]
        if (src_stride, dst_stride) == (inner * src_step, inner * dst_step):
            merged[-1] = (inner * count, src_step, dst_step)
        elif count > 1:
            merged.append((count, src_stride, dst_stride))
    return tuple(merged[:0:-1]), merged[0][0]


def _merge_neighbours(runs: _Runs) -> _Runs:
    """Join runs of different buffers that touch on both sides. A longer run may in turn swallow a loop."""
    while True:
        result: _Runs = defaultdict(list)
        for loops, pieces in runs.items():
            joined: list[tuple[int, int, int]] = []
            for dst, src, run in sorted(pieces):
                if joined and (dst - joined[-1][0]) == (src - joined[-1][1]) == joined[-1][2]:
                    dst, src, before = joined.pop()
                    run += before
                joined.append((dst, src, run))
            shapes = {run: merge_loops(loops, run) for run in {piece[2] for piece in joined}}
            for dst, src, run in joined:
                result[shapes[run][0]].append((dst, src, shapes[run][1]))
        if sum(map(len, result.values())) == sum(map(len, runs.values())):
            return result
        runs = result


def _nests(runs: _Runs) -> list[Nest]:
    nests = []
    for loops, pieces in runs.items():
        for count, src_stride, dst_stride in loops[:-MAX_LOOPS]:
            pieces = [(d + n * dst_stride, s + n * src_stride, run) for d, s, run in pieces for n in range(count)]
        for length in sorted({run for _, _, run in pieces}):
            dst, src, _ = zip(*(piece for piece in pieces if piece[2] == length), strict=True)
            nests.append(Nest(src, dst, loops[-MAX_LOOPS:], length))
    return nests
