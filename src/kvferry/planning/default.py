"""The planner for any cache: moving data is intersecting boxes."""

from collections.abc import Collection, Sequence
from typing import ClassVar

from kvferry.cache.blocks import Int64s
from kvferry.cache.topology import Topology
from kvferry.planning.describer import LayerGroupRows
from kvferry.planning.lane import Lane
from kvferry.planning.matching import check_shared_buffers
from kvferry.planning.plan import TransferPlan
from kvferry.planning.planner import TransferPlanner
from kvferry.planning.rank_info import RankInfo
from kvferry.planning.shares import Share, assign
from kvferry.planning.tiling import Tiling, widest_tile

_MAX_LANES = 1024  # a source; streaming by layer needs one for each set of layers

_Views = tuple[str, tuple[str, ...], frozenset[int] | None]  # group, roles, layers


class DefaultTransferPlanner(TransferPlanner):
    """Compiles a template once a peer, and for each request pairs only slots and row offsets."""

    planner_id: ClassVar[str] = "kvferry.default"
    by_layer: ClassVar[bool] = True

    def __init__(self, local: RankInfo) -> None:
        super().__init__(local)
        self._shares: dict[tuple[RankInfo, ...], dict[int, Share]] = {}
        self._sources: dict[RankInfo, _Source] = {}

    @classmethod
    def supports_deployment(cls, architecture: str | None, topology: Topology) -> bool:
        return True

    def check_peer(self, peer: RankInfo, description: bytes) -> None:
        check_shared_buffers(self.local, peer)

    def targets(self, group: Sequence[RankInfo]) -> Collection[int]:
        return sorted(self._assign(tuple(group)))

    def pair(
        self,
        src: RankInfo,
        dst: RankInfo,
        src_rows: Sequence[LayerGroupRows],
        dst_rows: Sequence[LayerGroupRows],
        token_range: tuple[int, int],
        prompt_len: int,
        dst_start_token: int,
    ) -> TransferPlan:
        if not (source := self._sources.get(src)):
            source = self._sources[src] = _Source(src, dst, self._assign(src.group or (src,)).get(src.rank, {}))
        start, stop = max(token_range[0], dst_start_token), token_range[1]
        parts, offered = [], _by_table(src_rows)
        for dst_views, dst_slots in _by_table(dst_rows):
            for src_views, src_slots in offered:
                if lane := source.lane(src_views, dst_views):
                    parts += lane.parts(src_slots, dst_slots, start, stop, prompt_len)
        return TransferPlan(parts)

    def forget_peer(self, peer: RankInfo) -> None:
        def unrelated(ranks: Sequence[RankInfo]) -> bool:
            return all(rank.name != peer.name for rank in ranks)

        self._shares = {group: shares for group, shares in self._shares.items() if unrelated(group)}
        self._sources = {src: source for src, source in self._sources.items() if unrelated((src, *src.group))}

    def _assign(self, group: tuple[RankInfo, ...]) -> dict[int, Share]:
        if group not in self._shares:
            self._shares[group] = assign(self.local, group)
        return self._shares[group]


class _Source:
    """All that is compiled for one sending rank."""

    def __init__(self, src: RankInfo, dst: RankInfo, share: Share) -> None:
        self._src, self._dst, self._share = src, dst, share
        self._lanes: dict[tuple[_Views, _Views], Lane | None] = {}
        self._tilings: dict[tuple[str, str], tuple[int, dict[int, Tiling]]] = {}

    def lane(self, src: _Views, dst: _Views) -> Lane | None:
        try:
            return self._lanes[src, dst]
        except KeyError:
            if len(self._lanes) >= _MAX_LANES:
                del self._lanes[next(iter(self._lanes))]
            return self._lanes.setdefault((src, dst), self._compile(src, dst))

    def _compile(self, src_views: _Views, dst_views: _Views) -> Lane | None:
        (src_name, src_roles, _), (dst_name, dst_roles, layers) = src_views, dst_views
        src_group, dst_group = self._src.layout.by_name[src_name], self._dst.layout.by_name[dst_name]
        matches = []
        for buffer in dst_group.buffers:
            if (layers is None or buffer.layer in layers) and buffer.role in dst_roles and buffer.role in src_roles:
                for box in self._share.get((buffer.layer, buffer.role), ()):
                    group, source = self._src.layout.index[buffer.layer, buffer.role]
                    if group is src_group:
                        matches.append((source, buffer, box))
        if not matches:
            return None
        sides = (self._src, src_group), (self._dst, dst_group)
        if (src_name, dst_name) not in self._tilings:
            tile = widest_tile(*sides)
            self._tilings[src_name, dst_name] = tile, {size: Tiling(*sides, size) for size in (tile, 1)}
        return Lane(*sides, matches, *self._tilings[src_name, dst_name])


def _by_table(rows: Sequence[LayerGroupRows]) -> list[tuple[_Views, Int64s]]:
    """Neighbouring views that share a block table are planned together, so that their runs can merge."""
    tables: list[tuple[_Views, Int64s]] = []
    for view in rows:
        roles: tuple[str, ...] = ()
        if tables and tables[-1][1] is view.slots and tables[-1][0][0] == view.group.name:
            roles = tables.pop()[0][1]
        tables.append(((view.group.name, (*roles, view.role), view.layers), view.slots))
    return tables
