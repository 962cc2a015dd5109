"""What lies inside SGLang's pools. Classes match by their exact name, since a subclass may write another layout."""

from typing import Any

from kvferry.engines import names
from kvferry.engines.names import TensorParallel, View
from kvferry.errors import UsageError

ATTENTION_POOLS = ("MHATokenToKVPool", "MLATokenToKVPool", "DSATokenToKVPool")
# By the model's config: Mamba2 and gated delta fill the same pool, with their channels in another order.
_MAMBA2_GROUPS = {
    "FalconH1Config": "mamba_n_groups",
    "GraniteMoeHybridConfig": "mamba_n_groups",
    "Mamba2Config": "n_groups",
    "NemotronHConfig": "n_groups",
}
_GATED_DELTA = ("Qwen3NextConfig", "Qwen3_5TextConfig", "Qwen3_5MoeTextConfig")


def unknown(what: object, reason: str) -> UsageError:
    return UsageError(f"kvferry does not know the layout of SGLang's {type(what).__name__}: {reason}")


def attention_views(pool: Any, index: int, num_pages: int, tp: TensorParallel, heads: int, model: Any) -> list[View]:
    """The first `num_pages` pages of a pool's `index`-th layer. `heads` counts the whole model's KV heads."""
    kind = type(pool).__name__
    if kind == "MHATokenToKVPool":
        return _keys_and_values(pool, index, num_pages, tp, heads)
    if kind == "MLATokenToKVPool":
        return _latent(pool, index, num_pages)
    if kind == "DSATokenToKVPool":
        return _latent(pool, index, num_pages) + _indexer(pool, index, num_pages, model)
    raise unknown(pool, "it is not a plain MHA, MLA or DSA pool")


def state_views(pool: Any, index: int, tp: TensorParallel, config: Any) -> list[View]:
    """The recurrent state of a pool's `index`-th layer. `config` is the part of the model's that gave its shape."""
    kind, shape = type(config).__name__, config.mamba2_cache_params.shape
    if type(pool).__name__ != "MambaPool" or pool._slot_siblings:
        raise unknown(pool, "it holds more than a convolution's inputs and a matrix")
    conv, ssm = pool.mamba_cache.conv[0][index], pool.mamba_cache.temporal[index]
    if conv.stride(-1) != 1:
        raise unknown(pool, "its state is packed for AMX")
    if ssm.shape[1] * tp.size != shape.num_heads:
        raise unknown(pool, f"each of {tp.size} ranks has {ssm.shape[1]} of its {shape.num_heads} heads")
    if type(shape).__name__ == "KimiLinearStateShape":
        return names.delta_rule_views(conv.transpose(1, 2), ssm, tp)
    if kind in _GATED_DELTA:
        return names.delta_rule_views(conv, ssm, tp)
    if kind in _MAMBA2_GROUPS:
        return names.mamba2_views(conv, ssm, tp, getattr(config, _MAMBA2_GROUPS[kind]))
    raise unknown(pool, f"it holds the state of a {kind}")


def _keys_and_values(pool: Any, index: int, num_pages: int, tp: TensorParallel, num_heads: int) -> list[View]:
    if pool.is_quantized_kv_cache:
        raise unknown(pool, f"it is quantised by {type(pool.quant_method).__name__}; try another --kv-cache-dtype")
    shards = tp.head_shard(pool.head_num, num_heads)
    if shards is None:
        raise unknown(pool, f"each of {tp.size} ranks has {pool.head_num} of its {num_heads} KV heads")
    keys, values = pool.k_buffer[index], pool.v_buffer[index]
    if pool.kv_cache_layout == "nhd":
        keys, values, axes = _pages(pool, keys, num_pages), _pages(pool, values, num_pages), "block token head dim"
    elif pool.kv_cache_layout == "hnd":
        keys, values, axes = keys[:num_pages], values[:num_pages], "block head token dim"
    else:
        raise unknown(pool, f"its layout is {pool.kv_cache_layout}")
    return names.key_value_views(keys, values, axes, shards, str(pool.dtype))


def _latent(pool: Any, index: int, num_pages: int) -> list[View]:
    """A layer that reads another's cache has no rows."""
    rows = pool.kv_buffer[index][:, 0]
    dtype = names.PACKED_FP8_LATENT if pool.dsa_kv_cache_store_fp8 else str(pool.dtype)
    return [View("latent", _pages(pool, rows, num_pages), "block token dim", dtype=dtype)] if len(rows) else []


def _indexer(pool: Any, index: int, num_pages: int, model: Any) -> list[View]:
    """A page holds all its keys, then all their scales. A layer that reuses another's top-k has no pages."""
    if pool.index_page_size != pool.page_size or pool.index_k_fp4:
        raise unknown(pool, "its index keys are pooled, or packed for ROCm")
    pages = pool.index_k_with_scale_buffer[index][:num_pages]
    widths = pool.index_key_bytes_per_token, pool.index_bytes_per_token - pool.index_key_bytes_per_token
    keys, scales = names.planes(pages, pool.page_size, widths)
    dtype = "Hadamard-rotated uint8" if _rotates_index_keys(model) else None
    return names.scaled_views("indexer_k", keys, scales, "block token dim", dtype) if len(pages) else []


def _rotates_index_keys(model: Any) -> bool:
    """It depends on which kernel writes them, so two servers of one model can differ."""
    indexers = (module for module in model.modules() if hasattr(module, "use_dsa_indexer_fusion"))
    return any(x.apply_hadamard and (x.fused_indexer_hadamard or not x.use_dsa_indexer_fusion) for x in indexers)


def _pages(pool: Any, rows: Any, num_pages: int) -> Any:
    return rows[: num_pages * pool.page_size].unflatten(0, (-1, pool.page_size))
