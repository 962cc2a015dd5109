from dataclasses import replace

import pytest

import kvferry as kf
from kvferry.engines.vllm.opaque import format_facts, notice
from kvferry.errors import PeerIncompatibleError

torch = pytest.importorskip("torch", reason="vLLM's caches are torch tensors")

from tests.engines.vllm.instances import MLA, NUM_LAYERS, AttentionSpec, Instance, Pair  # noqa: E402

SHARDED = Instance(heads=4)
WINDOW = Instance(manager="SlidingWindowManager", params={"sliding_window": 7})
RING = Instance(MLA, manager="CircularBufferManager")


def with_component(block_size=4, **fields):
    return Instance(spec={"component_specs": (("conv", AttentionSpec(block_size, 1, None, **fields)),)})


def load(pair, num_tokens, start=0):
    blocks, loads = pair.move(num_tokens, start)
    assert [transfer.error for transfer in loads if transfer.status is not kf.Status.DONE] == []
    return blocks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        (SHARDED, replace(SHARDED, padding=4096)),
        (replace(SHARDED, tp=2, pp=2, order="HBNC"), replace(SHARDED, tp=2, order="HBNC")),
        (replace(SHARDED, kernel_block=2, order="BNHC"), replace(SHARDED, kernel_block=2, order="BNHC", pp=2)),
        (with_component(block_size=4), with_component(block_size=8)),  # as a state's are, from vLLM 0.36
        (Instance(tp=2), Instance()),  # a latent needs no re-sharding
        (Instance(), Instance(tp=2, order="BNHC")),  # and has no order of heads
        (Instance(tp=2, dcp=2), Instance(tp=4, dcp=2)),
        (replace(SHARDED, tp=2, dcp=2), replace(SHARDED, tp=2, dcp=2)),
        (replace(SHARDED, tp=2), replace(SHARDED, tp=2, dcp=2, params={"dcp_sharded": False})),  # as a hybrid's state
        (replace(SHARDED, tp=2, dcp=2, params={"dcp_sharded": False}), replace(SHARDED, tp=2)),
    ],
)
def test_whole_pages_arrive_and_nothing_else_is_written(prefill, decode):
    with Pair(prefill, decode) as pair:
        page = pair.receivers[0].groups[0].block_size
        for num_tokens, start in [(1, 0), (page, 0), (2 * page + 1, 0), (3 * page, page), (3 * page - 1, 2 * page + 1)]:
            blocks = load(pair, num_tokens, start)
            wanted = set(blocks[start // page : -1])
            assert all(rank.opaque_layers for rank in pair.receivers)
            assert all(rank.holds(blocks, range(start, num_tokens)) for rank in pair.receivers)
            assert all(rank.written_blocks() <= wanted for rank in pair.receivers)


@pytest.mark.parametrize("num_tokens", [3, 14, 16, 17])
def test_a_window_moves_only_the_pages_that_it_touches(num_tokens):
    with Pair(WINDOW, WINDOW) as pair:
        blocks = load(pair, num_tokens)
        first = max(num_tokens - 6, 0)
        assert pair.receivers[0].holds(blocks, range(first, num_tokens))
        assert pair.receivers[0].written_blocks() == set(blocks[first // 4 : -1])


def test_a_ring_moves_whole_even_if_its_backend_is_known():
    (rank,) = RING.ranks()
    assert [layer.reason for layer in rank.opaque_layers] == ["it is a ring buffer"] * NUM_LAYERS
    with Pair(RING, replace(RING, tp=2)) as pair:
        blocks = load(pair, 4, start=2)
        assert all(rank.holds(blocks, range(4)) for rank in pair.receivers)


@pytest.mark.parametrize(
    ("prefill", "change", "words"),
    [
        (SHARDED, {"tp": 2}, ["--tensor-parallel-size=1", "--tensor-parallel-size=2"]),
        (SHARDED, {"block": 8}, ["--block-size=4", "--block-size=8"]),
        (SHARDED, {"backend": "OtherBackend"}, ["--attention-backend=HomeMadeBackend", "=OtherBackend"]),
        (SHARDED, {"cache_dtype": "int8"}, ["--kv-cache-dtype=auto", "--kv-cache-dtype=int8"]),
        (SHARDED, {"order": "BNHC"}, ["VLLM_KV_CACHE_LAYOUT=BHNC", "VLLM_KV_CACHE_LAYOUT=BNHC"]),
        (SHARDED, {"version": "0.33.0"}, ["vLLM=0.32.0", "vLLM=0.33.0"]),
        (SHARDED, {"kernel_block": 2}, ["format of opaque pages"]),
        (SHARDED, {"spec": {"kv_quant_mode": 5}}, ["format of opaque pages"]),
        (with_component(), {"spec": with_component(head_size=3).spec}, ["format of opaque pages"]),
        (Instance(tp=2), {"dcp": 2}, ["--decode-context-parallel-size=1", "--decode-context-parallel-size=2"]),
        (Instance(tp=2, dcp=2), {"interleave": 4}, ["--cp-kv-cache-interleave-size=4"]),
        (Instance(), {"backend": MLA}, ["--attention-backend=HomeMadeBackend", "absent"]),
        (Instance(MLA), {"backend": "OtherBackend"}, ["--attention-backend=OtherBackend", "absent"]),
        (RING, {"block": 8}, ["--speculative-config"]),
    ],
)
def test_a_pair_that_writes_pages_differently_is_refused_with_the_flag(prefill, change, words):
    with Pair(prefill, replace(prefill, **change)) as pair:
        _, loads = pair.move(4)
        for transfer in loads:
            assert isinstance(transfer.error, PeerIncompatibleError)
            assert all(word in str(transfer.error) for word in words), transfer.error
        assert not any(rank.written_blocks() for rank in pair.receivers)


@pytest.mark.parametrize("prefill_drafts", [False, True])
def test_an_opaque_drafter_may_be_on_decode_alone(prefill_drafts):
    with Pair(Instance(draft=prefill_drafts), Instance(draft=True)) as pair:
        blocks = load(pair, 6)
        assert pair.receivers[0].holds(blocks, range(6))
        assert pair.receivers[0].holds(blocks, range(6), layers=[NUM_LAYERS]) == prefill_drafts


def test_the_log_line_names_the_cause_the_way_out_and_what_the_other_side_needs():
    (rank,) = SHARDED.ranks()
    line = notice(rank.opaque_layers, format_facts({(0, ""): rank.opaque_layers[0].format}))
    assert "layers.0.attn and 1 more as opaque pages (its backend is HomeMadeBackend" in line
    assert "try another --attention-backend" in line
    assert "--block-size=4" in line
    assert "\n" not in line
