"""Each kind of cache crosses between two processes, under each change of layout and parallelism."""

from dataclasses import replace
from typing import NamedTuple

import pytest

import kvferry as kf
from kvferry.models.geometry import Cache, CacheGroup, Geometry, key_value, plain_geometry
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.rank_host import Instance, RankHost
from kvferry.tools.synthetic.sharding import ShardingSpec as Sharding
from kvferry.tools.synthetic.worker import Worker

AUX = {"first_token": 7, "draft_tokens": [1, 2]}
LAYERS = tuple(range(6))


def model(*groups, architecture=None):
    return Geometry("model", len(LAYERS), groups, architecture)


def gqa(num_heads=8, dim=16):
    return plain_geometry("model", len(LAYERS), num_heads, dim)


def mla(indexer_layers=(), draft_layers=()):
    caches = [Cache("latent", LAYERS + draft_layers, {"dim": 72}, "bfloat16")]
    if indexer_layers:
        caches.append(Cache("indexer_k", indexer_layers, {"dim": 33}, "float8_e4m3fn"))
    return model(CacheGroup("full", tuple(caches)), architecture="DeepseekV3ForCausalLM")


WINDOWED = model(
    CacheGroup("window", key_value(LAYERS[::2], 4, 16, "bfloat16"), window=21),
    CacheGroup("full", key_value(LAYERS[1::2], 4, 16, "bfloat16")),
)
SCALES = tuple(Cache(role, LAYERS, {"head": 4, "dim": 2}, "float8_e4m3fn", "head") for role in ("k_scale", "v_scale"))
NVFP4 = model(CacheGroup("full", key_value(LAYERS, 4, 16, "nvfp4") + SCALES))
CONV = Cache("conv.x", (0, 1, 3, 4), {"channel": 24, "tap": 3}, "bfloat16", "channel")
SSM = Cache("ssm", (0, 1, 3, 4), {"head": 4, "dim": 4, "state": 6}, "float32", "head")
HYBRID = model(CacheGroup("full", key_value((2, 5), 2, 16, "bfloat16")), CacheGroup("state", (CONV, SSM), state=True))
COMPRESSED = model(
    CacheGroup("window", (Cache("latent", LAYERS, {"dim": 32}, "bfloat16"),), window=18),
    CacheGroup("history", (Cache("compressed", (2, 4), {"dim": 32}, "bfloat16"),), tokens_per_entry=4),
)
ONE = Sharding()
DP2 = Sharding(tp=2, attention_dp=True, block_major=True)
TP4_DP2 = Sharding(tp=4, attention_dp=True, attention_tp=2)


class Case(NamedTuple):
    geometry: Geometry
    sender: Sharding = ONE
    receiver: Sharding = ONE
    request: Request = Request(45)
    receiver_geometry: Geometry | None = None


MOVED = {
    "one token": Case(gqa(), request=Request(1)),
    "whole blocks": Case(gqa(), request=Request(48)),
    "heads fan out": Case(gqa(), ONE, Sharding(tp=4)),
    "heads fan in": Case(gqa(), Sharding(tp=4, layout="NHD"), Sharding(tp=2, layout="NHD")),
    "heads and tokens swap": Case(gqa(4), Sharding(block=4), Sharding(tp=2, block=4, layout="NHD")),
    "replicated heads fan out": Case(gqa(2), ONE, Sharding(tp=4)),
    "replicated heads fan in": Case(gqa(2), Sharding(tp=4), ONE),
    "uneven stages": Case(gqa(), Sharding(pp=3, stages=(1, 3, 2)), Sharding(tp=2, pp=2, block_major=True)),
    "larger blocks": Case(gqa(), ONE, Sharding(block=64), Request(90)),
    "a prefix hit inside a block": Case(gqa(), Sharding(block=48), Sharding(tp=2, block=32), Request(90, start=41)),
    "tensor to data parallel": Case(gqa(), Sharding(tp=4), DP2),
    "state between dp groups of two ranks": Case(HYBRID, TP4_DP2, replace(TP4_DP2, cp=2)),
    "mla between dp groups": Case(mla(), DP2, replace(DP2, tp=4)),
    "mla between dp groups and block sizes": Case(mla(), DP2, replace(DP2, block=64)),
    "mla from stages of a dp group": Case(mla(), replace(DP2, pp=2), DP2, Request(45, start=16)),
    "mla to context parallel blocks": Case(mla(), Sharding(tp=2), Sharding(cp=2)),
    "mla to context parallel tokens": Case(mla(), ONE, Sharding(cp=4, cp_interleave=1)),
    "a draft layer on the sender only": Case(mla(draft_layers=(6,)), receiver_geometry=mla()),
    "a draft layer on the receiver only": Case(
        mla(), request=Request(45, absent_layers=(6,)), receiver_geometry=mla(draft_layers=(6,))
    ),
    "an indexer in every layer": Case(mla(LAYERS), Sharding(pp=2), Sharding(tp=2)),
    "a stage with no indexer": Case(mla((0, 5)), Sharding(pp=3), Sharding(pp=2, block_major=True)),
    "a window that starts inside a block": Case(WINDOWED, Sharding(tp=2)),
    "an excluded window": Case(WINDOWED, request=Request(45, exclude=(("window", "key"), ("window", "value")))),
    "nvfp4 with its scales": Case(NVFP4, Sharding(tp=2), Sharding(tp=4)),
    "state fans in": Case(HYBRID, Sharding(tp=2, block_major=True), Sharding(block_major=True)),
    "state from stages": Case(HYBRID, Sharding(pp=3), Sharding(tp=2, block=32)),
    "state to context parallel": Case(HYBRID, Sharding(tp=2), Sharding(tp=2, cp=2)),
    "a compressed history": Case(COMPRESSED, Sharding(block=32), Sharding(tp=2), Request(99)),
}


@pytest.fixture(scope="module")
def workers():
    with Worker("sender") as sender, Worker("receiver") as receiver:
        yield sender, receiver


def open_sides(workers, case, backend):
    """Gives the sender's address. Under attention DP, each side's last group holds the request."""
    config = kf.TransceiverConfig(backend=backend, staging_mb=4, timeout_s=30)
    sending = Instance(case.geometry, case.sender, case.request.tokens, config=config)
    receiving = replace(sending, geometry=case.receiver_geometry or case.geometry, side=case.receiver, salt=1)
    addresses = []
    for worker, instance in zip(workers, (sending, receiving), strict=True):
        addresses.append(worker.call(RankHost.open, instance, list(instance.side.ranks)))
        worker.call(RankHost.choose, instance.side.holders(instance.side.topology.dp - 1))
    return addresses[0]


def transfer(workers, source, request, first):
    """The outcomes of the sending ranks, and of the receiving ranks."""
    sender, receiver = workers
    whole = Request(request.tokens, request.seed)
    sender.call(RankHost.fill, whole)
    receiver.call(RankHost.clear)
    if first == "receiver":
        receiver.call(RankHost.receive, first, source, request)
    sender.call(RankHost.send, first, whole, AUX)
    if first == "sender":
        receiver.call(RankHost.receive, first, source, request)
    return [worker.call(RankHost.finish, first)[1] for worker in workers]


@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.parametrize("name", MOVED)
def test_every_wanted_byte_arrives_and_no_other_is_written(workers, name, backend):
    source = open_sides(workers, MOVED[name], backend)
    for seed, first in enumerate(("sender", "receiver")):
        request = replace(MOVED[name].request, seed=seed)
        sent, received = transfer(workers, source, request, first)
        assert {outcome.error for outcome in sent + received} == {None}
        assert [outcome.aux for outcome in received] == [AUX] * len(received)
        assert {outcome.backend for outcome in received if outcome.nbytes} == {backend}
        assert workers[1].call(RankHost.faults, request) == []


@pytest.mark.parametrize(
    ("sending", "receiving", "cause"),
    [(gqa(), gqa(dim=32), ["dim", "16", "32"]), (mla(), mla((0,)), ["indexer_k"]), (mla((0,)), mla(), ["indexer_k"])],
    ids=["another head width", "an indexer is not sent", "an indexer is not taken"],
)
def test_caches_that_differ_fail_both_sides_with_the_cause_and_write_nothing(workers, sending, receiving, cause):
    case = Case(sending, receiver_geometry=receiving)
    source = open_sides(workers, case, "auto")
    for first in ("sender", "receiver"):
        for [outcome] in transfer(workers, source, case.request, first):
            assert outcome.error.startswith("PeerIncompatibleError")
            assert [word for word in cause if word not in outcome.error] == []
        assert workers[1].call(RankHost.faults, replace(case.request, absent_layers=LAYERS)) == []
