"""One layer's cache of one role, as a strided view with named axes."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kvferry.cache.array import Array, inspect
from kvferry.cache.layout import Axis, BufferLayout, Form
from kvferry.errors import UsageError

_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


class Buffer:
    """One layer's cache of one role, such as the keys of layer 3: a view of the engine's memory, with named axes.

    The memory is never copied, and the Buffer keeps it alive. Each argument is also an attribute.

    Args:
        data: A numpy array, a torch tensor or a DLPack object, with any strides that are not negative.
        axes: A name for each dimension, such as `"block head token dim"`. `block` indexes slots. `token` is the
            position in a block, and recurrent state has none. A repeated name is one axis split, outer to inner.
        layer: The layer's number in the whole model.
        role: What the buffer holds, such as `"key"`. The two sides' buffers match by layer and role.
        shards: (first index, total size) for each axis of which this rank holds a part, such as `{"head": (4, 8)}`.
        dtype: The name of the element type, where the array's own dtype does not say it. It must equal the peer's.
        optional: Whether the other side may lack this buffer, as with a draft layer.

    Raises:
        UsageError: `data` is not supported, or `axes` or `shards` do not fit it.
    """

    def __init__(
        self,
        data: Any,
        axes: str | Sequence[str],
        layer: int,
        role: str,
        shards: Mapping[str, tuple[int, int]] | None = None,
        dtype: str | None = None,
        optional: bool = False,
    ) -> None:
        try:
            if not isinstance(role, str) or not role:
                raise UsageError("role must be a string that is not empty")
            self._array = inspect(data)
            names = axes.split() if isinstance(axes, str) else list(axes)
            form = _form(self._array, names, dict(shards or {}), dtype)
            self._layout = BufferLayout(operator.index(layer), role, self._array.address, form, bool(optional))
        except (ValueError, TypeError) as error:
            raise UsageError(f"buffer of layer {layer} {role!r}: {error}") from None
        self.data, self.layer, self.role = data, self._layout.layer, role
        self.axes = " ".join(names)
        self.shards = dict(shards or {})
        self.dtype, self.optional = form.dtype, self._layout.optional

    def __repr__(self) -> str:
        return f"<Buffer {self._layout}: {self.dtype} {self.axes!r} {self._array.shape}>"


def _form(array: Array, names: list[str], shards: Mapping[str, tuple[int, int]], dtype: str | None) -> Form:
    if len(names) != len(array.shape):
        raise UsageError(f"{len(names)} axes are named ({' '.join(names)}), but its shape is {array.shape}")
    if "block" not in names:
        raise UsageError(f"none of its axes ({' '.join(names)}) is 'block'")
    for name, shard in shards.items():
        if name not in names or name in ("block", "token"):
            raise UsageError(f"shards names {name!r}, which is not one of its axes besides block and token")
        if np.shape(shard) != (2,):
            raise UsageError(f"the shard of {name!r} must be (first index, total), not {shard!r}")
    axes = {name: _axis(name, array, names, shards.get(name)) for name in sorted(set(names))}
    label = str(np.dtype(dtype) if isinstance(dtype, type) else dtype or array.dtype).removeprefix("torch.")
    block, token = axes.pop("block"), axes.pop("token", None)
    return Form(_DTYPE_ALIASES.get(label, label), array.itemsize, block, token, tuple(axes.values()))


def _axis(name: str, array: Array, names: list[str], shard: tuple[int, int] | None) -> Axis:
    """The dimensions called `name`, as one Axis. Those of size 1 are dropped, and contiguous neighbours are joined."""
    digits: list[tuple[int, int]] = []
    size = 1
    for other, count, stride in zip(names, array.shape, array.strides, strict=True):
        if other == name and count != 1:
            size *= count
            outer = digits.pop()[0] if digits and digits[-1][1] == count * stride else 1
            digits.append((outer * count, stride))
    start, total = map(operator.index, (0, size) if shard is None else shard)
    return Axis(name, tuple(digits) or ((1, 0),), start, total)
