"""DeepSeek-V3 under attention DP: each rank of a DP group holds a request's whole latent cache."""

from typing import ClassVar

from kvferry.cache.topology import Topology
from kvferry.planning.default import DefaultTransferPlanner
from kvferry.planning.matching import require_equal
from kvferry.planning.rank_info import RankInfo


class DeepseekMlaLatentPlanner(DefaultTransferPlanner):
    """Blocks are equal on both sides, so they pair by ordinal, and rows that follow each other on both sides merge."""

    planner_id: ClassVar[str] = "kvferry.deepseek_mla_latent"
    aliases: ClassVar[tuple[str, ...]] = ("trtllm.deepseek_mla_latent",)
    requirements: ClassVar[str] = "architecture DeepseekV3ForCausalLM, attention_dp, and pp = cp = 1"
    _merges_rows: ClassVar[bool] = True

    @classmethod
    def supports_deployment(cls, architecture: str | None, topology: Topology) -> bool:
        return architecture == "DeepseekV3ForCausalLM" and topology.attention_dp and topology.pp == topology.cp == 1

    def check_peer(self, peer: RankInfo, description: bytes) -> None:
        ours, theirs = _geometry(self.local), _geometry(peer)
        for field in ours:
            require_equal(field, self.local, ours[field], peer, theirs[field])
        super().check_peer(peer, description)


def _geometry(info: RankInfo) -> dict[str, object]:
    topology = info.topology
    return {
        "(attention_dp, pp, cp)": (topology.attention_dp, topology.pp, topology.cp),
        "tokens per block": sorted({group.rows for group in info.layout.groups}),
        "roles": sorted({role for _, role in info.layout.index}),
    }
