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
    """Plans transfers between two deployments as Transceivers would, with no memory and no socket.

    Args:
        senders: The ranks of one sending DP group.
        receiver: The receiving rank.
        planner: A planner to force, or its id. By default one is selected as between real peers.
        describer: By default `DefaultCacheDescriber`.

    Attributes:
        planner: The receiver's instance of the selected planner.
        planner_id: Its id.
        skipped: The (layer, role) of the receiver's optional buffers that no sender has.

    Raises:
        PeerIncompatibleError: The two sides would refuse each other.
    """

    def __init__(
        self,
        senders: Sequence[RankInfo],
        receiver: RankInfo,
        planner: str | type[TransferPlanner] | None = None,
        describer: CacheDescriber | None = None,
    ) -> None:
        group = tuple(senders)
        ours = candidates(receiver, planner)
        accepted = []
        for sender in group:
            theirs = candidates(sender, planner)
            try:
                agreed = accept(sender, theirs, receiver, {name: ours[name].describe() for name in ours})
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
        """Plan one request, and return the plan for each sending rank that is read.

        Args:
            src_blocks: The block tables of each sender, indexed by its rank.
            dst_blocks: The receiver's block tables.
            tokens: The request's length.
            start: The first wanted token.
            stop: The end of the wanted tokens. By default `tokens`.
            exclude: The receiver's (group, role) views to leave alone.

        Raises:
            MissingDataError: A sender has no slot for a wanted token.
        """
        span = (0, tokens if stop is None else stop)
        return self._plans(
            src_blocks, dst_blocks, tokens, token_range=span, dst_start_token=start, dst_excluded=exclude
        )

    def _plans(
        self, src_blocks: Any, dst_blocks: Mapping[str, Int64s], num_tokens: int, /, **piece: Any
    ) -> dict[int, TransferPlan]:
        return {
            src.rank: plan_transfer(
                self._describer, self.planner, src, src_blocks[src.rank], dst_blocks, num_tokens, **piece
            )
            for src in self._sources
        }
