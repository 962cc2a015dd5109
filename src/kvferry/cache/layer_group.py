"""Buffers that share one block table."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

from kvferry.cache.buffer import Buffer
from kvferry.cache.layout import BufferLayout, CacheLayout, GroupLayout
from kvferry.errors import UsageError


class LayerGroup:
    """Buffers that share one block table.

    They must have the same number of blocks and of tokens per block, and must not overlap. Different groups may alias
    one storage. Each argument is also an attribute.

    Args:
        name: The group's key in `blocks`. It is local to the rank.
        buffers: All paged, or all recurrent state.
        window: For sliding-window attention: only the last `window` tokens are held and needed.
        tokens_per_entry: For a compressed cache: the token axis counts entries of this many tokens.
        cp_sharded: Whether context parallelism divides the tokens. If not, every cp rank holds all of them.

    Raises:
        UsageError: The buffers disagree, overlap, or repeat a layer and role.
    """

    def __init__(
        self,
        name: str,
        buffers: Iterable[Buffer],
        window: int | None = None,
        tokens_per_entry: int = 1,
        cp_sharded: bool = True,
    ) -> None:
        if not isinstance(buffers, Iterable):
            raise UsageError(f"group {name!r} needs a list of Buffers, not a {type(buffers).__name__}")
        self.name, self.buffers = name, tuple(buffers)
        self.window, self.tokens_per_entry, self.cp_sharded = window, tokens_per_entry, bool(cp_sharded)
        if not isinstance(name, str) or not all(isinstance(buffer, Buffer) for buffer in self.buffers):
            raise UsageError(f"group {name!r} needs a string for its name, and Buffers")
        for field, value in (("window", 1 if window is None else window), ("tokens_per_entry", tokens_per_entry)):
            if not isinstance(value, int | np.integer) or value < 1:
                raise UsageError(f"group {name!r}: {field} must be a whole number of at least 1, not {value!r}")
        self._layout: GroupLayout | None = None
        layouts = tuple(buffer._layout for buffer in self.buffers)
        if layouts:
            self._layout = GroupLayout(name, layouts, window and int(window), int(tokens_per_entry), self.cp_sharded)
            CacheLayout((self._layout,))  # refuses a repeated (layer, role)
            _refuse_overlap(name, layouts)


def _refuse_overlap(group: str, buffers: Iterable[BufferLayout]) -> None:
    earlier: list[tuple[BufferLayout, Any]] = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.address):
        if not buffer.form.extent:
            continue
        earlier = [(other, array) for other, array in earlier if other.address + other.form.extent > buffer.address]
        footprint = _footprint(buffer)
        for other, other_footprint in earlier:
            if np.shares_memory(footprint, other_footprint):
                raise UsageError(f"group {group!r}: {buffer} overlaps {other} in memory")
        earlier.append((buffer, footprint))


def _footprint(buffer: BufferLayout) -> Any:
    """An array over the buffer's bytes, for numpy's overlap test. Never read it: the address may be a GPU's."""
    shape, strides = zip(*buffer.form.digits, (buffer.form.itemsize, 1), strict=True)
    interface = {"version": 3, "typestr": "|u1", "data": (buffer.address, True), "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
