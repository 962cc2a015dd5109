"""How an instance spreads a model over its ranks."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from kvferry.errors import UsageError

MAX_RANKS = 4096


@dataclass(frozen=True)
class Topology:
    """rank = (pp_rank * tp + tp_rank) * cp + cp_rank.

    With `attention_dp`, a request lives only on the ranks of one tp_rank, its DP group. With `cp`, token t lives on
    cp_rank `t // I % cp`, where I is `cp_interleave` or else a group's tokens per block.
    """

    tp: int = 1
    pp: int = 1
    cp: int = 1
    attention_dp: bool = False
    cp_interleave: int | None = None

    def __post_init__(self) -> None:
        sizes: dict[str, Any] = {"tp": self.tp, "pp": self.pp, "cp": self.cp}
        if self.cp_interleave is not None:
            sizes["cp_interleave"] = self.cp_interleave
        for name, size in sizes.items():
            if not isinstance(size, Integral) or isinstance(size, bool) or not 1 <= int(size) < 1 << 31:
                raise UsageError(f"Topology {name} must be a whole number of at least 1, not {size!r}")
            object.__setattr__(self, name, int(size))
        if not isinstance(self.attention_dp, bool):
            raise UsageError(f"Topology attention_dp must be True or False, not {self.attention_dp!r}")
        if self.size > MAX_RANKS:
            raise UsageError(f"an instance has at most {MAX_RANKS} ranks, not {self.size}")

    @property
    def size(self) -> int:
        return self.tp * self.pp * self.cp

    @property
    def dp(self) -> int:
        """The number of DP groups."""
        return self.tp if self.attention_dp else 1

    def tp_rank(self, rank: int) -> int:
        return rank // self.cp % self.tp

    def cp_rank(self, rank: int) -> int:
        return rank % self.cp

    def dp_rank(self, rank: int) -> int:
        return self.tp_rank(rank) if self.attention_dp else 0

    def dp_group(self, dp_rank: int) -> list[int]:
        """The ranks that hold a request of this DP group."""
        return [rank for rank in range(self.size) if self.dp_rank(rank) == dp_rank]
