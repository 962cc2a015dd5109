"""Which sending rank supplies which box of each buffer, so that every byte has exactly one source."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from kvferry.cache.layout import Form
from kvferry.planning.rank_info import RankInfo

Box = tuple[tuple[str, int, int], ...]
"""(axis name, start, stop), in global indices."""

Share = dict[tuple[int, str], list[Box]]
"""The boxes that one sending rank supplies, by (layer, role)."""

_Holder = tuple[int, Form, int]  # rank, form, and the number of cp ranks that share out its tokens


def assign(receiver: RankInfo, senders: Sequence[RankInfo]) -> dict[int, Share]:
    """Raises ValueError where the senders' shards leave a gap."""
    holders: dict[tuple[int, str], list[_Holder]] = defaultdict(list)
    for sender in senders:
        for group in sender.layout.groups:
            ways = group.stripe(sender.topology)[0]
            for buffer in group.buffers:
                holders[buffer.layer, buffer.role].append((sender.rank, buffer.form, ways))
    alike: dict[tuple[Form, tuple[_Holder, ...]], list[tuple[int, str]]] = defaultdict(list)
    for key, (_, buffer) in receiver.layout.index.items():
        if key in holders and buffer.form.extent:
            alike[buffer.form, tuple(holders[key])].append(key)

    shares: dict[int, Share] = defaultdict(lambda: defaultdict(list))
    for (form, held), keys in alike.items():
        layers = {layer: n for n, layer in enumerate(sorted({layer for layer, _ in keys}))}
        twin, twins = _twins(receiver, form)
        for box, ranks in _cells(form, held, f"layer {keys[0][0]} {keys[0][1]!r}"):
            for key in keys:  # replicas are dealt out to the twins, and each twin's replicas to runs of layers
                turn = (twin * len(layers) + layers[key[0]]) * len(ranks) // (twins * len(layers))
                shares[ranks[turn]][key].append(box)
    return dict(shares)


def _twins(receiver: RankInfo, form: Form) -> tuple[int, int]:
    """This rank's place among the receiving ranks that want the same bytes of a request, and their number."""
    topology = receiver.topology
    part = math.prod(axis.size / axis.total for axis in form.axes if axis.total)
    twins = max(1, round(topology.tp // topology.dp * part))
    return topology.tp_rank(receiver.rank) % twins, twins


def _cells(form: Form, holders: Sequence[_Holder], buffer: str) -> list[tuple[Box, list[int]]]:
    """Cut the wanted box at every shard's edge. A cell appears once for each cp rank's tokens, with its holders."""
    ways = holders[0][2]
    if any(holder[2] != ways for holder in holders):
        raise ValueError(f"{buffer}: cp_sharded differs among the sender's ranks")
    cells = []
    for cp_rank in range(ways):
        boxes = {rank: _bounds(held) for rank, held, _ in holders if rank % ways == cp_rank and held.extent}
        cuts = []
        for name, (start, stop) in _bounds(form).items():
            edges = {start, stop} | {edge for box in boxes.values() for edge in box[name] if start < edge < stop}
            cuts.append([(name, *span) for span in itertools.pairwise(sorted(edges))])
        for cell in itertools.product(*cuts):
            ranks = [r for r, box in boxes.items() if all(box[n][0] <= a and b <= box[n][1] for n, a, b in cell)]
            if not ranks:
                gap = ", ".join(f"{name} {start} to {stop}" for name, start, stop in cell)
                where = f" on cp rank {cp_rank}" if ways > 1 else ""
                raise ValueError(f"{buffer}: coverage differs: the sender's shards leave a gap{where} ({gap})")
            cells.append((cell, ranks))
    return cells


def _bounds(form: Form) -> dict[str, tuple[int, int]]:
    return {axis.name: (axis.start, axis.start + axis.size) for axis in form.axes if axis.total != 1}
