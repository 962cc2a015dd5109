"""The description of SGLang's pools, held against SGLang's own pool classes. Run it with SGLang's interpreter."""

import importlib

import pytest

import kvferry as kf
from kvferry.testing import assert_cache_description
from tests.engines.sglang.pool_models import TOKENS, Model, Side

pytestmark = pytest.mark.sglang

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FP8 = "float8_e4m3fn"
MLA = Model(attention="mla", dim=128)
DSA = Model("fsfs", attention="dsa", dim=512)
WINDOWS = Model("wwwf")
MAMBA2 = Model("bb", state="mamba2")
GATED_DELTA = Model("rrrf", state="gdn")

DESCRIBED = {
    "mha": (Model(), Side(page=1)),
    "mha-tp2-pp2": (Model(), Side(tp=2, pp=2)),
    "mha-hnd": (Model(heads=16), Side(layout="hnd")),
    "mha-narrow-values": (Model(value_dim=8), Side(tp=3)),
    "mha-hnd-narrow-values": (Model(value_dim=8), Side(tp=2, layout="hnd")),
    "mha-repeated-heads": (Model("f", heads=2), Side(tp=4)),
    "mha-one-head-a-rank": (Model("f", heads=2), Side(tp=2)),
    "mha-fp8": (Model(dtype=FP8), Side(tp=2)),
    "mha-hnd-fp8-e5m2": (Model(dtype="float8_e5m2"), Side(layout="hnd")),
    "mla": (MLA, Side(page=1, tp=2, pp=2)),
    "mla-fp8": (Model(attention="mla", dim=128, dtype=FP8), Side(page=32)),
    "dsa": (DSA, Side(page=64, tp=2)),
    "dsa-stages-without-an-indexer": (DSA, Side(page=64, pp=4)),
    "dsa-fp8": (Model("fs", attention="dsa", dim=512, dtype=FP8), Side(page=64)),
    "dsa-packed-fp8": (Model("fs", attention="dsa", dim=512, dtype=FP8, packed=True), Side(page=64)),
    "dsa-fp4-indexer": (Model("fs", attention="dsa", dim=512, fp4_indexer=True), Side(page=64)),
    "window": (WINDOWS, Side(page=1)),
    "window-stage-without-full-layers": (WINDOWS, Side(pp=2, layout="hnd")),
    "window-stage-without-window-layers": (Model("wwff"), Side(pp=2)),
    "window-with-its-own-heads": (Model("wf", heads=1, window_heads=2, value_dim=8), Side(tp=4)),
    "window-in-a-plain-pool": (WINDOWS, Side(window_pool=False)),
    "window-mla": (Model("wf", attention="mla", dim=128), Side()),
    "mamba2": (MAMBA2, Side(tp=2, pp=2)),
    "mamba2-one-group": (Model("b", state="mamba2", groups=1), Side(tp=2)),
    "gated-delta": (GATED_DELTA, Side(tp=3, pp=2)),
    "kda-with-mla": (Model("rrrf", attention="mla", dim=128, state="kda"), Side(tp=2)),
    "draft": (Model(draft=Model("f", heads=1)), Side(tp=2, pp=2)),
    "draft-dsa": (Model("fs", attention="dsa", dim=512, draft=Model("f", attention="dsa", dim=512)), Side(page=64)),
    "draft-with-a-window": (Model("wf", draft=Model("w")), Side()),
}


@pytest.fixture(scope="module")
def pool_ranks():
    pytest.importorskip("sglang", reason="needs an interpreter in which SGLang is installed")
    return importlib.import_module("tests.engines.sglang.pool_ranks")


@pytest.fixture
def instance(pool_ranks):
    return lambda model, side, device="cpu": [pool_ranks.Rank(model, side, n, device) for n in range(side.tp * side.pp)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("model", "side"), DESCRIBED.values(), ids=DESCRIBED)
def test_a_pool_is_described_as_sglang_writes_and_reads_it(instance, model, side, device):
    ranks = instance(model, side, device)
    assert_cache_description(
        [rank.describe().table for rank in ranks],
        shapes=model.shapes(),
        tokens=TOKENS,
        write=lambda rank, *arguments: ranks[rank].write(*arguments),
        read=lambda rank, *arguments: ranks[rank].read(*arguments),
        topology=kf.Topology(tp=side.tp, pp=side.pp),
    )
