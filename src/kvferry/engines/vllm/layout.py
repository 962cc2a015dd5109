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
from kvferry.engines.vllm.groups import KVCacheGroup
from kvferry.errors import UsageError

# By class, since a backend with another layout may share a name: ROCm's AITER calls itself FLASH_ATTN.
_KEY_THEN_VALUE = re.compile(r"(FlashAttention|FlashAttentionDiffKV|FlashInfer|FlexAttention|TritonAttention)Backend")
_LATENT = re.compile(r"((AMX|CPU|Cutlass|FlashAttn|FlashInfer|Flash|Triton)MLA|(FlashAttn|Flash)MLASparse)Backend")
_FP8 = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2", "fp8_ds_mla": "uint8"}
_HEADLESS = "block token token dim"
_INDEXER_DIM = 128  # bytes of an FP8 indexer key. A block holds all its keys, then a float32 scale for each.

_RoleView = tuple[str, Any, str, dict[str, tuple[int, int]]]  # role, tensor, axes, shards


@dataclass(frozen=True)
class PageTableBuilder:
    """Describes one worker's cache. `modules` are the model's attention and state layers by name."""

    modules: Mapping[str, Any]
    model_config: Any
    num_blocks: int
    tp_rank: int = 0
    tp_size: int = 1
    conv_dim_first: bool = False

    def build(self, groups: list[KVCacheGroup], caches: Mapping[str, Any]) -> PageTable:
        """Raises UsageError, naming the layer, for a layout that is not known."""
        described = []
        for group in groups:
            buffers: list[Buffer] = []
            for name, spec in group.specs.items():
                buffers += self._buffers(name, spec, caches[name])
            if buffers:
                described.append(LayerGroup(group.name, buffers, window=group.window))
        return PageTable(described)

    def fp8_scales(self, groups: list[KVCacheGroup]) -> dict[str, tuple[float, float]]:
        """The key and value scales of this rank's FP8 layers, which give their bytes a meaning."""
        scales = {}
        for group in groups:
            for name in group.specs:
                module = self.modules[name]
                _, is_draft = self._layer_number(name)
                if getattr(module, "kv_cache_dtype", None) in _FP8 and not is_draft:
                    scales[name] = (float(module._k_scale_float), float(module._v_scale_float))
        return scales

    def _buffers(self, name: str, spec: Any, cache: Any) -> Iterator[Buffer]:
        layer, is_draft = self._layer_number(name)
        dtype = _FP8.get(getattr(self.modules[name], "kv_cache_dtype", ""))
        views_of = self._state_views if hasattr(spec, "mamba_type") else self._attention_views
        for role, data, axes, shards in views_of(name, spec, cache):
            yield Buffer(data, axes, layer, role, shards=shards, dtype=dtype, optional=is_draft)

    def _layer_number(self, name: str) -> tuple[int, bool]:
        """The global layer number, and whether it is a draft layer. Those follow the model's own."""
        numbers = [int(part) for part in name.split(".") if part.isdigit()]
        if len(numbers) != 1:
            raise _unknown(name, "its name does not hold exactly one layer number")
        layer = numbers[0]
        num_layers = self.model_config.get_total_num_hidden_layers()
        if layer < num_layers and re.search(r"(^|\.)(draft_model|mtp)\.", name):
            layer += num_layers
        return layer, layer >= num_layers

    def _attention_views(self, name: str, spec: Any, cache: Any) -> list[_RoleView]:
        module = self.modules[name]
        backend = module.get_attn_backend().__name__
        if spec.kv_quant_mode and getattr(module, "kv_cache_dtype", None) not in _FP8:
            raise _unknown(name, f"its cache dtype is {getattr(module, 'kv_cache_dtype', None)}")
        if spec.tokens_per_state != 1 or spec.num_head_slots is not None or cache.ndim != 4:
            raise _unknown(name, f"{backend} packs it as {tuple(cache.shape)}")
        # A block may be several of the kernel's blocks. They become an outer token axis.
        pages = cache.unflatten(0, (self.num_blocks, -1))
        *_, num_heads, num_tokens, content = pages.shape
        if _LATENT.fullmatch(backend) and num_heads == 1:
            return [("latent", pages[:, :, 0], _HEADLESS, {})]
        if backend == "DeepseekV32IndexerBackend" and (num_heads, content) == (1, _INDEXER_DIM + 4):
            page = pages[:, :, 0].view(self.num_blocks, -1, num_tokens * content)
            keys, scales = (part.unflatten(-1, (num_tokens, -1)) for part in page.split(num_tokens * _INDEXER_DIM, -1))
            return [("indexer_k", keys, _HEADLESS, {}), ("indexer_k_scale", scales, _HEADLESS, {})]
        if content != spec.head_size + spec.head_size_v:
            raise _unknown(name, f"{backend} packs it as {tuple(cache.shape)}")
        if _KEY_THEN_VALUE.fullmatch(backend):
            keys, values = pages.split((spec.head_size, spec.head_size_v), -1)
            key_axes = value_axes = "token dim"
        elif backend == "CPUAttentionBackend" and not spec.kv_quant_mode:
            # The shape is only a size: each head of a block holds all its keys, then all its values.
            keys, values = pages.view(*pages.shape[:3], 2, num_tokens, spec.head_size).unbind(3)
            outer, dim = pages.shape[:3], spec.head_size
            if module.isa in ("vec", "vec16"):
                keys = keys.view(*outer, dim, num_tokens)
                key_axes, value_axes = "dim token", "token dim"
            elif module.isa == "amx":
                keys = keys.view(*outer, num_tokens // 16, dim // 2, 16, 2)
                values = values.view(*outer, dim // 16, num_tokens // 2, 16, 2)
                key_axes, value_axes = "token dim token dim", "dim token dim token"
            else:
                raise _unknown(name, f"the CPU backend uses {module.isa} instructions")
        else:
            raise _unknown(name, f"its backend is {backend}, with {spec.dtype}")
        shards = {"head": self._head_shard(name, num_heads)}
        axes = "block token head "
        return [("key", keys, axes + key_axes, shards), ("value", values, axes + value_axes, shards)]

    def _head_shard(self, name: str, num_local: int) -> tuple[int, int]:
        """This rank's first KV head and the total. With fewer heads than ranks, neighbouring ranks repeat a head."""
        if num_local > 1 or self.tp_size == 1:
            return self._even_shard(num_local)
        layer, is_draft = self._layer_number(name)
        total = self.model_config.model_arch_config[0 if is_draft else layer].total_num_kv_heads
        if self.tp_size % total:
            raise _unknown(name, f"it has 1 KV head on each of {self.tp_size} ranks, but the model has {total}")
        return self.tp_rank * total // self.tp_size, total

    def _even_shard(self, num_local: int) -> tuple[int, int]:
        """This rank's offset and the total, along an axis of which every rank has `num_local`."""
        return self.tp_rank * num_local, self.tp_size * num_local

    def _state_views(self, name: str, spec: Any, cache: Any) -> list[_RoleView]:
        kind = spec.mamba_type.name
        # The CPU's gated-delta kernels read the state in an order that its shape does not give.
        known = ("MAMBA1", "MAMBA2") if cache.device.type == "cpu" else ("MAMBA1", "MAMBA2", "GDN_ATTN")
        if kind not in known or len(spec.shapes) != 2 or spec.tp_replicated:
            raise _unknown(name, f"its state is {kind} {spec.shapes} on {cache.device.type}")
        states = []
        page = cache[:, 0, 0]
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
        views: list[_RoleView] = []
        for (part, width), data in zip(sections.items(), conv.split(list(sections.values()), 1), strict=True):
            shards = {} if part in repeated else {"channel": self._even_shard(width)}
            views.append((f"conv.{part}", data, "block channel tap", shards))
        split, rest = ("channel", "state") if kind == "MAMBA1" else ("head", "dim state")
        return [*views, ("ssm", ssm, f"block {split} {rest}", {split: self._even_shard(ssm.shape[1])})]


def _unknown(name: str, why: str) -> UsageError:
    return UsageError(f"KVFerryConnector does not know the cache layout of {name}: {why}")
