"""Buffers that share one block table."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

from kvferry.cache.buffer import Buffer
from kvferry.cache.layout import BufferLayout, CacheLayout, GroupLayout
from kvferry.errors import UsageError


class LayerGroup:
    """Buffers that share one block table. The name is local to the rank, and groups may alias one storage.

    With `window`, only the last `window` tokens are held and needed. With `tokens_per_entry`, the token axis counts
    entries of a compressed cache. With `cp_sharded=False`, every cp rank holds all tokens.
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
        if layouts := tuple(buffer._layout for buffer in self.buffers):
            self._layout = GroupLayout(name, layouts, window and int(window), int(tokens_per_entry), self.cp_sharded)
            CacheLayout((self._layout,))  # refuses a repeated (layer, role)
            _refuse_overlap(name, layouts)


def _refuse_overlap(group: str, buffers: Iterable[BufferLayout]) -> None:
    earlier: list[tuple[BufferLayout, Any]] = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.address):
        if not buffer.form.extent:
            continue
        earlier = [entry for entry in earlier if entry[0].address + entry[0].form.extent > buffer.address]
        shadow = _shadow(buffer)
        for other, other_shadow in earlier:
            if np.shares_memory(shadow, other_shadow):
                raise UsageError(f"group {group!r}: {buffer} overlaps {other} in memory")
        earlier.append((buffer, shadow))


def _shadow(buffer: BufferLayout) -> Any:
    """An array at the buffer's address, which may be on a GPU: for numpy's address arithmetic only."""
    shape, strides = zip(*buffer.form.digits, (buffer.form.itemsize, 1), strict=True)
    interface = {"version": 3, "typestr": "|u1", "data": (buffer.address, True), "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
