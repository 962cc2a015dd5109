"""The planners that this process knows."""

import logging
import os
from functools import cache
from importlib.metadata import entry_points
from typing import TypeVar

from kvferry.errors import UsageError
from kvferry.planning.deepseek_mla import DeepseekMlaLatentPlanner
from kvferry.planning.default import DefaultTransferPlanner
from kvferry.planning.planner import TransferPlanner
from kvferry.planning.rank_info import RankInfo

log = logging.getLogger("kvferry")
P = TypeVar("P", bound=type[TransferPlanner])

_planners: dict[str, type[TransferPlanner]] = {}  # by id and by alias


def register_planner(planner: P) -> P:
    """A class decorator that offers a planner to all Transceivers made afterwards.

    Args:
        planner: A subclass of `TransferPlanner` with a `planner_id` of its own.

    Raises:
        UsageError: It is no such class, or its id or an alias is taken.
    """
    if not isinstance(planner, type) or not issubclass(planner, TransferPlanner) or "planner_id" not in vars(planner):
        raise UsageError(f"{planner!r} must be a subclass of TransferPlanner with a planner_id of its own")
    names = (planner.planner_id, *vars(planner).get("aliases", ()))
    for name in names:
        if _planners.get(name, planner) is not planner:
            raise UsageError(f"planner id {name!r} already belongs to {_planners[name].__qualname__}")
    _planners.update(dict.fromkeys(names, planner))
    return planner


register_planner(DefaultTransferPlanner)
register_planner(DeepseekMlaLatentPlanner)


@cache
def load_entry_points() -> None:
    for entry in entry_points(group="kvferry.planners"):
        try:
            register_planner(entry.load())
        except Exception:
            log.exception("cannot load planner %s from %s", entry.name, entry.value)


def candidates(local: RankInfo, forced: str | type[TransferPlanner] | None) -> dict[str, TransferPlanner]:
    """The planners that a rank offers, by id: the forced one, or all that support it, the default last."""
    load_entry_points()
    forced = forced or os.environ.get("KVFERRY_PLANNER") or os.environ.get("TRTLLM_KV_TRANSFER_PLANNER")
    if isinstance(forced, str) and forced:
        if forced not in _planners:
            raise UsageError(f"unknown planner {forced!r}; the known ones are {', '.join(sorted(_planners))}")
        forced = _planners[forced]
    if isinstance(forced, type):
        if not forced.supports_deployment(local.architecture, local.topology):
            needs = f"; it needs {forced.requirements}" if forced.requirements else ""
            deployment = f"architecture {local.architecture!r} with {local.topology}"
            raise UsageError(f"planner {forced.planner_id!r} does not support {deployment}{needs}")
        return {forced.planner_id: forced(local)}
    newest_first = reversed(dict.fromkeys(_planners.values()))
    return {p.planner_id: p(local) for p in newest_first if p.supports_deployment(local.architecture, local.topology)}
