from dataclasses import replace
from types import SimpleNamespace

import pytest

import kvferry as kf
from kvferry.engines.vllm import groups as cache_groups
from kvferry.errors import UsageError

torch = pytest.importorskip("torch", reason="vLLM's caches are torch tensors")

from kvferry.engines.vllm.description import warn_of_whole_windows  # noqa: E402
from tests.engines.vllm.instances import MLA, UNKNOWN, Instance, Pair, group_config, read_groups  # noqa: E402

FULL = group_config("FullAttentionManager")
STATE = group_config("MambaManager", dcp_sharded=False)
RING = group_config("CircularBufferManager")
LATENT = Instance(MLA)


def window(**params):
    return group_config("SlidingWindowManager", sliding_window=7, **params)


def test_each_kind_offers_the_blocks_that_hold_the_request():
    chunk = group_config("ChunkedLocalAttentionManager")
    groups = read_groups(FULL, window(), chunk, STATE, RING, group_config("HiSparseHotManager", moves=False))
    block_ids = [[1, 2, 3, 4], [0, 5, 6, 7], [0, 0, 8], [0, 0, 9, 10], [11], [12]]  # some with speculation's scratch
    assert cache_groups.send_arguments(groups, block_ids, 11)["blocks"] == {
        "full.0": [1, 2, 3],
        "window.1": [-1, 5, 6],
        "chunk.2": [-1, -1, 8],
        "state.3": [9],
        "ring.4": [11],
    }


def test_context_parallelism_widens_only_the_blocks_that_it_deals_out():
    groups = read_groups(FULL, STATE, window(dcp_sharded=False), cp_size=2)
    blocks = cache_groups.send_arguments(groups, [[1, 2, 3], [0, 0, 4], [0, 5, 6]], 11)["blocks"]
    assert blocks == {"full.0": [1, 2], "state.1": [4], "window.2": [-1, 5, 6]}


@pytest.mark.parametrize("flag", ["bounded_replay", "rebuilt_by_replay"])
def test_a_replayed_window_is_loaded_even_where_the_prefix_hit(flag):
    groups = read_groups(FULL, window(**{flag: True}), RING)
    arguments = cache_groups.receive_arguments(groups, [[1, 2, 3], [0, 4, 5], [6]], 8, 11)
    assert arguments["start"] == 0
    assert arguments["blocks"] == {"full.0": [-1, -1, 3], "window.1": [-1, 4, 5], "ring.2": [6]}
    assert cache_groups.replayed_group_ids(groups) == (1,)


def test_a_load_that_vllm_cuts_short_leaves_windows_and_rings_to_the_replay():
    groups = read_groups(FULL, window(bounded_replay=True), RING)
    arguments = cache_groups.receive_arguments(groups, [[1, 2, 3], [0, 4, 5], [6]], 4, 13, stop=12)
    assert arguments["blocks"] == {"full.0": [1, 2, 3, -1], "window.1": [-1] * 4, "ring.2": [-1]}


@pytest.mark.parametrize("instance", [LATENT, Instance()], ids=["described", "opaque"])
def test_a_load_that_vllm_cuts_short_writes_only_its_own_blocks(instance):
    with Pair(instance, instance) as pair:
        blocks, (load,) = pair.move(14, start=4, stop=12)
        assert load.status is kf.Status.DONE, load.error
        assert pair.receivers[0].holds(blocks, range(4, 12))
        assert pair.receivers[0].written_blocks() == set(blocks[1:3])


@pytest.mark.parametrize(
    ("config", "block_ids", "start", "num_tokens", "expected"),
    [
        (FULL, [1, 2, 3, 4], 0, 15, set()),
        (window(), [0, 0, 3, 4], 0, 14, set()),  # the window begins with a block
        (window(), [0, 0, 3, 4], 0, 15, {3}),
        (window(), [0, 0, 3, 4], 12, 15, set()),  # the hit gave that block
        (window(extra_retained_tokens=3), [0, 2, 3, 4], 0, 15, {2, 3}),  # prefill may have no drafter
        (STATE, [0, 2, 3, 4], 8, 15, {3}),
        (RING, [1], 0, 15, set()),
    ],
)
def test_blocks_that_a_load_may_not_fill_are_known(config, block_ids, start, num_tokens, expected):
    assert cache_groups.partial_blocks(read_groups(config), [block_ids], start, num_tokens) == expected


@pytest.mark.parametrize("backend", [MLA, UNKNOWN])
@pytest.mark.parametrize(("prefill_extra", "decode_extra"), [(0, 5), (5, 0), (2, 5)])
def test_a_drafter_may_widen_the_window_of_either_side(backend, prefill_extra, decode_extra):
    def instance(extra):
        params = {"sliding_window": 7, "extra_retained_tokens": extra}
        return Instance(backend, manager="SlidingWindowManager", params=params)

    with Pair(instance(prefill_extra), instance(decode_extra)) as pair:
        (rank,) = pair.receivers
        for num_tokens in (3, 9, 20, 21, 22, 23):
            blocks, (load,) = pair.move(num_tokens)
            assert load.status is kf.Status.DONE, load.error
            first = max(num_tokens - 6 - min(prefill_extra, decode_extra), 0)
            assert rank.holds(blocks, range(first, num_tokens))
            evicted = cache_groups.partial_blocks(rank.groups, [blocks], 0, num_tokens)
            assert rank.holds(blocks, [token for token in range(num_tokens) if blocks[token // 4] not in evicted])


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (group_config("HiSparseSourceManager", host_resident=True), "hisparse_config from --attention-config"),
        (group_config("CrossAttentionManager"), "encoder-decoder"),
        (group_config("PluginManager"), "PluginManager: kvferry does not know which of its blocks"),
    ],
)
def test_a_group_that_cannot_move_stops_the_server(config, words):
    with pytest.raises(UsageError, match=words):
        read_groups(FULL, config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        (LATENT, replace(LATENT, tp=4, dcp=2)),
        (replace(LATENT, tp=2, dcp=2, interleave=4), replace(LATENT, block=8, kernel_block=4, tp=3, dcp=3)),
        (replace(LATENT, tp=2, pcp=2, dcp=2, interleave=2), replace(LATENT, pp=2)),
        (replace(LATENT, tp=2, pcp=2, dcp=4), replace(LATENT, tp=2, dcp=2, interleave=4)),
        (replace(LATENT, tp=2, pcp=2, dcp=4, version="0.34.0"), LATENT),
        (replace(LATENT, pcp=2, pp=2), LATENT),
    ],
)
def test_context_parallel_ranks_get_their_own_tokens(prefill, decode):
    with Pair(prefill, decode) as pair:
        for num_tokens, start in [(1, 0), (29, 0), (31, decode.block * decode.dcp)]:
            blocks, loads = pair.move(num_tokens, start)
            assert [transfer.error for transfer in loads if transfer.status is not kf.Status.DONE] == []
            assert not any(rank.opaque_layers for rank in pair.receivers)
            assert all(rank.holds(blocks, range(start, num_tokens)) for rank in pair.receivers)


@pytest.mark.parametrize(
    ("config", "sliding_window", "consumer", "warns"),
    [(FULL, 7, True, True), (FULL, 7, False, False), (FULL, None, True, False), (window(), 7, True, False)],
)
def test_a_decode_that_keeps_whole_windows_names_the_flag_for_prefill(caplog, config, sliding_window, consumer, warns):
    vllm_config = SimpleNamespace(
        kv_transfer_config=SimpleNamespace(is_kv_consumer=consumer),
        model_config=SimpleNamespace(get_sliding_window=lambda: sliding_window, attention_chunk_size=None),
        scheduler_config=SimpleNamespace(disable_hybrid_kv_cache_manager=True),
    )
    warn_of_whole_windows(vllm_config, read_groups(config))
    assert ("Prefill needs --disable-hybrid-kv-cache-manager" in caplog.text) == warns
