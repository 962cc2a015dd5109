"""The pairs of layouts that bandwidth is measured between."""

from dataclasses import dataclass

from kvferry.models.geometry import Geometry, plain_geometry
from kvferry.models.resolve import load_geometry
from kvferry.tools.synthetic.dry_plan import DryRank
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.rank_host import Instance
from kvferry.tools.synthetic.sharding import ShardingSpec

LLAMA = load_geometry("llama-3.1-8b")
DEEPSEEK = load_geometry("deepseek-v3")


@dataclass(frozen=True)
class Case:
    geometry: Geometry
    sender: ShardingSpec
    receiver: ShardingSpec

    def request(self, nbytes: int) -> Request:
        """The request of whole blocks that is nearest to `nbytes`."""
        block = max(self.sender.block, self.receiver.block)
        num_blocks = max(1, round(nbytes / self.geometry.nbytes(block)))
        return Request(num_blocks * block)

    def dry_ranks(self, request: Request) -> tuple[list[DryRank], DryRank]:
        """The sending ranks that hold the request, and receiving rank 0, for planning alone."""
        sending = Instance(self.geometry, self.sender, request.tokens)
        senders = [DryRank(sending, rank, request) for rank in self.sender.holders()]
        return senders, DryRank(Instance(self.geometry, self.receiver, request.tokens, salt=1), 0, request)


SAME = Case(LLAMA, ShardingSpec(), ShardingSpec())
CASES = {
    "same": SAME,
    "tp2-tp1-hnd": Case(LLAMA, ShardingSpec(tp=2), ShardingSpec()),
    "tp8-tp1-nhd": Case(LLAMA, ShardingSpec(tp=8, layout="NHD"), ShardingSpec(layout="NHD")),
    "hnd-nhd": Case(LLAMA, ShardingSpec(), ShardingSpec(layout="NHD")),
    "block16-64": Case(LLAMA, ShardingSpec(), ShardingSpec(block=64)),
    "mla": Case(DEEPSEEK, ShardingSpec(), ShardingSpec()),
}
SMALL = Case(plain_geometry("small", layers=4, heads=2, dim=32), ShardingSpec(), ShardingSpec())
"""A block is 16 KiB, so that the protocol costs more than the copy."""
