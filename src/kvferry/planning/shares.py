"""Which sending rank supplies which box of each buffer, so that every byte has exactly one source."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kvferry.cache.layout import Form
from kvferry.planning.rank_info import RankInfo

Box = tuple[tuple[str, int, int], ...]
"""A part of a buffer: (axis name, start, stop) for each axis, in the whole model's indices."""

Share = dict[tuple[int, str], list[Box]]
"""The boxes that one sending rank supplies, by (layer, role)."""


class _Holder(NamedTuple):
    """A sending rank that holds a part of a buffer."""

    rank: int
    form: Form
    cp_ways: int  # the number of cp ranks that divide its tokens


def assign(receiver: RankInfo, senders: Sequence[RankInfo]) -> dict[int, Share]:
    """The share of each sending rank that is read. Raises ValueError where the senders' shards leave a gap."""
    holders: dict[tuple[int, str], list[_Holder]] = defaultdict(list)
    for sender in senders:
        for group in sender.layout.groups:
            cp_ways, _ = group.stripe(sender.topology)
            for buffer in group.buffers:
                holders[buffer.layer, buffer.role].append(_Holder(sender.rank, buffer.form, cp_ways))
    alike: dict[tuple[Form, tuple[_Holder, ...]], list[tuple[int, str]]] = defaultdict(list)
    for key, (_, buffer) in receiver.layout.index.items():
        if key in holders and buffer.form.extent:
            alike[buffer.form, tuple(holders[key])].append(key)

    shares: dict[int, Share] = defaultdict(lambda: defaultdict(list))
    for (form, held), keys in alike.items():
        positions = {layer: n for n, layer in enumerate(sorted({layer for layer, _ in keys}))}
        reader, num_readers = _place_among_readers(receiver, form)
        for box, replicas in _boxes(form, held, f"layer {keys[0][0]} {keys[0][1]!r}"):
            for layer, role in keys:  # spread the (reader, layer) pairs evenly over the senders that have this box
                position = reader * len(positions) + positions[layer]
                source = replicas[position * len(replicas) // (num_readers * len(positions))]
                shares[source][layer, role].append(box)
    return dict(shares)


def _place_among_readers(receiver: RankInfo, form: Form) -> tuple[int, int]:
    """This rank's index among the receiving ranks that want the same bytes of a request, and their number."""
    topology = receiver.topology
    fraction = math.prod(axis.size / axis.total for axis in form.axes if axis.total)
    group_tp = topology.tp // topology.dp
    num_readers = max(1, round(group_tp * fraction))
    return topology.tp_rank(receiver.rank) % group_tp % num_readers, num_readers


def _boxes(form: Form, holders: Sequence[_Holder], buffer: str) -> list[tuple[Box, list[int]]]:
    """Cut what is wanted at every shard's edge. A box is listed once for each cp rank, with the ranks that have it."""
    cp_ways = holders[0].cp_ways
    if any(holder.cp_ways != cp_ways for holder in holders):
        raise ValueError(f"{buffer}: cp_sharded differs among the sender's ranks")
    boxes = []
    for cp_rank in range(cp_ways):
        shards = {rank: _bounds(held) for rank, held, _ in holders if rank % cp_ways == cp_rank and held.extent}
        cuts = []
        for name, (start, stop) in _bounds(form).items():
            inner_edges = {edge for shard in shards.values() for edge in shard[name] if start < edge < stop}
            cuts.append([(name, *span) for span in itertools.pairwise([start, *sorted(inner_edges), stop])])
        for box in itertools.product(*cuts):
            ranks = [rank for rank, shard in shards.items() if _contains(shard, box)]
            if not ranks:
                gap = ", ".join(f"{name} {start} to {stop}" for name, start, stop in box)
                where = f" on cp rank {cp_rank}" if cp_ways > 1 else ""
                raise ValueError(f"{buffer}: coverage differs: the sender's shards leave a gap{where} ({gap})")
            boxes.append((box, ranks))
    return boxes


def _contains(shard: dict[str, tuple[int, int]], box: Box) -> bool:
    return all(shard[name][0] <= start and stop <= shard[name][1] for name, start, stop in box)


def _bounds(form: Form) -> dict[str, tuple[int, int]]:
    return {axis.name: (axis.start, axis.start + axis.size) for axis in form.axes if axis.total != 1}
