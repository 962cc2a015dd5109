"""A request's block tables and excluded views, checked against a page table."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvferry.cache.layout import Axis, GroupLayout, View
from kvferry.cache.page_table import PageTable
from kvferry.cache.topology import Topology
from kvferry.errors import UsageError
from kvferry.native import _native

log = logging.getLogger("kvferry")

Int64s = NDArray[np.int64]
Tables = dict[str, Int64s]
"""For each group, the slot of the rank's i-th block, or -1."""

NO_SLOTS: Int64s = np.empty(0, np.int64)


def check_slots(group: GroupLayout, slots: Int64s) -> None:
    if (slot := _native.stray_slot(slots, group.slots)) is not None:
        raise UsageError(f"blocks[{group.name!r}] has slot {slot}, but the group's slots are 0 to {group.slots - 1}")


class BlockChecker:
    """Turns a caller's `blocks` and `exclude` into private copies, or raises UsageError."""

    def __init__(self, table: PageTable, topology: Topology, rank: int) -> None:
        self._layout, self._topology, self._rank = table.layout, topology, rank
        self._names = {group.name for group in table.groups}
        self._views = {(group.name, role) for group in self._layout.groups for role in group.views}
        self._strict = topology.pp == 1  # a pipeline stage may be told of groups that only other stages have
        self._sharing = _sharing(self._layout.groups)
        self._warned: set[View] = set()

    def views(self, exclude: Iterable[View]) -> frozenset[View]:
        views = set()
        if exclude and not isinstance(exclude, Iterable):
            raise UsageError(f"exclude lists (group, role) pairs; it cannot be {exclude!r}")
        for view in exclude or ():
            if not isinstance(view, tuple | list) or len(view) != 2:
                raise UsageError(f"exclude lists (group, role) pairs, not {view!r}")
            if (view := (view[0], view[1])) in self._views:
                views.add(view)
            elif self._strict and self._views:
                raise UsageError(f"exclude names {view}, but the pool views are {sorted(self._views)}")
            elif view[0] in self._layout.by_name and view not in self._warned:
                self._warned.add(view)
                log.warning("exclude names %s, which this pipeline stage lacks: it has %s", view, sorted(self._views))
        return frozenset(views)

    def tables(self, blocks: Mapping[str, Any]) -> Tables:
        if not isinstance(blocks, (dict, Mapping)):
            raise UsageError(f"blocks maps group names to slots; it cannot be a {type(blocks).__name__}")
        tables = {}
        for name, given in blocks.items():
            if group := self._layout.by_name.get(name):
                tables[name] = _as_slots(name, given)
                check_slots(group, tables[name])
            elif self._strict and self._views and name not in self._names:
                raise UsageError(f"blocks names group {name!r}, but the groups are {sorted(self._names)}")
        return tables

    def live(self, excluded: frozenset[View]) -> Iterable[GroupLayout]:
        """The groups that are not wholly excluded."""
        if not excluded:
            return self._layout.groups
        return [g for g in self._layout.groups if any((g.name, role) not in excluded for role in g.views)]

    def covering(self, group: GroupLayout, tables: Tables, tokens: int) -> Int64s:
        """The group's table without its spare blocks."""
        slots = tables.get(group.name, NO_SLOTS)
        needed = -(-self._held(group, tokens // group.tokens_per_entry) // group.rows) if group.rows else 1
        if len(slots) < needed:
            raise UsageError(f"blocks[{group.name!r}] has {len(slots)} blocks, but {tokens} tokens need {needed}")
        return slots[:needed]

    def refuse_repeats(self, tables: Tables, start: int, tokens: int) -> None:
        """Two wanted blocks in one slot would overwrite each other. Blocks before `start` may share one."""
        for groups in self._sharing:
            wanted = [tables[g.name][self._first(g, start, tokens) :] for g in groups if g.name in tables]
            if wanted:
                slots = wanted[0] if len(wanted) == 1 else np.concatenate(wanted)
                if (slot := _native.repeated_slot(slots, max(group.slots for group in groups))) is not None:
                    names = " and ".join(f"blocks[{group.name!r}]" for group in groups)
                    raise UsageError(f"{names} has slot {slot} twice{', in one storage' * (len(groups) > 1)}")

    def _first(self, group: GroupLayout, start: int, tokens: int) -> int:
        oldest = max(start // group.tokens_per_entry, group.oldest(tokens))
        return self._held(group, oldest) // group.rows if group.rows and oldest else 0

    def _held(self, group: GroupLayout, entries: int) -> int:
        return entries if self._topology.cp == 1 else group.held(entries, self._topology, self._rank)


def _sharing(groups: Iterable[GroupLayout]) -> list[tuple[GroupLayout, ...]]:
    """Each group, with those whose slot n is the same memory as its own."""
    users: dict[tuple[int, Axis], dict[str, GroupLayout]] = defaultdict(dict)
    for group in groups:
        for buffer in group.buffers:
            if buffer.form.extent:
                users[buffer.address, buffer.form.block][group.name] = group
    distinct = {tuple(named): tuple(named.values()) for named in users.values()}
    return [same for names, same in distinct.items() if not any(set(names) < set(other) for other in distinct)]


def _as_slots(name: str, given: Any) -> Int64s:
    """A lone number is a table of one slot."""
    try:
        if type(given) is not list:
            given = given.tolist() if hasattr(given, "tolist") else given
            if isinstance(given, Set | Mapping | bytes):
                raise TypeError(f"it is a {type(given).__name__}")
            given = list(given) if isinstance(given, Iterable) else [given]
        if given and isinstance(given[0], bool):
            raise TypeError("it is a mask")
        return np.frombuffer(_native.pack_slots(given), np.int64)
    except (TypeError, OverflowError) as error:
        raise UsageError(f"blocks[{name!r}] must be a flat list of whole numbers: {error}") from None
