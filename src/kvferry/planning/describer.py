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
    """Where one request lies in one pool view, which is all the buffers of one group that have one role.

    Attributes:
        group: The group's layout.
        role: The role of the view's buffers.
        slots: `slots[i]` is the slot of the request's block i, or -1.
        layers: The only layers to copy, or None for all. It is set only for a planner with `by_layer`.
    """

    group: GroupLayout
    role: str
    slots: Int64s
    layers: frozenset[int] | None = None

    @property
    def buffers(self) -> list[BufferLayout]:
        """The view's buffers, within `layers`."""
        return [buffer for buffer in self.group.views[self.role] if self.layers is None or buffer.layer in self.layers]

    @property
    def ordinals(self) -> Int64s:
        """The numbers of the request's blocks that have a slot."""
        return np.flatnonzero(self.slots >= 0)

    @property
    def addresses(self) -> Int64s:
        """`addresses[b, i]` is the address of block `ordinals[i]` in `buffers[b]`."""
        held = self.slots[self.slots >= 0]
        return np.array([buffer.address + offsets(buffer.form.block, held) for buffer in self.buffers], np.int64)

    @property
    def row_bytes(self) -> list[int]:
        """The bytes of data in one block, for each of `buffers`."""
        return [buffer.form.row_bytes for buffer in self.buffers]

    @property
    def span(self) -> int:
        """The number of the request's blocks, with or without a slot."""
        return len(self.slots)


class CacheDescriber(ABC):
    """The base class of describers, which say where a request lies in one rank's pools.

    A describer must not use a socket or touch the cache's memory.

    Attributes:
        describer_id: Its name. Peers whose describers' names differ are refused.
    """

    describer_id: str

    @abstractmethod
    def rows(
        self, page_table: CacheLayout, blocks: Mapping[str, Int64s], excluded_views: Collection[View]
    ) -> list[LayerGroupRows]:
        """Return the rows of each pool view whose group is in `blocks` and that is not excluded.

        Args:
            page_table: The rank's `PageTable.layout`.
            blocks: The request's block table for each group.
            excluded_views: The (group, role) views to leave out.
        """


class DefaultCacheDescriber(CacheDescriber):
    """The describer that gives every view its group's block table unchanged. It implements `CacheDescriber`."""

    describer_id = "kvferry.default"

    def rows(
        self, page_table: CacheLayout, blocks: Mapping[str, Int64s], excluded_views: Collection[View]
    ) -> list[LayerGroupRows]:
        rows = []
        for group in page_table.groups:
            if group.name in blocks:
                slots = np.asarray(blocks[group.name], np.int64)
                roles = [role for role in group.views if (group.name, role) not in excluded_views]
                rows += [LayerGroupRows(group, role, slots) for role in roles]
        return rows
