"""The pairs of layouts that bandwidth is measured between."""

from dataclasses import dataclass

from kvferry.models.geometry import Geometry, plain_geometry
from kvferry.models.resolve import load_geometry
from kvferry.tools.synthetic.pool import Request
from kvferry.tools.synthetic.sharding import ShardingSpec

LLAMA = load_geometry("llama-3.1-8b")
DEEPSEEK = load_geometry("deepseek-v3")


@dataclass(frozen=True)
class Case:
    geometry: Geometry
    sender: ShardingSpec
    receiver: ShardingSpec
    tiny_fragments: bool = False
    """Each fragment is one token of one head: 256 bytes."""

    def request(self, nbytes: int) -> Request:
        """The request of whole blocks that is nearest to `nbytes`."""
        block = max(self.sender.block, self.receiver.block)
        return Request(max(1, round(nbytes / self.geometry.nbytes(block))) * block)


CASES = {
    "same": Case(LLAMA, ShardingSpec(), ShardingSpec()),
    "tp2-tp1-hnd": Case(LLAMA, ShardingSpec(tp=2), ShardingSpec()),
    "tp8-tp1-nhd": Case(LLAMA, ShardingSpec(tp=8, layout="NHD"), ShardingSpec(layout="NHD"), tiny_fragments=True),
    "hnd-nhd": Case(LLAMA, ShardingSpec(), ShardingSpec(layout="NHD"), tiny_fragments=True),
    "block16-64": Case(LLAMA, ShardingSpec(), ShardingSpec(block=64)),
    "mla": Case(DEEPSEEK, ShardingSpec(), ShardingSpec()),
}
SMALL = Case(plain_geometry("small", layers=4, heads=2, dim=32), ShardingSpec(), ShardingSpec())
"""A block is 16 KiB, so that the protocol costs more than the copy."""
