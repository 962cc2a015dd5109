"""Plans between two deployments, with no memory and no socket."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvferry.cache.blocks import Int64s
from kvferry.cache.layout import View
from kvferry.errors import PeerIncompatibleError
from kvferry.planning.describer import CacheDescriber, DefaultCacheDescriber
from kvferry.planning.plan import TransferPlan
from kvferry.planning.planner import TransferPlanner, plan_transfer
from kvferry.planning.rank_info import RankInfo
from kvferry.planning.registry import candidates
from kvferry.planning.selection import accept, select


class DryRun:
    """Settles on a planner as Transceivers would, or raises PeerIncompatibleError. `senders` is one DP group."""

    def __init__(
        self,
        senders: Sequence[RankInfo],
        receiver: RankInfo,
        planner: str | type[TransferPlanner] | None = None,
        describer: CacheDescriber | None = None,
    ) -> None:
        group, ours, accepted = tuple(senders), candidates(receiver, planner), []
        for sender in group:
            theirs = candidates(sender, planner)
            try:
                agreed = accept(sender, theirs, receiver, {name: p.describe() for name, p in ours.items()})
                accepted.append(accept(receiver, ours, sender, {name: theirs[name].describe() for name in agreed}))
            except ValueError as error:
                raise PeerIncompatibleError(str(error)) from error
        self.planner, targets, self.skipped = select(ours, group, accepted)
        self.planner_id = self.planner.planner_id
        self._describer = describer or DefaultCacheDescriber()
        self._sources = [replace(sender, group=group) for sender in group if sender.rank in targets]

    def plans(
        self,
        src_blocks: Mapping[int, Mapping[str, Int64s]] | Sequence[Mapping[str, Int64s]],
        dst_blocks: Mapping[str, Int64s],
        tokens: int,
        start: int = 0,
        stop: int | None = None,
        exclude: Collection[View] = (),
    ) -> dict[int, TransferPlan]:
        """What the receiver reads from each target. `src_blocks` is indexed by sending rank."""
        span = (0, tokens if stop is None else stop)
        return self._plans(
            src_blocks, dst_blocks, tokens, token_range=span, dst_start_token=start, dst_excluded=exclude
        )

    def _plans(
        self, src_blocks: Any, dst_blocks: Mapping[str, Int64s], tokens: int, /, **piece: Any
    ) -> dict[int, TransferPlan]:
        return {
            src.rank: plan_transfer(
                self._describer, self.planner, src, src_blocks[src.rank], dst_blocks, tokens, **piece
            )
            for src in self._sources
        }
