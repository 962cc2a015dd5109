"""A layout as the structs of csrc/planning/layout.h."""

from collections import defaultdict
from typing import Any

from kvferry.cache.layout import Axis, CacheLayout, GroupLayout
from kvferry.cache.topology import Topology


def native_group(layout: CacheLayout, group: GroupLayout, topology: Topology, rank: int) -> tuple[Any, ...]:
    ways, stripe = group.stripe(topology)
    return (
        group.name,
        group.slots,
        group.rows,
        group.window or 0,
        group.tokens_per_entry,
        ways,
        stripe,
        rank % ways,
        sorted({buffer.layer for buffer in group.buffers}),
        [layout.view_numbers[group.name, role] for role in group.views],
        group.sinks,
        group.min_window or 0,
        group.own_length,
    )


def native_layout(layout: CacheLayout, topology: Topology, rank: int) -> tuple[Any, ...]:
    groups = [native_group(layout, group, topology, rank) for group in layout.groups]
    return groups, sorted(layout.layers), _sharing(layout), layout.regions


def _sharing(layout: CacheLayout) -> list[list[int]]:
    """Each group's number, with those of the groups whose slot n is the same memory as its own."""
    users: dict[tuple[int, Axis], set[int]] = defaultdict(set)
    for number, group in enumerate(layout.groups):
        for buffer in group.buffers:
            if buffer.form.extent:
                users[buffer.address, buffer.form.block].add(number)
    distinct = dict.fromkeys(frozenset(numbers) for numbers in users.values())
    return [sorted(numbers) for numbers in distinct if not any(numbers < other for other in distinct)]
