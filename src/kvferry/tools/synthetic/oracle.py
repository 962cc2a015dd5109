"""What a rank must hold of a synthetic request: which entries, and their bytes. The tools and the tests go by it.

An entry is a slice of one fixed table of noise, at an offset that a hash of (seed, layer, role, entry) picks. So any
rank on any device works out its own part with one gather, and nothing here knows of plans or of the other side.
"""

import zlib
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np
from numpy.typing import NDArray

from kvferry.models.geometry import ITEM_BYTES, Cache, CacheGroup
from kvferry.tools.synthetic.memory import Array, memory_on
from kvferry.tools.synthetic.sharding import ShardingSpec

_OFFSETS = 2**19
_STEP = 4
_GOLDEN = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Request:
    """`seed` picks both the data and the shuffle of the slots. `start` is a receiver's prefix hit."""

    tokens: int
    seed: int = 0
    start: int = 0
    exclude: tuple[tuple[str, str], ...] = ()
    """The (group, role) pairs that a receiver leaves alone."""
    absent_layers: tuple[int, ...] = ()
    """The draft layers that the sender lacks."""
    stop: int | None = None


def wanted(
    request: Request, group: CacheGroup, side: ShardingSpec, rank: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The entries that the rank must hold: their positions in its blocks, and their numbers in the request."""
    local = side.entries(group, rank, request.tokens)
    needed = group.entries(request.tokens)
    first, stop = needed.start, needed.stop
    if not group.state:
        first = max(first, request.start // group.tokens_per_entry)
        if request.stop is not None:
            stop = request.stop // group.tokens_per_entry
    positions = np.flatnonzero((local >= first) & (local < stop))
    return positions, local[positions]


def writable(request: Request, group: CacheGroup, side: ShardingSpec, rank: int) -> NDArray[np.int64]:
    """The positions that a receive may write: each block with a wanted entry, but for the prefix hit."""
    positions, _ = wanted(request, group, side, rank)
    if group.state or not len(positions):
        return positions
    num_rows = side.rows(group)
    local = side.entries(group, rank, request.tokens)
    prefix_end = int(np.searchsorted(local, request.start // group.tokens_per_entry))
    first_block, last_block = positions[0] // num_rows, positions[-1] // num_rows
    return np.arange(max(prefix_end, first_block * num_rows), (last_block + 1) * num_rows, dtype=np.int64)


def entry_offsets(seed: int, entries: NDArray[np.int64]) -> NDArray[np.int64]:
    """The row of `entry_table` that holds each entry's value."""
    mixed = (entries.astype(np.uint64) + np.uint64((seed + 1) * _GOLDEN % 2**64)) * np.uint64(_GOLDEN)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(_GOLDEN)
    return np.asarray((mixed >> np.uint64(32)) % np.uint64(_OFFSETS), np.int64)


def entry_table(device: str, seed: int, cache: Cache, layer: int, part: dict[str, range]) -> Array:
    """A view of the noise with axes (row, *cache.axes), narrowed to `part` of each axis."""
    sizes, item = list(cache.axes.values()), ITEM_BYTES[cache.dtype]
    strides = [prod(sizes[axis + 1 :]) * item for axis in range(len(sizes))]
    offset = zlib.crc32(f"{seed} {layer} {cache.role}".encode()) % _OFFSETS * _STEP
    offset += sum(part[name].start * stride for name, stride in zip(cache.axes, strides, strict=True))
    noise = _noise(device, 2 * _OFFSETS * _STEP + max(2**20, 1 << cache.entry_bytes.bit_length()))
    shape = [_OFFSETS, *(len(part[name]) for name in cache.axes)]
    return memory_on(device).view(noise, offset, shape, [_STEP, *strides], item)


@lru_cache(maxsize=16)
def _noise(device: str, nbytes: int) -> Array:
    """No byte is zero, so that none passes for one that was never written."""
    raw = np.random.PCG64(0).random_raw(nbytes // 8).view(np.uint8)
    return memory_on(device).put(np.maximum(raw, 1))
