"""Planners decide which bytes go where, and a model may bring its own. See docs/planners.md."""

from kvferry.planning.default import DefaultTransferPlanner
from kvferry.planning.describer import CacheDescriber, DefaultCacheDescriber, LayerGroupRows
from kvferry.planning.dry_run import DryRun
from kvferry.planning.plan import TransferPlan
from kvferry.planning.planner import TransferPlanner, plan_transfer
from kvferry.planning.rank_info import RankInfo
from kvferry.planning.registry import register_planner

__all__ = [
    "CacheDescriber",
    "DefaultCacheDescriber",
    "DefaultTransferPlanner",
    "DryRun",
    "LayerGroupRows",
    "RankInfo",
    "TransferPlan",
    "TransferPlanner",
    "plan_transfer",
    "register_planner",
]
