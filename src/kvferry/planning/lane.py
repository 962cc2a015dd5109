"""The copy between one sending group and one receiving group."""

from kvferry.cache.blocks import Int64s
from kvferry.errors import MissingDataError
from kvferry.planning.plan import MAX_LOOPS, Nest, Part
from kvferry.planning.strides import offsets
from kvferry.planning.template import Locator, Match, Template, compile_template, merge_loops
from kvferry.planning.tiling import Side, Tiling


class Lane:
    """Whole tiles where it can, and single entries at an edge that lies inside a tile."""

    def __init__(self, src: Side, dst: Side, matches: list[Match], tile: int, tilings: dict[int, Tiling]) -> None:
        self._src_rank, self._src, self._dst = src[0].rank, src[1], dst[1]
        self._matches, self._tile, self._tilings = matches, tile, tilings
        self._templates: dict[int, Template] = {tile: compile_template(matches, tile)}

    def parts(self, src_slots: Int64s, dst_slots: Int64s, start: int, stop: int, tokens: int) -> list[Part]:
        """Copy tokens [start, stop) of a prompt of `tokens`."""
        group, tile = self._dst, self._tile
        if not group.rows:
            return self._state(src_slots[:1], dst_slots[:1])
        floor, oldest = start // group.tokens_per_entry, group.oldest(tokens)
        first, last = max(floor, oldest), min(stop, tokens) // group.tokens_per_entry
        if first >= last:
            return []
        evicted = self._src.oldest(tokens)
        if first < evicted:
            self._refuse_evicted(dst_slots, first, min(last, evicted))
        # Rows between `start` and the window, and rows past the prompt, may hold anything: round out to whole tiles.
        first = max(floor, first // tile * tile)
        body_start = min(-(-first // tile) * tile, last)
        body_stop = last if stop >= tokens else max(last // tile * tile, body_start)
        parts = []
        for begin, end, size in ((body_start, body_stop, tile), (first, body_start, 1), (body_stop, last, 1)):
            if begin < end:
                parts += self._tiles(src_slots, dst_slots, begin, end, size)
        return parts

    def _tiles(self, src_slots: Int64s, dst_slots: Int64s, begin: int, end: int, tile: int) -> list[Part]:
        tiling = self._tilings[tile]
        span = tiling.between(begin, end)
        dst = dst_slots.take(tiling.dst_block[span])
        src_block, src_row, dst_row = tiling.src_block[span], tiling.src_row[span], tiling.dst_row[span]
        if len(dst) and dst[dst.argmin()] < 0:
            wanted = dst >= 0
            dst, src_block, src_row, dst_row = dst[wanted], src_block[wanted], src_row[wanted], dst_row[wanted]
        if not len(dst):
            return []
        if src_block[-1] >= len(src_slots):
            raise self._missing(f"has no block {src_block[-1]}")
        src = src_slots.take(src_block)
        if src[lowest := src.argmin()] < 0:
            raise self._missing(f"has no slot for block {src_block[lowest]}")
        if tile not in self._templates:
            self._templates[tile] = compile_template(self._matches, tile)
        parts = []
        for (src_locator, dst_locator), nests in self._templates[tile].items():
            pairs = _locate(src_locator, src, src_row), _locate(dst_locator, dst, dst_row)
            new = [Part(nest, *pairs) for nest in nests]
            parts += [_fold(part, src_locator, dst_locator) for part in new] if tile < self._tile else new
        return parts

    def _state(self, src: Int64s, dst: Int64s) -> list[Part]:
        if dst[0] < 0:
            return []
        if not len(src) or src[0] < 0:
            raise self._missing("has no slot for its state")
        template = self._templates[self._tile].items()
        return [
            Part(nest, offsets(a.block, src), offsets(b.block, dst)) for (a, b), nests in template for nest in nests
        ]

    def _refuse_evicted(self, dst_slots: Int64s, begin: int, end: int) -> None:
        span = self._tilings[1].between(begin, end)
        if (dst_slots[self._tilings[1].dst_block[span]] >= 0).any():
            raise self._missing(f"holds a window of only {self._src.window} tokens")

    def _missing(self, why: str) -> MissingDataError:
        return MissingDataError(
            f"the sender lacks wanted data: group {self._src.name!r} of rank {self._src_rank} {why}"
        )


def _fold(edge: Part, src: Locator, dst: Locator) -> Part:
    """An edge's entries follow each other in one block, so on plain token axes they are a loop, which may merge."""
    nest = edge.nest
    if not src.token or not dst.token or len(src.token.digits + dst.token.digits) > 2 or len(nest.loops) == MAX_LOOPS:
        return edge
    loops, run = merge_loops([*nest.loops, (len(edge.src), src.token.digits[0][1], dst.token.digits[0][1])], nest.run)
    return Part(Nest(nest.src, nest.dst, loops, run), edge.src[:1], edge.dst[:1])


def _locate(locator: Locator, slots: Int64s, rows: Int64s) -> Int64s:
    result = offsets(locator.block, slots)
    if locator.token:
        result += offsets(locator.token, rows)
    return result
