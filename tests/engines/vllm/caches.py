"""Caches allocated as vLLM allocates them, without vLLM.

Elements are read and written by flat index, worked out as each backend's cache-writing kernel does, so that the
connector's strided views are checked against something that does not share their reasoning.
"""

import math
import re
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

import kvferry as kf
from kvferry.engines.vllm.layout import LayerDescriber

LAYERS, BLOCKS, DIM = 2, 24, 32
POISON = -1


def named(name, **fields):
    return type(name, (SimpleNamespace,), {})(**fields)


def attention_spec(kind="FullAttentionSpec", **fields):
    defaults = {"kv_quant_mode": 0, "tokens_per_state": 1, "num_head_slots": None, "extra_retained_tokens": 0}
    defaults |= {"dtype": torch.bfloat16, "num_kv_heads": 1, "head_size": DIM, "head_size_v": DIM}
    return named(kind, **defaults | fields)


def module(backend, **fields):
    return SimpleNamespace(**{"get_attn_backend": lambda: type(backend, (), {}), "kv_cache_dtype": "auto"} | fields)


def model_config(heads, **text_config):
    return SimpleNamespace(
        get_total_num_hidden_layers=lambda: LAYERS,
        model_arch_config=[SimpleNamespace(total_num_kv_heads=heads)] * LAYERS,
        hf_text_config=SimpleNamespace(**text_config),
    )


class Cache:
    """One rank's layers of one `spec`. `caches` and `modules` are by name, and `raw` is their flat memory."""

    rank, tp, dim_first, speculative_config = 0, 1, False, None
    config, in_model = model_config(1), ()

    def describer(self):
        place = (self.rank, self.tp, self.dim_first)
        return LayerDescriber(self.modules, self.config, BLOCKS, *place, self.speculative_config, self.in_model)

    def buffers(self):
        describer = self.describer()
        return [buffer for name, cache in self.caches.items() for buffer in describer.buffers(name, self.spec, cache)]

    def table(self):
        ratio = max(1, self.spec.tokens_per_state)
        return kf.PageTable([kf.LayerGroup("all", self.buffers(), tokens_per_entry=ratio)])

    def write(self, slots, tokens):
        index, value = self._tensors(slots, tokens)
        self.raw[index] = value

    def holds(self, slots, tokens):
        index, value = self._tensors(slots, tokens)
        return torch.equal(self.raw[index], value)

    def _tensors(self, slots, tokens):
        """`cells` gives the flat index and the value of every element of the first `tokens` tokens."""
        index, value = (torch.from_numpy(a.ravel()).to(self.raw.device) for a in self.cells(np.array(slots), tokens))
        return index, value.to(self.raw.dtype)


def byte_values(*coordinates):
    """Never 255, which is the poison."""
    return sum(c * factor for c, factor in zip(coordinates, (7, 1, 59, 101), strict=False)) % 251


@dataclass
class Side:
    """One instance. `order` is vLLM's name for the physical order of layer, block, head, token (N) and content."""

    backend: str
    order: str = "LBHNC"
    block: int = 16
    kernel_block: int | None = None
    tp: int = 1
    isa: str | None = None
    heads: int = 4

    def __repr__(self):
        return f"{self.backend.removesuffix('Backend')}-{self.isa or self.order}-b{self.block}-tp{self.tp}"


class AttentionCache(Cache):
    def __init__(self, side, rank, device="cpu", name="model.layers.{}.self_attn.attn"):
        self.side, self.rank, self.tp, self.config = side, rank, side.tp, model_config(side.heads)
        headless = re.search("MLA|Indexer|Compressor|SWA", side.backend)
        self.kernel = side.kernel_block or side.block
        self.heads = 1 if headless else max(1, side.heads // side.tp)
        self.first_head = 0 if headless else rank * side.heads // side.tp
        self.dim, self.parts = (576, 1) if headless else (DIM, 2)
        pages = BLOCKS * side.block // self.kernel
        sizes = dict(zip("LBHNC", (LAYERS, pages, self.heads, self.kernel, self.dim * self.parts), strict=True))
        self.strides = {a: math.prod(sizes[b] for b in side.order.partition(a)[2]) for a in sizes}
        self.raw = torch.full((math.prod(sizes.values()),), POISON, dtype=torch.int16, device=device)
        views = self.raw.view(torch.bfloat16).as_strided(tuple(sizes.values()), tuple(self.strides.values()))
        self.caches = {name.format(layer): views[layer] for layer in range(LAYERS)}
        self.spec = attention_spec(
            "MLAAttentionSpec" if headless else "FullAttentionSpec",
            block_size=side.block,
            num_kv_heads=self.heads,
            head_size=self.dim,
            head_size_v=0 if headless else DIM,
        )
        self.modules = dict.fromkeys(self.caches, module(side.backend, isa=side.isa))

    def cells(self, slots, tokens):
        layer, part, t, head, d = np.indices((LAYERS, self.parts, tokens, self.heads, self.dim))
        page, at = np.divmod(slots[t // self.side.block] * self.side.block + t % self.side.block, self.kernel)
        n, dim = self.kernel, self.dim
        if self.side.isa == "amx":
            key = at // 16 * 16 * dim + d // 2 * 32 + at % 16 * 2 + d % 2
            inside = np.where(part, n * dim + d // 16 * n * 16 + at // 2 * 32 + d % 16 * 2 + at % 2, key)
        elif self.side.isa:
            inside = np.where(part, n * dim + at * dim + d, d * n + at)
        else:
            inside = at * self.strides["N"] + part * dim + d
        index = layer * self.strides["L"] + page * self.strides["B"] + head * self.strides["H"] + inside
        return index, (layer * 9973 + part * 7919 + t * 131 + (head + self.first_head) * 3571 + d) % 32749


class PackedCache(Cache):
    """Packed indexers and DeepSeek-V4's FP8 latents: a kernel's page holds its rows, then their scales.

    The connector is shown `shown` rows a page, and the kernel `kernel`. A block has `block` rows, then padding.
    """

    NAME = "model.layers.0.attn.k_cache"

    def __init__(self, backend, widths, block, kernel, shown=None, ratio=1, padding=0, device="cpu"):
        self.widths, self.block, self.kernel = widths, block, kernel
        content, shown = sum(widths), shown or kernel
        self.block_bytes = block * content + padding
        self.raw = torch.full((BLOCKS * self.block_bytes,), 255, dtype=torch.uint8, device=device)
        shape, page_bytes = (BLOCKS * block // shown, 1, shown, content), self.block_bytes * shown // block
        self.caches = {self.NAME: self.raw.as_strided(shape, (page_bytes, page_bytes, content, 1))}
        self.modules = {self.NAME: module(backend, kv_cache=torch.empty(0, kernel, content), kv_cache_dtype=None)}
        self.spec = attention_spec("MLAAttentionSpec", block_size=block * ratio, tokens_per_state=ratio, head_size_v=0)
        if "Indexer" in backend:
            self.spec.head_size = content
        else:
            vars(self.spec).update(head_size=512, kv_quant_mode=1, cache_dtype_str="fp8_ds_mla")

    def cells(self, slots, tokens):
        width, scale_width = self.widths
        row, byte = np.indices((tokens // self.spec.tokens_per_state, width + scale_width))
        page, at = np.divmod(row % self.block, self.kernel)
        start = slots[row // self.block] * self.block_bytes + page * self.kernel * (width + scale_width)
        inside = np.where(byte < width, at * width + byte, self.kernel * width + at * scale_width + byte - width)
        return start + inside, byte_values(row, byte)


class QuantisedCache(Cache):
    """Keys and values of 128 numbers, in HND order: NVFP4, or for Triton a byte each and a float32 scale."""

    NAME = "model.layers.0.self_attn.attn"

    def __init__(self, side, rank, device="cpu"):
        self.side, self.rank, self.tp, self.config = side, rank, side.tp, model_config(side.heads)
        self.heads, self.first_head = max(1, side.heads // side.tp), rank * side.heads // side.tp
        self.kernel = side.kernel_block or side.block
        self.is_nvfp4 = "Triton" not in side.backend
        self.width = 72 if self.is_nvfp4 else 132
        self.raw = torch.full((BLOCKS * side.block * self.heads * 2 * self.width,), 255, dtype=torch.uint8)
        self.raw = self.raw.to(device)
        page = (2 * self.heads, self.kernel, 72) if self.is_nvfp4 else (self.heads, self.kernel, 264)
        self.caches = {self.NAME: self.raw.view(-1, *page)}
        dtype = "nvfp4" if self.is_nvfp4 else "fp8_per_token_head"
        self.modules = {self.NAME: module(side.backend, kv_cache_dtype=dtype)}
        self.spec = attention_spec(num_kv_heads=self.heads, head_size=128, head_size_v=128, kv_quant_mode=5)

    def cells(self, slots, tokens):
        t, byte, head, is_value = np.indices((tokens, self.width, self.heads, 2))
        n = self.kernel
        page, at = np.divmod(slots[t // self.side.block] * self.side.block + t % self.side.block, n)
        s = byte - 64
        scale = np.where(is_value, (at // 4 * 4 + s // 2) * 8 + s % 2 * 4 + at % 4, at * 8 + s)
        if not self.is_nvfp4:
            inside = (head * n + at) * 264 + is_value * 132 + byte
        elif "MiniMax" in self.side.backend:
            inside = (2 * head + is_value) * n * 72 + np.where(s < 0, at * 64 + byte, n * 64 + scale)
        else:
            in_side = np.where(s < 0, (head * n + at) * 64 + byte, self.heads * n * 64 + head * n * 8 + scale)
            inside = is_value * self.heads * n * 72 + in_side
        index = page * self.heads * 2 * n * self.width + inside
        return index, byte_values(t, byte, head + self.first_head, is_value)


class StateCache(Cache):
    """A layer of class `kind`: each padded int8 page holds a bf16 convolution state, then a float32 matrix.

    Each draft token adds a tap, which holds this rank's own rubbish.
    """

    NAME = "model.layers.0.mixer"
    HEADS, DIM, STATE, TAPS = 4, 12, 16, 3

    def __init__(self, kind, rank, tp, dim_first=False, device="cpu", n_groups=2, drafts=0, alignment=1):
        self.rank, self.tp, self.dim_first = rank, tp, dim_first
        states = [] if "Linear" in kind else [self._conv(kind, n_groups, drafts)]
        if kind != "ShortConv":
            matrix = np.arange(self.HEADS * self.DIM * self.STATE, dtype=np.float32).reshape(self.HEADS, self.DIM, -1)
            states.append(np.split(matrix.reshape(-1, self.STATE) if kind == "MambaMixer" else matrix, tp)[rank])
        self.page = np.concatenate([np.pad(s.ravel().view(np.int8), (0, -s.nbytes % alignment)) for s in states])
        is_meant = [np.repeat(s.ravel() >= 0, s.itemsize) for s in states]
        self.meant = np.flatnonzero(np.concatenate([np.pad(m, (0, -len(m) % alignment)) for m in is_meant]))
        self.page_bytes = len(self.page) + 64
        self.raw = torch.full((BLOCKS * self.page_bytes,), POISON, dtype=torch.int8, device=device)
        self.caches = {self.NAME: self.raw.view(BLOCKS, 1, 1, -1)[..., : len(self.page)]}
        self.spec = named(
            "MambaSpec",
            block_size=4096,
            tokens_per_state=-1,
            shapes=tuple(s.shape for s in states),
            mamba_type=None,
            tp_replicated=False,
        )
        width = "L_cache" if kind == "ShortConv" else "conv_size" if "Kimi" in kind else "conv_kernel_size"
        fields = {"norm": SimpleNamespace(n_groups=n_groups), width: self.TAPS + 1}
        self.modules = {self.NAME: named(kind, kv_cache=tuple(self._bind(states, alignment)), **fields)}

    def _bind(self, states, alignment):
        offset = 0
        for state in states:
            dtype = torch.bfloat16 if state.itemsize == 2 else torch.float32
            yield self.raw.view(BLOCKS, -1)[:, offset : offset + state.nbytes].view(dtype).unflatten(1, state.shape)
            offset += state.nbytes + -state.nbytes % alignment

    def _conv(self, kind, n_groups, drafts):
        inner, side = self.HEADS * self.DIM, n_groups * self.STATE
        widths = [side, side, inner] if "Delta" in kind else [inner, side, side] if kind == "MambaMixer2" else [inner]
        channels = []
        for section, width in enumerate(widths):
            whole = section * 100 + np.arange(width)
            channels.append(whole if n_groups == 1 and section else np.split(whole, self.tp)[self.rank])
        conv = (np.concatenate(channels)[:, None] * self.TAPS + np.arange(self.TAPS)).astype(np.int16)
        conv = np.pad(conv, ((0, 0), (0, drafts)), constant_values=-2)
        return conv if self.dim_first else conv.T

    def write(self, slots, tokens):
        self.raw.view(BLOCKS, -1)[slots[0], : len(self.page)] = torch.from_numpy(self.page)

    def cells(self, slots, tokens):
        return slots[0] * self.page_bytes + self.meant, self.page[self.meant]
