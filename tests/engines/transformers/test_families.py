"""Each cache family crosses between two ranks, and gives the logits of the aggregated run."""

import contextlib
import random

import pytest

import kvferry as kf
from kvferry.engines.identity import MODEL
from kvferry.engines.rooms import SampledToken
from kvferry.engines.transformers import pool
from kvferry.engines.transformers.model import CausalLM
from kvferry.engines.transformers.pool import Allocation, TransferPool
from kvferry.engines.transformers.runner import ModelRunner
from kvferry.engines.transformers.settings import EngineSettings, ModelSource
from kvferry.errors import UsageError
from tests.engines.transformers import tiny


@contextlib.contextmanager
def pair(name, **settings):
    ranks = [
        ModelRunner(EngineSettings(ModelSource(name), pool_tokens=256, tokens_per_block=size, **settings), 0)
        for size in (8, 12)
    ]
    try:
        address = ranks[0].connect(None)
        ranks[1].connect(None)
        yield *ranks, address
    finally:
        for rank in ranks:
            rank.close()


def zero(rank):
    for tensor in rank.pool._tensors:
        tensor.zero_()


def hand_off(prefill, decode, address, prompt, chunk=None, zeroed=False):
    """The cache that decode ends up with."""
    rng = random.Random(len(prompt))
    id = f"{len(prompt)} {chunk} {zeroed}"
    there, here = (Allocation(len(prompt), rng.sample(range(20), 8), slot) for slot in (3, 5))
    if chunk:
        prefill.start_streaming(id, there, b"tag")
    decode.receive(id, address, here, b"tag", None)
    for start in range(0, len(prompt), chunk or len(prompt)):
        stop = start + (chunk or len(prompt))
        prefill.prefill(id, prompt[start:stop], None)
        prefill.publish(id, there, b"tag", SampledToken(7) if stop >= len(prompt) else None)
    result = decode.transfer_result(id).result(20)
    assert result.error is None
    assert result.first_token == SampledToken(7)
    if zeroed:
        zero(decode)
    cache = decode.pool.load(here)
    zero(decode)  # the cache must be a copy, and the next request must not find this one's bytes
    return cache


def error_after(rank, cache, prompt, more, chunk=None):
    """The largest difference, over several decode steps, from the logits of a cache that never moved."""
    forward, own = rank.model.forward, None
    for start in range(0, len(prompt), chunk or len(prompt)):
        _, own = forward(prompt[start : start + (chunk or len(prompt))], own)
    return max((forward([token], cache)[0] - forward([token], own)[0]).abs().max() for token in more)


@pytest.mark.parametrize(
    ("family", "device", "dtype"),
    [(family, "cpu", "float32") for family in tiny.FAMILIES]
    + [("falcon_h1", "cpu", "bfloat16")]
    + [pytest.param(f, "cuda", "bfloat16", marks=pytest.mark.gpu) for f in ("gemma3_text", "deepseek_v3", "falcon_h1")],
)
def test_logits_match_and_a_zeroed_cache_does_not(family, device, dtype, folder_of):
    tokens = random.Random(1).sample(range(256), 60)
    with pair(folder_of(family), device=device, dtype=dtype) as (prefill, decode, address):
        for length, chunk in [(1, None), (2, None), (11, None), (12, None), (45, None), (45, 7), (41, 20)]:
            cache = hand_off(prefill, decode, address, tokens[:length], chunk)
            assert error_after(decode, cache, tokens[:length], tokens[-3:], chunk) < 1e-5, (length, chunk)
        cache = hand_off(prefill, decode, address, tokens[:45], zeroed=True)
        assert error_after(decode, cache, tokens[:45], tokens[-3:]) > 0.05


def test_another_engine_is_refused_an_mla_cache_of_the_same_shape(folder_of):
    with (
        pair(folder_of("deepseek_v3")) as (_, decode, address),
        kf.Transceiver(decode.pool.table, model=MODEL) as other,
    ):
        transfer = other.receive("r", source=address, blocks={"full": [0]}, tokens=1)
        assert transfer.wait() is kf.Status.FAILED
        assert "the order of MLA's RoPE part" in str(transfer.error)


def views(family):
    groups = TransferPool(CausalLM(tiny.build(family)), 4, 8).table.groups
    return {(buffer.layer, buffer.role): buffer for group in groups for buffer in group.buffers}


def test_roles_are_the_standard_ones():
    assert {role for _, role in views("llama")} == {"key", "value"}
    assert {role for _, role in views("deepseek_v3")} == {"latent"}
    assert {role for _, role in views("nemotron_h")} == {"key", "value", "ssm", "conv.x", "conv.b", "conv.c"}
    assert {role for _, role in views("kimi_linear")} == {"latent", "ssm", "conv.q", "conv.k", "conv.v"}


def test_layers_that_share_an_indexer_hold_none():
    assert [layer for layer, role in views("glm_moe_dsa") if role == "indexer_k"] == [0, 2]


def test_an_unknown_cache_class_is_refused():
    model = tiny.build("deepseek_v4", head_dim=32, q_lora_rank=16, o_lora_rank=16, o_groups=2, n_routed_experts=8,
                       moe_intermediate_size=16, index_n_heads=2, index_head_dim=16, num_key_value_heads=1)  # fmt: skip
    with pytest.raises(UsageError, match=r"cache of deepseek_v4 .* is not understood: layer \d is a \w+"):
        TransferPool(CausalLM(model), 4, 8)


def test_a_cache_that_the_pool_would_not_restore_is_refused(monkeypatch):
    whole = pool.build_cache

    def lossy(layers, num_tokens, config):
        for roles in layers.values():
            if "ssm" in roles:
                roles["ssm"] = roles["ssm"] * 0
        return whole(layers, num_tokens, config)

    monkeypatch.setattr(pool, "build_cache", lossy)
    with pytest.raises(UsageError, match="a copy of it gives other logits"):
        TransferPool(CausalLM(tiny.build("qwen3_next")), 4, 8)
