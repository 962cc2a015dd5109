"""Where the kernel's blocks lie inside one of vLLM's blocks.

Mostly the connector's tensor shows it, by having an index for each kernel block. But where the layers' pages are packed
into one block, the connector gets a tensor of whole blocks, and only the layer's own tensor has the kernel's.
"""

from typing import Any

import torch


def kernel_pages(module: Any, cache: Any, num_blocks: int) -> Any:
    """The cache as [block, kernel block, ...]."""
    bound: Any = getattr(module, "kv_cache", None)
    if not _is_packed(bound, cache):
        return cache.unflatten(0, (num_blocks, -1))
    # The layer's tensor spans the other layers' pages too, and ends with its own of the last block.
    step = _block_bytes(cache) // _block_bytes(bound)
    count = len(bound) - (num_blocks - 1) * step
    return bound.as_strided((num_blocks, count, *bound.shape[1:]), (step * bound.stride(0), *bound.stride()))


def are_spread(module: Any, cache: Any) -> bool:
    """Whether padding lies between the kernel's blocks, as it may from vLLM 0.35. `cache` then shows other bytes."""
    bound: Any = getattr(module, "kv_cache", None)
    return _is_packed(bound, cache) and bound.stride(0) != bound[0].numel()


def _is_packed(bound: Any, cache: Any) -> bool:
    if not isinstance(bound, torch.Tensor) or not isinstance(cache, torch.Tensor):
        return False
    return bound.data_ptr() == cache.data_ptr() and len(bound) > len(cache)


def _block_bytes(tensor: Any) -> int:
    return int(tensor.stride(0) * tensor.element_size())
