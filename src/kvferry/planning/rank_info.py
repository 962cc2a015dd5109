"""What a planner knows of one rank."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from kvferry.cache.layout import CacheLayout
from kvferry.cache.topology import Topology


@dataclass(frozen=True, eq=False)
class RankInfo:
    """One incarnation of one rank. It is equal only to itself, so it can key a planner's caches.

    `name` is the same for every RankInfo of one incarnation. On the source that `TransferPlanner.pair` gets, `group`
    holds all the sending ranks of its DP group.
    """

    layout: CacheLayout
    _: KW_ONLY
    model: str
    topology: Topology = field(default_factory=Topology)
    rank: int = 0
    architecture: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    group: tuple["RankInfo", ...] = ()
