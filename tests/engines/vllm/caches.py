"""Caches allocated as vLLM 0.32 allocates them, without vLLM.

Elements are read and written by flat index, worked out as each backend's cache-writing kernel does, so that the
connector's strided views are checked against something that does not share their reasoning.
"""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from kvferry.engines.vllm.groups import read_groups
from kvferry.engines.vllm.layout import PageTableBuilder

LAYERS, BLOCKS, DIM = 2, 24, 32
POISON = -1


def named(name, **fields):
    return type(name, (SimpleNamespace,), {})(**fields)


def attention_spec(kind="FullAttentionSpec", **fields):
    defaults = {"kv_quant_mode": 0, "tokens_per_state": 1, "num_head_slots": None, "extra_retained_tokens": 0}
    return named(kind, **defaults | {"dtype": torch.bfloat16, "head_size": DIM, "head_size_v": DIM} | fields)


def module(backend, **fields):
    return SimpleNamespace(**{"get_attn_backend": lambda: type(backend, (), {}), "kv_cache_dtype": "auto"} | fields)


def groups_of(*groups):
    """Each group is its spec and its layers' names."""
    flags = {"host_resident": False, "enable_kv_transfer": True}
    found = [SimpleNamespace(kv_cache_spec=spec, layer_names=names, **flags) for spec, names in groups]
    return read_groups(SimpleNamespace(kv_cache_groups=found))


def model_config(heads):
    layers = [SimpleNamespace(total_num_kv_heads=heads)] * LAYERS
    return SimpleNamespace(get_total_num_hidden_layers=lambda: LAYERS, model_arch_config=layers)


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


class AttentionCache:
    def __init__(self, side, rank, device="cpu"):
        self.side, self.mla = side, "MLA" in side.backend
        self.kernel = side.kernel_block or side.block
        self.heads = 1 if self.mla else max(1, side.heads // side.tp)
        self.first_head = 0 if self.mla else rank * side.heads // side.tp
        self.dim, self.parts = (576, 1) if self.mla else (DIM, 2)
        pages = BLOCKS * side.block // self.kernel
        sizes = dict(zip("LBHNC", (LAYERS, pages, self.heads, self.kernel, self.dim * self.parts), strict=True))
        self.strides = {a: math.prod(sizes[b] for b in side.order.partition(a)[2]) for a in sizes}
        self.raw = torch.full((math.prod(sizes.values()),), POISON, dtype=torch.int16, device=device)
        views = self.raw.view(torch.bfloat16).as_strided(tuple(sizes.values()), tuple(self.strides.values()))
        self.caches = {f"model.layers.{layer}.self_attn.attn": views[layer] for layer in range(LAYERS)}
        kind = "MLAAttentionSpec" if self.mla else "FullAttentionSpec"
        self.spec = attention_spec(kind, block_size=side.block, head_size=self.dim, head_size_v=0 if self.mla else DIM)
        self.modules = dict.fromkeys(self.caches, module(side.backend, isa=side.isa))
        self.builder = PageTableBuilder(self.modules, model_config(side.heads), BLOCKS, rank, side.tp)

    def table(self):
        return self.builder.build(groups_of((self.spec, list(self.caches))), self.caches)

    def _cells(self, slots, tokens):
        """The flat index and the value of every element of the first `tokens` tokens."""
        layer, part, t, head, d = np.indices((LAYERS, self.parts, tokens, self.heads, self.dim))
        page, at = np.divmod(np.array(slots)[t // self.side.block] * self.side.block + t % self.side.block, self.kernel)
        n, dim = self.kernel, self.dim
        if self.side.isa == "amx":
            key = at // 16 * 16 * dim + d // 2 * 32 + at % 16 * 2 + d % 2
            inside = np.where(part, n * dim + d // 16 * n * 16 + at // 2 * 32 + d % 16 * 2 + at % 2, key)
        elif self.side.isa:
            inside = np.where(part, n * dim + at * dim + d, d * n + at)
        else:
            inside = at * self.strides["N"] + part * dim + d
        index = layer * self.strides["L"] + page * self.strides["B"] + head * self.strides["H"] + inside
        value = (layer * 9973 + part * 7919 + t * 131 + (head + self.first_head) * 3571 + d) % 32749
        return (torch.from_numpy(a.ravel()).to(self.raw.device) for a in (index, value.astype(np.int16)))

    def write(self, slots, tokens):
        index, value = self._cells(slots, tokens)
        self.raw[index] = value

    def holds(self, slots, tokens):
        index, value = self._cells(slots, tokens)
        return torch.equal(self.raw[index], value)


class StateCache:
    """A Mamba2 or gated-delta layer: each padded int8 page holds a bf16 convolution state, then a float32 one."""

    NAME = "model.layers.0.mixer"

    def __init__(self, kind, rank, tp, dim_first, device="cpu", n_groups=2):
        heads, dim, state, taps = 4, 12, 16, 3
        widths = [heads * dim, n_groups * state, n_groups * state]
        channels = []
        for section, width in enumerate(widths if kind == "MAMBA2" else widths[::-1]):
            whole = section * 100 + np.arange(width)
            channels.append(whole if n_groups == 1 and section else np.split(whole, tp)[rank])
        conv = (np.concatenate(channels)[:, None] * taps + np.arange(taps)).astype(np.int16)
        conv = conv if dim_first else conv.T
        ssm = np.split(np.arange(heads * dim * state, dtype=np.float32).reshape(heads, dim, state), tp)[rank]
        self.page = torch.frombuffer(bytearray(conv.tobytes() + ssm.tobytes()), dtype=torch.int8).to(device)
        self.raw = torch.full((BLOCKS, len(self.page) + 64), POISON, dtype=torch.int8, device=device)
        self.spec = named(
            "MambaSpec",
            block_size=4096,
            shapes=(conv.shape, ssm.shape),
            dtypes=(torch.bfloat16, torch.float32),
            mamba_type=SimpleNamespace(name=kind),
            tp_replicated=False,
        )
        modules = {self.NAME: SimpleNamespace(norm=SimpleNamespace(n_groups=n_groups))}
        self.builder = PageTableBuilder(modules, model_config(1), BLOCKS, rank, tp, dim_first)

    def table(self):
        cache = self.raw[:, None, None, : len(self.page)]
        return self.builder.build(groups_of((self.spec, [self.NAME])), {self.NAME: cache})

    def write(self, slots, tokens):
        self.raw[slots[0], : len(self.page)] = self.page

    def holds(self, slots, tokens):
        return torch.equal(self.raw[slots[0], : len(self.page)], self.page)


class IndexerCache:
    """DeepSeek-V3.2's FP8 indexer: a block holds its keys, then their scales, whatever its shape says."""

    NAME = "model.layers.0.self_attn.indexer.k_cache"

    def __init__(self, block, device="cpu"):
        self.block = block
        self.raw = torch.full((BLOCKS * block * 132,), 255, dtype=torch.uint8, device=device)

    def table(self):
        spec = attention_spec("MLAAttentionSpec", block_size=self.block, head_size=132, head_size_v=0)
        builder = PageTableBuilder({self.NAME: module("DeepseekV32IndexerBackend")}, model_config(1), BLOCKS)
        return builder.build(groups_of((spec, [self.NAME])), {self.NAME: self.raw.view(-1, 1, 64, 132)})

    def _cells(self, slots, tokens):
        t, byte = np.indices((tokens, 132))
        page, at = np.divmod(np.array(slots)[t // self.block] * self.block + t % self.block, 64)
        index = page * 64 * 132 + np.where(byte < 128, at * 128 + byte, 64 * 128 + at * 4 + byte - 128)
        value = ((t * 7 + byte) % 251).astype(np.uint8)
        return (torch.from_numpy(a.ravel()).to(self.raw.device) for a in (index, value))

    write, holds = AttentionCache.write, AttentionCache.holds
