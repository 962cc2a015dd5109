"""All the cache that one rank holds."""

from collections.abc import Callable, Iterable

from kvferry.cache.buffer import Buffer
from kvferry.cache.layer_group import LayerGroup
from kvferry.cache.layout import CacheLayout
from kvferry.errors import UsageError


class PageTable:
    """The description of all the cache that one rank holds.

    Args:
        groups: The rank's layer groups, all in host memory or all on one GPU. There may be none.

    Attributes:
        groups: The same groups, as a tuple.
        layout: The description as plain data, for `RankInfo` and planners.
        device: The CUDA ordinal, or None for host memory.

    Raises:
        UsageError: The buffers lie on several devices, or a group's name or a layer and role is repeated.
    """

    def __init__(self, groups: Iterable[LayerGroup]) -> None:
        self.groups = tuple(groups) if isinstance(groups, Iterable) else ()
        if not isinstance(groups, Iterable) or not all(isinstance(group, LayerGroup) for group in self.groups):
            raise UsageError("a PageTable takes a list of LayerGroups")
        self.layout = CacheLayout(tuple(group._layout for group in self.groups if group._layout))
        buffers = [buffer for group in self.groups for buffer in group.buffers]
        self.device = buffers[0]._array.device if buffers else None
        for buffer in buffers:
            if buffer._array.device != self.device:
                raise UsageError(f"{_place(buffer)}, but {_place(buffers[0])}; a PageTable lies on one device")
        self._unwritable = next((buffer._layout for buffer in buffers if not _writable(buffer)), None)
        self._send_checks: list[Callable[[], None]] = []  # of the links by which a receiver has mapped the pool


def _place(buffer: Buffer) -> str:
    device = buffer._array.device
    return f"{buffer._layout} is on {'the host' if device is None else f'cuda:{device}'}"


def _writable(buffer: Buffer) -> bool:
    form = buffer._layout.form
    broadcast = any(count > 1 and not stride for count, stride in form.digits)
    overlaps_itself = form.extent and (broadcast or form.extent < form.block.size * form.row_bytes)
    return buffer._array.writable and not overlaps_itself
