"""For the authors of planners."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from kvferry.cache.blocks import NO_SLOTS, Int64s, Tables
from kvferry.cache.layout import View
from kvferry.planning import CacheDescriber, DefaultTransferPlanner, DryRun, RankInfo, TransferPlan, TransferPlanner

__all__ = ["assert_planner_parity"]


def assert_planner_parity(
    planner: str | type[TransferPlanner],
    senders: Sequence[RankInfo],
    receiver: RankInfo,
    *,
    exclude: Collection[View] = (),
    describer: CacheDescriber | None = None,
    requests: int = 50,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless `planner` moves exactly the default planner's bytes, from the same addresses.

    `senders` is one DP group. The requests are seeded: any length that fits, shuffled and consecutive slots, prefix
    hits, blocks of -1, and streamed pieces. No memory is touched.
    """
    ours, default = DryRun(senders, receiver, planner, describer), DryRun(senders, receiver, DefaultTransferPlanner)
    rng = np.random.default_rng(seed)
    room = min(map(_room, (*senders, receiver)))
    for _ in range(requests):
        tokens = int(rng.integers(1, room + 1))
        start, stop = sorted(rng.integers(0, tokens + 1, 2).tolist())
        start, stop = (start if rng.random() < 0.5 else 0), (stop if rng.random() < 0.25 else tokens)
        begin = int(rng.integers(0, stop + 1)) if rng.random() < 0.25 else 0
        some = frozenset(layer for layer in sorted(receiver.layout.layers) if rng.random() < 0.5)
        layers = some if ours.planner.by_layer and rng.random() < 0.25 else None
        holes = rng.choice([0, 0.3])
        wanted_blocks = {
            name: np.where(rng.random(len(t)) < holes, -1, t) for name, t in _tables(receiver, rng).items()
        }
        request = ({sender.rank: _tables(sender, rng) for sender in senders}, wanted_blocks, tokens)
        piece = {"token_range": (begin, stop), "dst_start_token": start, "dst_excluded": exclude, "layers": layers}
        plans, expected = ours._plans(*request, **piece), default._plans(*request, **piece)
        for rank in sorted(plans.keys() | expected.keys()):
            got, wanted = (_runs([of[rank]] if rank in of else []) for of in (plans, expected))
            if not np.array_equal(got, wanted):
                raise AssertionError(
                    f"{ours.planner_id} differs from the default for {tokens} tokens, {piece}, from rank "
                    f"{rank}: {got[2].sum()} bytes in {got.shape[1]} runs, not {wanted[2].sum()} in {wanted.shape[1]}"
                )


def _room(info: RankInfo) -> int:
    groups = info.layout.groups
    return min([4096, *(g.slots // len(groups) * g.rows * g.tokens_per_entry for g in groups if g.rows)])


def _tables(info: RankInfo, rng: np.random.Generator) -> Tables:
    """Slots in shuffled streaks. Groups may alias one storage, so each takes its own part of the slots."""
    tables = {}
    for number, group in enumerate(info.layout.groups):
        count = max(1, group.slots // len(info.layout.groups))
        slots = (number * count + np.arange(count)) % group.slots
        streaks = np.split(slots, np.sort(rng.integers(0, count, rng.integers(count))))
        tables[group.name] = np.concatenate([streaks[n] for n in rng.permutation(len(streaks))])
    return tables


def _runs(plans: Iterable[TransferPlan]) -> Int64s:
    """The fragments in destination order, joined wherever they can be, so that equal bytes give equal arrays."""
    src, dst, size = np.concatenate([np.stack([NO_SLOTS] * 3), *(np.stack(p.fragments()) for p in plans)], axis=1)
    order = np.argsort(dst)
    src, dst, size = src[order], dst[order], size[order]
    firsts = np.ones(len(dst), bool)
    firsts[1:] = (np.diff(src) != size[:-1]) | (np.diff(dst) != size[:-1])
    return np.stack([src[firsts], dst[firsts], np.add.reduceat(size, np.flatnonzero(firsts))])
