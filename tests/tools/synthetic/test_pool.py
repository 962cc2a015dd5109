from dataclasses import replace

import numpy as np
import pytest

from kvferry.models.geometry import Cache, CacheGroup, Geometry, key_value
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.pool import Pool, pool_bytes
from kvferry.tools.synthetic.sharding import ShardingSpec

STATE = Cache("ssm", (2,), {"head": 4, "dim": 3, "state": 2}, "float32", "head")
MIXED = Geometry(
    "mixed",
    4,
    (
        CacheGroup("full", key_value((0, 3, 4), 4, 8, "bfloat16")),
        CacheGroup("window", key_value((1,), 4, 8, "float8_e4m3fn"), window=20),
        CacheGroup("history", (Cache("compressed", (1,), {"dim": 8}, "bfloat16"),), tokens_per_entry=4),
        CacheGroup("state", (STATE,), state=True),
    ),
)
REQUEST = Request(70, seed=3)


def filled(side, rank=0, request=REQUEST, device="cpu"):
    pool = Pool(MIXED, side, rank, 100, device)
    pool.fill(request)
    return pool


def keys_of(pool, layer=0):
    """(local token, head, dim), read through the public description alone."""
    (buffer,) = (b for b in pool.table.groups[0].buffers if (b.layer, b.role) == (layer, "key"))
    blocks = buffer.data[pool.blocks(REQUEST)["full"]]
    return blocks.reshape(-1, *blocks.shape[2:])


def test_a_value_depends_on_its_logical_position_and_not_on_the_layout():
    whole = keys_of(filled(ShardingSpec()))[:70]
    assert np.array_equal(
        keys_of(filled(ShardingSpec(tp=2, block=24, layout="NHD", block_major=True), 1))[:70], whole[:, 2:]
    )
    assert np.array_equal(keys_of(filled(ShardingSpec(tp=8), 3))[:70], whole[:, 1:2])
    assert np.array_equal(keys_of(filled(ShardingSpec(cp=3, cp_interleave=1), 1))[:23], whole[1::3])
    assert np.array_equal(keys_of(filled(ShardingSpec(cp=2), 1))[:32], whole[np.r_[16:32, 48:64]])
    others = keys_of(filled(ShardingSpec()), layer=3)[:70]
    assert len(np.unique(np.concatenate([whole, others]).reshape(-1, 8), axis=0)) == 2 * 70 * 4


@pytest.mark.parametrize(
    "side", [ShardingSpec(), ShardingSpec(tp=3, pp=3, layout="NHD"), ShardingSpec(tp=2, cp=2, block_major=True)]
)
def test_every_byte_that_is_written_is_counted_and_checked(side):
    rng = np.random.default_rng(0)
    for rank in side.ranks:
        pool = filled(side, rank)
        written = np.flatnonzero(pool.storage)
        assert len(written) == pool.nbytes(REQUEST)
        assert len(pool.storage) == pool_bytes(MIXED, side, rank, 100)
        assert pool.verify(REQUEST) is None
        assert pool.strays(REQUEST) is None
        assert pool.verify(replace(REQUEST, seed=4))
        for position in rng.choice(written, 8):
            pool.storage[position] ^= 1
            assert f"rank {rank}, layer" in pool.verify(REQUEST)
            pool.storage[position] ^= 1


def test_stages_hold_each_layer_once_and_the_last_has_the_draft():
    pools = [Pool(MIXED, ShardingSpec(pp=3), rank, 100) for rank in range(3)]
    held = [{(b.layer, b.optional) for group in pool.table.groups for b in group.buffers} for pool in pools]
    assert held == [{(0, False), (1, False)}, {(2, False)}, {(3, False), (4, True)}]
    assert sum(pool.nbytes(REQUEST) for pool in pools) == MIXED.nbytes(70)


@pytest.mark.parametrize(
    "wanted", [{"start": 1}, {"start": 32}, {"stop": 40}, {"exclude": (("window", "key"),)}, {"absent_layers": (4,)}]
)
def test_a_write_outside_the_request_is_found(wanted):
    narrower = replace(REQUEST, **wanted)
    assert "written outside" in filled(ShardingSpec()).strays(narrower)
    assert filled(ShardingSpec(), request=narrower).strays(narrower) is None


def test_blocks_that_left_the_window_have_no_slot():
    assert [slot < 0 for slot in filled(ShardingSpec()).blocks(REQUEST)["window"]] == [True, True, True, False, False]


@pytest.mark.gpu
def test_a_gpu_pool_holds_the_same_bytes_and_finds_a_wrong_one():
    side = ShardingSpec(tp=2, layout="NHD")
    host, gpu = filled(side, 1), filled(side, 1, device="cuda")
    assert np.array_equal(gpu.storage.cpu().numpy(), host.storage)
    assert gpu.verify(REQUEST) is None
    assert gpu.strays(REQUEST) is None
    assert gpu.strays(replace(REQUEST, start=5))
    gpu.storage[int(np.flatnonzero(host.storage)[-1])] ^= 1
    assert "layer 2 ssm" in gpu.verify(REQUEST)
