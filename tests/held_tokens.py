"""Random groups with windows, sinks and lengths of their own, and a token-by-token oracle for what must arrive."""

import math
import random
from dataclasses import dataclass

import numpy as np

import kvferry as kf
from kvferry.planning import RankInfo

POISON, STALE = -1, -2
GROUPS = ("self", "cross")


@dataclass
class Request:
    tokens: int
    cross: int
    start: int = 0
    stop: int | None = None

    def length(self, name):
        return self.cross if name == "cross" else self.tokens

    def span(self, name):
        if name == "cross":
            return 0, self.cross
        return self.start, self.tokens if self.stop is None else self.stop


class Rank:
    """Layer 0 has group `self` and layer 1 group `cross`. An entry's one element is 1000 * layer + its number."""

    def __init__(self, options, block=4, ratio=1, topology=None, number=0, seed=0):
        self.options, self.ratio, self.rows, self.number = options, ratio, block // ratio, number
        self.topology = topology or kf.Topology()
        memory = kf.allocate(len(GROUPS) * 64 * self.rows * 4).view(np.int32).reshape(len(GROUPS), 64, self.rows)
        memory[:] = POISON
        self.pools = dict(zip(GROUPS, memory, strict=True))
        self.rng = random.Random(f"{seed} {number}")
        groups = []
        for layer, name in enumerate(GROUPS):
            buffer = kf.Buffer(self.pools[name], "block token", layer, "key")
            own = {"own_length": True} if name == "cross" else options
            groups.append(kf.LayerGroup(name, [buffer], tokens_per_entry=ratio, **own))
        self.table = kf.PageTable(groups)
        self.info = RankInfo(self.table.layout, model="m", topology=self.topology, rank=number)

    def entries(self, name, request):
        """The entries that live on this rank, in order."""
        run = (self.topology.cp_interleave or self.rows * self.ratio) // self.ratio
        return [e for e in range(request.length(name) // self.ratio) if e // run % self.topology.cp == self.number]

    def keeps(self, name, entry, request, window="window"):
        """Whether any of the entry's tokens is a sink, or lies in the window."""
        width = self.options.get(window) or self.options.get("window")
        if name == "cross" or not width:
            return True
        tokens = range(entry * self.ratio, (entry + 1) * self.ratio)
        return any(token < self.options.get("sinks", 0) or token >= request.tokens - width for token in tokens)

    def allocate(self, request):
        """A block that keeps nothing is -1, or has a slot all the same."""
        self.blocks = {}
        for name in GROUPS:
            entries = self.entries(name, request)
            slots = self.rng.sample(range(64), math.ceil(len(entries) / self.rows))
            kept = {n // self.rows for n, entry in enumerate(entries) if self.keeps(name, entry, request)}
            self.blocks[name] = [slot if n in kept or self.rng.random() < 0.5 else -1 for n, slot in enumerate(slots)]

    def cells(self, name, request):
        """(entry, slot, row) of each entry that has a slot."""
        for position, entry in enumerate(self.entries(name, request)):
            if (slot := self.blocks[name][position // self.rows]) >= 0:
                yield entry, slot, position % self.rows

    def fill(self, request, ready=None):
        """With `ready`, only so many tokens of the prompt have been computed, and nothing else."""
        for layer, name in enumerate(GROUPS):
            for entry, slot, row in self.cells(name, request):
                computed = ready is None or (name == "self" and entry < ready // self.ratio)
                valid = computed and self.keeps(name, entry, request)
                self.pools[name][slot, row] = 1000 * layer + entry if valid else STALE

    def check(self, request, sender):
        for layer, name in enumerate(GROUPS):
            start, stop = (bound // self.ratio for bound in request.span(name))
            unexplained = self.pools[name] != POISON
            for entry, slot, row in self.cells(name, request):
                if not start <= entry < stop or not self.keeps(name, entry, request):
                    continue
                if self.keeps(name, entry, request, "min_window") or sender.in_window(name, entry, request):
                    assert self.pools[name][slot, row] == 1000 * layer + entry, (name, entry)
                    unexplained[slot] = False
            assert not unexplained.any(), f"{name}: a block with nothing wanted was written"
            for entry, slot, row in self.cells(name, request):
                if entry < start or stop <= entry:
                    assert self.pools[name][slot, row] == POISON, (name, entry)

    def in_window(self, name, entry, request):
        width = self.options.get("window")
        return name == "cross" or not width or (entry + 1) * self.ratio > request.tokens - width


def random_case(seed):
    """The sending ranks, the receiving ranks and a request, for a receiver that the sender can satisfy."""
    rng = random.Random(seed)
    needed, sinks, ratio = rng.randint(1, 30), rng.choice([0, 4, rng.randint(1, 20)]), rng.choice([1, 1, 2, 4])
    held = {"window": needed + rng.choice([0, 3, 20]), "sinks": sinks + rng.choice([0, 5])}
    wider = {"window": rng.choice([None, needed + rng.randint(0, 25)]), "min_window": needed, "sinks": sinks}
    tokens = rng.randint(1, 120)
    start, stop = sorted(rng.randint(0, tokens) for _ in range(2))
    request = Request(tokens, rng.randint(0, 120), rng.choice([0, 0, 2, start]), rng.choice([None, None, stop]))
    request.start = min(request.start, request.span("self")[1])
    sides = []
    for options in (rng.choice([held, held, {}]), rng.choice([{"window": needed, "sinks": sinks}, wider])):
        topology = kf.Topology(cp=rng.choice([1, 1, 2, 3]), cp_interleave=rng.choice([None, 4, 12]))
        block = rng.choice([4, 8, 12, 32])
        sides.append([Rank(options, block, ratio, topology, n, rng.random()) for n in range(topology.cp)])
        for rank in sides[-1]:
            rank.allocate(request)
    return *sides, request
