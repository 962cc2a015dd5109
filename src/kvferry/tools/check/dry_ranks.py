"""The ranks of one instance, for planning. Describing a pool is slow, so ranks of one shape share a description."""

from copy import copy
from dataclasses import replace
from functools import cache

import numpy as np
from msgspec import structs

from kvferry.cache.layout import CacheLayout, Form
from kvferry.tools.synthetic.dry_plan import DryRank
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.rank_host import Instance

_Shards = dict[tuple[int, str], tuple[str, range]]
"""By layer and role, the axis that is split and a rank's part of it."""


class DryRanks:
    def __init__(self, instance: Instance, name: str) -> None:
        self._instance = instance
        self._name = name
        self._by_shape: dict[object, DryRank] = {}

    def holding(self, rank: int, request: Request) -> DryRank:
        """Equal to `DryRank(instance, rank, request, name)` for planning, and for its pool's `nbytes`."""
        side, shards = self._instance.side, self._shards(rank)
        stage, cp_rank = rank // (side.tp * side.cp), rank % side.cp
        shape = stage, cp_rank, tuple(len(part) for _, part in shards.values())
        if shape not in self._by_shape:
            self._by_shape[shape] = DryRank(self._instance, rank, request, self._name)
        dry = copy(self._by_shape[shape])
        dry.pool = copy(dry.pool)
        dry.pool.rank = rank
        dry.blocks = {group: np.array(slots, np.int64) for group, slots in dry.pool.blocks(request).items()}
        layout = _with_shards(dry.info.layout, shards)
        dry.info = replace(dry.info, layout=layout, rank=rank, name=f"{self._name} rank {rank}")
        return dry

    def _shards(self, rank: int) -> _Shards:
        shards = {}
        for group in self._instance.geometry.groups:
            for each in group.caches:
                if each.split:
                    part = self._instance.side.part(group, each, rank)[each.split]
                    shards.update({(layer, each.role): (each.split, part) for layer in each.layers})
        return shards


def _with_shards(layout: CacheLayout, shards: _Shards) -> CacheLayout:
    """The same memory, holding other shards of the same size."""

    @cache
    def moved(form: Form, name: str, part: range) -> Form:
        axes = (structs.replace(axis, start=part.start) if axis.name == name else axis for axis in form.axes)
        return structs.replace(form, axes=tuple(axes))

    groups = []
    for group in layout.groups:
        buffers = []
        for buffer in group.buffers:
            shard = shards.get((buffer.layer, buffer.role))
            buffers.append(structs.replace(buffer, form=moved(buffer.form, *shard)) if shard else buffer)
        groups.append(structs.replace(group, buffers=tuple(buffers)))
    return CacheLayout(tuple(groups))
