"""What a planner knows of one rank."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from kvferry.cache.layout import CacheLayout
from kvferry.cache.topology import Topology


@dataclass(frozen=True, eq=False)
class RankInfo:
    """What a planner knows of one rank. It is immutable and equal only to itself, so it can key a planner's caches.

    Attributes:
        layout: The rank's `PageTable.layout`.
        model: The model's name, as given to its `Transceiver`.
        topology: The topology of its instance.
        rank: Its number in that instance.
        architecture: The model's class name, if one was given.
        facts: Values that must equal the peer's.
        name: Identifies the rank until it restarts. Several RankInfos may stand for one rank, and then share it.
        group: All the ranks of its DP group. It is set only on the `src` that `TransferPlanner.pair` gets.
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
