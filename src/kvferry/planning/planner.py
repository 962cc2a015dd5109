"""The half of planning that sees both sides."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

from kvferry.cache.blocks import Int64s
from kvferry.cache.layout import View
from kvferry.cache.topology import Topology
from kvferry.planning.describer import CacheDescriber, LayerGroupRows
from kvferry.planning.plan import TransferPlan
from kvferry.planning.rank_info import RankInfo


class TransferPlanner(ABC):
    """Decides which bytes go where. Pure: no socket and no memory access.

    Each Transceiver makes one, for its `local` rank. Both sides run `describe` and `check_peer`; the receiver, which
    copies, runs the rest. Calls come one at a time.
    """

    planner_id: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    requirements: ClassVar[str] = ""
    """What `supports_deployment` asks for, in words, for the error when it says no."""
    by_layer: ClassVar[bool] = False
    """Whether `pair` honours `LayerGroupRows.layers`. If not, layers that stream are copied once all are ready."""

    def __init__(self, local: RankInfo) -> None:
        self.local = local

    @classmethod
    @abstractmethod
    def supports_deployment(cls, architecture: str | None, topology: Topology) -> bool:
        """Whether one side, seen alone, can use this planner."""

    def describe(self) -> bytes:
        """An opaque blob for `check_peer` of the same planner on the peer."""
        return b""

    @abstractmethod
    def check_peer(self, peer: RankInfo, description: bytes) -> None:
        """Raise ValueError, naming the field and both values, to refuse a peer rank. Runs once a peer."""

    @abstractmethod
    def targets(self, group: Sequence[RankInfo]) -> Collection[int]:
        """The ranks of a sending DP group to read from. Runs once a group; a ValueError refuses it."""

    @abstractmethod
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
        """Plan the copy of `token_range` from one target, leaving out tokens before `dst_start_token`.

        It may run past the range's end only where that is `prompt_len`, and only within the last block. A view that
        either side's rows lack is left alone. Raise MissingDataError if the source has no slot for a wanted token.
        """

    def receiver_payload_bytes(self) -> int:
        """What a request brings to this rank beside its paged blocks: its recurrent state."""
        return sum(buffer.form.row_bytes for group, buffer in self.local.layout.index.values() if not group.rows)

    def forget_peer(self, peer: RankInfo) -> None:  # noqa: B027 - a planner without caches has nothing to drop
        """Drop all that was kept for any rank with this `name`."""


def plan_transfer(
    describer: CacheDescriber,
    planner: TransferPlanner,
    src: RankInfo,
    src_blocks: Mapping[str, Int64s],
    dst_blocks: Mapping[str, Int64s],
    prompt_len: int,
    *,
    token_range: tuple[int, int] | None = None,
    dst_start_token: int = 0,
    src_excluded: Collection[View] = (),
    dst_excluded: Collection[View] = (),
    layers: frozenset[int] | None = None,
) -> TransferPlan:
    """The copy from `src` to the planner's own rank."""
    dst = planner.local
    src_rows = describer.rows(src.layout, src_blocks, src_excluded)
    dst_rows = describer.rows(dst.layout, dst_blocks, dst_excluded)
    if layers is not None:
        for rows in (*src_rows, *dst_rows):
            rows.layers = layers
    return planner.pair(src, dst, src_rows, dst_rows, token_range or (0, prompt_len), prompt_len, dst_start_token)
