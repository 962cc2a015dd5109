"""A caller's counts, block tables and excluded views, in the form that the core takes. The core checks the slots."""

import logging
import operator
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvferry.cache.layout import View
from kvferry.cache.page_table import PageTable
from kvferry.cache.topology import Topology
from kvferry.errors import UsageError

log = logging.getLogger("kvferry")

Int64s = NDArray[np.int64]
Tables = dict[str, Int64s]
"""For each group, the slot of the rank's i-th block, or -1."""

NO_SLOTS: Int64s = np.empty(0, np.int64)


def is_from_builtin(error: Exception) -> bool:
    """Whether native code raised `error`, and not a signal handler, which would have left a frame of its own."""
    return error.__traceback__ is None or error.__traceback__.tb_next is None


def check_count(name: str, value: Any, most: int = 1 << 40) -> int:
    """Return `value` as an int from 0 to `most`, or raise UsageError."""
    if type(value) is not int:
        try:
            value = operator.index(value)
        except TypeError as error:
            if not is_from_builtin(error):
                raise
            raise UsageError(f"{name} must be a whole number, not {value!r}") from None
    if not 0 <= value <= most:
        raise UsageError(f"{name} must lie between 0 and {most}, not {value!r}")
    number: int = value
    return number


class BlockChecker:
    """Turns the group and view names that a caller gives into the core's numbers, or raises UsageError."""

    def __init__(self, table: PageTable, topology: Topology) -> None:
        self._groups = {group.name: number for number, group in enumerate(table.layout.groups)}
        self._names = {group.name for group in table.groups}
        self._own_length = {group.name for group in table.groups if group.own_length}
        self._views = table.layout.view_numbers
        # A pipeline stage may be told of groups that only other stages have.
        self._strict = topology.pp == 1 and bool(self._views)
        self._warned: set[View] = set()

    def views(self, exclude: Iterable[View]) -> list[int]:
        """The sorted numbers of the excluded views."""
        if not isinstance(exclude, Iterable):
            raise UsageError(f"exclude lists (group, role) pairs; it cannot be {exclude!r}")
        numbers = set()
        for given in exclude:
            if not isinstance(given, tuple | list) or len(given) != 2:
                raise UsageError(f"exclude lists (group, role) pairs, not {given!r}")
            view = (given[0], given[1])
            if view in self._views:
                numbers.add(self._views[view])
            elif self._strict:
                raise UsageError(f"exclude names {view}, but the pool views are {sorted(self._views)}")
            elif view[0] in self._groups and view not in self._warned:
                self._warned.add(view)
                log.warning("exclude names %s, which this pipeline stage lacks: it has %s", view, sorted(self._views))
        return sorted(numbers)

    def tables(self, blocks: Mapping[str, Any]) -> list[list[Any] | None]:
        """Each group's block table or None, by group number. The core checks the items: see `explain`."""
        if type(blocks) is not dict and not isinstance(blocks, Mapping):
            raise UsageError(f"blocks maps group names to slots; it cannot be a {type(blocks).__name__}")
        tables: list[list[Any] | None] = [None] * len(self._groups)
        for name, given in blocks.items():
            if name in self._groups:
                slots = given if type(given) is list else _as_list(name, given)
                if slots and type(slots[0]) is bool:
                    raise _not_slots(name, "it is a mask")
                tables[self._groups[name]] = slots
            elif self._strict and name not in self._names:
                raise UsageError(f"blocks names group {name!r}, but the groups are {sorted(self._names)}")
        return tables

    def lengths(self, lengths: Mapping[str, int]) -> list[int]:
        """The own length of each group or -1, by group number. The core checks that none is missing."""
        if not isinstance(lengths, Mapping):
            raise UsageError(f"lengths maps group names to numbers of tokens; it cannot be a {type(lengths).__name__}")
        numbers = [-1] * len(self._groups)
        for name, given in lengths.items():
            if name not in self._own_length and (self._strict or name in self._names):
                raise UsageError(
                    f"lengths names {name!r}, but the groups with own_length are {sorted(self._own_length)}"
                )
            num_tokens = check_count(f"lengths[{name!r}]", given)
            if name in self._groups:
                numbers[self._groups[name]] = num_tokens
        return numbers

    def explain(self, tables: list[list[Any] | None]) -> None:
        """For tables that the core could not read: raises UsageError if an item is no slot."""
        for name, slots in zip(self._groups, tables, strict=False):
            for slot in slots or ():
                try:
                    np.int64(operator.index(slot))
                except (TypeError, OverflowError) as error:
                    raise _not_slots(name, error) from None


def _as_list(name: str, given: Any) -> list[Any]:
    """A lone number is a table of one slot."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, Set | Mapping | bytes):
        raise _not_slots(name, f"it is a {type(given).__name__}")
    return list(given) if isinstance(given, Iterable) else [given]


def _not_slots(name: str, why: object) -> UsageError:
    return UsageError(f"blocks[{name!r}] must be a flat list of whole numbers: {why}")
