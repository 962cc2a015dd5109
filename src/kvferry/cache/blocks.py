"""A caller's counts, block tables and excluded views, in the form that the core takes. The core checks the slots."""

import logging
import operator
import sys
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

GivenTables = list[list[Any] | NDArray[np.integer] | None]
"""A caller's table or None for each group, by group number."""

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

    def tables(self, blocks: Mapping[str, Any], argument: str = "blocks") -> GivenTables:
        """Integer arrays are passed on uncopied. The core checks the items: see `explain`."""
        if type(blocks) is not dict and not isinstance(blocks, Mapping):
            raise UsageError(f"{argument} maps group names to slots; it cannot be a {type(blocks).__name__}")
        tables: GivenTables = [None] * len(self._groups)
        for name, given in blocks.items():
            if name in self._groups:
                slots = given if type(given) is list else _as_slots(argument, name, given)
                if type(slots) is list and slots and type(slots[0]) is bool:
                    raise _not_slots(argument, name, "it is a mask")
                tables[self._groups[name]] = slots
            elif self._strict and name not in self._names:
                raise UsageError(f"{argument} names group {name!r}, but the groups are {sorted(self._names)}")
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

    def explain(self, tables: GivenTables, argument: str = "blocks") -> None:
        """For tables that the core could not read: raises UsageError if an item is no slot."""
        for name, slots in zip(self._groups, tables, strict=False):
            for slot in () if slots is None else slots:
                try:
                    np.int64(operator.index(slot))
                except (TypeError, OverflowError) as error:
                    raise _not_slots(argument, name, error) from None


def _as_slots(argument: str, name: str, given: Any) -> list[Any] | NDArray[np.integer]:
    """A lone number is a table of one slot."""
    if _is_integer_tensor(given):
        given = np.from_dlpack(given)  # `numpy()` would leave the tensor unable to resize
    if type(given) is np.ndarray and given.ndim == 1 and given.dtype.kind in "iu":
        return given
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, Set | Mapping | bytes):
        raise _not_slots(argument, name, f"it is a {type(given).__name__}")
    return list(given) if isinstance(given, Iterable) else [given]


def _is_integer_tensor(given: Any) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return type(given) is tensor and given.is_cpu and str(given.dtype).startswith(("torch.int", "torch.uint"))


def _not_slots(argument: str, name: str, why: object) -> UsageError:
    return UsageError(f"{argument}[{name!r}] must be a flat list of whole numbers: {why}")
