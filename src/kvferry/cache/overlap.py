"""Whether two buffers share a byte. Engines interleave their layers, so that address ranges alone do not tell."""

import itertools
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from kvferry.cache.layout import BufferLayout

Overlap = tuple[BufferLayout, BufferLayout]


class _Footprint(NamedTuple):
    """The bytes of a buffer, or of the first step along its outer dimensions."""

    buffer: BufferLayout
    digits: list[tuple[int, int]]  # (count, byte stride), the widest stride first

    @property
    def end(self) -> int:
        last = sum((count - 1) * stride for count, stride in self.digits)
        return self.buffer.address + last + self.buffer.form.itemsize

    def array(self) -> Any:
        """An array for numpy's overlap test. Never read it: the address may be a GPU's."""
        shape, strides = zip(*self.digits, (self.buffer.form.itemsize, 1), strict=True)
        data = (self.buffer.address, True)
        interface = {"version": 3, "typestr": "|u1", "data": data, "shape": shape, "strides": strides}
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def find_overlap(buffers: Iterable[BufferLayout]) -> Overlap | None:
    """Two buffers that share a byte, in address order, if there are any."""
    footprints = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.address):
        if buffer.form.extent:
            digits = [(count, stride) for count, stride in buffer.form.digits if count > 1]
            footprints.append(_Footprint(buffer, sorted(digits, key=lambda digit: -digit[1])))
    return _search(footprints)


def _search(footprints: list[_Footprint]) -> Overlap | None:
    for cluster in _clusters(footprints):
        first_step = _first_step(cluster)
        if overlap := _search(first_step) if first_step else _compare_all(cluster):
            return overlap
    return None


def _clusters(footprints: list[_Footprint]) -> list[list[_Footprint]]:
    """The runs of two or more whose address ranges reach into each other."""
    clusters: list[list[_Footprint]] = []
    end = 0
    for footprint in footprints:
        if footprint.buffer.address >= end:
            clusters.append([])
        clusters[-1].append(footprint)
        end = max(end, footprint.end)
    return [cluster for cluster in clusters if len(cluster) > 1]


def _first_step(cluster: list[_Footprint]) -> list[_Footprint] | None:
    """If all repeat at one outer stride and their first steps fit in it together, those steps decide for the rest."""
    strides = {footprint.digits[0][1] if footprint.digits else 0 for footprint in cluster}
    steps = [_Footprint(buffer, digits[1:]) for buffer, digits in cluster]
    span = max(step.end for step in steps) - cluster[0].buffer.address
    return steps if len(strides) == 1 and span <= min(strides) else None


def _compare_all(cluster: list[_Footprint]) -> Overlap | None:
    arrays = [(footprint.buffer, footprint.array()) for footprint in cluster]
    for (earlier, earlier_array), (later, later_array) in itertools.combinations(arrays, 2):
        if np.shares_memory(earlier_array, later_array):
            return earlier, later
    return None
