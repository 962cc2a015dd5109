"""Plans between two deployments, with no memory and no socket."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kvferry.cache.blocks import Int64s, check_count
from kvferry.cache.layout import View
from kvferry.errors import PeerIncompatibleError, UsageError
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
        lengths: Mapping[str, int] | None = None,
    ) -> dict[int, TransferPlan]:
        """Plan one request, and return the plan for each sending rank that is read.

        Args:
            src_blocks: The block tables of each sender, indexed by its rank.
            dst_blocks: The receiver's block tables.
            tokens: The request's length.
            start: The first wanted token.
            stop: The end of the wanted tokens. By default `tokens`.
            exclude: The receiver's (group, role) views to leave alone.
            lengths: The number of tokens in each of the receiver's groups with `own_length`.

        Raises:
            MissingDataError: A sender has no slot for a wanted token.
            UsageError: `lengths` lacks such a group.
        """
        span = (0, tokens if stop is None else stop)
        piece = {"token_range": span, "dst_start_token": start}
        return self._plans(src_blocks, dst_blocks, tokens, lengths or {}, exclude, piece)

    def _plans(
        self,
        src_blocks: Any,
        dst_blocks: Mapping[str, Int64s],
        num_tokens: int,
        lengths: Mapping[str, int],
        exclude: Collection[View],
        piece: Mapping[str, Any],
    ) -> dict[int, TransferPlan]:
        """`piece` has the arguments of `plan_transfer` that select a part of the prompt."""
        of_prompt, own_lengths = dict(dst_blocks), {}
        for group in self.planner.local.layout.groups:
            if group.own_length and of_prompt.pop(group.name, None) is not None:
                if group.name not in lengths:
                    raise UsageError(f"group {group.name!r} has a length of its own: give it in `lengths`")
                own_lengths[group.name] = check_count(f"lengths[{group.name!r}]", lengths[group.name])
        plans = {}
        for src in self._sources:
            plan = partial(
                plan_transfer, self._describer, self.planner, src, src_blocks[src.rank], dst_excluded=exclude
            )
            whole = plan(of_prompt, num_tokens, **piece)
            for name, length in own_lengths.items():
                whole = TransferPlan(whole.parts + plan({name: dst_blocks[name]}, length).parts)
            plans[src.rank] = whole
        return plans
