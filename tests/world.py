"""Random deployments in any memory layout, filled from the oracle and compared with it byte by byte."""

import math
import random
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

import kvferry as kf
from kvferry.models.geometry import Cache, CacheGroup
from kvferry.planning import RankInfo
from kvferry.tools.synthetic import oracle
from kvferry.tools.synthetic.sharding import ShardingSpec

POISON = 0xEE
_DTYPES = {1: "uint8", 2: "float16", 4: "float32"}


@dataclass
class Kind:
    """Buffers that share a block table."""

    name: str
    roles: dict  # role -> (itemsize, {axis: size}); tensor parallelism divides an axis named head or channel
    layers: list
    state: bool = False
    window: int | None = None
    ratio: int = 1

    @property
    def group(self):
        return CacheGroup(self.name, tuple(map(self.cache, self.roles)), self.window, self.ratio, self.state)

    def cache(self, role):
        itemsize, axes = self.roles[role]
        split = next((axis for axis in axes if axis in ("head", "channel")), None)
        return Cache(role, tuple(self.layers), axes, _DTYPES[itemsize], split)


@dataclass(frozen=True)
class Request(oracle.Request):
    holes: float = 0.0  # the share of the receiver's blocks that are -1


@dataclass
class Side:
    topology: kf.Topology = field(default_factory=kf.Topology)
    cuts: tuple = ()  # the first layer of each later stage
    block: int = 8
    seed: int = 0  # of axis orders, splits, packing and padding; 0 is the plain layout
    replicated: tuple = ()  # kinds with cp_sharded=False

    @property
    def sharding(self):
        ways = self.topology
        return ShardingSpec(**vars(ways), block=self.block)


def random_model(rng):
    layers = list(range(rng.randint(2, 5)))

    def some():
        return sorted(rng.sample(layers, rng.randint(1, len(layers))))

    heads, dim, size = rng.choice([1, 2, 3, 6]), rng.choice([1, 4, 6, 16]), rng.choice([1, 2, 4])
    attention = {role: (size, {"head": heads, "dim": dim}) for role in ("key", "value")}
    scaled = attention | {"key_scale": (1, {"head": heads, "dim": 2})}
    state = {"conv.x": (2, {"channel": 10, "tap": 3}), "ssm": (4, {"head": 4, "dim": 2, "state": 4})}
    kinds = [
        Kind("full", rng.choice([attention, scaled]), some()),
        Kind("latent", {"latent": (2, {"dim": 24}), "indexer_k": (1, {"dim": 5})}, some()),
        Kind("window", {"recent": (size, {"head": heads, "dim": dim})}, some(), window=rng.randint(1, 50)),
        Kind("state", state, some(), state=True),
        Kind("history", {"compressed": (2, {"dim": 8})}, some(), ratio=rng.choice([2, 4])),
    ]
    return rng.sample(kinds, rng.randint(1, 3))


def random_side(rng):
    tp, cp, pp = rng.choice([1, 1, 2, 3, 4]), rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2])
    topology = kf.Topology(tp, pp, cp, rng.random() < 0.25, rng.choice([None, 4, 12]))
    replicated = rng.choice([(), ("latent", "window")])
    return Side(
        topology, (rng.randint(1, 3),) * (pp - 1), rng.choice([4, 8, 12, 32]), rng.randrange(1, 1 << 30), replicated
    )


def random_request(rng, model):
    tokens = rng.randint(1, 120)
    start, stop = sorted(rng.randint(0, tokens) for _ in range(2))
    views = [(kind.name, role) for kind in model for role in kind.roles]
    exclude = tuple(view for view in views if rng.random() < 0.1)
    start, stop = rng.choice([0, start]), rng.choice([None, None, stop])
    return Request(tokens, rng.randrange(99), start, exclude, stop=stop, holes=rng.choice([0, 0.3]))


def random_world(seed):
    rng = random.Random(seed)
    model = random_model(rng)
    return model, random_side(rng), random_side(rng), random_request(rng, model)


class Rank:
    """All groups alias one storage, as in a hybrid model under vLLM, and take their slots from one list."""

    def __init__(self, model, side, rank, device="cpu", shareable=True, slots=120):
        self.model, self.side, self.rank, self.slots, self.device = model, side, rank, slots, device
        rng = random.Random(side.seed)
        stage = rank // (side.topology.tp * side.topology.cp)
        first, last = (0, *side.cuts, 1 << 20)[stage : stage + 2]
        self.pieces, slot_bytes = [], 4
        for kind in model:
            offset = 0
            shapes = {role: self._shape(kind, role, rng) for role in kind.roles}
            for layer in (layer for layer in kind.layers if first <= layer < last):
                for role, (size, _) in kind.roles.items():
                    offset = -(-offset // size) * size + (size * rng.choice([0, 0, 1]) if side.seed else 0)
                    self.pieces.append((kind, layer, role, offset, *shapes[role]))
                    offset += size * math.prod(count for _, count in shapes[role][0])
            slot_bytes = max(slot_bytes, -(-offset // 16) * 16)
        self.slot_bytes, nbytes = slot_bytes, slot_bytes * slots
        self.host = kf.allocate(nbytes) if shareable else np.empty(nbytes, np.uint8)
        self.pool = self.host
        if device != "cpu":
            import torch

            self.pool = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.store(np.full(nbytes, POISON, np.uint8))
        self.table = kf.PageTable(
            kf.LayerGroup(
                kind.name,
                [self._buffer(*piece) for piece in self.pieces if piece[0] is kind],
                kind.window,
                kind.ratio,
                kind.name not in side.replicated,
            )
            for kind in model
        )
        self.info = RankInfo(self.table.layout, model="m", topology=side.topology, rank=rank, name=f"rank {rank}")

    def _token_sharding(self, kind):
        return replace(self.side.sharding, cp=1) if kind.name in self.side.replicated else self.side.sharding

    def _part(self, kind, role):
        return self.side.sharding.part(kind.group, kind.cache(role), self.rank)

    def _shape(self, kind, role, rng):
        """[(axis, count)] outer to inner, and the shard."""
        cache, part = kind.cache(role), self._part(kind, role)
        shards = {cache.split: (part[cache.split].start, cache.axes[cache.split])} if cache.split else {}
        digits = [] if kind.state else [("token", self.side.block // kind.ratio)]
        digits += [(axis, len(held)) for axis, held in part.items()]
        if self.side.seed and rng.random() < 0.8:
            for axis, count in list(digits):
                if rng.random() < 0.3 and count % 2 == 0:
                    digits[digits.index((axis, count))] = (axis, count // 2)
                    digits.append((axis, 2))
            random.Random(self.side.seed + len(role)).shuffle(digits)
        return digits, shards

    def _buffer(self, kind, layer, role, offset, digits, shards):
        size, counts = kind.roles[role][0], [count for _, count in digits]
        shape = (self.slots, *counts)
        strides = (self.slot_bytes // size, *(math.prod(counts[n + 1 :]) for n in range(len(counts))))
        if self.device == "cpu":
            data = np.ndarray(shape, f"u{size}", self.pool, offset, [size * stride for stride in strides])
        else:
            import torch

            typed = self.pool.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[size])
            data = typed.as_strided(shape, strides, offset // size)
        return kf.Buffer(data, ["block", *(axis for axis, _ in digits)], layer, role, shards, dtype=f"type{size}")

    def store(self, data):
        self.host[:] = data
        if self.device != "cpu":
            import torch

            self.pool.copy_(torch.from_numpy(self.host))
            torch.cuda.synchronize()

    def load(self):
        return self.host.copy() if self.device == "cpu" else self.pool.cpu().numpy()

    def blocks(self, request, receiving):
        rng = random.Random(f"{request.seed} {self.rank} {receiving}")
        free, tables = rng.sample(range(self.slots), self.slots), {}
        for kind in self.model:
            sharding = self._token_sharding(kind)
            num_entries = len(sharding.entries(kind.group, self.rank, request.tokens))
            count = 1 if kind.state else math.ceil(num_entries / sharding.rows(kind.group)) + 1
            tables[kind.name] = [-1 if receiving and rng.random() < request.holes else free.pop() for _ in range(count)]
        return tables

    def cells(self, request, blocks, receiving):
        """Yields (pool offsets of wanted bytes, their values, pool offsets of bytes that may hold anything)."""
        if not receiving:
            request = replace(request, start=0, stop=None)
        for kind, layer, role, offset, digits, _ in self.pieces:
            if (kind.name, role) in request.exclude:
                continue
            where = (request, kind.group, self._token_sharding(kind), self.rank)
            positions, entries = oracle.wanted(*where)
            slack = np.setdiff1d(oracle.writable(*where), positions)
            table = oracle.entry_table("cpu", request.seed, kind.cache(role), layer, self._part(kind, role))
            values = np.ascontiguousarray(table[oracle.entry_offsets(request.seed, entries)]).view(np.uint8)

            row_bytes = offset + self._row_bytes(kind, role, digits)
            slots = np.repeat(blocks[kind.name], len(row_bytes))  # of each position
            offsets = slots[:, None] * self.slot_bytes + np.tile(row_bytes, (len(blocks[kind.name]), 1))
            held, slack = slots[positions] >= 0, slack[slots[slack] >= 0]
            yield offsets[positions[held]].ravel(), values[held].ravel(), offsets[slack].ravel()

    def _row_bytes(self, kind, role, digits):
        """Where in a block each byte of each row lies, in the oracle's order of axes."""
        size, dims = kind.roles[role]
        order = [n for name in ("token", *dims) for n, (axis, _) in enumerate(digits) if axis == name]
        counts = [count for _, count in digits]
        offsets = np.arange(size * math.prod(counts)).reshape(*counts, size)
        return offsets.transpose(*order, len(digits)).reshape(self.side.sharding.rows(kind.group), -1)

    def fill(self, request, blocks):
        data = self.load()
        for where, values, _ in self.cells(request, blocks, receiving=False):
            data[where] = values
        self.store(data)

    def check(self, request, blocks):
        actual, expected = self.load(), np.full(len(self.host), POISON, np.uint8)
        for where, values, loose in self.cells(request, blocks, receiving=True):
            expected[where], expected[loose] = values, actual[loose]
        assert np.array_equal(actual, expected), (
            f"rank {self.rank}: {np.count_nonzero(actual != expected)} bytes differ"
        )


def holders(side, seed=0):
    return side.topology.dp_group(seed % side.topology.dp)


@contextmanager
def instance(model, side, device="cpu", shareable=True, architecture=None, **config):
    """Every rank of a side, each with its Transceiver as `ferry`."""
    with ExitStack() as stack:
        ranks = []
        for number in range(side.topology.size):
            rank = Rank(model, side, number, device, shareable)
            rank.ferry = stack.enter_context(
                kf.Transceiver(
                    rank.table,
                    model="m",
                    topology=side.topology,
                    rank=number,
                    leader=ranks[0].ferry.address if ranks else None,
                    architecture=architecture,
                    config=kf.TransceiverConfig(**{"timeout_s": 30, "staging_mb": 8} | config),
                )
            )
            ranks.append(rank)
        yield ranks


def transfer(senders, receivers, request, steps=(), name="r"):
    """Move and verify one request; `steps` are the arguments of each `advance`. Returns the receives."""
    senders, receivers = ([ranks[n] for n in holders(ranks[0].side, request.seed)] for ranks in (senders, receivers))
    common = {"tokens": request.tokens, "exclude": request.exclude}
    sends, receives = [], []
    for rank in receivers:
        blocks, source = rank.blocks(request, True), senders[-1].ferry.address
        receives.append(
            rank.ferry.receive(name, source=source, blocks=blocks, start=request.start, stop=request.stop, **common)
        )
    for rank in senders:
        blocks = rank.blocks(request, False)
        rank.fill(request, blocks)
        sends.append(rank.ferry.send(name, blocks=blocks, streaming=bool(steps), **common))
    for step in steps:
        for send in sends:
            send.advance(**step)
        receives[0].wait(0.005)
    assert [t.wait(40) for t in receives + sends] == [kf.Status.DONE] * len(receives + sends), receives + sends
    for rank in receivers:
        rank.check(request, rank.blocks(request, True))
    return receives
