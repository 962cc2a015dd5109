"""The planner for any cache that a PageTable can describe."""

from collections.abc import Collection, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from kvferry.cache.blocks import Int64s
from kvferry.cache.layout import CacheLayout
from kvferry.cache.topology import Topology
from kvferry.native import _native
from kvferry.planning.describer import CacheDescriber, DefaultCacheDescriber, LayerGroupRows
from kvferry.planning.lanes import LaneSpec, compile_lanes
from kvferry.planning.matching import check_shared_buffers
from kvferry.planning.plan import LanePlan, TransferPlan
from kvferry.planning.planner import TransferPlanner
from kvferry.planning.rank_info import RankInfo
from kvferry.planning.shares import Share, assign

_Lanes = dict[tuple[str, str], _native.Lane]  # by the names of the sending and the receiving group


class DefaultTransferPlanner(TransferPlanner):
    """The planner for any cache and any parallelism. It implements all of `TransferPlanner`.

    It matches buffers once for each peer, and for each request pairs only slots and offsets within blocks. The core
    does that pairing without the GIL, unless a subclass overrides `pair`.
    """

    planner_id: ClassVar[str] = "kvferry.default"
    by_layer: ClassVar[bool] = True
    group_options: ClassVar[frozenset[str]] = frozenset({"sinks", "min_window"})
    _merges_rows: ClassVar[bool] = False

    def __init__(self, local: RankInfo) -> None:
        super().__init__(local)
        self._shares: dict[tuple[RankInfo, ...], dict[int, Share]] = {}
        self._sources: dict[RankInfo, _Lanes] = {}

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
        if src not in self._sources:
            self._sources[src] = _start_lanes(src, dst, self._lane_specs(src, dst))
        token_bounds = max(token_range[0], dst_start_token), token_range[1], prompt_len
        offered = _by_table(src.layout, src_rows)
        plan = LanePlan()
        for ours in _by_table(dst.layout, dst_rows):
            for theirs in offered:
                lane = self._sources[src].get((theirs.group, ours.group))
                if lane:
                    selection = ours.layers, theirs.other_views, ours.other_views
                    plan.add(*lane.plan(theirs.slots, ours.slots, token_bounds, selection))
        return plan

    def forget_peer(self, peer: RankInfo) -> None:
        def unrelated(ranks: Sequence[RankInfo]) -> bool:
            return all(rank.name != peer.name for rank in ranks)

        self._shares = {group: shares for group, shares in self._shares.items() if unrelated(group)}
        self._sources = {src: lanes for src, lanes in self._sources.items() if unrelated((src, *src.group))}

    def _assign(self, group: tuple[RankInfo, ...]) -> dict[int, Share]:
        if group not in self._shares:
            self._shares[group] = assign(self.local, group)
        return self._shares[group]

    def _lane_specs(self, src: RankInfo, dst: RankInfo) -> list[LaneSpec]:
        share = self._assign(src.group or (src,)).get(src.rank, {})
        return compile_lanes(src, dst, share, self._merges_rows)


def core_lanes(describer: CacheDescriber, planner: TransferPlanner, src: RankInfo) -> list[LaneSpec] | None:
    """The lanes with which the core can plan the offers of `src`. None if a plug-in overrides `rows` or `pair`."""
    describes_as_usual = getattr(describer.rows, "__func__", None) is DefaultCacheDescriber.rows
    pairs_as_usual = getattr(planner.pair, "__func__", None) is DefaultTransferPlanner.pair
    if describes_as_usual and pairs_as_usual and isinstance(planner, DefaultTransferPlanner):
        return planner._lane_specs(src, planner.local)
    return None


def _start_lanes(src: RankInfo, dst: RankInfo, specs: list[LaneSpec]) -> _Lanes:
    lanes = {}
    for spec in specs:
        lane = _native.Lane()
        lane.start(spec)
        lanes[src.layout.groups[spec.src_number].name, dst.layout.groups[spec.dst_number].name] = lane
    return lanes


class _Table(NamedTuple):
    group: str
    slots: bytes
    layers: list[int] | None
    other_views: list[int]  # those of the group that do not use this table


def _by_table(layout: CacheLayout, rows: Sequence[LayerGroupRows]) -> list[_Table]:
    """Neighbouring views that share a block table are planned together, so that their runs can merge."""
    tables: list[_Table] = []
    last_slots: Int64s | None = None
    for view in rows:
        name = view.group.name
        if view.slots is not last_slots or tables[-1].group != name:
            slots = np.asarray(view.slots, np.int64).tobytes()
            layers = None if view.layers is None else sorted(view.layers)
            tables.append(_Table(name, slots, layers, [layout.view_numbers[name, role] for role in view.group.views]))
            last_slots = view.slots
        tables[-1].other_views.remove(layout.view_numbers[name, view.role])
    return tables
