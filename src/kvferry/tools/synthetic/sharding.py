"""How one instance spreads a model's cache over its ranks, and lays it out in their memory."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from kvferry import Topology
from kvferry.errors import UsageError
from kvferry.models.geometry import CacheGroup, Geometry


@dataclass(frozen=True)
class ShardingSpec:
    tp: int = 1
    pp: int = 1
    cp: int = 1
    attention_dp: bool = False
    cp_interleave: int | None = None
    stages: tuple[int, ...] = ()
    """The layers on each pipeline stage. By default the first stages take the remainder."""
    block: int = 16
    layout: Literal["HND", "NHD"] = "HND"
    block_major: bool = False
    """A slot holds all layers, as in TensorRT-LLM. Otherwise each layer and role has a region of its own."""

    @property
    def topology(self) -> Topology:
        return Topology(
            tp=self.tp, pp=self.pp, cp=self.cp, attention_dp=self.attention_dp, cp_interleave=self.cp_interleave
        )

    @property
    def ranks(self) -> range:
        return range(self.tp * self.pp * self.cp)

    def holders(self, dp_rank: int = 0) -> list[int]:
        """The ranks that hold a request. Under attention DP those are the ranks of one DP group."""
        return [rank for rank in self.ranks if not self.attention_dp or rank // self.cp % self.tp == dp_rank]

    def check(self, geometry: Geometry) -> None:
        if self.pp > geometry.layers:
            raise UsageError(f"{geometry.layers} layers cannot fill {self.pp} pipeline stages")
        if self.stages and (len(self.stages), sum(self.stages)) != (self.pp, geometry.layers):
            raise UsageError(f"the stages {list(self.stages)} do not divide {geometry.layers} layers {self.pp} ways")

    def holds_layer(self, geometry: Geometry, rank: int, layer: int) -> bool:
        """Draft layers lie on the last stage."""
        each, extra = divmod(geometry.layers, self.pp)
        sizes = self.stages or [each + (stage < extra) for stage in range(self.pp)]
        stage = rank // (self.tp * self.cp)
        return sum(sizes[:stage]) <= min(layer, geometry.layers - 1) < sum(sizes[: stage + 1])

    def shard(self, group: CacheGroup, rank: int, total: int) -> range:
        """The rank's part of a split axis. With fewer heads than ranks, several ranks hold the same one."""
        index, ways = (0, 1) if self.attention_dp else (rank // self.cp % self.tp, self.tp)
        if group.state:
            index, ways = index * self.cp + rank % self.cp, ways * self.cp
        first = index * total // ways
        return range(first, max(first + 1, (index + 1) * total // ways))

    def rows(self, group: CacheGroup) -> int:
        """The entries in a block."""
        return 1 if group.state else max(1, self.block // group.tokens_per_entry)

    def entries(self, group: CacheGroup, rank: int, tokens: int) -> NDArray[np.int64]:
        """The request's entries that lie on the rank, in local order. One that is not complete yet counts."""
        if group.state:
            return np.zeros(1, np.int64)
        first_tokens = np.arange(0, tokens, group.tokens_per_entry, dtype=np.int64)
        run = self.cp_interleave or self.rows(group) * group.tokens_per_entry
        return np.flatnonzero(first_tokens // run % self.cp == rank % self.cp)
