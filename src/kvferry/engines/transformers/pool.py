"""The fixed, paged memory through which a rank's caches pass, since transformers' own cache is not paged."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

import kvferry as kf
from kvferry.engines.transformers.cache import CacheTensor, build_cache, split_cache, unsupported_cache
from kvferry.engines.transformers.model import CausalLM

NUM_STATE_SLOTS = 8
"""Recurrent state takes up to hundreds of megabytes a request, and needs its slot only during the hand-off."""

_PROBE_PROMPT = [1, 2, 3, 4, 5]
_ALIGNMENT = 256


@dataclass(frozen=True)
class Allocation:
    """Where one request lies in the pool. Every paged group uses the same `blocks`."""

    num_tokens: int
    blocks: list[int]
    state_slot: int


class TransferPool:
    """Takes its shape from a short run of the model. Tensor-parallel ranks construct theirs together.

    Raises UsageError for a model whose cache it could not restore.
    """

    def __init__(self, model: CausalLM, num_blocks: int, tokens_per_block: int) -> None:
        self._model = model
        self._tokens_per_block = tokens_per_block
        _, cache = model.forward(_PROBE_PROMPT)
        self._parts = list(split_cache(cache, model.config))
        self.has_state = not all(part.paged for part in self._parts)
        num_probe_blocks = math.ceil(len(_PROBE_PROMPT) / tokens_per_block)
        self._tensors = self._allocate(max(num_blocks, num_probe_blocks))

        groups: dict[tuple[str, int | None], list[kf.Buffer]] = defaultdict(list)
        for part, tensor in zip(self._parts, self._tensors, strict=True):
            buffer = kf.Buffer(tensor, f"block {part.axes}", part.layer, part.role, self._shards(part))
            groups[part.group_name, part.window].append(buffer)
        self.table = kf.PageTable([kf.LayerGroup(name, buffers, window) for (name, window), buffers in groups.items()])
        self._check_round_trip(cache, Allocation(len(_PROBE_PROMPT), list(range(num_probe_blocks)), 0))

    @property
    def facts(self) -> dict[str, str]:
        """transformers stores the halves of MLA's RoPE part apart, and vLLM and SGLang store them interleaved."""
        has_latent = any(part.role == "latent" for part in self._parts)
        return {"the order of MLA's RoPE part": "transformers' own"} if has_latent else {}

    def block_tables(self, allocation: Allocation) -> dict[str, list[int]]:
        """The `blocks` argument of `send` and `receive`."""
        names = [group.name for group in self.table.groups]
        return {name: [allocation.state_slot] if name == "state" else allocation.blocks for name in names}

    def store(self, cache: Any, allocation: Allocation, start: int, stop: int) -> None:
        """Copy in tokens [start, stop) of a cache that holds `stop` tokens; with the last token, the state too."""
        rows = self._rows(allocation)
        for part, tensor in zip(split_cache(cache, self._model.config), self._tensors, strict=True):
            if part.paged:
                num_tokens = min(stop - start, len(part.data))  # a window may have dropped the first ones
                if num_tokens:
                    tensor.flatten(0, 1).index_copy_(0, rows[stop - num_tokens : stop], part.data[-num_tokens:])
            elif stop == allocation.num_tokens:
                tensor[allocation.state_slot] = part.data

    def load(self, allocation: Allocation) -> Any:
        """A new cache, which shares no memory with the pool."""
        rows = self._rows(allocation)
        layers: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for part, tensor in zip(self._parts, self._tensors, strict=True):
            if part.paged:
                kept_rows = rows[-part.window :] if part.window else rows
                layers[part.layer][part.role] = tensor.flatten(0, 1).index_select(0, kept_rows)
            else:
                layers[part.layer][part.role] = tensor[allocation.state_slot]
        return build_cache(layers, allocation.num_tokens, self._model.config)

    def _allocate(self, num_blocks: int) -> list[torch.Tensor]:
        """A tensor for each part. They are views of one piece of memory, so that a peer maps it once."""
        specs = []
        for part in self._parts:
            if part.paged:
                shape = (num_blocks, self._tokens_per_block, *part.data.shape[1:])
            else:
                shape = (NUM_STATE_SLOTS, *part.data.shape)
            specs.append((shape, part.data.dtype, math.prod(shape) * part.data.dtype.itemsize))
        sizes = [math.ceil(nbytes / _ALIGNMENT) * _ALIGNMENT for _, _, nbytes in specs]
        if self._model.device.type == "cpu":
            memory = torch.from_numpy(kf.allocate(sum(sizes)))
        else:
            memory = torch.zeros(sum(sizes), dtype=torch.uint8, device=self._model.device)
        pieces = zip(memory.split(sizes), specs, strict=True)
        return [piece[:nbytes].view(dtype).view(shape) for piece, (shape, dtype, nbytes) in pieces]

    def _rows(self, allocation: Allocation) -> torch.Tensor:
        """Each token's index in a tensor whose block and token axes are flattened."""
        block_starts = torch.tensor(allocation.blocks)[:, None] * self._tokens_per_block
        rows = (block_starts + torch.arange(self._tokens_per_block)).flatten()
        return rows[: allocation.num_tokens].to(self._model.device)

    def _shards(self, part: CacheTensor) -> dict[str, tuple[int, int]] | None:
        """This rank's share of a part, or None if every rank computed the same values for it."""
        if not torch.distributed.is_initialized():
            return None
        data = part.data.float().contiguous()
        copies = [torch.empty_like(data) for _ in range(torch.distributed.get_world_size())]
        torch.distributed.all_gather(copies, data)
        if all(_is_close(copy, copies[0], 0.02) for copy in copies):
            return None
        if not part.axes.startswith("token head"):
            raise unsupported_cache(self._model.config, f"tensor parallelism splits {part.role} of layer {part.layer}")
        num_heads = data.shape[1]
        return {"head": (num_heads * torch.distributed.get_rank(), num_heads * len(copies))}

    def _check_round_trip(self, cache: Any, allocation: Allocation) -> None:
        """Refuse a model that keeps something in its cache which the pool would lose."""
        self.store(cache, allocation, 0, allocation.num_tokens)
        from_copy, _ = self._model.forward([6], self.load(allocation))
        from_original, _ = self._model.forward([6], cache)
        tolerance = math.sqrt(torch.finfo(self._model.module.dtype).eps) / 4
        if not _is_close(from_copy, from_original, tolerance):
            raise unsupported_cache(self._model.config, "a copy of it gives other logits")
        for tensor in self._tensors:
            tensor[: len(allocation.blocks)].zero_()


def _is_close(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> bool:
    return bool((a.float() - b.float()).norm() <= tolerance * b.float().norm())
