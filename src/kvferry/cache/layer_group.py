"""Buffers that share one block table."""

from collections.abc import Iterable

import numpy as np

from kvferry.cache.buffer import Buffer
from kvferry.cache.layout import CacheLayout, GroupLayout
from kvferry.cache.overlap import find_overlap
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
        sinks: The first `sinks` tokens are held and needed too, beside the window.
        min_window: A receiver needs only the last `min_window` tokens. It gets the rest of its window, or of the
            prompt if it has none, as far as the sender holds it.
        own_length: Whether its tokens are others than the prompt's, as with cross-attention. `send` and `receive`
            then take their number in `lengths`.

    Raises:
        UsageError: The buffers disagree, overlap, or repeat a layer and role, or an option does not fit them.
    """

    def __init__(
        self,
        name: str,
        buffers: Iterable[Buffer],
        window: int | None = None,
        tokens_per_entry: int = 1,
        cp_sharded: bool = True,
        *,
        sinks: int = 0,
        min_window: int | None = None,
        own_length: bool = False,
    ) -> None:
        if not isinstance(buffers, Iterable):
            raise UsageError(f"group {name!r} needs a list of Buffers, not a {type(buffers).__name__}")
        self.name, self.buffers = name, tuple(buffers)
        if not isinstance(name, str) or not all(isinstance(buffer, Buffer) for buffer in self.buffers):
            raise UsageError(f"group {name!r} needs a string for its name, and Buffers")
        self.window = None if window is None else self._whole("window", window)
        self.min_window = None if min_window is None else self._whole("min_window", min_window)
        self.tokens_per_entry = self._whole("tokens_per_entry", tokens_per_entry)
        self.sinks = self._whole("sinks", sinks, least=0)
        if not isinstance(own_length, bool):
            raise UsageError(f"group {name!r}: own_length is True or False; a request's length goes in `lengths`")
        self.cp_sharded, self.own_length = bool(cp_sharded), own_length
        self._layout = self._describe() if self.buffers else None

    def _whole(self, field: str, value: object, least: int = 1) -> int:
        if not isinstance(value, int | np.integer) or value < least:
            raise UsageError(f"group {self.name!r}: {field} must be a whole number of at least {least}, not {value!r}")
        return int(value)

    def _describe(self) -> GroupLayout:
        layout = GroupLayout(
            name=self.name,
            buffers=tuple(buffer._layout for buffer in self.buffers),
            window=self.window,
            tokens_per_entry=self.tokens_per_entry,
            cp_sharded=self.cp_sharded,
            sinks=self.sinks,
            min_window=self.min_window,
            own_length=self.own_length,
        )
        CacheLayout((layout,))  # refuses a repeated (layer, role)
        if overlap := find_overlap(layout.buffers):
            earlier, later = overlap
            raise UsageError(f"group {self.name!r}: {later} overlaps {earlier} in memory")
        return layout
