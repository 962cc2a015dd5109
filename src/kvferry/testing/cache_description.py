"""Checks an engine's page tables against its own accessors, by transfers to and from a dense reference cache."""

import math
import os
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from kvferry.cache.blocks import check_count
from kvferry.cache.buffer import Buffer
from kvferry.cache.layer_group import LayerGroup
from kvferry.cache.page_table import PageTable
from kvferry.cache.topology import Topology
from kvferry.config import TransceiverConfig, drop_environment_settings
from kvferry.errors import UsageError
from kvferry.planning import DefaultTransferPlanner
from kvferry.transfer.transceiver import Transceiver

Blocks = dict[str, list[int]]
Accessor = Callable[[int, int, str, Blocks, Any], object]
Elements = NDArray[np.void]
Side = Mapping[Transceiver, Mapping[str, Any]]  # the `blocks` and `lengths` of each rank

# Test bytes lack this bit, and an element that nobody has set is made of it. Neither is a NaN in any float type.
_UNSET = 0x40


def assert_cache_description(
    tables: Sequence[PageTable],
    *,
    shapes: Mapping[tuple[int, str], Mapping[str, int]],
    tokens: int,
    write: Accessor,
    read: Accessor,
    topology: Topology = Topology(),  # noqa: B008 - it is immutable
    lengths: Mapping[str, int] | None = None,
) -> None:
    """Assert that page tables describe the cache as the engine's own code writes and reads it.

    One request of random values is stored by `write` and sent to a dense reference cache. Another is sent from the
    reference and fetched by `read`. The reference is built from `shapes`, so a mistake that two instances of the
    engine would share is found too. All ranks run in this process, and their pools are overwritten.

    Both accessors are called for every rank and every key of `shapes`, and must go by the engine's own indexing,
    never by `tables`. Their `blocks` is as for `Transceiver.send`, and may end in spare blocks. Their array is the
    whole model's, in the shape that `shapes` gives. It is a numpy array or a torch tensor, with the dtype and device
    of the `Buffer`'s data.

    Args:
        tables: The page table of each rank of one instance, in rank order.
        shapes: The request's cache for the whole model, unsharded: for each (layer, role), the size of each axis
            but `block`, such as `{"token": 70, "head": 8, "dim": 64}`. Take it from the model's config.
        tokens: The request's length. It must span several blocks, and should exceed any window and its sinks.
        write: `write(rank, layer, role, blocks, values)` stores the part of `values` that the rank holds, if any.
        read: `read(rank, layer, role, blocks, out)` fills the part of `out` that the rank holds, if any.
        topology: The instance's topology.
        lengths: The number of tokens in each group with `own_length`, as for `Transceiver.send`.

    Raises:
        AssertionError: The description is wrong. The message names the layer and role, and for a wrong value its
            token, head and other indices.
        UsageError: The arguments do not fit each other, or the request is too short or too long for the pools.
    """
    if not isinstance(tables, Sequence) or len(tables) != topology.size:
        raise UsageError(f"tables must be a list with one PageTable for each of the {topology.size} ranks")
    num_tokens = check_count("tokens", tokens)
    lengths = dict(lengths or {})
    group_tokens = _group_tokens(tables, num_tokens, lengths)
    references = _references(tables, shapes, group_tokens)
    blocks = [_choose_blocks(table, topology, group_tokens) for table in tables]
    # Every backend runs the same plan, and tcp takes any memory without a warning.
    with mock.patch.dict(os.environ):
        drop_environment_settings()
        config = TransceiverConfig(
            "tcp", key=secrets.token_hex(), planner=DefaultTransferPlanner.planner_id, staging_mb=8
        )
    rng = np.random.default_rng(0)
    with ExitStack() as stack:
        engine: list[Transceiver] = []
        for rank, table in enumerate(tables):
            leader = engine[0].address if rank else None
            transceiver = Transceiver(table, model="test", topology=topology, rank=rank, leader=leader, config=config)
            engine.append(stack.enter_context(transceiver))
        dense_table = PageTable(reference.group for reference in references)
        dense = stack.enter_context(Transceiver(dense_table, model="test", config=config))
        dense_blocks = {reference.group.name: [0] for reference in references}
        dense_lengths = {each.group.name: each.num_tokens for each in references if each.group.own_length}
        dense_side = {dense: {"blocks": dense_blocks, "lengths": dense_lengths}}

        for dp_rank in range(topology.dp):
            rank_blocks = {rank: blocks[rank] for rank in topology.dp_group(dp_rank)}
            engine_side = {engine[rank]: {"blocks": blocks[rank], "lengths": lengths} for rank in rank_blocks}

            for reference in references:
                reference.write_to_engine(write, rank_blocks, rng)
            _transfer(f"write-{dp_rank}", engine_side, dense_side, num_tokens)
            for reference in references:
                reference.check_received()

            for reference in references:
                reference.fill(rng)
            _transfer(f"read-{dp_rank}", dense_side, engine_side, num_tokens)
            for reference in references:
                reference.check_engine(read, rank_blocks)


class _Reference:
    """The whole model's cache of one layer and role: one dense block, and the values that it should hold."""

    def __init__(self, described: Buffer, group: LayerGroup, shape: Mapping[str, int], num_tokens: int) -> None:
        self._described, self._shape, self.num_tokens = described, shape, num_tokens
        self._name = str(described._layout)
        self._itemsize = described._array.itemsize
        if not isinstance(described.data, np.ndarray) and not hasattr(described.data, "data_ptr"):
            raise UsageError(f"{self._name}: its data must be a numpy array or a torch tensor")
        if not isinstance(shape, Mapping) or "block" in shape:
            raise UsageError(f"{self._name}: its shape must map the name of each axis but block to its size: {shape}")
        num_entries = num_tokens // group.tokens_per_entry if described._layout.form.token else None
        if shape.get("token") != num_entries:
            raise AssertionError(
                f"{self._name}: for {num_tokens} tokens its token axis has {num_entries} entries as described, "
                f"but {shape.get('token')} in `shapes`"
            )
        self._dense, self._expected = self._unset(), self._unset()
        self._wanted = np.ones(self._dense.shape, bool)
        if group.window:
            first_entry = max(0, num_tokens - group.window) // group.tokens_per_entry
            num_sinks = math.ceil(group.sinks / group.tokens_per_entry)
            self._wanted.swapaxes(0, list(shape).index("token"))[num_sinks:first_entry] = False
        buffer = Buffer(self._dense[None], ["block", *shape], described.layer, described.role, dtype=described.dtype)
        self.group = LayerGroup(
            self._name,
            [buffer],
            group.window,
            group.tokens_per_entry,
            sinks=group.sinks if group.window else 0,
            own_length=group.own_length,
        )

    def write_to_engine(self, write: Accessor, rank_blocks: Mapping[int, Blocks], rng: np.random.Generator) -> None:
        self._expected = self._random(rng)
        for rank, blocks in rank_blocks.items():
            self._call("write", write, rank, blocks, self._expected)

    def check_received(self) -> None:
        wrong = self._wanted & (self._dense != self._expected)
        self._require_none(wrong, "what was sent differs from what `write` stored")

    def fill(self, rng: np.random.Generator) -> None:
        self._expected = self._random(rng)
        self._dense[...] = self._expected

    def check_engine(self, read: Accessor, rank_blocks: Mapping[int, Blocks]) -> None:
        unset = self._unset()
        unread = self._wanted.copy()
        for rank, blocks in rank_blocks.items():
            got = self._call("read", read, rank, blocks, unset)
            held = got != unset
            # A transfer may fill the rest of the window's first block, so the values there can be right by luck.
            self._require_none(held & ~self._wanted, f"`read` on rank {rank} fills it, but it lies before the window")
            self._require_none(held & (got != self._expected), f"`read` on rank {rank} differs from what was received")
            unread &= ~held
        self._require_none(unread, "`read` filled it on no rank")

    def _require_none(self, wrong: NDArray[np.bool_], problem: str) -> None:
        if wrong.any():
            first = np.unravel_index(wrong.argmax(), wrong.shape)
            place = ", ".join(f"{axis} {index}" for axis, index in zip(self._shape, first, strict=True))
            raise AssertionError(f"{self._name}, {place}: {problem} ({wrong.sum()} of {wrong.size} elements)")

    def _call(self, name: str, accessor: Accessor, rank: int, blocks: Blocks, elements: Elements) -> Elements:
        """Give an accessor a copy of `elements` in the engine's array type, and return what it holds afterwards."""
        like = self._described.data
        storage: Any = elements.flatten().view(np.uint8)
        if not isinstance(like, np.ndarray):
            import torch

            storage = torch.from_numpy(storage).to(like.device)
        array = storage.view(like.dtype).reshape(elements.shape)
        try:
            accessor(rank, self._described.layer, self._described.role, blocks, array)
        except Exception as error:
            raise AssertionError(f"{self._name}: `{name}` on rank {rank} raised {error!r} for {blocks}") from error
        return self._elements(storage if isinstance(storage, np.ndarray) else storage.cpu().numpy())

    def _unset(self) -> Elements:
        return self._elements(np.full(math.prod(self._shape.values()) * self._itemsize, _UNSET, np.uint8))

    def _random(self, rng: np.random.Generator) -> Elements:
        return self._elements(rng.integers(0, 256, self._dense.nbytes, np.uint8) & (0xFF - _UNSET))

    def _elements(self, raw: NDArray[np.uint8]) -> Elements:
        return raw.view(f"V{self._itemsize}").reshape(*self._shape.values())


def _group_tokens(tables: Iterable[PageTable], num_tokens: int, lengths: Mapping[str, int]) -> dict[str, int]:
    """The request's length in each group."""
    groups = [group for table in tables for group in table.groups]
    own_length = {group.name for group in groups if group.own_length}
    if lengths.keys() != own_length:
        raise UsageError(f"lengths must name the groups with own_length, {sorted(own_length)}, not {list(lengths)}")
    return {
        group.name: check_count(f"lengths[{group.name!r}]", lengths.get(group.name, num_tokens)) for group in groups
    }


def _references(
    tables: Iterable[PageTable], shapes: Mapping[tuple[int, str], Mapping[str, int]], group_tokens: Mapping[str, int]
) -> list[_Reference]:
    groups = [group for table in tables for group in table.groups]
    described = {(buffer.layer, buffer.role): (buffer, group) for group in groups for buffer in group.buffers}
    if not isinstance(shapes, Mapping) or not all(isinstance(key, tuple) and len(key) == 2 for key in shapes):
        raise UsageError("shapes must be a dict whose keys are (layer, role) pairs")
    if not shapes:
        raise UsageError("shapes is empty, so there is nothing to check")
    for layer, role in shapes:
        if (layer, role) not in described:
            raise AssertionError(f"layer {layer} {role!r} is in `shapes`, but no rank describes it")
    for layer, role in described:
        if (layer, role) not in shapes:
            raise AssertionError(f"layer {layer} {role!r} is described, but is not in `shapes`")
    references = []
    for key, shape in shapes.items():
        buffer, group = described[key]
        references.append(_Reference(buffer, group, shape, group_tokens[group.name]))
    return references


def _choose_blocks(table: PageTable, topology: Topology, group_tokens: Mapping[str, int]) -> Blocks:
    """Slots that no two groups share, since groups may alias one storage. Slot 0 would hide a wrong block stride.

    They descend, so that no wrong block size gives the same addresses. Spare ones follow, for an engine whose blocks
    are smaller than described.
    """
    state_groups = [group for group in table.layout.groups if not group.rows]
    paged_groups = [group for group in table.layout.groups if group.rows]
    blocks = {group.name: [min(slot, group.slots - 1)] for slot, group in enumerate(state_groups, 1)}
    for first_slot, group in enumerate(paged_groups, 1 + len(state_groups)):
        num_tokens = group_tokens[group.name]
        argument = "lengths" if group.own_length else "tokens"
        num_stripes, stripe_entries = group.stripe(topology)
        num_entries = math.ceil(num_tokens // group.tokens_per_entry / (num_stripes * stripe_entries)) * stripe_entries
        num_blocks = math.ceil(num_entries / group.rows)
        slots = list(range(first_slot, group.slots, len(paged_groups))[: 2 * num_blocks])
        usage = f"group {group.name!r}: {num_tokens} tokens take {num_blocks} of its blocks of {group.rows}"
        if num_blocks < 2:
            raise UsageError(f"{usage}; the check needs at least 2, so raise `{argument}`")
        if num_blocks > len(slots):
            raise UsageError(f"{usage}, but it has {len(slots)} free slots; enlarge the pool or lower `{argument}`")
        slots[:num_blocks] = reversed(slots[:num_blocks])
        blocks[group.name] = slots
    return blocks


def _transfer(request: str, senders: Side, receivers: Side, num_tokens: int) -> None:
    source = next(iter(senders)).address
    for sender, arguments in senders.items():
        sender.send(request, tokens=num_tokens, **arguments)
    receives = [
        receiver.receive(request, source=source, tokens=num_tokens, **arguments)
        for receiver, arguments in receivers.items()
    ]
    for receive in receives:
        receive.wait()
        if receive.error:
            raise AssertionError(f"the description does not fit `shapes`: {receive.error}") from receive.error
