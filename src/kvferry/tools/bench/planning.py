"""The cost of planning a request, and of compiling a new peer's template."""

import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from kvferry.models.geometry import plain_geometry
from kvferry.tools.bench.cases import DEEPSEEK, Case
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.pair import ProcessPair
from kvferry.tools.synthetic.dry_plan import DryPlan
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.sharding import ShardingSpec

_REQUEST = Request(32768)
# name -> the sender, the receiver, and `at_most` in ms
_SHARDINGS = {
    "same layout": (ShardingSpec(), ShardingSpec(), 0.1),
    "TP2 to TP1": (ShardingSpec(tp=2), ShardingSpec(), 0.1),
    "block 16 to 64": (ShardingSpec(), ShardingSpec(block=64), 0.1),
    "CP4 by token": (ShardingSpec(), ShardingSpec(cp=4, cp_interleave=1), 1.0),
}
_NEW_PEER = Case(plain_geometry("128 layers", 128, 8, 128), ShardingSpec(), ShardingSpec(layout="NHD"))


def planning(pair: ProcessPair) -> Iterator[Figure]:
    repeats = pair.settings.repeats or 200
    for name, (sender, receiver, limit_ms) in _SHARDINGS.items():
        case = Case(plain_geometry("80 layers", 80, 8, 128), sender, receiver)
        plan = DryPlan(*case.dry_ranks(_REQUEST))
        detail = {"fragments": _num_fragments(plan)}
        ms = median(_time_ms(plan) for _ in range(repeats))
        yield Figure(f"32k x 80 layers, {name}", ms, "ms", at_most=limit_ms, detail=detail)
    ms = median(_time_first_plan_ms() for _ in range(min(repeats, 7)))
    yield Figure("new peer's first plan, 128 layers", ms, "ms", at_most=20)
    yield from _mla_gain(repeats)


def _time_first_plan_ms() -> float:
    ranks = _NEW_PEER.dry_ranks(_REQUEST)
    began = time.perf_counter()
    DryPlan(*ranks).plans(_REQUEST)
    return (time.perf_counter() - began) * 1e3


def _mla_gain(repeats: int) -> Iterator[Figure]:
    sender = ShardingSpec(tp=4, attention_dp=True, block=32, block_major=True)
    for name in ("shuffled", "consecutive"):
        senders, receiver = Case(DEEPSEEK, sender, replace(sender, tp=8)).dry_ranks(_REQUEST)
        if name == "consecutive":
            for rank in (*senders, receiver):
                rank.blocks["full"].sort()
        default = DryPlan(senders, receiver, "kvferry.default")
        mla = DryPlan(senders, receiver, "kvferry.deepseek_mla_latent")
        detail: dict[str, float] = {"default_fragments": _num_fragments(default), "mla_fragments": _num_fragments(mla)}
        rounds = [(_time_ms(default), _time_ms(mla)) for _ in range(repeats)]
        default_ms, mla_ms = map(median, zip(*rounds, strict=True))
        detail.update(default_ms=default_ms, mla_ms=mla_ms)
        yield Figure(f"MLA planner's gain, {name}", default_ms / mla_ms, "x", detail=detail)


def _num_fragments(plan: DryPlan) -> int:
    """The first call also compiles the templates, so make it before any timing."""
    return sum(each.fragment_count for each in plan.plans(_REQUEST).values())


def _time_ms(plan: DryPlan) -> float:
    began = time.perf_counter()
    plan.plans(_REQUEST)
    return (time.perf_counter() - began) * 1e3
