"""A page table as plain data: what planners see, and what crosses the wire. Nothing here touches memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from msgspec import Struct, structs

from kvferry.cache.topology import Topology
from kvferry.errors import UsageError

View = tuple[str, str]
"""A pool view: (group name, role)."""

_MAX_ADDRESS = 1 << 60
_MAX_ROWS = 1 << 24
_MAX_TOKENS = 1 << 40


class Axis(Struct, frozen=True, array_like=True):
    """A named axis of a buffer, which holds indices [start, start + size) of the model's `total`.

    `digits` has a (count, byte stride) for each dimension that the axis is split into, outer to inner.
    """

    name: str
    digits: tuple[tuple[int, int], ...]
    start: int
    total: int

    @property
    def size(self) -> int:
        return math.prod(count for count, _ in self.digits)


class Form(Struct, frozen=True, array_like=True, dict=True, cache_hash=True):
    """A buffer's dtype, axes and strides: all but its address. Most layers share one."""

    dtype: str
    itemsize: int
    block: Axis
    token: Axis | None
    axes: tuple[Axis, ...]

    def __post_init__(self) -> None:
        if self.itemsize < 1 or len(self.digits) > 16 or any(min(digit) < 0 for digit in self.digits):
            raise UsageError("it has negative strides or more than 16 dimensions")
        if self.block.size < 1 or not 1 <= (self.token.size if self.token else 1) <= _MAX_ROWS:
            raise UsageError(f"it needs at least one block, of 1 to {_MAX_ROWS} tokens")
        for axis in self.axes:
            if not 0 <= axis.start <= axis.total - axis.size:
                held = f"{axis.start} to {axis.start + axis.size}"
                raise UsageError(f"its shard of axis {axis.name!r}, {held}, does not lie within {axis.total}")

    @cached_property
    def digits(self) -> list[tuple[int, int]]:
        """The (count, byte stride) of every dimension."""
        return [digit for axis in (self.block, self.token, *self.axes) if axis for digit in axis.digits]

    @cached_property
    def extent(self) -> int:
        """Bytes from the first element to the end of the last."""
        if any(count == 0 for count, _ in self.digits):
            return 0
        return self.itemsize + sum((count - 1) * stride for count, stride in self.digits)

    @cached_property
    def row_bytes(self) -> int:
        """The bytes of data in one block."""
        return self.itemsize * math.prod(axis.size for axis in (self.token, *self.axes) if axis)


class BufferLayout(Struct, frozen=True, array_like=True):
    """A `Buffer` as plain data."""

    layer: int
    role: str
    address: int
    form: Form
    optional: bool

    def __post_init__(self) -> None:
        if self.layer < 0 or not 0 <= self.address < _MAX_ADDRESS - self.form.extent:
            raise UsageError("its layer or address is out of range")

    def __str__(self) -> str:
        return f"layer {self.layer} {self.role!r}"


class GroupLayout(Struct, frozen=True, array_like=True, dict=True):
    """A `LayerGroup` as plain data."""

    name: str
    buffers: tuple[BufferLayout, ...]
    window: int | None
    tokens_per_entry: int
    cp_sharded: bool
    sinks: int = 0
    min_window: int | None = None
    own_length: bool = False

    def __post_init__(self) -> None:
        where = f"group {self.name!r}"
        if not self.buffers or not 1 <= self.tokens_per_entry <= _MAX_ROWS or (self.window or 1) < 1:
            raise UsageError(f"{where} needs buffers, and a window and tokens_per_entry of at least 1")
        for buffer in self.buffers:
            slots = buffer.form.block.size
            rows = buffer.form.token.size if buffer.form.token else 0
            if (slots, rows) != (self.slots, self.rows):
                raise UsageError(
                    f"{where}: {buffer} has {slots} blocks of {rows or 'no'} tokens, but {self.buffers[0]} has "
                    f"{self.slots} of {self.rows or 'no'}; buffers that share a block table must agree"
                )
        if not self.rows and (self.window or self.tokens_per_entry > 1):
            raise UsageError(f"{where}: {self.buffers[0]} has no token axis, so no window or tokens_per_entry")
        if not self.rows and (self.min_window or self.own_length):
            raise UsageError(f"{where}: {self.buffers[0]} has no token axis, so no min_window or own_length")
        widest = self.window or _MAX_TOKENS
        if self.min_window is not None and not 1 <= self.min_window <= widest:
            raise UsageError(f"{where}: min_window must lie between 1 and {widest}, not {self.min_window}")
        if not 0 <= self.sinks <= _MAX_TOKENS:
            raise UsageError(f"{where}: sinks must lie between 0 and {_MAX_TOKENS}, not {self.sinks}")
        if self.sinks and not self.window and not self.min_window:
            raise UsageError(f"{where} has sinks but no window, and without one it keeps all its tokens anyway")

    @cached_property
    def slots(self) -> int:
        """The number of blocks in the pool."""
        return self.buffers[0].form.block.size

    @cached_property
    def rows(self) -> int:
        """Entries in a block; 0 for recurrent state."""
        token = self.buffers[0].form.token
        return token.size if token else 0

    @cached_property
    def views(self) -> dict[str, tuple[BufferLayout, ...]]:
        """The buffers of each role."""
        roles = dict.fromkeys(buffer.role for buffer in self.buffers)
        return {role: tuple(buffer for buffer in self.buffers if buffer.role == role) for role in roles}

    def stripe(self, topology: Topology) -> tuple[int, int]:
        """How context parallelism divides the entries, as (ways, run): entry e is on cp_rank `e // run % ways`."""
        if topology.cp == 1 or not self.cp_sharded or not self.rows:
            return 1, self.rows
        run, rest = divmod(topology.cp_interleave or self.rows * self.tokens_per_entry, self.tokens_per_entry)
        if rest:
            raise UsageError(
                f"group {self.name!r}: cp_interleave {topology.cp_interleave} would split its entries of "
                f"{self.tokens_per_entry} tokens; use a multiple, or cp_sharded=False"
            )
        return topology.cp, run


class CacheLayout(Struct, frozen=True, array_like=True, dict=True):
    """A `PageTable` as plain data. Groups with no buffers are left out."""

    groups: tuple[GroupLayout, ...]

    def __post_init__(self) -> None:
        names: set[str] = set()
        seen: set[tuple[int, str]] = set()
        for group in self.groups:
            if group.name in names:
                raise UsageError(f"two groups are named {group.name!r}")
            names.add(group.name)
            for buffer in group.buffers:
                if (buffer.layer, buffer.role) in seen:
                    raise UsageError(f"{buffer} is described twice")
                seen.add((buffer.layer, buffer.role))

    @cached_property
    def by_name(self) -> dict[str, GroupLayout]:
        return {group.name: group for group in self.groups}

    @cached_property
    def index(self) -> dict[tuple[int, str], tuple[GroupLayout, BufferLayout]]:
        """Each buffer and its group, by (layer, role)."""
        return {(buffer.layer, buffer.role): (group, buffer) for group in self.groups for buffer in group.buffers}

    @cached_property
    def layers(self) -> frozenset[int]:
        return frozenset(layer for layer, _ in self.index)

    @cached_property
    def view_numbers(self) -> dict[View, int]:
        """The numbers by which the core and the wire name pool views."""
        views = ((group.name, role) for group in self.groups for role in group.views)
        return {view: number for number, view in enumerate(views)}

    def spans(self) -> Iterator[tuple[int, int]]:
        """(address, size) of each buffer that is not empty."""
        return ((buffer.address, buffer.form.extent) for _, buffer in self.index.values() if buffer.form.extent)

    @cached_property
    def regions(self) -> list[tuple[int, int]]:
        """The (address, size) of each contiguous range of memory that the buffers span."""
        return join_spans(self.spans())

    def moved(self, locate: Callable[[int, int], int]) -> "CacheLayout":
        """The same layout with each (address, size) mapped to another address."""

        def move(buffer: BufferLayout) -> BufferLayout:
            size = buffer.form.extent
            return structs.replace(buffer, address=locate(buffer.address, size) if size else 0)

        return CacheLayout(tuple(structs.replace(g, buffers=tuple(map(move, g.buffers))) for g in self.groups))


def join_spans(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """(address, size) in address order, joined where they touch."""
    joined: list[tuple[int, int]] = []
    for address, size in sorted(spans):
        if joined and address <= sum(joined[-1]):
            first, known = joined.pop()
            address, size = first, max(known, address + size - first)
        joined.append((address, size))
    return joined
