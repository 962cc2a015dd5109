"""Attention DP with several tensor-parallel ranks to a group."""

import numpy as np
import pytest

import kvferry as kf
from kvferry.planning import DryRun
from kvferry.testing import assert_planner_parity
from tests import world
from tests.transfer.rig import done, failed

HEADS = {role: (2, {"head": 8, "dim": 4}) for role in ("key", "value")}
LATENT = [world.Kind("latent", {"latent": (2, {"dim": 24})}, [0, 1, 2, 3])]
MODEL = [
    world.Kind("full", HEADS, [0, 2]),
    world.Kind("latent", {"latent": (2, {"dim": 24})}, [1, 3]),
    world.Kind("state", {"ssm": (4, {"head": 8, "dim": 2})}, [1, 2], state=True),
]


def side(tp, attention_tp=None, pp=1, cp=1):
    topology = kf.Topology(tp, pp, cp, attention_dp=bool(attention_tp), attention_tp=attention_tp or 1)
    return world.Side(topology, cuts=(2,) * (pp - 1))


def post(senders, receivers, name, request, **options):
    sends, receives = [], []
    for rank in senders:
        blocks = rank.blocks(request, False)
        rank.fill(request, blocks)
        sends.append(rank.ferry.send(name, blocks=blocks, tokens=request.tokens))
    for rank in receivers:
        receives.append(rank.ferry.receive(name, blocks=rank.blocks(request, True), tokens=request.tokens, **options))
    return sends, receives


def group(ranks, number):
    topology = ranks[0].side.topology
    return [ranks[rank] for rank in topology.dp_group(number % topology.dp)]


def test_a_group_is_consecutive_tp_ranks_on_every_stage():
    topology = kf.Topology(tp=4, pp=2, cp=2, attention_dp=True, attention_tp=2)
    assert topology.dp == 2
    assert topology.dp_group(1) == [4, 5, 6, 7, 12, 13, 14, 15]


@pytest.mark.parametrize(
    ("ways", "cause"),
    [
        ({"attention_tp": 2}, "needs attention_dp"),
        ({"attention_dp": True, "attention_tp": 3}, "must divide tp"),
        ({"attention_dp": True, "attention_tp": 0}, "at least 1"),
    ],
)
def test_a_group_size_that_does_not_fit_is_refused(ways, cause):
    with pytest.raises(kf.UsageError, match=cause):
        kf.Topology(tp=8, **ways)


@pytest.mark.parametrize(
    ("sending", "receiving"),
    [
        (side(8, 4), side(2)),
        (side(2), side(8, 4)),
        (side(4, 2, pp=2), side(1)),
        (side(1), side(4, 2, pp=2)),
        (side(4, 2, cp=2), side(2, 1)),
        (side(6, 3), side(4, 2, cp=2)),
        (side(2, 2), side(4, 2)),
    ],
    ids=lambda each: "tp{tp}/{attention_tp} pp{pp} cp{cp}".format(**vars(each.topology)),
)
def test_every_group_moves_its_requests_exactly(sending, receiving):
    with world.instance(MODEL, sending) as senders, world.instance(MODEL, receiving) as receivers:
        for number, hinted in enumerate([True, False, False, True]):
            request, hint = world.Request(37, number), number % sending.topology.dp if hinted else None
            ours = group(receivers, number // 2)
            for rank in ours:
                rank.host[:] = world.POISON
            options = {"source": senders[number % len(senders)].ferry.address, "source_dp_rank": hint}
            sends, receives = post(group(senders, number), ours, f"r{number}", request, **options)
            done(*receives, *sends)
            for rank in ours:
                rank.check(request, rank.blocks(request, True))


def test_of_two_groups_that_ask_for_a_request_one_gets_all_of_it():
    with world.instance(MODEL, side(4, 2)) as senders, world.instance(MODEL, side(4, 2)) as receivers:
        sends, receives = post(group(senders, 1), receivers, "r", world.Request(37), source=senders[0].ferry.address)
        done(*sends)
        losers, winners = sorted([receives[:2], receives[2:]], key=lambda pair: pair[0].wait(30) is kf.Status.DONE)
        done(*winners)
        for loser in losers:
            failed(loser, kf.OfferTakenError)


def test_every_group_spreads_its_reading_over_the_replicas():
    def infos(each, number):
        return [world.Rank(LATENT, each, rank).info for rank in each.topology.dp_group(number)]

    for number in range(2):
        runs = [DryRun(infos(side(4, 2), 1), receiver) for receiver in infos(side(4, 2), number)]
        src_blocks = {rank: {"latent": [0]} for rank in (2, 3)}
        assert [list(run.plans(src_blocks, {"latent": [1]}, 8)) for run in runs] == [[2], [3]]


def test_deepseeks_planner_serves_such_groups():
    planner, options = "kvferry.deepseek_mla_latent", {"architecture": "DeepseekV3ForCausalLM"}
    with (
        world.instance(LATENT, side(4, 2), **options) as senders,
        world.instance(LATENT, side(2, 1), **options) as receivers,
    ):
        assert [got.stats.planner for got in world.transfer(senders, receivers, world.Request(50, 1))] == [planner]
        infos = [rank.ferry._runtime.identity.info for rank in (*group(senders, 1), receivers[0])]
        assert_planner_parity(planner, infos[:2], infos[2], requests=10)


def test_only_a_rank_that_is_alone_in_its_group_needs_all_heads():
    buffer = kf.Buffer(np.zeros((2, 4, 2), np.uint8), "block token head", 0, "key", {"head": (0, 4)})
    table = kf.PageTable([kf.LayerGroup("full", [buffer])])
    kf.Transceiver(table, model="m", topology=side(4, 2).topology).close()
    with pytest.raises(kf.UsageError, match="no other rank holds the rest"):
        kf.Transceiver(table, model="m", topology=side(4, 1).topology)
