"""Both copy loops against numpy, for any nest, alignment and byte range."""

import itertools
import random
import threading

import numpy as np
import pytest

import kvferry as kf
from kvferry.backends.copier import Copy
from kvferry.planning.plan import Nest, Part, TransferPlan


def open_transceiver(device="cpu"):
    """Its pool only says which kind of copier it has."""
    pool = np.zeros((1, 1, 16), np.uint8)
    if device == "cuda":
        import torch

        pool = torch.from_numpy(pool).cuda()
    table = kf.PageTable([kf.LayerGroup("full", [kf.Buffer(pool, "block token dim", 0, "key")])])
    return kf.Transceiver(table, model="m", config=kf.TransceiverConfig(copy_threads=3))


def copier_of(ferry):
    return ferry._runtime.sending._backends.context.copier


class Bench:
    """A copier, and memory of its kind."""

    def __init__(self, copier):
        self.copier, self.reactor, self.on_gpu = copier, copier.reactor, copier.device is not None

    def put(self, array):
        if not self.on_gpu:
            return array, array.ctypes.data
        import torch

        tensor = torch.from_numpy(array).cuda()
        torch.cuda.synchronize()
        return tensor, tensor.data_ptr()

    def get(self, memory):
        return memory.cpu().numpy() if self.on_gpu else memory

    def run(self, *copies):
        """Runs the copies at once. Each must end once, with no error."""
        order, ended = [], threading.Semaphore(0)
        with self.reactor:
            for n, copy in enumerate(copies):
                self.copier.start(copy, lambda error, n=n: (order.append(error or n), ended.release()))
        assert all(ended.acquire(timeout=100) for _ in copies)
        assert sorted(order) == list(range(len(copies)))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def bench(request):
    with open_transceiver(request.param) as ferry:
        yield Bench(copier_of(ferry))


def random_parts(rng, large):
    """Parts with destinations that do not overlap, as (bases, loops, run, offsets), and the size that they need."""
    parts, end = [], 0
    for _ in range(rng.randint(1, 3)):
        unit = rng.choice([1, 2, 4, 8, 16, 64])
        run = step = unit * rng.choice([1, 1, 3, 17] if not large else [65, 600])
        loops = []
        for _ in range(rng.choice([0, 1, 2] if large else [0, 1, 2, 3, 6])):
            step += unit * rng.randint(0, 2)
            loops.insert(0, (rng.randint(2, 3), unit * rng.randint(0, 50), step))
            step *= loops[0][0]
        pairs, bases = rng.randint(1, 60 if large else 5), rng.randint(1, 3)
        end = -(-end // unit) * unit
        offsets = [(unit * rng.randrange(500), step * n) for n in rng.sample(range(pairs), pairs)]
        parts.append(([(unit * rng.randrange(500), end + n * pairs * step) for n in range(bases)], loops, run, offsets))
        end += bases * pairs * step
    return parts, end


def spread(starts, sizes):
    return np.repeat(starts - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())


def planned(parts, size, data, src, dst):
    """The plan from `data` at `src` to `size` zeros at `dst`, its bytes in order, and what those zeros must become."""
    plan = TransferPlan(
        Part(Nest(*(np.array(bases) + np.array([src, dst])).T, tuple(loops), run), *np.array(offsets).T)
        for bases, loops, run, offsets in parts
    )
    sources, destinations, sizes = plan.fragments()
    stream, expected = data[spread(sources - src, sizes)], np.zeros(size, np.uint8)
    expected[spread(destinations - dst, sizes)] = stream
    return plan, stream, expected


@pytest.mark.parametrize("large", [False, True])
def test_a_plan_copies_alike_directly_and_through_a_dense_buffer(bench, large):
    for seed in range(12 if large else 150):
        rng = random.Random(seed)
        parts, size = random_parts(rng, large)
        data = np.random.default_rng(seed).integers(0, 256, 1 << 18, np.uint8)
        (_source, src), (target, dst) = bench.put(data), bench.put(np.zeros(size, np.uint8))
        plan, stream, expected = planned(parts, size, data, src, dst)
        if seed % 2:
            bench.run(Copy(plan, 0, plan.nbytes))
        else:
            dense, middle = bench.put(np.zeros(plan.nbytes, np.uint8))
            cuts = sorted({0, plan.nbytes, *(rng.randrange(plan.nbytes) // n * n for n in (1, 16, 16))})
            spans = list(itertools.pairwise(cuts))
            bench.run(*(Copy(plan, begin, end, dst=middle + begin) for begin, end in spans))
            assert np.array_equal(bench.get(dense), stream), seed
            bench.run(*(Copy(plan, begin, end, src=middle + begin) for begin, end in spans))
        assert np.array_equal(bench.get(target), expected), seed


def test_offsets_and_positions_past_4_gib_do_not_wrap(bench):
    """The plan has over 2**32 one-byte words; only the touched pages of the host arrays ever exist."""
    far, run = (4 << 30) + 7, 1001
    data = np.random.default_rng(0).integers(1, 256, run, np.uint8)
    if bench.on_gpu:
        import torch

        pool = torch.zeros(far + 3 * run, dtype=torch.uint8, device="cuda")
        pool[far : far + run] = torch.from_numpy(data)
        base = pool.data_ptr()
        torch.cuda.synchronize()
    else:
        pool = np.zeros(far + 3 * run, np.uint8)
        pool[far : far + run], base = data, pool.ctypes.data
    repeats = 5_000_000
    nest = Nest([base], [base], ((2, far, far + run), (repeats, 0, 0)), run)
    plan = TransferPlan([Part(nest, np.zeros(1, np.int64), np.zeros(1, np.int64))])
    bench.run(Copy(plan, plan.nbytes - run, plan.nbytes))
    assert np.array_equal(bench.get(pool[far + run :]), np.concatenate([data, np.zeros(run, np.uint8)]))


def repeated_copy(bench, mib):
    """Copies the same MiB again and again."""
    (source, src), (target, dst) = bench.put(np.ones(1 << 20, np.uint8)), bench.put(np.zeros(1 << 20, np.uint8))
    origin = np.zeros(1, np.int64)
    plan = TransferPlan([Part(Nest([src], [dst], ((mib, 0, 0),), 1 << 20), origin, origin)])
    return Copy(plan, 0, plan.nbytes), source, target


def test_a_small_copy_overtakes_a_large_one(bench):
    large, *_memory = repeated_copy(bench, 4096 << 10)  # so long that no stall of a thread lets it end first
    small, *_small_memory = repeated_copy(bench, 1)
    reported = []
    with bench.reactor:
        cancel = bench.copier.start(large, reported.append)
    try:
        bench.run(small)
        assert not reported
    finally:
        with bench.reactor:
            cancel()


def test_nothing_is_written_or_reported_after_a_cancel(bench):
    large, _source, target = repeated_copy(bench, 8 << 10)
    reported = []
    with bench.reactor:
        cancels = [bench.copier.start(large, reported.append) for _ in range(3)]
        assert all(cancel() for cancel in cancels)
    target[:] = 7
    other, *_memory = repeated_copy(bench, 1 << 10)
    bench.run(other)
    assert not reported
    assert (bench.get(target) == 7).all()
