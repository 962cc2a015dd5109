"""The half of planning that sees both sides."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

from kvferry.cache.blocks import Int64s
from kvferry.cache.layout import CacheLayout, View
from kvferry.cache.topology import Topology
from kvferry.errors import UsageError
from kvferry.planning.describer import CacheDescriber, LayerGroupRows
from kvferry.planning.plan import TransferPlan
from kvferry.planning.rank_info import RankInfo


class TransferPlanner(ABC):
    """The base class of planners, which decide which of the sender's bytes go where on the receiver.

    Each Transceiver makes one instance, and calls it from one thread at a time. Both sides run `describe` and
    `check_peer`; only the receiver runs `targets` and `pair`. A planner must not use a socket or touch the cache's
    memory.

    Args:
        local: The rank that this instance plans for. It is also an attribute.

    Attributes:
        planner_id: The planner's name, in settings and in `stats.planner`.
        aliases: Other names by which it can be forced.
        requirements: What `supports_deployment` asks for, in words, for the error when it says no.
        by_layer: Whether `pair` honours `LayerGroupRows.layers`. If not, streamed layers are copied once all are ready.
        group_options: Which of a receiving group's `sinks` and `min_window` `pair` honours. A receiver that relies on
            another does not select the planner. A class with a `pair` of its own does not inherit them.
    """

    planner_id: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    requirements: ClassVar[str] = ""
    by_layer: ClassVar[bool] = False
    group_options: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, local: RankInfo) -> None:
        self.local = local

    @classmethod
    @abstractmethod
    def supports_deployment(cls, architecture: str | None, topology: Topology) -> bool:
        """Whether an instance with this `architecture` and `topology` can use the planner, whatever its peers."""

    def describe(self) -> bytes:
        """Return the bytes that the same planner on a peer gets in `check_peer`."""
        return b""

    @abstractmethod
    def check_peer(self, peer: RankInfo, description: bytes) -> None:
        """Accept or refuse a peer rank. It is called once for each peer.

        Args:
            peer: The other rank.
            description: What `describe` returned there.

        Raises:
            ValueError: To refuse the peer. Name the field that differs, and both values.
        """

    @abstractmethod
    def targets(self, group: Sequence[RankInfo]) -> Collection[int]:
        """Return the numbers of the sending ranks to read from. It is called once for each sending DP group.

        Args:
            group: All the ranks of that DP group.

        Raises:
            ValueError: To refuse the group.
        """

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
        """Plan the copy of one offer from one of the `targets`. A view that either side's rows lack is left alone.

        Args:
            src: The sending rank.
            dst: The receiving rank, which is `local`.
            src_rows: Where the request lies on the sender.
            dst_rows: Where it goes on the receiver.
            token_range: The tokens [begin, end) to copy. If `end` is `prompt_len`, the plan may run on to the end of
                that block.
            prompt_len: The request's length in tokens. A group with `own_length` is paired alone, with its length.
            dst_start_token: Tokens before this one must not be written.

        Raises:
            MissingDataError: The sender has no slot for a wanted token.
        """

    def receiver_payload_bytes(self) -> int:
        """Return the bytes of recurrent state that a request brings to this rank. kvferry itself never calls it."""
        return sum(buffer.form.row_bytes for group, buffer in self.local.layout.index.values() if not group.rows)

    def forget_peer(self, peer: RankInfo) -> None:  # noqa: B027 - a planner without caches has nothing to drop
        """Drop all that was cached for a lost `peer`, and for any other `RankInfo` with its `name`."""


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
    """Plan the copy from one sending rank to the planner's own rank: describe both sides, then pair them.

    Args:
        describer: Finds the request in each side's pools.
        planner: The receiver's planner.
        src: The sending rank.
        src_blocks: The sender's block table for each group.
        dst_blocks: The receiver's.
        prompt_len: The request's length in tokens. Plan a group with `own_length` by itself, with that length.
        token_range: The tokens [begin, end) to copy. By default all.
        dst_start_token: Tokens before this one are not written.
        src_excluded: The sender's (group, role) views to leave out.
        dst_excluded: The receiver's.
        layers: The only layers to copy, for a planner with `by_layer`. By default all.

    Raises:
        MissingDataError: The sender has no slot for a wanted token.
        UsageError: Both sides' tables have a group with `own_length` among others.
    """
    dst = planner.local
    if _mixes_lengths(src.layout, src_blocks) and _mixes_lengths(dst.layout, dst_blocks):
        raise UsageError("plan each group with own_length in a call of its own, with its length as prompt_len")
    src_rows = describer.rows(src.layout, src_blocks, src_excluded)
    dst_rows = describer.rows(dst.layout, dst_blocks, dst_excluded)
    if layers is not None:
        for rows in (*src_rows, *dst_rows):
            rows.layers = layers
    return planner.pair(src, dst, src_rows, dst_rows, token_range or (0, prompt_len), prompt_len, dst_start_token)


def _mixes_lengths(layout: CacheLayout, blocks: Mapping[str, Int64s]) -> bool:
    return len(blocks) > 1 and any(group.own_length and group.name in blocks for group in layout.groups)
