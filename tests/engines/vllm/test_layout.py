from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import kvferry as kf
from kvferry.engines.vllm.groups import read_groups
from kvferry.errors import UsageError

torch = pytest.importorskip("torch", reason="vLLM's caches are torch tensors")

from tests.engines.vllm.caches import AttentionCache, IndexerCache, Side, StateCache, groups_of, module  # noqa: E402

TOKENS = 70
FLASH, INFER, TRITON, CPU = (
    "FlashAttentionBackend",
    "FlashInferBackend",
    "TritonAttentionBackend",
    "CPUAttentionBackend",
)
NHD, HND = "LBNHC", "LBHNC"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def check_transfer(senders, receivers, source=(5, 2, 9, 1, 7), target=(3, 11, 4, 8, 6)):
    with ExitStack() as stack:

        def start(caches):
            ferries = []
            for rank, cache in enumerate(caches):
                table, leader = cache.table(), ferries[0].address if ferries else None
                ferry = kf.Transceiver(table, model="m", topology=kf.Topology(tp=len(caches)), rank=rank, leader=leader)
                ferries.append(stack.enter_context(ferry))
            return ferries, table.groups[0].name

        (prefill, group), (decode, _) = start(senders), start(receivers)
        for cache in senders:
            cache.write(source, TOKENS)
        assert not any(cache.holds(target, TOKENS) for cache in receivers)
        transfers = [ferry.send("r", blocks={group: source}, tokens=TOKENS) for ferry in prefill]
        transfers += [f.receive("r", source=prefill[0].address, blocks={group: target}, tokens=TOKENS) for f in decode]
        for transfer in transfers:
            assert transfer.wait(60) is kf.Status.DONE, transfer.error
    assert all(cache.holds(target, TOKENS) for cache in receivers)


def ranks(side, device):
    return [AttentionCache(side, rank, "cpu" if side.isa else device) for rank in range(side.tp)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        # With 16 heads and 16 tokens a block, no shape can tell NHD from HND.
        *((Side(FLASH, a, heads=16), Side(INFER, b, tp=2, heads=16)) for a in (NHD, HND) for b in (NHD, HND)),
        (Side(INFER, HND, block=64, kernel_block=16, tp=2), Side(FLASH, NHD)),
        (Side(FLASH, "BLNHC", block=48), Side(INFER, NHD, block=64, kernel_block=32)),
        (Side(TRITON, "LHBNC", heads=2), Side(FLASH, "BHLNC", tp=4, heads=2)),
        (Side(FLASH, NHD, tp=4, heads=2), Side(FLASH, "BLHNC", heads=2)),
        (Side("FlashMLABackend", block=128, kernel_block=64), Side("FlashAttnMLABackend", NHD, tp=2)),
        (Side("TritonMLABackend", NHD, tp=2), Side("FlashInferMLABackend", HND, block=32)),
        (Side(CPU, isa="vec", block=32), Side(FLASH, NHD, tp=2)),
        (Side(FLASH, HND), Side(CPU, isa="amx", block=64)),
    ],
    ids=repr,
)
def test_attention_caches_arrive_whole_across_backends_and_layouts(prefill, decode, device):
    check_transfer(ranks(prefill, device), ranks(decode, device))


def test_a_cache_arrives_whole_across_cpu_kernels_with_different_packings():
    check_transfer(ranks(Side(CPU, isa="amx", block=32, tp=2), "cpu"), ranks(Side(CPU, isa="vec", block=96), "cpu"))


@pytest.mark.parametrize("device", DEVICES)
def test_indexer_keys_and_scales_arrive_whole_across_block_sizes(device):
    check_transfer([IndexerCache(128, device)], [IndexerCache(64, device)])


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(1, 2), (2, 1)])
@pytest.mark.parametrize(
    ("kind", "n_groups", "device"),
    [
        ("MAMBA2", 1, "cpu"),
        ("MAMBA2", 2, "cpu"),
        pytest.param("MAMBA2", 1, "cuda", marks=pytest.mark.gpu),
        pytest.param("GDN_ATTN", 2, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_recurrent_state_arrives_whole_across_tensor_parallel_sizes(kind, n_groups, device, prefill_tp, decode_tp):
    senders = [StateCache(kind, rank, prefill_tp, True, device, n_groups) for rank in range(prefill_tp)]
    receivers = [StateCache(kind, rank, decode_tp, False, device, n_groups) for rank in range(decode_tp)]
    check_transfer(senders, receivers, [5], [3])


@pytest.mark.parametrize(
    ("side", "spec", "reason"),
    [
        (Side("AiterFlashAttentionBackend"), {}, "its backend is AiterFlashAttentionBackend"),
        (Side(CPU, isa="neon"), {}, "neon"),
        (Side(INFER), {"kv_quant_mode": 5}, "cache dtype"),
        (Side(INFER), {"num_head_slots": 2}, "packs it"),
        (Side(TRITON), {"head_size": 28}, "packs it"),
        (Side("FlashMLABackend"), {"tokens_per_state": 4}, "packs it"),
    ],
)
def test_an_unknown_layout_is_refused(side, spec, reason):
    cache = AttentionCache(side, 0)
    vars(cache.spec).update(spec)
    with pytest.raises(UsageError, match=rf"model\.layers\.0\.self_attn\.attn.*{reason}"):
        cache.table()


@pytest.mark.parametrize("kind", ["GDN_ATTN", "LINEAR"])
def test_an_unknown_state_is_refused(kind):
    with pytest.raises(UsageError, match=kind):
        StateCache(kind, 0, 1, True).table()


def test_an_unknown_kind_of_group_is_refused():
    with pytest.raises(UsageError, match="CircularBufferSpec"):
        groups_of((type("CircularBufferSpec", (), {})(), ["model.layers.0.attn"]))


def test_groups_of_another_vllm_version_are_refused():
    with pytest.raises(UsageError, match=r"use vLLM 0\.32"):
        read_groups(SimpleNamespace(kv_cache_groups=[SimpleNamespace(kv_cache_specs={})]))


def test_fp8_has_a_dtype_and_scales():
    cache = AttentionCache(Side(FLASH), 0)
    cache.caches = {name: tensor.view(torch.uint8) for name, tensor in cache.caches.items()}
    vars(cache.spec).update(kv_quant_mode=1, head_size=64, head_size_v=64)
    for name in cache.caches:
        cache.modules[name] = module(FLASH, kv_cache_dtype="fp8_e5m2", _k_scale_float=0.5, _v_scale_float=2.0)
    assert {buffer.dtype for buffer in cache.table().groups[0].buffers} == {"float8_e5m2"}
    assert cache.builder.fp8_scales(groups_of((cache.spec, list(cache.caches)))) == dict.fromkeys(
        cache.caches, (0.5, 2.0)
    )


@pytest.mark.parametrize("name", ["model.layers.2.self_attn.attn", "mtp.layers.0.attn", "draft_model.layers.0.attn"])
def test_a_draft_layer_follows_the_model_and_is_optional(name):
    cache = AttentionCache(Side(FLASH), 0)
    cache.caches[name] = cache.caches.pop("model.layers.1.self_attn.attn")
    cache.modules[name] = module(FLASH)
    assert {(buffer.layer, buffer.optional) for buffer in cache.table().groups[0].buffers} == {(0, False), (2, True)}
