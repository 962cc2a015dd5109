"""The half of planning that sees one side: where a request lies in a rank's pools."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from kvferry.cache.blocks import Int64s
from kvferry.cache.layout import BufferLayout, CacheLayout, GroupLayout, View
from kvferry.planning.strides import offsets


@dataclass(slots=True)
class LayerGroupRows:
    """One pool view's blocks for one request. `slots[i]` is the slot of block i, or -1.

    Where `layers` is not None, only those layers are to be copied. Only a planner with `by_layer` set meets that.
    """

    group: GroupLayout
    role: str
    slots: Int64s
    layers: frozenset[int] | None = None

    @property
    def buffers(self) -> list[BufferLayout]:
        return [buffer for buffer in self.group.views[self.role] if self.layers is None or buffer.layer in self.layers]

    @property
    def ordinals(self) -> Int64s:
        """The blocks that have a slot."""
        return np.flatnonzero(self.slots >= 0)

    @property
    def addresses(self) -> Int64s:
        """[buffer, i]: the address of the slot of block `ordinals[i]`."""
        held = self.slots[self.slots >= 0]
        return np.array([buffer.address + offsets(buffer.form.block, held) for buffer in self.buffers], np.int64)

    @property
    def row_bytes(self) -> list[int]:
        """Each buffer's payload in one block."""
        return [buffer.form.row_bytes for buffer in self.buffers]

    @property
    def span(self) -> int:
        """The number of ordinals, with or without a slot."""
        return len(self.slots)


class CacheDescriber(ABC):
    """Pure: no socket and no memory access. Both sides must name the same `describer_id`."""

    describer_id: str

    @abstractmethod
    def rows(
        self, page_table: CacheLayout, blocks: Mapping[str, Int64s], excluded_views: Collection[View]
    ) -> list[LayerGroupRows]:
        """The rows of each pool view whose group is in `blocks`, and that is not excluded."""


class DefaultCacheDescriber(CacheDescriber):
    describer_id = "kvferry.default"

    def rows(
        self, page_table: CacheLayout, blocks: Mapping[str, Int64s], excluded_views: Collection[View]
    ) -> list[LayerGroupRows]:
        rows = []
        for group in page_table.groups:
            if group.name in blocks:
                slots = np.asarray(blocks[group.name], np.int64)
                rows += [LayerGroupRows(group, r, slots) for r in group.views if (group.name, r) not in excluded_views]
        return rows
