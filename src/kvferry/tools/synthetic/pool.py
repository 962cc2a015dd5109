"""One rank's synthetic cache: its memory and its page table, filled from the oracle and compared with it."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import kvferry as kf
from kvferry.models.geometry import ITEM_BYTES, Cache, CacheGroup, Geometry
from kvferry.tools.synthetic.memory import Array, memory_on
from kvferry.tools.synthetic.oracle import Request, entry_offsets, entry_table, wanted, writable
from kvferry.tools.synthetic.sharding import ShardingSpec

_SPARE_SLOTS = 1
_ALIGNMENT = 4
_REGION_ALIGNMENT = 512


class _Region(NamedTuple):
    """Where one layer's cache lies. Shape and strides follow (block, token, *cache.axes)."""

    cache: Cache
    layer: int
    part: dict[str, range]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


def pool_bytes(geometry: Geometry, side: ShardingSpec, rank: int, tokens: int) -> int:
    """What `Pool` would allocate."""
    return _lay_out(geometry, side, rank, tokens)[1]


class Pool:
    """Holds any one request of up to `tokens` tokens. `salt` varies the shuffle of the slots between sides."""

    def __init__(
        self, geometry: Geometry, side: ShardingSpec, rank: int, tokens: int, device: str = "cpu", salt: int = 0
    ) -> None:
        side.check(geometry)
        self.geometry, self.side, self.rank, self.device = geometry, side, rank, device
        self._salt, self._memory = salt, memory_on(device)
        self._groups, nbytes = _lay_out(geometry, side, rank, tokens)
        self.storage: Array = self._memory.zeros(max(nbytes, _REGION_ALIGNMENT))
        """All of the pool, as flat bytes."""
        self.table = kf.PageTable(
            [
                kf.LayerGroup(
                    group.name,
                    [self._buffer(group, region) for region in regions],
                    window=group.window,
                    tokens_per_entry=group.tokens_per_entry,
                )
                for group, regions in self._groups
            ]
        )
        self._memory.synchronize()

    def blocks(self, request: Request) -> dict[str, list[int]]:
        """The block tables to give to `send` or `receive`."""
        return {group.name: self._slots(group, regions, request).tolist() for group, regions in self._groups}

    def nbytes(self, request: Request) -> int:
        """The bytes that this rank holds of the request or, as a receiver, wants of it."""
        return sum(len(rows) * prod(r.shape[2:]) * ITEM_BYTES[r.cache.dtype] for r, _, rows, _ in self._walk(request))

    def fill(self, request: Request) -> None:
        """Writes the request as a prefill would."""
        for region, slots, rows, offsets in self._walk(request):
            self._view(region)[slots, rows] = self._values(region, request)[offsets]
        self._memory.synchronize()

    def clear(self) -> None:
        self.storage[:] = 0
        self._memory.synchronize()

    def verify(self, request: Request) -> str | None:
        """Compares every wanted byte, and says where the first wrong one is."""
        for region, slots, rows, offsets in self._walk(request):
            wrong = self._view(region)[slots, rows] != self._values(region, request)[offsets]
            if wrong.any():
                where = np.argwhere(self._memory.get(wrong))
                index, *inner = where[0].tolist()
                place = ", ".join(f"{axis} {region.part[axis][i]}" for axis, i in zip(region.part, inner, strict=True))
                return (
                    f"rank {self.rank}, layer {region.layer} {region.cache.role}: {len(where)} wrong items, "
                    f"the first in slot {int(slots[index])}, row {int(rows[index])}, {place}"
                )
        return None

    def strays(self, request: Request) -> str | None:
        """In a pool that was clear before it received just this request, finds a write where none is allowed."""
        for group, regions in self._groups:
            positions = writable(request, group, self.side, self.rank)
            allowed = np.zeros(regions[0].shape[:2], bool)
            allowed[self._locate(group, regions, request, positions)] = True
            forbidden = tuple(self._memory.put(index) for index in np.nonzero(~allowed))
            for region in regions:
                view = self._view(region)
                if (view if _left_alone(group, region, request) else view[forbidden]).any():
                    return f"rank {self.rank}, layer {region.layer} {region.cache.role}: written outside the request"
        return None

    def _walk(self, request: Request) -> Iterator[tuple[_Region, Array, Array, Array]]:
        """Each buffer, with the slot, the row and the pattern's offset of each wanted entry."""
        for group, regions in self._groups:
            positions, entries = wanted(request, group, self.side, self.rank)
            indexes = *self._locate(group, regions, request, positions), entry_offsets(request.seed, entries)
            slots, rows, offsets = (self._memory.put(index) for index in indexes)
            yield from ((r, slots, rows, offsets) for r in regions if not _left_alone(group, r, request))

    def _locate(
        self, group: CacheGroup, regions: list[_Region], request: Request, positions: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The slot and the row of each local position."""
        blocks, rows = np.divmod(positions, self.side.rows(group))
        return self._slots(group, regions, request)[blocks], rows

    def _slots(self, group: CacheGroup, regions: list[_Region], request: Request) -> NDArray[np.int64]:
        evicted, count = _block_span(group, self.side, self.rank, request.tokens)
        shuffled = np.random.default_rng([request.seed, self._salt, self.rank]).permutation(regions[0].shape[0])
        return np.concatenate([np.full(evicted, -1, np.int64), shuffled[: count - evicted]])

    def _values(self, region: _Region, request: Request) -> Array:
        return entry_table(self.device, request.seed, region.cache, region.layer, region.part)

    def _view(self, region: _Region) -> Array:
        item = ITEM_BYTES[region.cache.dtype]
        return self._memory.view(self.storage, region.offset, region.shape, region.strides, item)

    def _buffer(self, group: CacheGroup, region: _Region) -> kf.Buffer:
        cache, view = region.cache, self._view(region)
        return kf.Buffer(
            view[:, 0] if group.state else view,
            axes=" ".join(["block" if group.state else "block token", *cache.axes]),
            layer=region.layer,
            role=cache.role,
            shards={cache.split: (region.part[cache.split].start, cache.axes[cache.split])} if cache.split else None,
            dtype=cache.dtype,
            optional=region.layer >= self.geometry.layers,
        )


def _left_alone(group: CacheGroup, region: _Region, request: Request) -> bool:
    return region.layer in request.absent_layers or (group.name, region.cache.role) in request.exclude


def _block_span(group: CacheGroup, side: ShardingSpec, rank: int, tokens: int) -> tuple[int, int]:
    """How many of the rank's blocks have left the window, and how many it has in all."""
    local, rows = side.entries(group, rank, tokens), side.rows(group)
    num_evicted = int(np.searchsorted(local, group.entries(tokens).start))
    return num_evicted // rows, _round_up(len(local), rows) // rows


def _lay_out(
    geometry: Geometry, side: ShardingSpec, rank: int, tokens: int
) -> tuple[list[tuple[CacheGroup, list[_Region]]], int]:
    """The regions of each group that the rank holds, and the size of the pool."""
    groups, end = [], 0
    for group in geometry.groups:
        _, num_blocks = _block_span(group, side, rank, tokens)
        if group.window:
            num_blocks = min(num_blocks, group.window // side.rows(group) + 2)
        num_slots = num_blocks + _SPARE_SLOTS
        unplaced = [
            _region(side, rank, group, cache, layer, num_slots)
            for cache in group.caches
            for layer in cache.layers
            if side.holds_layer(geometry, rank, layer)
        ]
        slot_bytes = sum(region.strides[0] for region in unplaced)
        regions, offset = [], end
        for region in sorted(unplaced, key=lambda region: region.layer):
            block_bytes, *inner = region.strides
            strides = (slot_bytes, *inner) if side.block_major else region.strides
            regions.append(region._replace(offset=offset, strides=strides))
            offset += block_bytes if side.block_major else block_bytes * num_slots
        end += _round_up(slot_bytes * num_slots, _REGION_ALIGNMENT)
        if regions:
            groups.append((group, regions))
    return groups, end


def _region(side: ShardingSpec, rank: int, group: CacheGroup, cache: Cache, layer: int, num_slots: int) -> _Region:
    """The region as it would be alone in a pool. In memory, NHD has the token axis first and HND last but one."""
    part = side.part(group, cache, rank)
    sizes, item = [len(span) for span in part.values()], ITEM_BYTES[cache.dtype]
    token_axis = 0 if side.layout == "NHD" else len(sizes) - 1
    in_memory = [*sizes[:token_axis], side.rows(group), *sizes[token_axis:]]
    strides = [prod(in_memory[axis + 1 :]) * item for axis in range(len(in_memory))]
    token_stride = strides.pop(token_axis)
    block_stride = _round_up(prod(in_memory) * item, _ALIGNMENT)
    return _Region(cache, layer, part, (num_slots, side.rows(group), *sizes), (block_stride, token_stride, *strides))


def _round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple
