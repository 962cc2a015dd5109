"""DeepSeek-V3 under attention DP: one rank holds a request's whole latent cache on either side."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from kvferry.cache.topology import Topology
from kvferry.planning.default import DefaultTransferPlanner
from kvferry.planning.describer import LayerGroupRows
from kvferry.planning.matching import require_equal
from kvferry.planning.plan import Nest, Part, TransferPlan
from kvferry.planning.rank_info import RankInfo


class DeepseekMlaLatentPlanner(DefaultTransferPlanner):
    """Blocks are equal on both sides, so they pair by ordinal, and rows that follow each other on both sides merge."""

    planner_id: ClassVar[str] = "kvferry.deepseek_mla_latent"
    aliases: ClassVar[tuple[str, ...]] = ("trtllm.deepseek_mla_latent",)
    requirements: ClassVar[str] = "architecture DeepseekV3ForCausalLM, attention_dp, and pp = cp = 1"

    @classmethod
    def supports_deployment(cls, architecture: str | None, topology: Topology) -> bool:
        return architecture == "DeepseekV3ForCausalLM" and topology.attention_dp and topology.pp == topology.cp == 1

    def check_peer(self, peer: RankInfo, description: bytes) -> None:
        ours, theirs = _geometry(self.local), _geometry(peer)
        for field in ours:
            require_equal(field, self.local, ours[field], peer, theirs[field])
        super().check_peer(peer, description)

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
        by_row = super().pair(src, dst, src_rows, dst_rows, token_range, prompt_len, dst_start_token)
        return TransferPlan(merged for part in by_row.parts for merged in _merge_rows(part))


def _geometry(info: RankInfo) -> dict[str, object]:
    topology = info.topology
    return {
        "(attention_dp, pp, cp)": (topology.attention_dp, topology.pp, topology.cp),
        "tokens per block": sorted({group.rows for group in info.layout.groups}),
        "roles": sorted({role for _, role in info.layout.index}),
    }


def _merge_rows(part: Part) -> Iterator[Part]:
    """One part for each length of streak."""
    nest, src, dst = part
    follows = (src[1:] - src[:-1] == nest.run) & (dst[1:] - dst[:-1] == nest.run)
    if nest.loops or not follows.any():
        yield part
        return
    edges = np.flatnonzero(np.concatenate(([True], ~follows, [True])))
    firsts, lengths = edges[:-1], edges[1:] - edges[:-1]
    for length in np.bincount(lengths).nonzero()[0].tolist():
        chosen = firsts[lengths == length]
        yield Part(Nest(nest.src, nest.dst, (), nest.run * length), src[chosen], dst[chosen])
