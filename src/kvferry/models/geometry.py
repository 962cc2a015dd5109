"""The shape of a whole model's cache, before any parallelism, block size or memory layout."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1, "uint8": 1, "nvfp4": 1}
"""Bytes in one item of each dtype. An `nvfp4` item is a byte that holds two values."""


@dataclass(frozen=True)
class Cache:
    """One role in some layers. `axes` gives the sizes of one entry: a token's, or a request's recurrent state."""

    role: str
    layers: tuple[int, ...]
    axes: dict[str, int]
    dtype: str
    split: str | None = None
    """The axis that tensor parallelism divides. Without one, every rank holds all of the cache."""

    @property
    def entry_bytes(self) -> int:
        """Bytes of one entry in one layer."""
        return prod(self.axes.values()) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class CacheGroup:
    """Caches that share a block table. A `state` group has one slot a request and no token axis."""

    name: str
    caches: tuple[Cache, ...]
    window: int | None = None
    tokens_per_entry: int = 1
    state: bool = False

    @property
    def entry_bytes(self) -> int:
        """Bytes of one entry in all layers."""
        return sum(cache.entry_bytes * len(cache.layers) for cache in self.caches)

    def entries(self, tokens: int) -> range:
        """The entries that exist, and are still needed, after `tokens` tokens."""
        if self.state:
            return range(1)
        first = max(0, tokens - self.window) if self.window else 0
        return range(first // self.tokens_per_entry, tokens // self.tokens_per_entry)


@dataclass(frozen=True)
class Geometry:
    """Layers numbered from `layers` upwards are draft (MTP) layers."""

    name: str
    layers: int
    groups: tuple[CacheGroup, ...]
    architecture: str | None = None
    stand_in: bool = False
    """The family is right, but the dimensions are not those of a published model."""
    kv_dtype: str = ""
    """The canonical name of the attention caches' dtype, never `auto`. Empty unless made from a config.json."""
    kv_dtype_source: str = ""
    """What chose it, in words that follow "from": `the settings`, `the model's dtype`, or a file and its key."""
    notices: tuple[str, ...] = ()
    """What a user should be told about how the geometry was found."""
    num_mtp_modules: int = 0
    """The checkpoint's modules for multi-token prediction, whether or not they run."""

    @property
    def all_notices(self) -> tuple[str, ...]:
        """`notices`, after one that says so if the dimensions are a stand-in."""
        if self.stand_in:
            return f"{self.name} has the right kind of cache, but not a published model's sizes", *self.notices
        return self.notices

    @property
    def draft_layers(self) -> range:
        """The numbers of the draft layers that have a cache."""
        last = max(layer for group in self.groups for cache in group.caches for layer in cache.layers)
        return range(self.layers, max(self.layers, last + 1))

    def nbytes(self, tokens: int) -> int:
        """Bytes that a request of `tokens` tokens holds, counting each once."""
        return sum(group.entry_bytes * len(group.entries(tokens)) for group in self.groups)


def key_value(layers: Iterable[int], heads: int, dim: int, dtype: str) -> tuple[Cache, ...]:
    """Plain attention's two caches."""
    numbers = tuple(layers)
    return tuple(Cache(role, numbers, {"head": heads, "dim": dim}, dtype, "head") for role in ("key", "value"))


def plain_geometry(name: str, layers: int, heads: int, dim: int, dtype: str = "bfloat16") -> Geometry:
    """A model with full attention and `heads` KV heads in every layer."""
    return Geometry(name, layers, (CacheGroup("full", key_value(range(layers), heads, dim, dtype)),))
