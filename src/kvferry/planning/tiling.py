"""Which (block, row) on the sender pairs with which on the receiver. It depends on no request."""

import math

import numpy as np

from kvferry.cache.blocks import NO_SLOTS, Int64s
from kvferry.cache.layout import GroupLayout
from kvferry.planning.rank_info import RankInfo
from kvferry.planning.strides import repeats

Side = tuple[RankInfo, GroupLayout]


def widest_tile(src: Side, dst: Side) -> int:
    """The most entries that never straddle a block, a cp stripe or a split token axis on either side."""
    common = math.gcd(*(n for info, group in (src, dst) for n in (group.rows, group.stripe(info.topology)[1])))
    tokens = {buffer.form.token for _, group in (src, dst) for buffer in group.buffers}
    fits = (n for n in range(common, 1, -1) if common % n == 0 and all(repeats(axis, n) for axis in tokens if axis))
    return next(fits, 1)


class Tiling:
    """The tiles that both ranks hold, in order. The arrays grow with the longest request seen."""

    def __init__(self, src: Side, dst: Side, tile: int) -> None:
        self._sides, self._tile, self._covered = (src, dst), tile, 0
        self._striped = any(group.stripe(info.topology)[0] > 1 for info, group in self._sides)
        self.entries = self.src_block = self.src_row = self.dst_block = self.dst_row = NO_SLOTS

    def between(self, start: int, stop: int) -> slice:
        """The tiles that begin in [start, stop). `start` is a multiple of the tile."""
        if stop > self._covered:
            self._grow(2 * stop)
        if self._striped:
            return slice(*self.entries.searchsorted((start, stop)))
        return slice(start // self._tile, -(-stop // self._tile))

    def _grow(self, entries: int) -> None:
        firsts = np.arange(0, entries, self._tile)
        for info, group in self._sides:
            ways, run = group.stripe(info.topology)
            firsts = firsts[firsts // run % ways == info.rank % ways]
        self.src_block, self.src_row = _place(self._sides[0], firsts)
        self.dst_block, self.dst_row = _place(self._sides[1], firsts)
        self.entries, self._covered = firsts, entries


def _place(side: Side, entries: Int64s) -> tuple[Int64s, Int64s]:
    info, group = side
    ways, run = group.stripe(info.topology)
    return np.divmod(entries // (run * ways) * run + entries % run, group.rows)
