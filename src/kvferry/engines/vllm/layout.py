"""vLLM's cache tensors as Buffers. A layout that is not listed here is refused.

vLLM gives each layer a [block, head, token, content] view, whose strides carry NHD, HND and the other orders.
What lies inside `content`, and whether the shape can be believed at all, is up to the layer's attention backend.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kvferry import Buffer, LayerGroup, PageTable
from kvferry.engines.vllm.groups import Group
from kvferry.errors import UsageError

# By class, since a backend with another layout may share a name: ROCm's AITER calls itself FLASH_ATTN.
_KEY_THEN_VALUE = re.compile(r"(FlashAttention|FlashAttentionDiffKV|FlashInfer|FlexAttention|TritonAttention)Backend")
_LATENT = re.compile(r"((AMX|CPU|Cutlass|FlashAttn|FlashInfer|Flash|Triton)MLA|(FlashAttn|Flash)MLASparse)Backend")
_FP8 = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2", "fp8_ds_mla": "uint8"}
_HEADLESS = "block token token dim"
_INDEXER_DIM = 128  # bytes of an FP8 indexer key. A block holds all its keys, then a float32 scale for each.

View = tuple[str, Any, str, dict[str, tuple[int, int]]]  # role, tensor, axes, shards


@dataclass(frozen=True)
class Layout:
    """Describes one worker's cache. `modules` are the model's attention and state layers by name."""

    modules: Mapping[str, Any]
    model_config: Any
    num_blocks: int
    tp_rank: int = 0
    tp_size: int = 1
    conv_dim_first: bool = False

    def page_table(self, groups: list[Group], caches: Mapping[str, Any]) -> PageTable:
        described = []
        for group in groups:
            buffers = [b for name, spec in group.specs.items() for b in self._buffers(name, spec, caches[name])]
            if buffers:
                described.append(LayerGroup(group.name, buffers, window=group.window))
        return PageTable(described)

    def scales(self, groups: list[Group]) -> dict[str, tuple[float, float]]:
        """The key and value scales of this rank's FP8 layers, which give their bytes a meaning."""
        return {
            name: (float(module._k_scale_float), float(module._v_scale_float))
            for group in groups
            for name in group.specs
            if getattr(module := self.modules[name], "kv_cache_dtype", None) in _FP8 and not self._number(name)[1]
        }

    def _buffers(self, name: str, spec: Any, cache: Any) -> Iterator[Buffer]:
        layer, is_draft = self._number(name)
        dtype = _FP8.get(getattr(self.modules[name], "kv_cache_dtype", ""))
        views = self._state(name, spec, cache) if hasattr(spec, "mamba_type") else self._attention(name, spec, cache)
        for role, data, axes, shards in views:
            yield Buffer(data, axes, layer, role, shards=shards, dtype=dtype, optional=is_draft)

    def _number(self, name: str) -> tuple[int, bool]:
        """The global layer number, and whether it is a draft layer. Those follow the model's own."""
        numbers = [int(part) for part in name.split(".") if part.isdigit()]
        if len(numbers) != 1:
            raise _unknown(name, "its name does not hold exactly one layer number")
        layer, total = numbers[0], self.model_config.get_total_num_hidden_layers()
        if layer < total and re.search(r"(^|\.)(draft_model|mtp)\.", name):
            layer += total
        return layer, layer >= total

    def _attention(self, name: str, spec: Any, cache: Any) -> list[View]:
        module = self.modules[name]
        backend = module.get_attn_backend().__name__
        if spec.kv_quant_mode and getattr(module, "kv_cache_dtype", None) not in _FP8:
            raise _unknown(name, f"its cache dtype is {getattr(module, 'kv_cache_dtype', None)}")
        if spec.tokens_per_state != 1 or spec.num_head_slots is not None or cache.ndim != 4:
            raise _unknown(name, f"{backend} packs it as {tuple(cache.shape)}")
        # A block may be several of the kernel's blocks. They become an outer token axis.
        pages = cache.unflatten(0, (self.num_blocks, -1))
        *_, heads, tokens, content = pages.shape
        if _LATENT.fullmatch(backend) and heads == 1:
            return [("latent", pages[:, :, 0], _HEADLESS, {})]
        if backend == "DeepseekV32IndexerBackend" and (heads, content) == (1, _INDEXER_DIM + 4):
            page = pages[:, :, 0].view(self.num_blocks, -1, tokens * content)
            keys, scales = (part.unflatten(-1, (tokens, -1)) for part in page.split(tokens * _INDEXER_DIM, -1))
            return [("indexer_k", keys, _HEADLESS, {}), ("indexer_k_scale", scales, _HEADLESS, {})]
        if content != spec.head_size + spec.head_size_v:
            raise _unknown(name, f"{backend} packs it as {tuple(cache.shape)}")
        if _KEY_THEN_VALUE.fullmatch(backend):
            keys, values = pages.split((spec.head_size, spec.head_size_v), -1)
            key_axes = value_axes = "token dim"
        elif backend == "CPUAttentionBackend" and not spec.kv_quant_mode:
            # The shape is only a size: each head of a block holds all its keys, then all its values.
            keys, values = pages.view(*pages.shape[:3], 2, tokens, spec.head_size).unbind(3)
            outer, dim = pages.shape[:3], spec.head_size
            if module.isa in ("vec", "vec16"):
                keys, key_axes, value_axes = keys.view(*outer, dim, tokens), "dim token", "token dim"
            elif module.isa == "amx":
                keys, key_axes = keys.view(*outer, tokens // 16, dim // 2, 16, 2), "token dim token dim"
                values, value_axes = values.view(*outer, dim // 16, tokens // 2, 16, 2), "dim token dim token"
            else:
                raise _unknown(name, f"the CPU backend uses {module.isa} instructions")
        else:
            raise _unknown(name, f"its backend is {backend}, with {spec.dtype}")
        shards = {"head": self._heads(name, heads)}
        axes = "block token head "
        return [("key", keys, axes + key_axes, shards), ("value", values, axes + value_axes, shards)]

    def _heads(self, name: str, local: int) -> tuple[int, int]:
        """This rank's first KV head and the total. With fewer heads than ranks, neighbouring ranks repeat a head."""
        if local > 1 or self.tp_size == 1:
            return self._share(local)
        layer, is_draft = self._number(name)
        total = self.model_config.model_arch_config[0 if is_draft else layer].total_num_kv_heads
        if self.tp_size % total:
            raise _unknown(name, f"it has 1 KV head on each of {self.tp_size} ranks, but the model has {total}")
        return self.tp_rank * total // self.tp_size, total

    def _share(self, local: int) -> tuple[int, int]:
        return self.tp_rank * local, self.tp_size * local

    def _state(self, name: str, spec: Any, cache: Any) -> list[View]:
        kind = spec.mamba_type.name
        # The CPU's gated-delta kernels read the state in an order that its shape does not give.
        known = ("MAMBA1", "MAMBA2") if cache.device.type == "cpu" else ("MAMBA1", "MAMBA2", "GDN_ATTN")
        if kind not in known or len(spec.shapes) != 2 or spec.tp_replicated:
            raise _unknown(name, f"its state is {kind} {spec.shapes} on {cache.device.type}")
        states, page = [], cache[:, 0, 0]
        for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
            nbytes = math.prod(shape) * dtype.itemsize
            states.append(page[:, :nbytes].view(dtype).unflatten(1, shape))
            page = page[:, nbytes:]
        conv, ssm = states
        conv = conv if self.conv_dim_first else conv.transpose(1, 2)
        inner = math.prod(ssm.shape[1:-1])
        side = (conv.shape[1] - inner) // 2
        # The convolution's channels are up to three projections, each sharded by itself.
        sections = {
            "MAMBA1": {"x": inner},
            "MAMBA2": {"x": inner, "b": side, "c": side},
            "GDN_ATTN": {"q": side, "k": side, "v": inner},
        }[kind]
        repeated = ("b", "c") if kind == "MAMBA2" and self.modules[name].norm.n_groups == 1 else ()
        views: list[View] = [
            (f"conv.{part}", data, "block channel tap", {} if part in repeated else {"channel": self._share(width)})
            for (part, width), data in zip(sections.items(), conv.split(list(sections.values()), 1), strict=True)
        ]
        split, rest = ("channel", "state") if kind == "MAMBA1" else ("head", "dim state")
        return [*views, ("ssm", ssm, f"block {split} {rest}", {split: self._share(ssm.shape[1])})]


def _unknown(name: str, why: str) -> UsageError:
    return UsageError(f"KVFerryConnector does not know the cache layout of {name}: {why}")
