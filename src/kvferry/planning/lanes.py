"""Matches a sending rank's buffers with this rank's, once for each peer.

A lane is the copy between one sending group and one receiving group. csrc/planning/lane.h plans requests on it, in
tiles: runs of entries that lie within one block on both sides.
"""

import itertools
import math
from collections import defaultdict
from typing import Any, NamedTuple

from kvferry.cache.layout import Form, GroupLayout
from kvferry.cache.native_layout import native_group
from kvferry.planning.plan import Loop
from kvferry.planning.rank_info import RankInfo
from kvferry.planning.shares import Box, Share
from kvferry.planning.strides import repeats, walk


class Match(NamedTuple):
    """A sender's buffer and the receiver's buffer of the same layer and role."""

    layer: int
    src_view: int
    dst_view: int
    src_address: int
    dst_address: int


class LaneSpec(NamedTuple):
    """One lane, as the struct of csrc/planning/lane.h."""

    src_rank: int
    src_number: int
    dst_number: int
    src: tuple[Any, ...]
    dst: tuple[Any, ...]
    tile: int
    tile_shapes: list[tuple[Any, ...]]
    entry_shapes: list[tuple[Any, ...]]
    merges_rows: bool


_Matches = dict[tuple[Form, Form, Box], list[Match]]  # by the two forms, and the box to copy


def compile_lanes(src: RankInfo, dst: RankInfo, share: Share, merges_rows: bool) -> list[LaneSpec]:
    src_numbers = {group.name: number for number, group in enumerate(src.layout.groups)}
    lanes = []
    for dst_number, dst_group in enumerate(dst.layout.groups):
        for name, matches in _match_buffers(src, dst, dst_group, share).items():
            src_group = src.layout.by_name[name]
            tile = _widest_tile((src, src_group), (dst, dst_group))
            lane = LaneSpec(
                src_rank=src.rank,
                src_number=src_numbers[name],
                dst_number=dst_number,
                src=native_group(src.layout, src_group, src.topology, src.rank),
                dst=native_group(dst.layout, dst_group, dst.topology, dst.rank),
                tile=tile,
                tile_shapes=_shapes(matches, tile),
                entry_shapes=_shapes(matches, 1) if tile > 1 else [],
                merges_rows=merges_rows,
            )
            lanes.append(lane)
    return lanes


def _match_buffers(src: RankInfo, dst: RankInfo, dst_group: GroupLayout, share: Share) -> dict[str, _Matches]:
    """The matches of the buffers of `dst_group`, by the name of the sending group."""
    found: dict[str, _Matches] = defaultdict(lambda: defaultdict(list))
    for buffer in dst_group.buffers:
        for box in share.get((buffer.layer, buffer.role), ()):
            src_group, source = src.layout.index[buffer.layer, buffer.role]
            src_view = src.layout.view_numbers[src_group.name, buffer.role]
            dst_view = dst.layout.view_numbers[dst_group.name, buffer.role]
            match = Match(buffer.layer, src_view, dst_view, source.address, buffer.address)
            found[src_group.name][source.form, buffer.form, box].append(match)
    return found


def _widest_tile(*sides: tuple[RankInfo, GroupLayout]) -> int:
    """The most entries that never straddle a block, a cp stripe or a split token axis on either side."""
    common = math.gcd(*(n for info, group in sides for n in (group.rows, group.stripe(info.topology)[1])))
    token_axes = {buffer.form.token for _, group in sides for buffer in group.buffers}
    for tile in range(common, 1, -1):
        if common % tile == 0 and all(repeats(axis, tile) for axis in token_axes if axis):
            return tile
    return 1


def _shapes(matches: _Matches, tile: int) -> list[tuple[Any, ...]]:
    """How to copy one tile, for each set of matches that have the same forms and box."""
    shapes = []
    for (src, dst, box), alike in matches.items():
        starts, loops = _intersect(src, dst, box, tile)
        shapes.append((_locator(src, tile), _locator(dst, tile), dst.itemsize, loops, starts, alike))
    return shapes


def _locator(form: Form, tile: int) -> tuple[Any, ...]:
    """The strides by which to find a tile. The token axis is left out where every tile starts a block."""
    token_digits = form.token.digits if form.token and form.token.size > tile else ()
    return form.block.digits, token_digits


def _intersect(src: Form, dst: Form, box: Box, tile: int) -> tuple[list[tuple[int, int]], list[Loop]]:
    """The (source, destination) offsets, and the loops at each, that copy `box` of one tile."""
    src_axes, dst_axes = ({axis.name: axis for axis in form.axes} for form in (src, dst))
    walks = [walk(src.token, 0, dst.token, 0, tile)] if src.token and dst.token else []
    for name, start, stop in box:
        src_axis, dst_axis = src_axes[name], dst_axes[name]
        walks.append(walk(src_axis, start - src_axis.start, dst_axis, start - dst_axis.start, stop - start))
    corners = itertools.product(*(starts for starts, _ in walks))
    starts = [(sum(a for a, _ in corner), sum(b for _, b in corner)) for corner in corners]
    return starts, [loop for _, loops in walks for loop in loops]
