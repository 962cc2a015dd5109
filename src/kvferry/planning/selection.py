"""How two sides settle on a planner."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kvferry.errors import PeerIncompatibleError
from kvferry.planning.matching import check_identity, require_equal, unmatched
from kvferry.planning.planner import TransferPlanner
from kvferry.planning.rank_info import RankInfo

log = logging.getLogger("kvferry")


class Selection(NamedTuple):
    """The planner for a sending DP group, the ranks to read, and the optional buffers that none of them has."""

    planner: TransferPlanner
    targets: frozenset[int]
    skipped: list[tuple[int, str]]


def accept(
    local: RankInfo, planners: Mapping[str, TransferPlanner], peer: RankInfo, described: Mapping[str, bytes]
) -> list[str]:
    """The planners that both ranks offer, and that accept this peer. Raises ValueError if there is none."""
    common = [name for name in planners if name in described]
    if not common:
        require_equal("planner", local, sorted(planners), peer, sorted(described))
    check_identity(local, peer)
    accepted = []
    for name in common:
        try:
            planners[name].check_peer(peer, described[name])
            accepted.append(name)
        except Exception as error:
            refused = isinstance(error, ValueError)
            if not accepted and name == common[-1]:
                raise ValueError(error if refused else f"planner {name} failed: {error!r}") from error
            log.log(logging.INFO if refused else logging.ERROR, "planner %s declines %s: %r", name, peer.name, error)
    return accepted


def select(
    planners: Mapping[str, TransferPlanner], group: Sequence[RankInfo], accepted: Sequence[Collection[str]]
) -> Selection:
    """The first planner that was accepted for every rank of a sending DP group."""
    for name, planner in planners.items():
        if all(name in names for names in accepted):
            try:
                skipped = unmatched(planner.local, group)
                targets = frozenset(planner.targets(group))
                ranks = {info.rank for info in group}
                if not targets <= ranks:
                    raise ValueError(f"planner {name}: targets must give some of the ranks {sorted(ranks)}")
                return Selection(planner, targets, skipped)
            except Exception as error:  # a planner's own bug must cost only this peer's requests
                raise PeerIncompatibleError(str(error) if isinstance(error, ValueError) else repr(error)) from error
    raise PeerIncompatibleError(f"planner differs: the sender's ranks accept {accepted}, the receiver {list(planners)}")
