"""`assert_cache_description` passes a true description, and says where a false one goes wrong."""

import dataclasses
import re
import types

import numpy as np
import pytest

import kvferry as kf
from kvferry.testing import assert_cache_description

LAYERS, HEADS, DIM, BLOCK, SLOTS, TOKENS, WINDOW = 4, 8, 4, 4, 64, 22, 7
STATE_LAYERS, WINDOW_LAYERS = (1, 3), (2,)
ROLES = ("key", "value")
TP2_PP2 = kf.Topology(tp=2, pp=2)

SHAPES = {(layer, role): {"token": TOKENS, "head": HEADS, "dim": DIM} for layer in (0, 2) for role in ROLES}
SHAPES |= {(layer, "ssm"): {"head": HEADS, "dim": DIM, "state": DIM} for layer in STATE_LAYERS}


class Rank:
    """A rank of a hybrid model. Under TP2 its heads, dims and block size are all 4, so no shape betrays a swap."""

    def __init__(self, zeros, topology, rank):
        self.topology, self.rank = topology, rank
        stage, layers_per_stage = rank // (topology.tp * topology.cp), LAYERS // topology.pp
        self.layers = range(stage * layers_per_stage, (stage + 1) * layers_per_stage)
        num_shards = topology.tp // topology.dp
        num_heads = HEADS // num_shards
        first_head = topology.tp_rank(rank) % num_shards * num_heads
        self.heads = slice(first_head, first_head + num_heads)
        self.kv = {layer: zeros((SLOTS, 2, num_heads, BLOCK, DIM)) for layer in self.layers}
        self.ssm = {layer: zeros((SLOTS, num_heads, DIM, DIM)) for layer in self.layers}

    def cells(self, layer, role, blocks):
        """Pairs of an index into the model's array and the view of the pool that holds that part."""
        if layer not in self.layers:
            return
        if role == "ssm":
            yield self.heads, self.ssm[layer][blocks["state"][0]]
            return
        own = [
            token for token in range(TOKENS) if token // BLOCK % self.topology.cp == self.topology.cp_rank(self.rank)
        ]
        for position, token in enumerate(own):
            if layer not in WINDOW_LAYERS or token >= TOKENS - WINDOW:
                slot = blocks[group_of(layer)][position // BLOCK]
                yield (token, self.heads), self.kv[layer][slot, ROLES.index(role), :, position % BLOCK]

    def buffers(self):
        for layer in self.layers:
            common = {"rank": self, "group": group_of(layer), "layer": layer, "first_head": self.heads.start}
            if layer in STATE_LAYERS:
                yield Described(data=self.ssm[layer], axes="block head dim state", role="ssm", **common)
            else:
                for index, role in enumerate(ROLES):
                    yield Described(data=self.kv[layer][:, index], axes="block head token dim", role=role, **common)


@dataclasses.dataclass
class Described:
    rank: Rank
    group: str
    data: object
    axes: str
    layer: int
    role: str
    first_head: int
    num_heads: int = HEADS
    window: int = WINDOW


def group_of(layer):
    if layer in STATE_LAYERS:
        return "state"
    return "window" if layer in WINDOW_LAYERS else "full"


def describe(rank, mistake):
    buffers, windows = {}, {}
    for true in rank.buffers():
        b = dataclasses.replace(true, **(mistake(true) or {}))
        shards = {"head": (b.first_head, b.num_heads)}
        buffers.setdefault(b.group, []).append(kf.Buffer(b.data, b.axes, b.layer, b.role, shards))
        windows[b.group] = b.window if b.group == "window" else None
    return kf.PageTable(kf.LayerGroup(name, buffers[name], windows[name]) for name in buffers)


def numpy_zeros(shape):
    return np.zeros(shape, np.float16)


def check(zeros=numpy_zeros, topology=TP2_PP2, mistake=lambda buffer: None, **overrides):
    ranks = [Rank(zeros, topology, rank) for rank in range(topology.size)]

    def write(rank, layer, role, blocks, values):
        for index, cell in ranks[rank].cells(layer, role, blocks):
            cell[...] = values[index]

    def read(rank, layer, role, blocks, out):
        for index, cell in ranks[rank].cells(layer, role, blocks):
            out[index] = cell

    arguments = {"shapes": SHAPES, "tokens": TOKENS, "write": write, "read": read, "topology": topology}
    assert_cache_description([describe(rank, mistake) for rank in ranks], **arguments | overrides)


@pytest.fixture(params=["numpy", "torch"])
def zeros(request):
    if request.param == "numpy":
        return numpy_zeros
    torch = pytest.importorskip("torch")
    return lambda shape: torch.zeros(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "topology",
    [
        kf.Topology(),
        TP2_PP2,
        kf.Topology(tp=2, attention_dp=True),
        kf.Topology(tp=4, attention_dp=True, attention_tp=2),
        kf.Topology(cp=2),
    ],
    ids=str,
)
def test_a_true_description_passes(zeros, topology):
    check(zeros, topology)


def test_fp8_values_survive_an_accessor_that_converts_them():
    torch = pytest.importorskip("torch")
    pool = torch.zeros((8, 4, 32), dtype=torch.float8_e4m3fn)
    table = kf.PageTable([kf.LayerGroup("full", [kf.Buffer(pool, "block token dim", 0, "latent")])])

    def write(rank, layer, role, blocks, values):
        assert values.float().isfinite().all()
        for entry, row in enumerate(values.float()):
            pool[blocks["full"][entry // 4], entry % 4] = row

    def read(rank, layer, role, blocks, out):
        out[:] = pool.float()[blocks["full"]].flatten(0, 1)[:10]

    assert_cache_description(
        [table], shapes={(0, "latent"): {"token": 10, "dim": 32}}, tokens=10, write=write, read=read
    )


def in_group(group, **changes):
    """A mistake in each buffer of a group. A change may be a function of the buffer."""
    return lambda b: b.group == group and {name: new(b) if callable(new) else new for name, new in changes.items()}


def dense_blocks(b):
    """As if K and V did not alternate by block."""
    return b.rank.kv[b.layer].reshape(2, SLOTS, -1, BLOCK, DIM)[ROLES.index(b.role)]


def blocks_of(size):
    def reshape(b):
        return b.rank.kv[b.layer].reshape(-1, 2, HEADS // 2, size, DIM)[:, ROLES.index(b.role)]

    return reshape


MISTAKES = {
    "head and token swapped": (in_group("full", axes="block token head dim"), "layer 0 'key', token 0, head 1, dim 0:"),
    "token and dim swapped": (in_group("full", axes="block head dim token"), "layer 0 'key', token 0, head 0, dim 1:"),
    "state axes swapped": (in_group("state", axes="block head state dim"), "layer 1 'ssm', head 0, dim 0, state 1:"),
    "K and V exchanged": (
        in_group("window", role=lambda b: ROLES[1 - ROLES.index(b.role)]),
        "layer 2 'key', token 15, head 0, dim 0:",
    ),
    "head shards exchanged": (
        in_group("full", first_head=lambda b: 4 - b.first_head),
        "layer 0 'key', token 0, head 0, dim 0:",
    ),
    "state shards exchanged": (in_group("state", first_head=lambda b: 4 - b.first_head), "layer 1 'ssm', head 0,"),
    "every shard starts at 0": (in_group("full", first_head=0), "layer 0 'key': coverage differs.*head 4 to 8"),
    "a shard described as whole": (
        in_group("full", first_head=0, num_heads=4),
        "layer 0 'key': size of axis 'head' differs",
    ),
    "layers exchanged": (in_group("state", layer=lambda b: 4 - b.layer), "layer 1 'ssm', head 0, dim 0, state 0:"),
    "layers counted within the stage": (
        lambda b: {"layer": b.layer - b.rank.layers.start},
        "layer 2 'key' is in `shapes`, but no rank describes it",
    ),
    "blocks too large": (in_group("full", data=blocks_of(8)), "layer 0 'key', token 0, head 0, dim 0:"),
    "blocks too small": (in_group("full", data=blocks_of(2)), "layer 0 'key', token 0, head 0, dim 0:"),
    "a part of each block": (
        in_group("full", data=lambda b: b.data[:, :, :3]),
        "layer 0 'key', token 3, head 0, dim 0:",
    ),
    "block stride": (in_group("full", data=dense_blocks), "layer 0 'key', token 0, head 0, dim 0:"),
    "state stride": (in_group("state", data=lambda b: b.data[::2]), "layer 1 'ssm', head 0, dim 0, state 0:"),
    "one rank alone": (
        lambda b: b.rank.rank == 3 and b.role == "value" and {"axes": "block head dim token"},
        "layer 2 'value', token 15, head 4, dim 0:",
    ),
    "window too wide": (in_group("window", window=9), "layer 2 'key', token 13, head 0, dim 0:"),
    "window too narrow": (in_group("window", window=2), "layer 2 'key', token 15, head 0, dim 0: `read` on rank 2"),
    "window one short": (in_group("window", window=WINDOW - 1), "layer 2 'key', token 15,.* lies before the window"),
    "state described as paged": (
        in_group("state", axes="block head token state"),
        "layer 1 'ssm': for 22 tokens its token axis has 22 entries",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_found_and_located(zeros, name):
    mistake, message = MISTAKES[name]
    with pytest.raises(AssertionError, match=message):
        check(zeros, mistake=mistake)


def test_a_mistake_that_both_sides_share_passes_a_plain_transfer_and_not_the_check():
    mistake, message = MISTAKES["token and dim swapped"]
    sender, receiver = (Rank(numpy_zeros, kf.Topology(), 0) for _ in range(2))
    sender.kv[0][...] = np.random.default_rng(0).random(sender.kv[0].shape)
    request = {"blocks": {"full": [1, 2], "window": [1, 2], "state": [1]}, "tokens": 2 * BLOCK}
    with (
        kf.Transceiver(describe(sender, mistake), model="m") as prefill,
        kf.Transceiver(describe(receiver, mistake), model="m") as decode,
    ):
        prefill.send("r", **request)
        decode.receive("r", source=prefill.address, **request).wait()
    assert np.array_equal(receiver.kv[0][1:3], sender.kv[0][1:3])
    with pytest.raises(AssertionError, match=message):
        check(topology=kf.Topology(), mistake=mistake)


@pytest.mark.parametrize("topology", [kf.Topology(cp=2), kf.Topology(tp=2, attention_dp=True)], ids=str)
def test_a_mistake_in_the_last_replica_is_found(topology):
    with pytest.raises(AssertionError, match="layer 1 'ssm', head 0, dim 0, state 1:"):
        check(topology=topology, mistake=lambda b: b.rank.rank == b.layer == 1 and {"axes": "block head state dim"})


@pytest.mark.parametrize(("accessor", "message"), [("write", "what `write` stored"), ("read", "filled it on no rank")])
def test_an_accessor_that_does_nothing_proves_nothing(accessor, message):
    with pytest.raises(AssertionError, match=message):
        check(**{accessor: lambda *arguments: None})


def test_an_error_in_an_accessor_is_located():
    with pytest.raises(AssertionError, match="layer 0 'key': `read` on rank 0 raised ZeroDivisionError"):
        check(read=lambda *arguments: 1 / 0)


def test_no_described_buffer_goes_unchecked():
    with pytest.raises(AssertionError, match="layer 3 'ssm' is described, but is not in `shapes`"):
        check(shapes={key: shape for key, shape in SHAPES.items() if key != (3, "ssm")})


def test_a_compressed_cache_is_counted_in_entries():
    pool = np.zeros((8, 4, 2), np.float32)

    def write(rank, layer, role, blocks, values):
        for entry in range(len(values)):
            pool[blocks["history"][entry // 4], entry % 4] = values[entry]

    def read(rank, layer, role, blocks, out):
        out[:] = pool[blocks["history"]].reshape(-1, 2)[: len(out)]

    def check_ratio(ratio):
        group = kf.LayerGroup("history", [kf.Buffer(pool, "block token dim", 0, "c")], tokens_per_entry=ratio)
        shapes = {(0, "c"): {"token": 10, "dim": 2}}
        assert_cache_description([kf.PageTable([group])], shapes=shapes, tokens=43, write=write, read=read)

    check_ratio(4)
    with pytest.raises(AssertionError, match="has 21 entries as described, but 10 in `shapes`"):
        check_ratio(2)


def with_tokens(num_tokens):
    shapes = {key: shape | {"token": num_tokens} if "token" in shape else shape for key, shape in SHAPES.items()}
    return {"tokens": num_tokens, "shapes": shapes}


def foreign(b):
    return {"data": types.SimpleNamespace(__dlpack__=b.data.__dlpack__)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (with_tokens(BLOCK), "take 1 of its blocks of 4; the check needs at least 2"),
        (with_tokens(BLOCK * SLOTS), "take 64 of its blocks of 4, but it has 62 free slots"),
        ({"shapes": {}}, "nothing to check"),
        ({"shapes": {0: {"token": TOKENS}}}, "keys are (layer, role) pairs"),
        ({"shapes": SHAPES | {(0, "key"): (TOKENS, HEADS, DIM)}}, "layer 0 'key': its shape must map"),
        ({"mistake": foreign}, "must be a numpy array or a torch tensor"),
    ],
)
def test_arguments_that_cannot_prove_anything_are_refused(arguments, message):
    with pytest.raises(kf.UsageError, match=re.escape(message)):
        check(**arguments)


def test_each_rank_needs_a_table():
    table = describe(Rank(numpy_zeros, TP2_PP2, 0), lambda buffer: None)
    with pytest.raises(kf.UsageError, match="one PageTable for each of the 4 ranks"):
        assert_cache_description([table], shapes=SHAPES, tokens=TOKENS, write=print, read=print, topology=TP2_PP2)


def check_sinks_and_cross_attention(described_sinks, **lengths):
    """An engine that keeps 3 sinks and a window of 8 in layer 0, and 21 encoder tokens in layer 1."""
    pool = np.zeros((2, 64, 4, 2), np.float16)
    keys = [kf.Buffer(pool[layer], "block token dim", layer, "key") for layer in range(2)]
    groups = [kf.LayerGroup("0", keys[:1], 8, sinks=described_sinks), kf.LayerGroup("1", keys[1:], own_length=True)]
    kept = [np.r_[:3, 22:30], np.r_[:21]]

    def index(layer, blocks):
        return layer, np.array(blocks[str(layer)])[kept[layer] // 4], kept[layer] % 4

    def write(rank, layer, role, blocks, values):
        pool[index(layer, blocks)] = values[kept[layer]]

    def read(rank, layer, role, blocks, out):
        out[kept[layer]] = pool[index(layer, blocks)]

    shapes = {(0, "key"): {"token": 30, "dim": 2}, (1, "key"): {"token": 21, "dim": 2}}
    assert_cache_description([kf.PageTable(groups)], shapes=shapes, tokens=30, write=write, read=read, **lengths)


def test_it_checks_sinks_and_a_group_with_its_own_length():
    check_sinks_and_cross_attention(3, lengths={"1": 21})
    with pytest.raises(AssertionError, match=r"token 0, dim 0: .* lies before the window"):
        check_sinks_and_cross_attention(0, lengths={"1": 21})
    with pytest.raises(AssertionError, match="token 3, dim 0: what was sent differs"):
        check_sinks_and_cross_attention(4, lengths={"1": 21})
    with pytest.raises(kf.UsageError, match="lengths must name the groups with own_length"):
        check_sinks_and_cross_attention(3)
