"""Caches without heads, of which every tensor-parallel rank holds the whole: MLA, indexers and compressors."""

from kvferry.engines.names import PACKED_FP8_LATENT, View, scaled_views
from kvferry.engines.vllm.layout.layer import Layer

_ROWS = "block token token dim"
_PACKED_ROWS = {PACKED_FP8_LATENT: (656, 528), "nvfp4_ds_mla": (352,)}  # bytes; 528 for a model without RoPE
_V4_ROW = (576, 8)  # bytes: 448 FP8 numbers with 64 bfloat16 ones, and their scales
_INDEXER_ROWS = {132: (128, 4), 68: (64, 4)}  # FP8 with a float32 scale; MXFP4 with a byte for 32 numbers
_NVFP4_INDEXER_ROW = (64, 8)  # a byte of scale for 16 numbers


def mla(layer: Layer) -> list[View]:
    """A row holds a token's latent. DeepSeek's packed formats keep its scales in the same row."""
    width = layer.pages.shape[-1]
    if width in _PACKED_ROWS.get(layer.cache_dtype, ()):
        return _rows(layer, "latent", width, layer.cache_dtype)
    return _rows(layer, "latent", layer.spec.head_size, layer.element_dtype())


def deepseek_v4(layer: Layer) -> list[View]:
    """The window's latents, or the compressed ones. Packed, a page holds all its latents, then all their scales."""
    if layer.cache_dtype != PACKED_FP8_LATENT:
        return _rows(layer, "latent", layer.spec.head_size, layer.element_dtype(), compressed=True)
    return _rows_then_scales(layer, "latent", _V4_ROW, layer.cache_dtype)


def deepseek_indexer(layer: Layer) -> list[View]:
    """A page holds all its keys, then all their scales."""
    widths = _INDEXER_ROWS.get(layer.spec.head_size)
    if widths is None or getattr(layer.module, "uses_shuffled_layout", False):
        raise layer.unknown(f"its indexer keys are shuffled, or take {layer.spec.head_size} bytes")
    return _rows_then_scales(layer, "indexer_k", widths, None)


def minimax_indexer(layer: Layer) -> list[View]:
    """A row holds a token's index key."""
    if not layer.pages.is_floating_point():
        raise layer.unknown("its index keys are packed", "--attention-config.indexer_kv_dtype fp8")
    return _rows(layer, "indexer_k", layer.spec.head_size, None)


def minimax_nvfp4_indexer(layer: Layer) -> list[View]:
    """A page holds all its index keys, then all their scales."""
    return _rows_then_scales(layer, "indexer_k", _NVFP4_INDEXER_ROW, "nvfp4")


def compressor(layer: Layer) -> list[View]:
    """A row holds the projections and scores of a token that DeepSeek-V4 has yet to compress."""
    return _rows(layer, "compressor", layer.spec.head_size, None)


def _rows(layer: Layer, role: str, width: int, dtype: str | None, compressed: bool = False) -> list[View]:
    layer.expect(1, width, compressed)
    return [View(role, layer.pages[:, :, 0], _ROWS, dtype=dtype)]


def _rows_then_scales(layer: Layer, role: str, widths: tuple[int, int], dtype: str | None) -> list[View]:
    layer.expect(1, sum(widths), compressed=True)
    # vLLM may hand the kernel smaller pages than it shows the connector. The scales follow each of the kernel's.
    kernel_rows = layer.module.kv_cache.shape[-2]
    rows, scales = layer.planes(layer.pages[:, :, 0].unflatten(2, (-1, kernel_rows)), *widths)
    return scaled_views(role, rows, scales, "block token token token dim", dtype)
