"""How one instance spreads a model's cache over its ranks, and lays it out in their memory."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from kvferry import Topology
from kvferry.errors import UsageError
from kvferry.models.geometry import Cache, CacheGroup, Geometry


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
    attention_tp: int = 1

    @property
    def topology(self) -> Topology:
        return Topology(self.tp, self.pp, self.cp, self.attention_dp, self.cp_interleave, self.attention_tp)

    @property
    def ranks(self) -> range:
        return range(self.tp * self.pp * self.cp)

    def holders(self, dp_rank: int = 0) -> list[int]:
        """The ranks that hold a request. Under attention DP those are the ranks of one DP group."""
        return self.topology.dp_group(dp_rank if self.attention_dp else 0)

    def check(self, geometry: Geometry) -> None:
        if self.pp > geometry.layers:
            raise UsageError(f"{geometry.layers} layers cannot fill {self.pp} pipeline stages")
        if self.stages and (len(self.stages), sum(self.stages)) != (self.pp, geometry.layers):
            raise UsageError(f"the stages {list(self.stages)} do not divide {geometry.layers} layers {self.pp} ways")

    def holds_layer(self, geometry: Geometry, rank: int, layer: int) -> bool:
        """Draft layers lie on the last stage."""
        each, extra = divmod(geometry.layers, self.pp)
        sizes = self.stages or [each + 1] * extra + [each] * (self.pp - extra)
        stage = rank // (self.tp * self.cp)
        return sum(sizes[:stage]) <= min(layer, geometry.layers - 1) < sum(sizes[: stage + 1])

    def part(self, group: CacheGroup, cache: Cache, rank: int) -> dict[str, range]:
        """What the rank holds of each axis. With fewer heads than ranks, several ranks hold the same one."""
        ways = self.attention_tp if self.attention_dp else self.tp
        index = rank // self.cp % ways
        if group.state:  # It has no tokens to share out, so context parallelism splits this axis too.
            ways *= self.cp
            index = rank % ways
        part = {axis: range(size) for axis, size in cache.axes.items()}
        if cache.split:
            total = cache.axes[cache.split]
            first = index * total // ways
            part[cache.split] = range(first, max(first + 1, (index + 1) * total // ways))
        return part

    def rows(self, group: CacheGroup) -> int:
        """The entries in a block."""
        return 1 if group.state else max(1, self.block // group.tokens_per_entry)

    def entries(self, group: CacheGroup, rank: int, tokens: int) -> NDArray[np.int64]:
        """The numbers of the request's entries that lie on the rank, in local order, an incomplete one included."""
        if group.state:
            return np.zeros(1, np.int64)
        first_tokens = np.arange(0, tokens, group.tokens_per_entry, dtype=np.int64)
        run = self.cp_interleave or self.rows(group) * group.tokens_per_entry
        return np.flatnonzero(first_tokens // run % self.cp == rank % self.cp)
