"""The description of SGLang's pools, held against SGLang's own pool classes."""

import importlib
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest

import kvferry as kf
from kvferry.engines.sglang.pools import PAGED
from kvferry.engines.vllm.layout.layer import Layer
from kvferry.engines.vllm.opaque import format_facts
from kvferry.testing import assert_cache_description
from tests.engines.sglang.in_process.pool_models import STATE_DIM, STATE_HEADS, STATE_SIZE, TOKENS, Model, Side

pytestmark = pytest.mark.sglang

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FP8 = "float8_e4m3fn"
MLA = Model(attention="mla", dim=128)
DSA = Model("fsfs", attention="dsa", dim=512)
WINDOWS = Model("wwwf")
MAMBA2 = Model("bb", state="mamba2")
GATED_DELTA = Model("rrrf", state="gdn")
KDA = Model("rrrf", attention="mla", dim=128, state="kda")
DRAFTED = Model(draft=Model("f", heads=1))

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
    "kda-with-mla": (KDA, Side(tp=2)),
    "draft": (DRAFTED, Side(tp=2, pp=2)),
    "draft-dsa": (Model("fs", attention="dsa", dim=512, draft=Model("f", attention="dsa", dim=512)), Side(page=64)),
    "draft-of-a-hybrid": (replace(GATED_DELTA, draft=Model("f", state="gdn")), Side()),
    "draft-with-a-window": (Model("wf", draft=Model("w")), Side()),
}

# The model, prefill, decode, and the tokens that decode finds in its radix cache.
HAND_OFFS = {
    "tp-sizes-that-do-not-divide": (Model(), Side(page=1, tp=2), Side(tp=3, pp=2, layout="hnd"), 32),
    "repeated-heads": (Model("f", heads=2), Side(tp=4), Side(page=1), 0),
    "dsa": (DSA, Side(page=64, pp=2), Side(page=64, tp=2), 64),
    "window-into-larger-pages": (WINDOWS, Side(page=1, pp=2), Side(page=32, tp=2), 96),
    "window-into-smaller-pages": (WINDOWS, Side(page=32), Side(page=1, pp=2), 0),
    "window-longer-than-the-prompt": (replace(WINDOWS, window=200), Side(), Side(page=1), 0),
    "window-out-of-a-plain-pool": (WINDOWS, Side(window_pool=False), Side(page=32), 0),
    "mamba2": (MAMBA2, Side(tp=3), Side(tp=2, pp=2), 0),
    "gated-delta": (GATED_DELTA, Side(tp=2, pp=2), Side(page=1, tp=3), 0),
    "kda": (KDA, Side(tp=3), Side(tp=2), 16),
    "draft": (DRAFTED, Side(pp=2), Side(tp=2), 16),
}


@pytest.fixture(scope="module")
def pool_ranks():
    return importlib.import_module("tests.engines.sglang.in_process.pool_ranks")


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


def hand_off(prefill, decode, num_cached=0):
    """Moves a request by the tables that `Pools` builds. Returns the values, the receives and decode's slots."""

    def start(ranks, first_page, num_cached):
        ferries, topology = [], kf.Topology(tp=ranks[0].side.tp, pp=ranks[0].side.pp)
        for number, rank in enumerate(ranks):
            pools, leader = rank.describe(), ferries[0][0].address if ferries else None
            place = {"topology": topology, "rank": number, "leader": leader}
            ferry = kf.Transceiver(pools.table, model="m", config=kf.TransceiverConfig("tcp"), **place)
            blocks, state_indices = rank.admit(first_page, num_cached)
            tables = pools.state_tables(state_indices, TOKENS) | {PAGED: blocks[PAGED]}
            ferries.append((stack.enter_context(ferry), tables))
        return ferries, blocks

    stored = {key: prefill[0].random_values(key[1], shape) for key, shape in prefill[0].model.shapes().items()}
    with ExitStack() as stack:
        (senders, source_blocks), (receivers, target_blocks) = start(prefill, 1, 0), start(decode, 3, num_cached)
        for rank in prefill:
            for (layer, role), values in stored.items():
                rank.write(layer, role, source_blocks, values)
        for ferry, tables in senders:
            ferry.send("r", blocks=tables, tokens=TOKENS)
        wanted = {"source": senders[0][0].address, "tokens": TOKENS, "start": num_cached}
        receives = [ferry.receive("r", blocks=tables, **wanted) for ferry, tables in receivers]
        for receive in receives:
            receive.wait()
    return stored, receives, target_blocks


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("model", "prefill", "decode", "num_cached"), HAND_OFFS.values(), ids=HAND_OFFS)
def test_a_request_arrives_by_sglangs_state_indices(instance, model, prefill, decode, num_cached, device):
    ranks = instance(model, decode, device)
    stored, receives, blocks = hand_off(instance(model, prefill, device), ranks, num_cached)
    assert [receive.error for receive in receives] == [None] * len(ranks)
    shapes = model.shapes()
    for (layer, role), expected in stored.items():
        if "token" in shapes[layer, role]:
            is_window = layer in model.numbers("w")
            expected[: max(num_cached, TOKENS - model.window if is_window else 0)] = 0
        arrived = expected * 0
        for rank in ranks:
            rank.read(layer, role, blocks, arrived)
        assert arrived.equal(expected), (layer, role)


def test_a_window_whose_oldest_pages_prefill_has_freed_still_moves(instance, monkeypatch):
    """With chunked attention SGLang frees what lies before the chunk, and then lists the padding page in its place."""
    (prefill,) = instance(WINDOWS, Side(page=1))
    blocks, (pages,) = prefill.admit(1)
    pages[:5] = 0
    monkeypatch.setattr(prefill, "admit", lambda *_: (blocks, [pages]))
    _, (receive,), _ = hand_off([prefill], instance(WINDOWS, Side()))
    assert receive.status is kf.Status.DONE


def test_a_drafter_on_one_side_is_left_out(instance):
    _, (with_draft,), _ = hand_off(instance(Model(), Side()), instance(DRAFTED, Side()))
    _, (without,), _ = hand_off(instance(DRAFTED, Side()), instance(Model(), Side()))
    assert with_draft.status is without.status is kf.Status.DONE
    assert list(with_draft.skipped) == [(4, "eagle3.key"), (4, "eagle3.value")]


def test_a_drafters_window_that_has_the_full_pools_slots_moves_with_the_pages(instance):
    (rank,) = instance(Model("wf", draft=Model("w")), Side())
    rank.draft.pool.swa_uses_full_indices = True
    assert {buffer.layer for buffer in rank.describe().table.layout.by_name["full"].buffers} == {1, 2}


@pytest.mark.parametrize(
    ("model", "prefill", "decode", "reason"),
    [
        (DSA, Side(page=64, rotates=True), Side(page=64), "Hadamard"),
        (WINDOWS, Side(), Side(window_pool=False), "a window of only 37 tokens"),
    ],
)
def test_sides_that_cannot_agree_fail(instance, model, prefill, decode, reason):
    _, (receive,), _ = hand_off(instance(model, prefill), instance(model, decode))
    assert reason in str(receive.error)


def subclass(part):
    part.__class__ = type("NewPool", (type(part),), {})


@pytest.mark.parametrize(
    ("model", "change", "reason"),
    [
        (Model(), lambda rank: subclass(rank.cache.pool), "NewPool"),
        (WINDOWS, lambda rank: subclass(rank.cache.pool), "NewPool"),
        (WINDOWS, lambda rank: subclass(rank.cache.pool.swa_kv_pool), "NewPool"),
        (DRAFTED, lambda rank: subclass(rank.draft.pool), "NewPool"),
        (MAMBA2, lambda rank: subclass(rank.requests.mamba_pool), "NewPool"),
        (MAMBA2, lambda rank: subclass(rank.runner.model_config.hf_config), "state of a NewPool"),
        (MAMBA2, lambda rank: rank.requests.mamba_pool.register_slot_state(object()), "more than"),
        (MAMBA2, lambda rank: rank.pack_for_amx(), "AMX"),
        (Model(), lambda rank: setattr(rank.cache.pool, "kv_cache_layout", "vectorized_5d"), "vectorized_5d"),
        (Model(), lambda rank: setattr(rank.cache.pool, "quant_method", object()), "quantised"),
        (Model(), lambda rank: setattr(rank.cache.pool, "head_num", 4), "4 of its 6 KV heads"),
        (DSA, lambda rank: setattr(rank.cache.pool, "index_page_size", 16), "pooled"),
        (Model(), lambda rank: rank.add_state_type("dsa_tail"), "dsa_tail"),
        (Model(), lambda rank: setattr(rank.allocator, "storage", object()), "unified memory"),
    ],
)
def test_what_is_not_known_is_refused_by_name(instance, model, change, reason):
    (rank,) = instance(model, Side(page=64))
    change(rank)
    with pytest.raises(kf.UsageError, match=reason):
        rank.describe()


def signature(buffers):
    """All by which two buffers match, and the part that the rank holds."""
    forms = {(x.layer, x.role, x.optional): x._layout.form for x in buffers}
    return {
        key: (form.dtype, form.itemsize, bool(form.token), [(x.name, x.start, x.size, x.total) for x in form.axes])
        for key, form in forms.items()
    }


def vllm_attention(caches, backend, heads=2, cache_dtype=None, width=None):
    cache = caches.AttentionCache(caches.Side(backend, tp=4, heads=heads), 3)
    if cache_dtype:
        cache.caches = {name: pages.view(caches.torch.uint8)[..., :width] for name, pages in cache.caches.items()}
        cache.spec.kv_quant_mode = 1
        cache.modules = dict.fromkeys(cache.caches, caches.module(backend, kv_cache_dtype=cache_dtype))
    return cache.buffers()


def vllm_dsa(caches):
    indexer = caches.PackedCache("DeepseekV32IndexerBackend", (128, 4), block=64, kernel=64)
    return vllm_attention(caches, "FlashMLASparseBackend", cache_dtype="fp8_ds_mla", width=656) + indexer.buffers()


def vllm_draft(caches):
    cache = caches.AttentionCache(caches.Side("FlashAttentionBackend", tp=4, heads=2), 3)
    name = "model.layers.2.self_attn.attn"
    cache.caches[name], cache.modules[name] = next(zip(cache.caches.values(), cache.modules.values(), strict=True))
    cache.speculative_config = SimpleNamespace(method="eagle3")
    return cache.buffers()


def vllm_state(caches, kind, num_groups):
    sizes = {"HEADS": STATE_HEADS, "DIM": STATE_DIM, "STATE": STATE_SIZE}
    return type("Cache", (caches.StateCache,), sizes)(kind, 3, 4, n_groups=num_groups).buffers()


GQA = Model("ff", heads=2, dim=32, value_dim=32)


@pytest.mark.parametrize(
    ("model", "describe"),
    [
        (GQA, lambda caches: vllm_attention(caches, "FlashAttentionBackend")),
        (replace(GQA, heads=8), lambda caches: vllm_attention(caches, "FlashInferBackend", heads=8)),
        (replace(GQA, dtype=FP8), lambda caches: vllm_attention(caches, "FlashInferBackend", 2, "fp8", 64)),
        (Model("ff", attention="mla", dim=512), lambda caches: vllm_attention(caches, "FlashMLABackend")),
        (Model("fs", attention="dsa", dim=512, dtype=FP8, packed=True), vllm_dsa),
        (replace(GQA, draft=replace(GQA, layers="f")), vllm_draft),
        (Model("r", state="mamba2", groups=1), lambda caches: vllm_state(caches, "MambaMixer2", 1)),
        (Model("r", state="gdn", groups=4), lambda caches: vllm_state(caches, "QwenGatedDeltaNetAttention", 4)),
    ],
    ids=["repeated-heads", "gqa", "fp8", "mla", "dsa", "draft", "mamba2", "gated-delta"],
)
def test_the_buffers_match_those_of_the_vllm_connector(pool_ranks, monkeypatch, model, describe):
    monkeypatch.setattr(Layer, "is_on_cpu", False)
    pools = pool_ranks.Rank(model, Side(page=64, tp=4), 3).describe()
    ours = [buffer for group in pools.table.groups for buffer in group.buffers]
    assert signature(ours) == signature(describe(importlib.import_module("tests.engines.vllm.caches")))
    assert format_facts({}) == {}  # as an SGLang rank has none
