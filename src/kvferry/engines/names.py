"""The roles, axes, shards and layer numbers under which adapters describe a cache, so that two engines' buffers match.

The arrays here are torch tensors.
"""

from dataclasses import dataclass, field
from typing import Any

from kvferry import Buffer

Shards = dict[str, tuple[int, int]]

PACKED_FP8_LATENT = "fp8_ds_mla"
"""The dtype of DeepSeek's row of FP8 numbers, their float32 scales, and RoPE in bfloat16."""


@dataclass(frozen=True)
class Place:
    layer: int
    """The number in the whole model. Draft layers follow the model's own."""
    prefix: str = ""
    """Put before a role, it tells apart the caches of one layer, or those of two kinds of drafter."""
    is_draft: bool = False


@dataclass(frozen=True)
class View:
    """A Buffer that lacks its place in the model."""

    role: str
    data: Any
    axes: str
    shards: Shards = field(default_factory=dict)
    dtype: str | None = None

    def at(self, place: Place) -> Buffer:
        """The other side may lack a drafter."""
        role = place.prefix + self.role
        return Buffer(self.data, self.axes, place.layer, role, self.shards, self.dtype, optional=place.is_draft)


@dataclass(frozen=True)
class TensorParallel:
    """One of the ranks that divide a layer's heads."""

    rank: int
    size: int

    def even_shard(self, num_local: int) -> tuple[int, int]:
        """This rank's offset and the total, along an axis of which every rank has `num_local`."""
        return self.rank * num_local, self.size * num_local

    def head_shard(self, num_local: int, total: int) -> Shards | None:
        """With fewer KV heads than ranks, neighbouring ranks repeat a head. None if the numbers do not fit."""
        is_divided = num_local * self.size == total
        is_repeated = num_local == 1 and total > 0 and self.size % total == 0
        return {"head": (self.rank * total // self.size, total)} if is_divided or is_repeated else None


def key_value_views(keys: Any, values: Any, axes: str, shards: Shards, dtype: str | None) -> list[View]:
    return [View("key", keys, axes, shards, dtype), View("value", values, axes, shards, dtype)]


def planes(pages: Any, num_rows: int, widths: tuple[int, ...]) -> list[Any]:
    """For a last axis that holds one part of all its rows, then the next part: each part, as [..., row, width]."""
    parts = pages.split([num_rows * width for width in widths], -1)
    return [part.unflatten(-1, (num_rows, -1)) for part in parts]


def scaled_views(role: str, rows: Any, scales: Any, axes: str, dtype: str | None) -> list[View]:
    """Quantised rows whose scales lie apart from them, as an indexer's keys."""
    return [View(role, rows, axes, dtype=dtype), View(f"{role}_scale", scales, axes, dtype=dtype)]


def mamba2_views(conv: Any, ssm: Any, tp: TensorParallel, num_groups: int) -> list[View]:
    """`conv` is [block, channel, tap]. If the model has a single group, every rank holds all of B and C."""
    inner, side = _channels(conv, ssm)
    repeated = ("b", "c") if num_groups == 1 else ()
    return [*conv_views(conv, {"x": inner, "b": side, "c": side}, tp, repeated), matrix_view(ssm, tp)]


def delta_rule_views(conv: Any, ssm: Any, tp: TensorParallel) -> list[View]:
    """Gated delta and KDA. `conv` is [block, channel, tap]."""
    inner, side = _channels(conv, ssm)
    return [*conv_views(conv, {"q": side, "k": side, "v": inner}, tp), matrix_view(ssm, tp)]


def conv_views(conv: Any, sections: dict[str, int], tp: TensorParallel, repeated: tuple[str, ...] = ()) -> list[View]:
    """The channels are up to three projections. Each is sharded by itself, or `repeated` on every rank."""
    views = []
    for (name, width), data in zip(sections.items(), conv.split(list(sections.values()), 1), strict=True):
        shards = {} if name in repeated else {"channel": tp.even_shard(width)}
        views.append(View(f"conv.{name}", data, "block channel tap", shards))
    return views


def matrix_view(ssm: Any, tp: TensorParallel) -> View:
    return View("ssm", ssm, "block head dim state", {"head": tp.even_shard(ssm.shape[1])})


def _channels(conv: Any, ssm: Any) -> tuple[int, int]:
    """The width of the projection that feeds the matrix's rows, and of each of the two others."""
    inner = ssm.shape[1] * ssm.shape[2]
    return inner, (conv.shape[1] - inner) // 2
