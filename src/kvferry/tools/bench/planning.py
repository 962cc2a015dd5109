"""The cost of planning a request, and of compiling a new peer's template."""

import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from kvferry.models.geometry import Geometry, plain_geometry
from kvferry.tools.bench.cases import DEEPSEEK
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.rig import Rig
from kvferry.tools.synthetic.dry_plan import DryPlan, DryRank
from kvferry.tools.synthetic.pool import Request
from kvferry.tools.synthetic.rank_host import Instance
from kvferry.tools.synthetic.sharding import ShardingSpec

_REQUEST = Request(32768)
_PAIRS = {
    "same layout": (ShardingSpec(), ShardingSpec(), 0.1),
    "TP2 to TP1": (ShardingSpec(tp=2), ShardingSpec(), 0.1),
    "block 16 to 64": (ShardingSpec(), ShardingSpec(block=64), 0.1),
    "CP4 by token": (ShardingSpec(), ShardingSpec(cp=4, cp_interleave=1), 1.0),
}


def planning(rig: Rig) -> Iterator[Figure]:
    repeats = rig.settings.repeats or 200
    for name, (sender, receiver, limit_ms) in _PAIRS.items():
        plan = DryPlan(*_ranks(plain_geometry("80 layers", 80, 8, 128), sender, receiver))
        fragments = sum(each.fragment_count for each in plan.plans(_REQUEST).values())
        ms = median(_time_ms(plan) for _ in range(repeats))
        yield Figure(f"32k x 80 layers, {name}", ms, "ms", at_most=limit_ms, detail={"fragments": fragments})
    yield _compiling(min(repeats, 7))
    yield from _mla_gain(repeats)


def _compiling(repeats: int) -> Figure:
    times = []
    for _ in range(repeats):
        ranks = _ranks(plain_geometry("128 layers", 128, 8, 128), ShardingSpec(), ShardingSpec(layout="NHD"))
        began = time.perf_counter()
        DryPlan(*ranks).plans(_REQUEST)
        times.append((time.perf_counter() - began) * 1e3)
    return Figure("new peer's first plan, 128 layers", median(times), "ms", at_most=20)


def _mla_gain(repeats: int) -> Iterator[Figure]:
    sender = ShardingSpec(tp=4, attention_dp=True, block=32, block_major=True)
    for name in ("shuffled", "consecutive"):
        senders, receiver = _ranks(DEEPSEEK, sender, replace(sender, tp=8))
        if name == "consecutive":
            for rank in (*senders, receiver):
                rank.blocks["full"].sort()
        plans = [DryPlan(senders, receiver, id) for id in ("kvferry.default", "kvferry.deepseek_mla_latent")]
        fragments = [plan.plans(_REQUEST)[0].fragment_count for plan in plans]
        rounds = [[_time_ms(plan) for plan in plans] for _ in range(repeats)]
        default, specific = (median(column) for column in zip(*rounds, strict=True))
        detail: dict[str, float | str] = {
            "default_ms": default,
            "mla_ms": specific,
            "default_fragments": fragments[0],
            "mla_fragments": fragments[1],
        }
        yield Figure(f"MLA planner's gain, {name}", default / specific, "x", detail=detail)


def _ranks(geometry: Geometry, sender: ShardingSpec, receiver: ShardingSpec) -> tuple[list[DryRank], DryRank]:
    sending = Instance(geometry, sender, _REQUEST.tokens)
    senders = [DryRank(sending, rank, _REQUEST) for rank in sender.holders()]
    return senders, DryRank(replace(sending, side=receiver, salt=1), 0, _REQUEST)


def _time_ms(plan: DryPlan) -> float:
    began = time.perf_counter()
    plan.plans(_REQUEST)
    return (time.perf_counter() - began) * 1e3
