"""The default planner against a byte-by-byte oracle, over seeded random deployments."""

import random

import numpy as np
import pytest

from kvferry.planning import DryRun
from tests import world


def byte_addresses(starts, sizes):
    return np.repeat(starts - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())


@pytest.mark.parametrize("seeds", range(0, 200, 20))
def test_every_wanted_byte_is_written_once_and_nothing_else(seeds):
    for seed in range(seeds, seeds + 20):
        model, sending, receiving, request = world.random_world(seed)
        senders = {n: world.Rank(model, sending, n) for n in world.holders(sending, seed)}
        tables = {n: rank.blocks(request, False) for n, rank in senders.items()}
        for n, rank in senders.items():
            rank.fill(request, tables[n])
        for n in world.holders(receiving, seed)[:3]:
            rank = world.Rank(model, receiving, n)
            blocks, writes = rank.blocks(request, True), np.zeros(len(rank.host), int)
            run = DryRun([sender.info for sender in senders.values()], rank.info)
            plans = run.plans(tables, blocks, request.tokens, request.start, request.stop, request.exclude)
            for source, plan in plans.items():
                src, dst, size = plan.fragments()
                assert (size.sum(), len(size)) == (plan.nbytes, plan.fragment_count)
                written = byte_addresses(dst - rank.host.ctypes.data, size)
                rank.host[written] = senders[source].host[byte_addresses(src - senders[source].host.ctypes.data, size)]
                np.add.at(writes, written, 1)
            assert writes.max() <= 1, seed
            rank.check(request, blocks)


@pytest.mark.parametrize("seed", range(1000, 1024))
def test_random_deployments_move_exactly(seed):
    model, sending, receiving, request = world.random_world(seed)
    rng = random.Random(seed)
    config = {"backend": rng.choice(["shm", "tcp"]), "checksums": rng.random() < 0.3}
    by_tokens = [{"tokens": n} for n in sorted(rng.randint(0, request.tokens) for _ in range(3))]
    by_layers = [{"layers": [2]}, {"layers": 1, "tokens": request.tokens // 2}, {"layers": 2}]
    steps = rng.choice([[], [*by_tokens, {"tokens": request.tokens}], [*by_layers, {"layers": 5}]])
    with (
        world.instance(model, sending, shareable=rng.random() < 0.6, **config) as senders,
        world.instance(model, receiving, **config) as receivers,
    ):
        world.transfer(senders, receivers, request, steps)
