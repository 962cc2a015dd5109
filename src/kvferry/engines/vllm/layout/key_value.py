"""Caches with a key and a value for each KV head."""

from typing import Any

from kvferry.engines.names import View, key_value_views
from kvferry.engines.vllm.layout.layer import Layer

_HEAD = "block token head "
_PER_TOKEN_SCALES = {"int8_per_token_head": 1, "fp8_per_token_head": 1, "int4_per_token_head": 2}  # numbers a byte
_SCALE_BYTES = 4
_NVFP4 = ("nvfp4", "nvfp4_4over6")


def key_then_value(layer: Layer) -> list[View]:
    """A row holds a token's key, then its value."""
    spec, dtype = layer.spec, layer.element_dtype()
    layer.expect(spec.num_kv_heads, spec.head_size + spec.head_size_v)
    return _split_rows(layer, (spec.head_size, spec.head_size_v), dtype)


def triton(layer: Layer) -> list[View]:
    """With per-token quantisation, a float32 scale follows each key and each value, and moves as a part of it."""
    if layer.cache_dtype not in _PER_TOKEN_SCALES:
        return key_then_value(layer)
    width = layer.spec.head_size // _PER_TOKEN_SCALES[layer.cache_dtype] + _SCALE_BYTES
    layer.expect(layer.spec.num_kv_heads, 2 * width)
    return _split_rows(layer, (width, width), layer.cache_dtype)


def flashinfer(layer: Layer) -> list[View]:
    """With NVFP4, a page holds the keys of all heads, their scales, the values of all heads, and their scales."""
    if layer.cache_dtype not in _NVFP4:
        return key_then_value(layer)
    if getattr(getattr(layer.module, "impl", None), "nvfp4_fa2", False):
        raise layer.unknown("FlashInfer's own kernel packs its NVFP4 on this GPU", "--kv-cache-dtype fp8")
    widths = _nvfp4_widths(layer)
    *outer, slots, num_tokens, content = layer.pages.shape
    if layer.pages.stride(2) != num_tokens * content:
        raise layer.unknown("its NVFP4 pages are not ordered by head", "VLLM_KV_CACHE_LAYOUT=LBHNC")
    sides = layer.pages.view(*outer, 2, slots // 2 * num_tokens, content)
    data, scales = (plane.unflatten(3, (-1, num_tokens)) for plane in layer.planes(sides, *widths))
    return _nvfp4_views(layer, data.unbind(2), scales.unbind(2))


def minimax_nvfp4(layer: Layer) -> list[View]:
    """Each head holds its keys, their scales, its values, and their scales."""
    data, scales = (plane.unflatten(2, (-1, 2)) for plane in layer.planes(layer.pages, *_nvfp4_widths(layer)))
    return _nvfp4_views(layer, data.unbind(3), scales.unbind(3))


def cpu(layer: Layer) -> list[View]:
    """The shape is only a size: each head holds all its keys, then all its values, in the order that its ISA likes."""
    if layer.spec.kv_quant_mode:
        raise layer.unknown(f"the CPU backend packs its {layer.cache_dtype}", "--kv-cache-dtype auto")
    *outer, num_tokens, _ = layer.pages.shape
    dim = layer.spec.head_size
    layer.expect(layer.spec.num_kv_heads, 2 * dim)
    keys, values = layer.planes(layer.pages, dim, dim)
    if layer.module.isa in ("vec", "vec16"):
        keys = keys.view(*outer, dim, num_tokens)
        key_axes, value_axes = "dim token", "token dim"
    elif layer.module.isa == "amx":
        keys = keys.view(*outer, num_tokens // 16, dim // 2, 16, 2)
        values = values.view(*outer, dim // 16, num_tokens // 2, 16, 2)
        key_axes, value_axes = "token dim token dim", "dim token dim token"
    else:
        raise layer.unknown(f"the CPU backend uses {layer.module.isa} instructions")
    shards = layer.head_shard()
    return [View("key", keys, _HEAD + key_axes, shards), View("value", values, _HEAD + value_axes, shards)]


def _split_rows(layer: Layer, widths: tuple[int, int], dtype: str | None) -> list[View]:
    keys, values = layer.pages.split(widths, -1)
    return key_value_views(keys, values, _HEAD + "token dim", layer.head_shard(), dtype)


def _nvfp4_widths(layer: Layer) -> tuple[int, int]:
    """The bytes of a key's numbers, two to a byte, and of its scales, one for 16 numbers."""
    widths = layer.spec.head_size // 2, layer.spec.head_size // 16
    layer.expect(2 * layer.spec.num_kv_heads, sum(widths))
    return widths


def _nvfp4_views(layer: Layer, data: tuple[Any, Any], scales: tuple[Any, Any]) -> list[View]:
    """Each argument is the keys' and the values'. The values' scales are interleaved, four tokens at a time."""
    *outer, num_tokens, num_scales = scales[1].shape
    if num_tokens % 4 or num_scales % 4:
        raise layer.unknown(f"its NVFP4 pages have {num_tokens} tokens of {num_scales} scales", "--kv-cache-dtype fp8")
    value_scales = scales[1].view(*outer, num_tokens // 4, num_scales, 4)
    axes, shards = _HEAD + "token dim", layer.head_shard()
    return [
        View("key", data[0], axes, shards, "nvfp4"),
        View("value", data[1], axes, shards, "nvfp4"),
        View("key_scale", scales[0], axes, shards, "float8_e4m3fn"),
        View("value_scale", value_scales, axes + " token", shards, "float8_e4m3fn"),
    ]
