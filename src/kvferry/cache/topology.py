"""How an instance spreads a model over its ranks."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from kvferry.errors import UsageError

MAX_RANKS = 4096


@dataclass(frozen=True)
class Topology:
    """How an instance spreads a model over its ranks. Rank numbers are `(pp_rank * tp + tp_rank) * cp + cp_rank`.

    Attributes:
        tp: The degree of tensor parallelism.
        pp: The number of pipeline stages.
        cp: The degree of context parallelism. Token t lives on cp_rank `t // cp_interleave % cp`.
        attention_dp: Whether a request lives only on the ranks of `attention_tp` tp_ranks, which are its DP group.
        cp_interleave: How many consecutive tokens go to one cp rank. By default each group's tokens per block.
        attention_tp: Under attention DP, how many consecutive tp_ranks form one DP group and share its heads.

    Raises:
        UsageError: A size is below 1, `attention_tp` does not fit the rest, or there are more than 4096 ranks.
    """

    tp: int = 1
    pp: int = 1
    cp: int = 1
    attention_dp: bool = False
    cp_interleave: int | None = None
    attention_tp: int = 1

    def __post_init__(self) -> None:
        sizes: dict[str, Any] = {"tp": self.tp, "pp": self.pp, "cp": self.cp, "attention_tp": self.attention_tp}
        if self.cp_interleave is not None:
            sizes["cp_interleave"] = self.cp_interleave
        for name, size in sizes.items():
            if not isinstance(size, Integral) or isinstance(size, bool) or not 1 <= int(size) < 1 << 31:
                raise UsageError(f"Topology {name} must be a whole number of at least 1, not {size!r}")
            object.__setattr__(self, name, int(size))
        if not isinstance(self.attention_dp, bool):
            raise UsageError(f"Topology attention_dp must be True or False, not {self.attention_dp!r}")
        if self.attention_tp > 1 and not self.attention_dp:
            raise UsageError(f"Topology attention_tp={self.attention_tp} needs attention_dp=True")
        if self.tp % self.attention_tp:
            raise UsageError(f"Topology attention_tp ({self.attention_tp}) must divide tp ({self.tp})")
        if self.size > MAX_RANKS:
            raise UsageError(f"an instance has at most {MAX_RANKS} ranks, not {self.size}")

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self.tp * self.pp * self.cp

    @property
    def dp(self) -> int:
        """The number of DP groups."""
        return self.tp // self.attention_tp if self.attention_dp else 1

    def tp_rank(self, rank: int) -> int:
        """The tensor-parallel index of `rank`."""
        return rank // self.cp % self.tp

    def cp_rank(self, rank: int) -> int:
        """The context-parallel index of `rank`."""
        return rank % self.cp

    def dp_rank(self, rank: int) -> int:
        """The number of the DP group of `rank`. Without attention DP it is 0."""
        return self.tp_rank(rank) // self.attention_tp if self.attention_dp else 0

    def dp_group(self, dp_rank: int) -> list[int]:
        """The ranks of DP group `dp_rank`, which hold its requests together."""
        return [rank for rank in range(self.size) if self.dp_rank(rank) == dp_rank]
