"""How two sides settle on a planner."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kvferry.errors import PeerIncompatibleError
from kvferry.planning.matching import check_held_tokens, check_identity, relies_on_min_window, require_equal, unmatched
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
    """The first planner that every rank of a sending DP group accepted, and that can fill this rank's groups."""
    refusal = f"planner differs: the sender's ranks accept {accepted}, the receiver {list(planners)}"
    for name, planner in planners.items():
        if not all(name in names for names in accepted):
            continue
        if unknown := _unknown_options(planner, group):
            refusal = f"planner {name} does not list {' or '.join(unknown)} in its group_options, as the receiver needs"
            log.warning("%s", refusal)
            continue
        try:
            skipped = unmatched(planner.local, group)
            check_held_tokens(planner.local, group)
            targets = frozenset(planner.targets(group))
            ranks = {info.rank for info in group}
            if not targets <= ranks:
                raise ValueError(f"planner {name}: targets must give some of the ranks {sorted(ranks)}")
            return Selection(planner, targets, skipped)
        except Exception as error:  # a planner's own bug must cost only this peer's requests
            raise PeerIncompatibleError(str(error) if isinstance(error, ValueError) else repr(error)) from error
    raise PeerIncompatibleError(refusal)


def _unknown_options(planner: TransferPlanner, senders: Sequence[RankInfo]) -> list[str]:
    """The options of the rank's groups that `pair` may ignore. A base class cannot vouch for a new `pair`."""
    nearest = next(vars(cls) for cls in type(planner).__mro__ if vars(cls).keys() & {"pair", "group_options"})
    needed = {
        "sinks": any(group.sinks for group in planner.local.layout.groups),
        "min_window": relies_on_min_window(planner.local, senders),
    }
    return [option for option in needed if needed[option] and option not in nearest.get("group_options", ())]
