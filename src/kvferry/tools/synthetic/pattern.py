"""The bytes of a synthetic request, as a function of the seed and the logical position alone.

An entry is a slice of one fixed table of noise, at an offset that a hash of (seed, layer, role, entry) picks. So any
rank on any device works out its own part with one gather, and nothing here knows of plans or of the other side.
"""

import zlib
from functools import lru_cache
from math import prod

import numpy as np
from numpy.typing import NDArray

from kvferry.models.geometry import ITEM_BYTES, Cache
from kvferry.tools.synthetic.memory import Array, memory_on

_OFFSETS = 2**19
_STEP = 4
_GOLDEN = 0x9E3779B97F4A7C15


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
