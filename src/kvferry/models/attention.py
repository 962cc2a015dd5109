"""The paged caches: plain attention, MLA, the DSA indexer and DeepSeek-V4's compressed history."""

from collections.abc import Iterator
from dataclasses import replace

from kvferry.models.dtypes import FP8, stored, stored_latent
from kvferry.models.geometry import Cache, CacheGroup, key_value
from kvferry.models.model_config import ModelConfig

_INDEXER_BLOCK = 128
_OVERLAPPING_RATE = 4
_V4_RATES = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


def attention_caches(config: ModelConfig, layers: tuple[int, ...], dtype: str) -> tuple[Cache, ...]:
    """`dtype` may also be `fp8` or `nvfp4`."""
    caches: tuple[Cache, ...]
    if config.model_type == "deepseek_v4":
        return stored(Cache("latent", layers, {"dim": config.size("head_dim")}, dtype))
    if config.get("kv_lora_rank"):
        caches = stored_latent(layers, config.size("kv_lora_rank"), config.size("qk_rope_head_dim"), dtype)
    else:
        queries = config.size("num_attention_heads", "n_head")
        heads = 1 if config.get("multi_query") else config.size("num_key_value_heads", default=queries)
        named = ("head_dim", "attention_head_dim", "kv_channels")
        dim = config.size(*named) if config.get(*named) else max(1, config.size("hidden_size", "n_embd") // queries)
        key, value = key_value(layers, heads, dim, dtype)
        caches = key, replace(value, axes={"head": heads, "dim": config.size("v_head_dim", default=dim)})
        caches = tuple(part for cache in caches for part in stored(cache))
    if config.get("index_head_dim"):
        caches += _indexer(config, tuple(layer for layer in layers if _owns_indexer(config, layer)))
    return caches


def compressed_groups(config: ModelConfig, layers: int, dtype: str) -> Iterator[CacheGroup]:
    """For each compression rate, the history, and the tokens that the compressor has not finished with."""
    rates = _compression_rates(config, layers)
    for rate in sorted(set(rates.values()) - {0, 1}):
        owners = tuple(layer for layer in rates if rates[layer] == rate)
        widths = {"compressor": config.size("head_dim")}
        history = stored(Cache("compressed", owners, {"dim": widths["compressor"]}, dtype))
        span = 1
        if rate == _OVERLAPPING_RATE:
            span, widths["indexer_compressor"] = 2, config.size("index_head_dim")
            history += _indexer(config, owners)
        tails = tuple(
            Cache(f"{name}_{part}", owners, {"dim": span * width}, "float32")
            for name, width in widths.items()
            for part in ("kv", "score")
        )
        yield CacheGroup(f"compressed{rate}", history, tokens_per_entry=rate)
        yield CacheGroup(f"compressor{rate}", tails, window=span * rate)


def _compression_rates(config: ModelConfig, layers: int) -> dict[int, int]:
    listed = config.sequence("layer_types", "compress_ratios") or ()
    rates = [_V4_RATES.get(kind, kind) for kind in listed[:layers]]
    if len(rates) < layers or not all(isinstance(rate, int) and rate >= 0 for rate in rates):
        raise config.error("needs compress_ratios or layer_types, with a known entry for each layer")
    return {n: rate and config.size(f"compress_rates.{listed[n]}", default=rate) for n, rate in enumerate(rates)}


def _indexer(config: ModelConfig, layers: tuple[int, ...]) -> tuple[Cache, ...]:
    """Serving engines keep indexer keys in FP8 with block scales, whatever the cache's dtype."""
    dim = config.size("index_head_dim")
    keys = Cache("indexer_k", layers, {"dim": dim}, FP8)
    return (keys, Cache("indexer_k_scale", layers, {"dim": -(-dim // _INDEXER_BLOCK)}, "float32")) if layers else ()


def _owns_indexer(config: ModelConfig, layer: int) -> bool:
    if layer >= config.size("num_hidden_layers"):
        return True
    if (kinds := config.sequence("indexer_types", "index_topk_pattern")) is not None:
        if layer >= len(kinds):
            raise config.error(f"lists indexer types for only {len(kinds)} layers")
        return kinds[layer] in ("full", "F")
    offset = 0 if config.get("index_skip_topk_offset") == 0 else config.size("index_skip_topk_offset", default=2)
    return max(layer - offset + 1, 0) % config.size("index_topk_freq", default=1) == 0
