"""A sending rank that this one reads: what the core must know of it, and the plans that Python makes for it."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from kvferry.cache.blocks import Tables
from kvferry.cache.layout import CacheLayout, View
from kvferry.cache.native_layout import native_layout
from kvferry.errors import KVFerryError
from kvferry.native import events
from kvferry.native.faults import to_fault
from kvferry.planning.default import core_lanes
from kvferry.planning.plan import to_native
from kvferry.planning.planner import TransferPlanner, plan_transfer
from kvferry.planning.rank_info import RankInfo
from kvferry.transfer.control.profile import Identity
from kvferry.transfer.recv.peer import Link, SenderConnection


class Target:
    def __init__(
        self,
        identity: Identity,
        planner: TransferPlanner,
        sender: SenderConnection,
        link: Link,
        group: tuple[RankInfo, ...],
    ) -> None:
        self._describer, self._planner = identity.describer, planner
        self._checksums = identity.profile.checksums or sender.profile.checksums
        self._src = replace(sender.info, layout=link.layout, group=group)
        # The sender sums its own blocks, so a check needs a second plan where the link reads them at other addresses.
        self._check_src = replace(sender.info, group=group) if self._checksums and not link.inlet.staged else None

    def spec(self) -> tuple[Any, ...]:
        """The TargetSpec of csrc/protocol/route.h."""
        src = self._src
        lanes = core_lanes(self._describer, self._planner, src)
        check_lanes = core_lanes(self._describer, self._planner, self._check_src) if self._check_src else None
        shared = _shared_buffers(src.layout, self._planner.local.layout)
        return native_layout(src.layout, src.topology, src.rank), shared, self._checksums, lanes, check_lanes

    def plan(self, need: events.NeedPlan) -> tuple[Any, ...]:
        """The Planned of csrc/protocol/recv_state.h."""
        began = time.perf_counter()
        try:
            parts = self._parts(self._src, need)
            check_parts = self._parts(self._check_src, need) if self._check_src else None
        except KVFerryError as error:
            return no_plan(error)
        except Exception as error:
            return no_plan(KVFerryError(f"planner {self._planner.planner_id} failed: {error!r}"))
        return parts, check_parts, time.perf_counter() - began, None

    def _parts(self, src: RankInfo, need: events.NeedPlan) -> list[tuple[Any, ...]]:
        ours = self._planner.local.layout
        start, stop, num_tokens = need.tokens
        layers, src_excluded, dst_excluded = need.selection
        plan = plan_transfer(
            self._describer,
            self._planner,
            src,
            _tables(src.layout, need.src_tables),
            _tables(ours, need.dst_tables),
            num_tokens,
            token_range=(start, stop),
            dst_start_token=need.dst_start,
            src_excluded=_views(src.layout, src_excluded),
            dst_excluded=_views(ours, dst_excluded),
            layers=None if layers is None else frozenset(events.numbers(layers)),
        )
        return to_native(plan)


def no_plan(error: KVFerryError) -> tuple[Any, ...]:
    """The Planned that fails a request."""
    return [], None, 0.0, to_fault(error)


def _shared_buffers(theirs: CacheLayout, ours: CacheLayout) -> list[tuple[Any, ...]]:
    their_numbers = {name: number for number, name in enumerate(theirs.by_name)}
    our_numbers = {name: number for number, name in enumerate(ours.by_name)}
    shared = []
    for (layer, role), (their_group, _) in theirs.index.items():
        if (layer, role) in ours.index:
            our_group, buffer = ours.index[layer, role]
            views = theirs.view_numbers[their_group.name, role], ours.view_numbers[our_group.name, role]
            groups = their_numbers[their_group.name], our_numbers[our_group.name]
            shared.append(((layer, role), *views, buffer.optional, *groups))
    return shared


def _tables(layout: CacheLayout, tables: list[bytes | None]) -> Tables:
    by_group = zip(layout.groups, tables, strict=True)
    return {group.name: np.frombuffer(slots, np.int64) for group, slots in by_group if slots is not None}


def _views(layout: CacheLayout, words: bytes) -> frozenset[View]:
    numbers = set(events.numbers(words))
    return frozenset(view for view, number in layout.view_numbers.items() if number in numbers)
