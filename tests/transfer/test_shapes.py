"""Shapes and sizes that operators have reported other KV transfer systems to get wrong."""

import mmap
from pathlib import Path

import numpy as np
import pytest

import kvferry as kf
from kvferry.backends import mapped, shm
from kvferry.planning import DryRun
from tests import world
from tests.transfer.rig import done, failed, until
from tests.world import Kind, Request, Side

ATTENTION = {role: (2, {"head": 2, "dim": 8}) for role in ("key", "value")}
STATE = {"conv.x": (2, {"channel": 8, "tap": 3}), "ssm": (4, {"head": 4, "dim": 2, "state": 4})}


def run(model, ours, theirs, request, **config):
    """Every byte of the receivers' pools is compared. Returns the receives."""
    with world.instance(model, ours, **config) as senders, world.instance(model, theirs, **config) as receivers:
        return world.transfer(senders, receivers, request)


def tp(ways, **options):
    return Side(kf.Topology(tp=ways), **options)


@pytest.fixture
def ferry(stack):
    """A Transceiver over `arrays`, one a (layer, role)."""

    def make(arrays, axes="block token dim", shards=None, topology=None, rank=0, leader=None, **config):
        buffers = [kf.Buffer(array, axes, *key, shards, optional=key[0] == 99) for key, array in arrays.items()]
        options = {"topology": topology or kf.Topology(), "rank": rank, "leader": leader and leader.address}
        table, config = kf.PageTable([kf.LayerGroup("g", buffers)]), kf.TransceiverConfig(**config)
        return stack.enter_context(kf.Transceiver(table, model="m", config=config, **options))

    return make


def thread_name(task):
    try:
        return (task / "comm").read_text().strip()
    except OSError:  # it has just ended
        return None


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize(("ours", "theirs"), [(1, 4), (4, 1)])
def test_a_head_that_several_ranks_hold_is_written_once(ours, theirs):
    model, request = [Kind("full", ATTENTION, [0, 1])], Request(24)
    senders = [world.Rank(model, tp(ours), n) for n in range(ours)]
    for inc, number in zip(run(model, tp(ours), tp(theirs), request), range(theirs), strict=True):
        assert inc.stats.nbytes == 2 * 2 * 24 * 16 * (2 if theirs == 1 else 1)
        receiver, tables = world.Rank(model, tp(theirs), number), {"full": np.arange(3)}
        plans = DryRun([rank.info for rank in senders], receiver.info).plans([tables] * ours, tables, 24)
        written = [
            at + n
            for plan in plans.values()
            for _, at, size in zip(*plan.fragments(), strict=True)
            for n in range(size)
        ]
        assert len(written) == len(set(written)) == inc.stats.nbytes


@pytest.mark.parametrize(("ours", "theirs"), [(2, 1), (1, 2)])
def test_the_three_sections_of_a_convolution_state_are_sharded_separately(ours, theirs):
    sections = {f"conv.{name}": (2, {"channel": width, "tap": 3}) for name, width in (("x", 8), ("b", 4), ("c", 4))}
    [inc, *_] = run([Kind("state", sections, [0, 1], state=True)], tp(ours), tp(theirs), Request(5))
    assert inc.stats.nbytes == 2 * 16 * 3 * 2 // theirs


@pytest.mark.parametrize("ours", ["block head token dim", "block token head dim"])
@pytest.mark.parametrize("theirs", ["block head token dim", "block token head dim"])
def test_layouts_of_equal_shape_are_told_apart_by_their_axes(ferry, ours, theirs):
    def stored(hnd, axes):
        return np.ascontiguousarray(hnd if axes.startswith("block head") else hnd.swapaxes(1, 2))

    truth, ranks = noise(2, 4, 4, 8), []
    sender = ferry({(0, "key"): stored(truth, ours)}, ours)
    out = sender.send("r", blocks={"g": [0, 1]}, tokens=8)
    for number in range(2):
        pool, shards = np.zeros_like(stored(truth[:, :2], theirs)), {"head": (2 * number, 4)}
        ranks.append(ferry({(0, "key"): pool}, theirs, shards, kf.Topology(tp=2), number, ranks[0] if ranks else None))
        done(ranks[-1].receive("r", source=sender.address, blocks={"g": [0, 1]}, tokens=8))
        assert np.array_equal(pool, stored(truth[:, 2 * number : 2 * number + 2], theirs))
    done(out)


def test_transport_operations_follow_bytes_and_not_fragments(ferry, tap):
    roles = {"latent": 36, "indexer_k": 8}
    truth = {(layer, role): noise(700, 4, dim) + np.uint8(layer) for layer in range(78) for role, dim in roles.items()}
    pools, slots = (
        {key: np.zeros_like(array) for key, array in truth.items()},
        np.random.default_rng(0).permutation(700),
    )
    sender, receiver = ferry(truth, backend="tcp"), ferry(pools, backend="tcp")
    out = sender.send("r", blocks={"g": slots}, tokens=2800)
    done(inc := receiver.receive("r", source=sender.address, blocks={"g": range(700)}, tokens=2800), out)
    assert all(np.array_equal(pools[key], truth[key][slots]) for key in truth)
    assert inc.stats.fragments == 78 * 2 * 700
    assert inc.stats.plan_s > 0
    assert tap.count("Packed") == -(-inc.stats.nbytes // (4 << 20)) == 3


@pytest.mark.parametrize(("staging_mb", "chunks"), [(256, 1), (1, 11)])
def test_context_parallelism_by_single_tokens_still_moves_large_chunks(ferry, tap, staging_mb, chunks):
    tokens, topology, ranks = 56 * 1024, kf.Topology(cp=8, cp_interleave=1), []
    truth = {(layer, "latent"): noise(tokens // 64, 64, 8) + np.uint8(layer) for layer in range(24)}
    sender = ferry(truth, backend="tcp", staging_mb=staging_mb)
    out = sender.send("r", blocks={"g": range(tokens // 64)}, tokens=tokens)
    for number in range(8):
        pools = {key: np.zeros((tokens // 512, 64, 8), np.uint8) for key in truth}
        ranks.append(ferry(pools, topology=topology, rank=number, leader=ranks[0] if ranks else None))
        done(inc := ranks[-1].receive("r", source=sender.address, blocks={"g": range(tokens // 512)}, tokens=tokens))
        assert all(np.array_equal(pools[key].reshape(-1, 8), truth[key].reshape(-1, 8)[number::8]) for key in truth)
        assert inc.stats.fragments == 24 * tokens // 8
    done(out)
    assert tap.count("Packed") == 8 * chunks


def test_no_call_copies_a_large_request_and_its_messages_stay_small(ferry, tap):
    """Not even the first request. `kvferry bench` times the calls."""

    def copy_threads():
        return {task for task in Path("/proc/self/task").iterdir() if thread_name(task) == "kvferry-copy"}

    truth = {(layer, "key"): np.full((250, 4, 256), layer, np.uint8) for layer in range(60)}
    pools = {key: np.zeros_like(array) for key, array in truth.items()}
    sender, receiver = ferry(truth, backend="shm"), ferry(pools, backend="shm")
    before = copy_threads()
    out = sender.send("r", blocks={"g": range(249, -1, -1)}, tokens=1000)
    inc = receiver.receive("r", source=sender.address, blocks={"g": range(250)}, tokens=1000)
    until(lambda: inc.status is out.status is kf.Status.DONE)  # with no further call
    assert inc.stats.fragments == 15_000
    assert all(np.array_equal(pools[key], truth[key]) for key in truth)
    assert copy_threads() - before
    assert max(size for name, size in tap.sizes if name not in ("Hello", "Welcome")) < 4096


@pytest.mark.parametrize(("ours", "theirs"), [(16, 64), (64, 16), (48, 32)])
def test_a_prefix_hit_may_end_inside_a_block_of_another_size(ours, theirs):
    model = [Kind("full", ATTENTION, [1, 3]), Kind("state", STATE, [0, 2], state=True)]
    decode = Side(kf.Topology(tp=2, attention_dp=True), block=theirs)
    [inc] = run(model, tp(4, block=ours), decode, Request(100, start=37, seed=1))
    assert inc.stats.nbytes > 0


def test_a_pipeline_stage_may_have_no_attention_layer():
    attention = [3, 7, 11]
    model = [Kind("full", ATTENTION, attention), Kind("state", STATE, sorted({*range(12)} - {*attention}), state=True)]
    stages = Side(kf.Topology(pp=3), cuts=(3, 8))
    [inc] = run(model, stages, Side(), Request(20))
    assert sorted(inc.stats.peers) == [0, 1, 2]
    with_draft = [Kind("full", ATTENTION, [*attention, 12]), model[1]]
    with world.instance(with_draft, stages) as senders, world.instance(model, Side()) as receivers:
        assert world.transfer(senders, receivers, Request(20))[0].stats.nbytes == inc.stats.nbytes


def test_a_draft_layer_that_only_the_receiver_has_is_listed_and_left_alone(ferry):
    truth, pools = noise(2, 4, 8), {(layer, "key"): np.zeros((2, 4, 8), np.uint8) for layer in (0, 99)}
    sender, receiver = ferry({(0, "key"): truth}), ferry(pools)
    out = sender.send("r", blocks={"g": [0, 1]}, tokens=8)
    done(inc := receiver.receive("r", source=sender.address, blocks={"g": [0, 1]}, tokens=8), out)
    assert inc.skipped == [(99, "key")]
    assert np.array_equal(pools[0, "key"], truth)
    assert not pools[99, "key"].any()


def test_a_rank_reads_only_from_the_stages_that_overlap_it():
    model = [Kind("full", ATTENTION, list(range(7)))]
    incs = run(model, Side(kf.Topology(pp=3), cuts=(3, 5)), Side(kf.Topology(tp=2, pp=2), cuts=(4,)), Request(20))
    assert [sorted(inc.stats.peers) for inc in incs] == [[0, 1], [0, 1], [1, 2], [1, 2]]


FOUR_KINDS = [
    Kind("full", {"latent": (2, {"dim": 24})}, [0, 1]),
    Kind("indexer", {"indexer_k": (1, {"dim": 5})}, [0, 1], ratio=4),
    Kind("window", {"recent": (2, {"head": 2, "dim": 4})}, [0, 1], window=13),
    Kind("state", STATE, [0, 1], state=True),
]


def test_every_kind_of_cache_arrives_on_every_backend(backend):
    config = {"backend": backend.replace("staged", "shm"), "shareable": backend != "staged"}
    [inc] = run(FOUR_KINDS, tp(2), Side(), Request(43), **config)
    assert inc.stats.backend == config["backend"]


@pytest.mark.parametrize("omitted", range(4))
def test_a_side_that_omits_a_kind_is_refused(omitted):
    partial, request = [kind for kind in FOUR_KINDS if kind is not FOUR_KINDS[omitted]], Request(43)
    for ours, theirs in ((partial, FOUR_KINDS), (FOUR_KINDS, partial)):
        with world.instance(ours, Side()) as [sender], world.instance(theirs, Side()) as [receiver]:
            out = sender.ferry.send("r", blocks=sender.blocks(request, False), tokens=43)
            blocks = receiver.blocks(request, True)
            for transfer in (receiver.ferry.receive("r", source=sender.ferry.address, blocks=blocks, tokens=43), out):
                failed(transfer, kf.PeerIncompatibleError, next(iter(FOUR_KINDS[omitted].roles)))


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_blocks_beyond_4_gib_of_a_pool_arrive(ferry, backend):
    def sparse():
        memory = mmap.mmap(-1, 5 << 30, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)  # MAP_NORESERVE
        return np.frombuffer(memory, np.uint8).reshape(-1, 5, 1024)

    ours, theirs = sparse(), sparse()
    slots = [len(ours) - 1, (4 << 30) // 5120]  # the last block, and one across 4 GiB
    ours[slots] = noise(2, 5, 1024)
    sender, receiver = ferry({(0, "key"): ours}, backend=backend), ferry({(0, "key"): theirs}, backend=backend)
    out = sender.send("r", blocks={"g": slots}, tokens=10)
    done(receiver.receive("r", source=sender.address, blocks={"g": slots[::-1]}, tokens=10), out)
    assert np.array_equal(theirs[slots[::-1]], ours[slots])


def test_a_transport_that_exposes_only_part_of_a_pool_is_not_trusted_with_the_rest(pair, monkeypatch, log):
    def capped(inlet, remote, nbytes, local):
        mapped.MappedInlet.add(inlet, remote, min(nbytes, 1 << 20), local)

    monkeypatch.setattr(shm._ShmInlet, "add", capped)
    sender, receiver = pair(slots=24, dim=1024)  # 3 MiB
    done(sender.send("r", [23, 16, 15]), inc := receiver.receive("r", sender, [23, 16, 15]))
    assert receiver.holds("r", [23, 16, 15])
    assert "staged" in inc.stats.transport
    assert "outside the memory that it shares" in log.text
