"""Compares a planner with the default one, on seeded requests."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from kvferry.cache.blocks import Int64s, Tables
from kvferry.cache.layout import View
from kvferry.planning import CacheDescriber, DefaultTransferPlanner, DryRun, RankInfo, TransferPlan, TransferPlanner
from kvferry.planning.plan import merged_fragments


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
    """Assert that a planner moves exactly the default planner's bytes, from the same addresses.

    The requests have random lengths, shuffled and consecutive slots, prefix hits, blocks of -1 and streamed pieces.
    No memory is touched.

    Args:
        planner: The planner to test, or its id.
        senders: The ranks of one sending DP group.
        receiver: The receiving rank.
        exclude: The (group, role) views that the receiver leaves alone.
        describer: The describer that goes with `planner`, if it has its own.
        requests: How many requests to try.
        seed: The seed of those requests.

    Raises:
        AssertionError: The plans differ. The message has the request and the sending rank.
        PeerIncompatibleError: Either planner refuses these ranks.
    """
    tested = DryRun(senders, receiver, planner, describer)
    default = DryRun(senders, receiver, DefaultTransferPlanner)
    rng = np.random.default_rng(seed)
    max_tokens = min(map(_capacity, (*senders, receiver)))
    own_length_groups = [group.name for group in receiver.layout.groups if group.own_length]
    for _ in range(requests):
        num_tokens = int(rng.integers(1, max_tokens + 1))
        piece = _random_piece(num_tokens, receiver, tested.planner.by_layer, rng)
        lengths = {name: int(rng.integers(0, max_tokens + 1)) for name in own_length_groups}
        hole_rate = rng.choice([0, 0.3])
        dst_blocks = _random_tables(receiver, rng)
        for table in dst_blocks.values():
            table[rng.random(len(table)) < hole_rate] = -1
        src_blocks = {sender.rank: _random_tables(sender, rng) for sender in senders}
        plans = tested._plans(src_blocks, dst_blocks, num_tokens, lengths, exclude, piece)
        default_plans = default._plans(src_blocks, dst_blocks, num_tokens, lengths, exclude, piece)
        for rank in sorted(plans.keys() | default_plans.keys()):
            got = _canonical(plans.get(rank, TransferPlan()))
            wanted = _canonical(default_plans.get(rank, TransferPlan()))
            if not np.array_equal(got, wanted):
                raise AssertionError(
                    f"{tested.planner_id} differs from the default for {num_tokens} tokens, {piece}, from rank {rank}: "
                    f"{got[:, 2].sum()} bytes in {len(got)} runs, not {wanted[:, 2].sum()} in {len(wanted)}"
                )


def _capacity(info: RankInfo) -> int:
    """The most tokens, up to 4096, that fit in the tables of `_random_tables`."""
    groups = info.layout.groups
    capacities = [group.slots // len(groups) * group.rows * group.tokens_per_entry for group in groups if group.rows]
    return min([4096, *capacities])


def _random_piece(num_tokens: int, receiver: RankInfo, by_layer: bool, rng: np.random.Generator) -> dict[str, Any]:
    """The arguments of `plan_transfer` that select a part of a request."""
    low, high = sorted(rng.integers(0, num_tokens + 1, 2).tolist())
    start = low if rng.random() < 0.5 else 0
    stop = high if rng.random() < 0.25 else num_tokens
    begin = int(rng.integers(0, stop + 1)) if rng.random() < 0.25 else 0
    some_layers = frozenset(layer for layer in sorted(receiver.layout.layers) if rng.random() < 0.5)
    layers = some_layers if by_layer and rng.random() < 0.25 else None
    return {"token_range": (begin, stop), "dst_start_token": start, "layers": layers}


def _random_tables(info: RankInfo, rng: np.random.Generator) -> Tables:
    """Shuffled runs of consecutive slots. Groups may alias one storage, so each takes its own part of the slots."""
    tables = {}
    for number, group in enumerate(info.layout.groups):
        count = max(1, group.slots // len(info.layout.groups))
        slots = (number * count + np.arange(count)) % group.slots
        runs = np.split(slots, np.sort(rng.integers(0, count, rng.integers(count))))
        tables[group.name] = np.concatenate([runs[n] for n in rng.permutation(len(runs))])
    return tables


def _canonical(plan: TransferPlan) -> Int64s:
    """The merged fragments in destination order, so that plans which move the same bytes give equal arrays."""
    src, dst, size = plan.fragments()
    order = np.argsort(dst)
    return merged_fragments(src[order], dst[order], size[order])
