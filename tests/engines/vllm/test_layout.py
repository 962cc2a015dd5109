from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import kvferry as kf
from kvferry.engines.vllm.layout import UnknownLayout, is_described
from kvferry.engines.vllm.layout.layer import Layer

torch = pytest.importorskip("torch", reason="vLLM's caches are torch tensors")

from tests.engines.vllm.caches import (  # noqa: E402
    AttentionCache,
    PackedCache,
    QuantisedCache,
    Side,
    StateCache,
    model_config,
    module,
)

TOKENS = 70
FLASH, INFER, TRITON, CPU = (
    "FlashAttentionBackend",
    "FlashInferBackend",
    "TritonAttentionBackend",
    "CPUAttentionBackend",
)
NHD, HND = "LBNHC", "LBHNC"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def check_transfer(senders, receivers, source=(5, 2, 9, 1, 7), target=(3, 11, 4, 8, 6), tokens=TOKENS):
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
            cache.write(source, tokens)
        assert not any(cache.holds(target, tokens) for cache in receivers)
        transfers = [ferry.send("r", blocks={group: source}, tokens=tokens) for ferry in prefill]
        transfers += [f.receive("r", source=prefill[0].address, blocks={group: target}, tokens=tokens) for f in decode]
        for transfer in transfers:
            assert transfer.wait(60) is kf.Status.DONE, transfer.error
    assert all(cache.holds(target, tokens) for cache in receivers)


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
        (Side(f"ChunkedLocalAttention_8192_{FLASH}", tp=2), Side(f"ChunkedLocalAttention_8192_{INFER}", NHD, block=32)),
        (Side("TritonFlashAttentionBackend", NHD), Side("TritonFlashInferBackend", block=64, tp=2)),
        (Side("FlashMLASparseBackend", block=64), Side("FlashInferMLASparseTRTLLMBackend", block=32, tp=2)),
        (Side("MiniMaxM3SparseBackend", NHD, 128, heads=2), Side("MiniMaxM3SparseMSABackend", HND, 128, tp=4, heads=2)),
        (Side("MiniMaxM3IndexerBackend", block=128), Side("MiniMaxM3IndexerMSABackend", NHD, 256, 128)),
        (Side("CompressorBackend", "BLHNC"), Side("CompressorBackend", "BLNHC", block=32)),
        (Side("DeepseekSparseSWAFlashInferBackend", "BLHNC", block=64), Side("DeepseekSparseSWABackend", block=32)),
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
@pytest.mark.parametrize(
    ("backend", "widths", "ratio", "prefill", "decode"),
    [
        ("DeepseekV32IndexerBackend", (128, 4), 1, {"block": 128, "kernel": 64}, {"block": 64, "kernel": 64}),
        ("MiniMaxM3IndexerNvfp4Backend", (64, 8), 1, {"block": 256, "kernel": 128}, {"block": 128, "kernel": 128}),
        # In a block-major layout, the connector is shown whole blocks that the kernel takes as several pages.
        (
            "DeepseekV4IndexerBackend",
            (64, 4),
            4,
            {"block": 128, "kernel": 64, "shown": 128},
            {"block": 64, "kernel": 64},
        ),
        (
            "DeepseekV4FlashMLABackend",
            (576, 8),
            128,
            {"block": 2, "kernel": 2, "padding": 560},
            {"block": 4, "kernel": 4},
        ),
        (
            "DeepseekSparseSWABackend",
            (576, 8),
            1,
            {"block": 64, "kernel": 64, "padding": 64},
            {"block": 32, "kernel": 32},
        ),
    ],
)
def test_rows_and_their_scales_arrive_whole_across_block_sizes(backend, widths, ratio, prefill, decode, device):
    sender, receiver = (PackedCache(backend, widths, ratio=ratio, device=device, **side) for side in (prefill, decode))
    rows = 2 * prefill["block"] + 1
    check_transfer([sender], [receiver], tokens=(rows + 1) * ratio - 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        (Side(INFER, block=64, kernel_block=16), Side("MiniMaxM3SparseMSANvfp4Backend", block=128, tp=2)),
        (Side("MiniMaxM3SparseMSANvfp4Backend", block=128, heads=2), Side(INFER, tp=2, heads=2)),
        (Side(TRITON, tp=2), Side(TRITON, block=32)),
    ],
    ids=repr,
)
def test_quantised_keys_and_values_arrive_with_their_scales(prefill, decode, device):
    check_transfer(*([QuantisedCache(side, rank, device) for rank in range(side.tp)] for side in (prefill, decode)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "n_groups", "prefill", "decode"),
    [
        ("MambaMixer2", 1, {"tp": 1, "dim_first": True}, {"tp": 2}),
        ("MambaMixer2", 1, {"tp": 2, "dim_first": True}, {"tp": 1, "drafts": 2}),
        ("MambaMixer2", 2, {"tp": 1, "alignment": 256}, {"tp": 2, "dim_first": True, "drafts": 3}),
        ("MambaMixer2", 2, {"tp": 2, "dim_first": True, "drafts": 1}, {"tp": 1, "alignment": 256}),
        ("QwenGatedDeltaNetAttention", 2, {"tp": 1, "drafts": 1}, {"tp": 2, "drafts": 3}),
        ("KimiK3DeltaAttention", 3, {"tp": 2, "dim_first": True}, {"tp": 1, "drafts": 7}),
        ("MambaMixer", 2, {"tp": 1}, {"tp": 2, "dim_first": True}),
        ("ShortConv", 2, {"tp": 2}, {"tp": 1, "drafts": 2}),
        ("BailingMoELinearAttention", 2, {"tp": 1}, {"tp": 2}),
    ],
)
def test_state_arrives_whole_across_shardings_and_draft_depths(kind, n_groups, prefill, decode, device, monkeypatch):
    monkeypatch.setattr(Layer, "is_on_cpu", False)
    senders, receivers = (
        [StateCache(kind, rank, device=device, n_groups=n_groups, **side) for rank in range(side["tp"])]
        for side in (prefill, decode)
    )
    check_transfer(senders, receivers, [5], [3])


def test_two_attentions_in_one_layer_stay_apart():
    name = "model.layers.0.self_attn.{}.attn"
    sides = Side("FlashMLABackend", block=64), Side("TritonMLABackend")
    check_transfer(*([AttentionCache(side, 0, name=name)] for side in sides))


@pytest.mark.parametrize(
    ("side", "spec", "reason"),
    [
        (Side("AiterFlashAttentionBackend"), {}, "its backend is AiterFlashAttentionBackend.*--attention-backend"),
        (Side("Glm5NextIndexerBackend"), {}, "its backend is Glm5NextIndexerBackend"),
        (Side(CPU, isa="neon"), {}, "neon"),
        (Side(CPU, NHD, isa="vec"), {}, "not adjacent"),
        (Side(FLASH), {"kv_quant_mode": 5}, "cache dtype"),
        (Side(INFER), {"num_kv_heads": 2}, "packs it"),
        (Side(TRITON), {"head_size": 28}, "packs it"),
        (Side("FlashMLABackend"), {"tokens_per_state": 4}, "packs it"),
        (Side("DeepseekSparseSWABackend"), {"head_size": 512}, "packs it"),
        (Side("DeepseekV32IndexerBackend"), {}, "576 bytes"),
    ],
)
def test_an_unknown_layout_is_not_guessed(side, spec, reason):
    cache = AttentionCache(side, 0)
    vars(cache.spec).update(spec)
    with pytest.raises(UnknownLayout, match=rf"model\.layers\.0\.self_attn\.attn.*{reason}"):
        cache.buffers()


@pytest.mark.parametrize(("kind", "reason"), [("QwenGatedDeltaNetAttention", "CPU"), ("NewMixer", "NewMixer")])
def test_an_unknown_state_is_not_guessed(kind, reason):
    with pytest.raises(UnknownLayout, match=reason):
        StateCache(kind, 0, 1).buffers()


def test_state_outside_the_pages_is_not_described():
    cache = StateCache("MambaMixer2", 0, 1)
    mixer = cache.modules[cache.NAME]
    mixer.kv_cache = [state.clone() for state in mixer.kv_cache]
    with pytest.raises(UnknownLayout, match="outside its pages"):
        cache.buffers()


def test_a_subclass_or_a_namesake_is_not_taken_for_a_known_backend():
    known = type("DeepseekV4FlashMLABackend", (), {})
    assert is_described(known)
    assert not is_described(type("NewBackend", (known,), {}))
    assert not is_described(type(known.__name__, (), {"__module__": "vllm.models.deepseek_v41.sparse_mla"}))


@pytest.mark.parametrize(
    ("backend", "cache_dtype", "dtype"),
    [(FLASH, "fp8_e5m2", "float8_e5m2"), ("FlashMLASparseBackend", "fp8_ds_mla", "fp8_ds_mla")],
)
def test_a_cache_of_bytes_is_named_for_its_format(backend, cache_dtype, dtype):
    cache = AttentionCache(Side(backend), 0)
    cache.caches = {name: tensor.view(torch.uint8)[..., :656] for name, tensor in cache.caches.items()}
    vars(cache.spec).update(kv_quant_mode=1, head_size=64, head_size_v=64)
    cache.modules = dict.fromkeys(cache.caches, module(backend, kv_cache_dtype=cache_dtype))
    assert {buffer.dtype for buffer in cache.buffers()} == {dtype}


def test_a_packed_latent_of_a_new_size_is_not_taken_for_a_row():
    """DeepSeek-V4's has the same name, and keeps its scales at the end of the page."""
    with pytest.raises(UnknownLayout, match="fp8_ds_mla"):
        PackedCache("FlashMLASparseBackend", (576, 8), block=64, kernel=64).buffers()


def renamed(cache, *names):
    cache.modules = dict(zip(names, cache.modules.values(), strict=True))
    cache.caches = dict(zip(names, cache.caches.values(), strict=True))
    return cache


@pytest.mark.parametrize(
    ("own", "draft", "number"),
    [
        ("model.layers.0.attn", "model.layers.2.attn", 2),
        ("model.layers.0.attn", "mtp.layers.0.attn", 2),
        ("model.layers.0.attn", "draft_model.model.layers.2.attn", 4),
        ("language_model.model.layers.0.attn", "model.layers.0.attn", 2),
        ("language_model.model.layers.0.attn", "model.layers.2.attn", 2),
    ],
)
def test_a_draft_layer_follows_the_model_and_is_optional(own, draft, number):
    cache = renamed(AttentionCache(Side(FLASH), 0), own, draft)
    assert {(buffer.layer, buffer.optional) for buffer in cache.buffers()} == {(0, False), (number, True)}


@pytest.mark.parametrize("speculative_config", [None, SimpleNamespace(method="ngram")])
@pytest.mark.parametrize(
    "names",
    [
        [f"model.layers.{number}.self_attn.attn" for number in (0, 2, 1, 3)],  # a looped model
        ["model.layers.0.attn", "model.2.mixer", "model.layers.1.attn", "model.3.mixer"],  # Falcon-H1
    ],
)
def test_a_models_own_layers_beyond_its_last_number_are_no_drafter(names, speculative_config):
    """As a drafter's, they would be left out in silence where only one side speculates."""
    cache = AttentionCache(Side(FLASH, tp=4), 0)
    cache.modules = dict.fromkeys(names, module(FLASH))
    cache.caches = dict.fromkeys(names, cache.caches["model.layers.0.self_attn.attn"])
    cache.speculative_config, cache.in_model = speculative_config, names
    found = {(buffer.layer, buffer.role, buffer.optional) for buffer in cache.buffers()}
    assert found == {(layer, role, False) for layer in range(4) for role in ("key", "value")}


def test_a_draft_layer_has_the_drafters_heads_and_roles():
    cache = renamed(AttentionCache(Side(FLASH, tp=4, heads=2), 3), "model.layers.0.attn", "model.layers.2.attn")
    cache.speculative_config = SimpleNamespace(method="eagle3", draft_model_config=model_config(4))
    shards = {buffer.role: buffer.shards["head"] for buffer in cache.buffers()}
    assert shards == {"key": (1, 2), "value": (1, 2), "eagle3.key": (3, 4), "eagle3.value": (3, 4)}


def test_window_layers_may_have_more_heads_than_the_others():
    cache = AttentionCache(Side(FLASH, tp=8), 5)
    cache.config = model_config(4, swa_num_key_value_heads=8)
    cache.modules["model.layers.1.self_attn.attn"] = module(FLASH, sliding_window=128)
    assert {buffer.layer: buffer.shards["head"] for buffer in cache.buffers()} == {0: (2, 4), 1: (5, 8)}


@pytest.mark.parametrize(
    "names",
    [
        ("model.layers.0.self_attn.attn", "model.layers.0.encoder_attn.attn"),
        ("whisper_encoder.layers.0.attn", "language_model.model.layers.0.attn"),
        ("first.attn", "second.attn"),
        ("thinker.layers.0.attn", "talker.layers.0.attn"),
    ],
)
def test_caches_with_one_number_have_different_roles_and_places(names):
    cache = renamed(AttentionCache(Side(FLASH), 0), *names)
    assert len({(buffer.layer, buffer.role) for buffer in cache.buffers()}) == 4
    assert len({cache.describer().place(name) for name in names}) == 2
