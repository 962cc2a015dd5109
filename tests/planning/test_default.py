"""What the default planner merges, spreads and refuses."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import kvferry as kf
from kvferry.planning import DryRun, RankInfo
from tests import world

KV = [world.Kind("full", {role: (2, {"head": 4, "dim": 16}) for role in ("key", "value")}, [0, 1, 2, 3])]
MLA = [world.Kind("full", {"latent": (2, {"dim": 24}), "indexer_k": (1, {"dim": 6})}, list(range(8)))]
TABLE = {"full": np.array([3, 1, 4, 0])}


def rank(*buffers, topology=None, number=0, group=None, **identity):
    table = kf.PageTable([kf.LayerGroup("full", buffers, **group or {})])
    return RankInfo(table.layout, topology=topology or kf.Topology(), rank=number, **{"model": "m"} | identity)


def buffer(shape=(6, 2, 8, 4), axes="block head token dim", layer=0, role="key", dtype=np.float16, **options):
    return kf.Buffer(np.zeros(shape, dtype), axes, layer, role, **options)


def plan(senders, receiver, tokens=32, blocks=TABLE, **options):
    return DryRun(senders, receiver).plans([blocks] * len(senders), TABLE, tokens, **options)


@pytest.mark.parametrize("model", [KV, MLA])
def test_slots_that_hold_all_buffers_merge_into_whole_blocks(model):
    sender, receiver = (world.Rank(model, world.Side(), 0) for _ in range(2))
    assert plan([sender.info], receiver.info)[0].fragments()[2].tolist() == [sender.slot_bytes] * 4


def test_buffers_interleaved_inside_a_token_merge_too():
    def side():
        pool = np.zeros((6, 8, 3, 2, 4), np.uint8)
        roles = list(enumerate(("key", "value")))
        return rank(*(kf.Buffer(pool[:, :, n, r], "block token dim", n, role) for n in range(3) for r, role in roles))

    assert plan([side()], side())[0].fragments()[2].tolist() == [8 * 3 * 2 * 4] * 4


def test_a_plan_stays_factored_however_small_its_fragments():
    hnd, nhd = rank(buffer()), rank(buffer((6, 8, 2, 4), "block token head dim"))
    result = plan([hnd], nhd)[0]
    assert (result.fragment_count, [len(part.src) for part in result.parts]) == (4 * 8 * 2, [4])


def test_a_prefix_hit_inside_a_block_leaves_one_run_a_head():
    sizes = plan([rank(buffer())], rank(buffer()), start=3)[0].fragments()[2]
    assert sorted(sizes.tolist()) == [5 * 4 * 2] * 2 + [2 * 8 * 4 * 2] * 3


def replicas(tp):
    return [world.Rank(MLA, world.Side(kf.Topology(tp=tp)), n).info for n in range(tp)]


def test_one_receiver_spreads_its_reading_over_replicas():
    sizes = [result.nbytes for result in plan(replicas(4), replicas(1)[0]).values()]
    assert len(sizes) == 4
    assert len(set(sizes)) == 1


@pytest.mark.parametrize(("tp", "expected"), [(4, [[0], [1], [2], [3]]), (2, [[0, 1], [2, 3]])])
def test_receivers_that_want_the_same_bytes_read_from_different_replicas(tp, expected):
    assert [list(plan(replicas(4), receiver)) for receiver in replicas(tp)] == expected


def test_offsets_beyond_4_gib_do_not_wrap():
    far = as_strided(np.zeros(1, np.uint8), (6, 8, 4), (1 << 31, 4, 1))
    source = kf.Buffer(far, "block token dim", 0, "key")
    src, _, _ = plan([rank(source)], rank(buffer((6, 8, 4), "block token dim", dtype=np.uint8)))[0].fragments()
    assert (src - far.ctypes.data).tolist() == [3 << 31, 1 << 31, 4 << 31, 0]


def test_a_block_axis_may_be_split():
    pool = np.zeros((2, 8, 3, 4), np.uint8)
    source = kf.Buffer(pool, "block token block dim", 0, "key")
    receiver = rank(buffer((6, 8, 4), "block token dim", dtype=np.uint8))
    src, _, _ = plan([rank(source)], receiver, tokens=8)[0].fragments()
    assert src.tolist() == [pool[1, token, 0].ctypes.data for token in range(8)]


def test_an_axis_of_one_element_matches_no_axis():
    assert plan([rank(buffer((6, 1, 8, 4)))], rank(buffer((6, 8, 4), "block token dim")))[0].nbytes == 32 * 4 * 2


def test_a_rank_may_hold_no_heads():
    tp = kf.Topology(tp=2)
    senders = [rank(buffer(), topology=tp), rank(buffer((6, 0, 8, 4), shards={"head": (2, 2)}), topology=tp, number=1)]
    assert list(plan(senders, rank(buffer()))) == [0]
    assert plan([rank(buffer())], senders[1]) == {}


@pytest.mark.parametrize(
    ("receiver", "words"),
    [
        (lambda: rank(buffer(), model="other"), ["model", "'m'", "'other'"]),
        (lambda: rank(buffer(), facts={"k_scale": 0.5}), ["k_scale", "0.5", "absent"]),
        (
            lambda: rank(kf.Buffer(np.zeros((6, 2, 8, 4), "f2"), "block head token dim", 0, "key", dtype="bf16")),
            ["dtype", "'float16'", "'bfloat16'"],
        ),
        (lambda: rank(buffer((6, 4, 8, 4))), ["'head'", "2", "4"]),
        (lambda: rank(buffer(axes="block head token width")), ["'dim'", "4"]),
        (lambda: rank(buffer((6, 2, 4), "block head dim")), ["paged", "recurrent state"]),
        (lambda: rank(buffer(), group={"tokens_per_entry": 4}), ["tokens_per_entry", "1", "4"]),
        (lambda: rank(buffer(), buffer(layer=1)), ["layer 1 'key'", "absent on the sender"]),
        (lambda: rank(buffer(role="value", optional=True)), ["layer 0 'key'", "absent on the receiver"]),
    ],
)
def test_a_refusal_names_the_field_and_both_values(receiver, words):
    with pytest.raises(kf.PeerIncompatibleError) as refusal:
        DryRun([rank(buffer())], receiver())
    assert all(word in str(refusal.value) for word in words), refusal.value


def test_shards_that_leave_a_gap_are_refused():
    tp = kf.Topology(tp=2)
    senders = [rank(buffer((6, 1, 8, 4), shards={"head": (0, 2)}), topology=tp, number=n) for n in range(2)]
    with pytest.raises(kf.PeerIncompatibleError, match=r"layer 0 'key'.*gap .*head 1 to 2"):
        DryRun(senders, rank(buffer()))


def test_draft_layers_may_be_on_one_side_only():
    plain, drafted = rank(buffer()), rank(buffer(), buffer(layer=1, optional=True))
    assert (DryRun([plain], drafted).skipped, DryRun([drafted], plain).skipped) == ([(1, "key")], [])


def test_a_wanted_token_that_the_sender_lacks_fails_the_plan():
    sender, receiver = rank(buffer()), rank(buffer())
    holed = {"full": np.array([-1, 1, 4, 0])}
    with pytest.raises(kf.MissingDataError, match="no slot for block 0"):
        plan([sender], receiver, blocks=holed, start=7)
    assert plan([sender], receiver, blocks=holed, start=8)[0].nbytes == 24 * 2 * 4 * 2
    with pytest.raises(kf.MissingDataError, match="window of only 10"):
        plan([rank(buffer(), group={"window": 10})], rank(buffer(), group={"window": 11}))


def test_fragments_make_a_plan_and_come_back():
    given = ([100, 200, 300], [1000, 2000, 3000], [8, 3, 8])
    assert sorted(zip(*kf.TransferPlan.from_fragments(*given).fragments(), strict=True)) == list(
        zip(*given, strict=True)
    )
    with pytest.raises(ValueError, match="one length"):
        kf.TransferPlan.from_fragments([1], [1, 2], [1])


def test_the_describer_lists_rows_and_the_planner_counts_state_bytes():
    data = np.zeros((6, 2, 8, 4), np.float16)
    info = rank(kf.Buffer(data, "block head token dim", 0, "key"), buffer(role="value"))
    (rows,) = kf.DefaultCacheDescriber().rows(info.layout, {"full": [5, -1, 2]}, [("full", "value")])
    assert (rows.ordinals.tolist(), rows.span, rows.row_bytes) == ([0, 2], 3, [128])
    assert rows.addresses.tolist() == [[data[5].ctypes.data, data[2].ctypes.data]]
    state = rank(buffer((6, 2, 4), "block head dim"))
    assert [kf.DefaultTransferPlanner(one).receiver_payload_bytes() for one in (info, state)] == [0, 16]
