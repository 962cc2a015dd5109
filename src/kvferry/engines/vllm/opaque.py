"""The second tier: pages whose layout is not understood move whole, as bytes, between sides that write them alike.

Nothing inside a page can be cut, so `PageFormat` holds all that decides what its bytes mean, and peers compare it.
"""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kvferry import Buffer
from kvferry.engines.names import Place
from kvferry.engines.vllm.groups import KVCacheGroup
from kvferry.engines.vllm.kernel_blocks import kernel_pages
from kvferry.errors import UsageError

_FLAGS_FACT = "flags that must match, since the cache moves as opaque pages"
_FORMAT_FACT = "format of opaque pages (compare --speculative-config, --attention-config and the --mamba flags)"

# These say how blocks are allocated and kept. Every other field of a spec is compared, and so is any new one.
_ALLOCATION_FIELDS = {
    "attention_chunk_size",
    "block_size",
    "block_stride_alignment",
    "bounded_replay",
    "extra_retained_tokens",
    "mamba_cache_mode",
    "non_causal_multi_token_decode",
    "num_prefill_checkpoint_blocks",
    "num_speculative_blocks",
    "page_size_padded",
    "prefill_checkpoint_alignment",
    "sliding_window",
}


@dataclass(frozen=True)
class PageFormat:
    """What decides the meaning of one layer's pages. It is the same on every rank that holds the layer."""

    flags: dict[str, str]
    """By the flag or variable that sets it."""
    details: str
    """What follows from the flags and the model: the spec, the page's shape and the order of its dimensions."""


@dataclass(frozen=True)
class OpaqueLayer:
    name: str
    place: Place
    reason: str
    """Why its layout is not understood."""
    format: PageFormat
    pages: Any
    """Bytes, with a block in each index of the first dimension."""
    shards: dict[str, tuple[int, int]]

    def buffer(self, role: str, paged: bool) -> Buffer:
        """In a `paged` buffer a page is one entry of the token axis. Otherwise a request has one, as with state."""
        role = self.place.prefix + role
        if self.place.is_draft:
            # The other side may have no drafter, so this format is not in the facts. Another one matches nothing.
            role += "." + _digest([self.format])
        names = [*self.shards, "token"] if paged else [*self.shards]
        data = self.pages[(None,) * len(names)]
        axes = [*names, "block", *["byte"] * (self.pages.ndim - 1)]
        return Buffer(data, axes, self.place.layer, role, self.shards, optional=self.place.is_draft)


@dataclass(frozen=True)
class OpaqueDescriber:
    """Describes one worker's opaque layers. `modules` are the model's attention and state layers by name."""

    modules: Mapping[str, Any]
    num_blocks: int
    vllm_version: str
    tp_rank: int = 0
    tp_size: int = 1
    cp_rank: int = 0
    cp_size: int = 1
    cp_interleave: int = 1
    conv_dim_first: bool = False
    use_mla: bool = False

    def layer(self, group: KVCacheGroup, name: str, cache: Any, place: Place, reason: str) -> OpaqueLayer:
        """Raises UsageError if the tensor cannot even be divided into blocks."""
        if not isinstance(cache, torch.Tensor) or cache.ndim < 2 or len(cache) % self.num_blocks:
            found = tuple(cache.shape) if isinstance(cache, torch.Tensor) else type(cache).__name__
            raise UsageError(f"KVFerryConnector finds no {self.num_blocks} blocks in the cache of {name}: {found}")
        pages = kernel_pages(self.modules[name], cache, self.num_blocks).unsqueeze(-1).view(torch.uint8)
        spec = group.specs[name]
        num_shards = self._num_tp_shards(group, spec)
        shards = {"tp": (self.tp_rank * num_shards // self.tp_size, num_shards)}
        if group.cp_sharded:
            shards["cp"] = (self.cp_rank, self.cp_size)
        page_format = PageFormat(self._flags(group, name, cache), _details(spec, self.modules[name], pages))
        return OpaqueLayer(name, place, reason, page_format, pages, shards)

    def _num_tp_shards(self, group: KVCacheGroup, spec: Any) -> int:
        """Ranks beyond this number repeat their neighbours' pages."""
        return min(self._max_tp_shards(group, spec) or self.tp_size, self.tp_size)

    def _max_tp_shards(self, group: KVCacheGroup, spec: Any) -> int | None:
        is_latent = any(base.__name__ in ("MLAAttentionSpec", "SlidingWindowMLASpec") for base in type(spec).__mro__)
        if getattr(spec, "tp_replicated", False) or (self.use_mla and (is_latent or group.kind == "ring")):
            return 1
        return getattr(spec, "max_tp_shards", None)

    def _flags(self, group: KVCacheGroup, name: str, cache: Any) -> dict[str, str]:
        spec = group.specs[name]
        flags = {"vLLM": self.vllm_version, "device": _device_kind(cache.device)}
        if self._max_tp_shards(group, spec) != 1:
            flags["--tensor-parallel-size"] = str(self._num_tp_shards(group, spec))
        if group.kind == "state":
            flags["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS" if self.conv_dim_first else "SD"
        if group.kind in ("state", "ring"):
            return flags
        flags["--attention-backend"] = _backend(self.modules[name]).__name__
        flags["--kv-cache-dtype"] = getattr(self.modules[name], "kv_cache_dtype", None) or str(spec.dtype)
        flags["--block-size"] = str(spec.block_size)
        flags["--decode-context-parallel-size"] = str(self.cp_size if group.cp_sharded else 1)
        if group.cp_sharded:
            flags["--cp-kv-cache-interleave-size"] = str(self.cp_interleave)
        if cache.ndim == 4 and cache.shape[1] > 1:
            flags["VLLM_KV_CACHE_LAYOUT"] = _order(cache, "BHNC")
        return flags


def format_facts(formats: Mapping[tuple[int, str], PageFormat]) -> dict[str, str]:
    """The facts of an instance whose opaque layers have these formats, by layer number and prefix.

    Peers report the first fact that differs, in the order of their names. The flags come first and together, so one
    refusal shows all that must change.
    """
    if not formats:
        return {}
    values: dict[str, set[str]] = {}
    for page_format in formats.values():
        for flag, value in page_format.flags.items():
            values.setdefault(flag, set()).add(value)
    flags = " ".join(f"{flag}={','.join(sorted(values[flag]))}" for flag in sorted(values))
    return {_FLAGS_FACT: flags, _FORMAT_FACT: f"{len(formats)} caches, {_digest(sorted(formats.items()))}"}


def notice(layers: list[OpaqueLayer], facts: Mapping[str, str]) -> str:
    """One line for the log, which says what moves as opaque pages, and what the other side must therefore share."""
    first = layers[0]
    others = f" and {len(layers) - 1} more" if len(layers) > 1 else ""
    needs = facts.get(_FLAGS_FACT, "the same drafter, or this one accepts fewer drafts")
    return f"kvferry moves {first.name}{others} as opaque pages ({first.reason}). The other side needs: {needs}"


def _backend(module: Any) -> type:
    backend: type = module.get_attn_backend() if hasattr(module, "get_attn_backend") else type(module)
    return backend


def _details(spec: Any, module: Any, pages: Any) -> str:
    writers = [f"{cls.__module__}.{cls.__name__}" for cls in (_backend(module), type(getattr(module, "impl", module)))]
    options = [getattr(module, name, None) for name in ("kv_cache_dtype", "isa")]
    return repr((_content_fields(spec), writers, options, tuple(pages.shape[1:]), _order(pages, "0123456789")))


def _content_fields(value: Any) -> Any:
    """A spec without its allocation fields. From vLLM 0.36 it may hold the specs of its components."""
    if isinstance(value, tuple):
        return [_content_fields(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    names = [field.name for field in dataclasses.fields(value) if field.name not in _ALLOCATION_FIELDS]
    return {name: _content_fields(getattr(value, name)) for name in names}


def _order(tensor: Any, letters: str) -> str:
    """The tensor's dimensions from the outermost in memory to the innermost. One of size 1 has no place."""
    dims = [dim for dim in range(tensor.ndim) if tensor.shape[dim] > 1]
    return "".join(letters[dim] for dim in sorted(dims, key=tensor.stride, reverse=True))


def _device_kind(device: Any) -> str:
    """One backend may have a kernel, and so a layout, for each generation of processors."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return f"sm{major}x"
    amx = "+AMX" if torch.cpu._is_amx_tile_supported() else ""
    return f"{torch.backends.cpu.get_cpu_capability()}{amx}"


def _digest(items: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(items)).encode()).hexdigest()[:16]
