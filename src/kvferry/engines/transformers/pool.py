"""The fixed, paged memory through which a rank's caches pass, since transformers' own cache is not paged."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

import kvferry as kf
from kvferry.engines.transformers.cache import Part, not_understood, put_together, take_apart
from kvferry.engines.transformers.model import Model

STATE_SLOTS = 8
"""Recurrent state takes up to hundreds of megabytes a request, and needs its slot only during the hand-off."""

_PROBE = [1, 2, 3, 4, 5]
_ALIGNMENT = 256


@dataclass(frozen=True)
class Place:
    """Where one request lies in the pool. Every paged group uses the same `blocks`."""

    tokens: int
    blocks: list[int]
    state_slot: int


class Pool:
    """Takes its shape from a short run of the model. Tensor-parallel ranks construct theirs together."""

    def __init__(self, model: Model, blocks: int, tokens_per_block: int) -> None:
        self._model = model
        self._tokens_per_block = tokens_per_block
        _, cache = model.forward(_PROBE)
        self._parts = list(take_apart(cache, model.config))
        probe = Place(len(_PROBE), list(range(-(-len(_PROBE) // tokens_per_block))), 0)
        blocks = max(blocks, len(probe.blocks))
        shapes = [
            (blocks, tokens_per_block, *part.data.shape[1:]) if part.paged else (STATE_SLOTS, *part.data.shape)
            for part in self._parts
        ]
        self._tensors = _allocate(shapes, [part.data.dtype for part in self._parts], model.device)
        self.has_state = not all(part.paged for part in self._parts)

        groups: dict[tuple[str, int | None], list[kf.Buffer]] = defaultdict(list)
        for part, tensor in zip(self._parts, self._tensors, strict=True):
            name = "state" if not part.paged else f"window{part.window}" if part.window else "full"
            shards = self._shards(part)
            groups[name, part.window].append(kf.Buffer(tensor, f"block {part.axes}", part.layer, part.role, shards))
        self.table = kf.PageTable([kf.LayerGroup(name, buffers, window) for (name, window), buffers in groups.items()])
        self._group_names = [name for name, _ in groups]
        self._check_round_trip(cache, probe)

    def blocks(self, place: Place) -> dict[str, list[int]]:
        """The block tables that `send` and `receive` take."""
        return {name: [place.state_slot] if name == "state" else place.blocks for name in self._group_names}

    def store(self, cache: Any, place: Place, start: int, stop: int) -> None:
        """Copy in tokens [start, stop) of a cache that holds `stop` tokens; with the last token, the state too."""
        rows = self._rows(place)
        for part, tensor in zip(take_apart(cache, self._model.config), self._tensors, strict=True):
            if part.paged and (count := min(stop - start, len(part.data))):
                tensor.flatten(0, 1).index_copy_(0, rows[stop - count : stop], part.data[-count:])
            elif not part.paged and stop == place.tokens:
                tensor[place.state_slot] = part.data

    def load(self, place: Place) -> Any:
        """A new cache, which shares no memory with the pool."""
        rows = self._rows(place)
        layers: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for part, tensor in zip(self._parts, self._tensors, strict=True):
            if part.paged:
                layers[part.layer][part.role] = tensor.flatten(0, 1).index_select(0, rows[-(part.window or 0) :])
            else:
                layers[part.layer][part.role] = tensor[place.state_slot]
        return put_together(layers, place.tokens, self._model.config)

    def _rows(self, place: Place) -> torch.Tensor:
        first = torch.tensor(place.blocks)[:, None] * self._tokens_per_block
        return (first + torch.arange(self._tokens_per_block)).flatten()[: place.tokens].to(self._model.device)

    def _shards(self, part: Part) -> dict[str, tuple[int, int]] | None:
        """What the ranks computed shows whether the model's parallel plan splits this part or repeats it."""
        if not torch.distributed.is_initialized():
            return None
        data = part.data.float().contiguous()
        copies = [torch.empty_like(data) for _ in range(torch.distributed.get_world_size())]
        torch.distributed.all_gather(copies, data)
        if all(_close(copy, copies[0], 0.02) for copy in copies):
            return None
        if not part.axes.startswith("token head"):
            raise not_understood(self._model.config, f"tensor parallelism splits {part.role} of layer {part.layer}")
        heads = data.shape[1]
        return {"head": (heads * torch.distributed.get_rank(), heads * len(copies))}

    def _check_round_trip(self, cache: Any, place: Place) -> None:
        """Refuse a model that keeps something in its cache which the pool would lose."""
        self.store(cache, place, 0, place.tokens)
        copied, original = (self._model.forward([6], each)[0] for each in (self.load(place), cache))
        if not _close(copied, original, math.sqrt(torch.finfo(self._model.module.dtype).eps) / 4):
            raise not_understood(self._model.config, "a copy of it gives other logits")
        for tensor in self._tensors:
            tensor[: len(place.blocks)].zero_()


def _close(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> bool:
    return bool((a.float() - b.float()).norm() <= tolerance * b.float().norm())


def _allocate(shapes: Iterable[tuple[int, ...]], dtypes: Iterable[torch.dtype], device: torch.device) -> list[Any]:
    """Views of one allocation, so that a peer maps it once."""
    specs = [(shape, dtype, math.prod(shape) * dtype.itemsize) for shape, dtype in zip(shapes, dtypes, strict=True)]
    sizes = [nbytes + -nbytes % _ALIGNMENT for _, _, nbytes in specs]
    if device.type == "cpu":
        memory = torch.from_numpy(kf.allocate(sum(sizes)))
    else:
        memory = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
    pieces = zip(memory.split(sizes), specs, strict=True)
    return [piece[:nbytes].view(dtype).view(shape) for piece, (shape, dtype, nbytes) in pieces]
