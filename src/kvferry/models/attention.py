"""The paged caches of one attention layer: keys and values, MLA's latent, sparse indexers, compressed history."""

from collections.abc import Iterator
from dataclasses import replace

from kvferry.errors import UsageError
from kvferry.models.dtypes import FP8, stored, stored_latent
from kvferry.models.geometry import Cache, CacheGroup
from kvferry.models.model_config import ModelConfig
from kvferry.models.rule import Kind, Layer, understands

_INDEXER_BLOCK = 128
_OVERLAPPING_RATE = 4
_V4_RATES = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_V4_RATE_KEYS = {4: "compress_rate_csa", 128: "compress_rate_hca"}
_V4_SCALE_BLOCK = 64
_V4_ALIGNMENT = 8

_PLAIN = "num_key_value_heads head_dim"
_MLA = "kv_lora_rank qk_rope_head_dim qk_nope_head_dim qk_head_dim v_head_dim use_mla"
_INDEXER = """index_head_dim index_n_heads index_topk indexer_types index_topk_pattern index_topk_freq
    index_skip_topk_offset index_share_for_mtp_iteration"""


def query_heads(config: ModelConfig) -> int:
    return config.size("num_attention_heads", "n_head", "n_heads")


def hidden_size(config: ModelConfig) -> int:
    return config.size("hidden_size", "n_embd", "n_embed", "d_model")


def kv_heads(config: ModelConfig) -> int:
    return config.size("num_key_value_heads") if config.get("num_key_value_heads") is not None else query_heads(config)


def head_dim(config: ModelConfig) -> int:
    if config.get("head_dim") is not None:
        return config.size("head_dim")
    return max(1, hidden_size(config) // query_heads(config))


def _key_value(layer: Layer, heads: int, dim: int, value_dim: int | None = None) -> Iterator[Cache]:
    for role, width in (("key", dim), ("value", value_dim or dim)):
        yield from stored(Cache(role, (layer.number,), {"head": heads, "dim": width}, layer.kv_dtype, "head"))


@understands(_PLAIN)
def grouped_query(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """Plain attention, which most families have."""
    return _key_value(layer, kv_heads(config), head_dim(config))


@understands(_PLAIN)
def multi_head(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """A KV head for each query head. These families have no keys for another number or width."""
    heads = query_heads(config)
    return _key_value(layer, heads, max(1, hidden_size(config) // heads))


@understands(f"{_PLAIN} multi_query new_decoder_architecture num_kv_heads")
def multi_query(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """Falcon and GPTBigCode."""
    queries = query_heads(config)
    if config.flag("new_decoder_architecture"):
        heads = config.size("num_kv_heads", default=queries)
    else:
        heads = 1 if config.flag("multi_query", default=True) else queries
    return _key_value(layer, heads, max(1, hidden_size(config) // queries))


@understands("head_dim multi_query_attention multi_query_group_num")
def chatglm(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    heads = config.size("multi_query_group_num") if config.flag("multi_query_attention") else query_heads(config)
    return _key_value(layer, heads, head_dim(config))


@understands(_PLAIN)
def nemotron_nas(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """Each layer has its own number of query heads to a KV head."""
    if config.get("block_configs") is None or layer.is_draft:
        raise config.error(f"has no entry in block_configs for layer {layer.number}")
    block = config.with_keys(config.get("block_configs")[layer.number]["attention"])
    return _key_value(layer, max(1, query_heads(config) // block.size("n_heads_in_group")), head_dim(config))


@understands(f"{_PLAIN} attention_head_dim attention_hidden_size kv_channels num_query_groups")
def zamba(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """Attention reads the hidden state joined to the embedding, so its heads are twice as wide."""
    dim = config.size("attention_head_dim", "head_dim", default=2 * hidden_size(config) // query_heads(config))
    return _key_value(layer, kv_heads(config), dim)


def heads_of_kind(config: ModelConfig, layer: Layer) -> tuple[int, int]:
    """The number and the width of the KV heads, where sliding layers have `swa_` keys of their own."""
    if Kind.SLIDING not in layer.kind:
        return kv_heads(config), head_dim(config)
    heads = config.size("swa_num_key_value_heads", default=2 * kv_heads(config))
    return heads, config.size("swa_head_dim", default=head_dim(config))


@understands(f"{_PLAIN} v_head_dim swa_num_attention_heads swa_num_key_value_heads swa_head_dim swa_v_head_dim")
def wider_when_sliding(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """MiMo-V2 and Inkling. Values may be narrower than keys."""
    heads, dim = heads_of_kind(config, layer)
    value_dim = config.size("v_head_dim", default=dim)
    if Kind.SLIDING in layer.kind:
        value_dim = config.size("swa_v_head_dim", default=value_dim)
    return _key_value(layer, heads, dim, value_dim)


@understands(f"{_PLAIN} per_layer_config")
def per_layer(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """`per_layer_config` maps a layer's number to the keys in which it differs."""
    table = config.get("per_layer_config") or {}
    if not isinstance(table, dict) or not all(key.isdecimal() and isinstance(table[key], dict) for key in table):
        raise config.error("has a per_layer_config that does not map layers' numbers to objects")
    own: dict[str, object] = next((keys for number, keys in table.items() if int(number) == layer.number), {})
    if others := own.keys() - {"head_dim", "num_key_value_heads", "num_attention_heads", "intermediate_size"}:
        raise config.error(f"has {', '.join(sorted(others))} in per_layer_config, which kvferry does not understand")
    return grouped_query.read(config.with_keys(config.keys | own), layer)


@understands(f"{per_layer.keys} attention_other_setting")
def step(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """Step 3.5. `attention_other_setting` has the heads of the layers of one type."""
    layer_type = "sliding_attention" if Kind.SLIDING in layer.kind else "full_attention"
    if config.get("attention_other_setting.attention_type") != layer_type:
        return per_layer.read(config, layer)
    heads = config.size("attention_other_setting.num_attention_groups", default=kv_heads(config))
    return _key_value(layer, heads, config.size("attention_other_setting.head_dim", default=head_dim(config)))


@understands(f"{per_layer.keys} global_head_dim num_global_key_value_heads attention_k_eq_v")
def gemma4(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """Full layers have heads of their own. Keys and values are both cached even where one projection makes both."""
    if Kind.SLIDING in layer.kind or "per_layer_config" in config.keys:
        return per_layer.read(config, layer)
    heads = kv_heads(config)
    if config.flag("attention_k_eq_v"):
        heads = config.size("num_global_key_value_heads", default=heads)
    return _key_value(layer, heads, config.size("global_head_dim", default=512))


_M3_SPARSE = """sparse_index_dim sparse_disable_index_value sparse_num_index_heads sparse_block_size sparse_init_block
    sparse_local_block sparse_score_type sparse_topk_blocks"""


@understands(
    f"{_PLAIN} index_head_dim index_n_heads index_block_size index_topk_blocks index_local_blocks "
    + " ".join(f"sparse_attention_config.{key}" for key in _M3_SPARSE.split())
)
def minimax_m3(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """A sparse layer also keeps one index key a token, which is never quantised."""
    yield from grouped_query.read(config, layer)
    if Kind.INDEXED in layer.kind:
        no_values = config.sequence("sparse_attention_config.sparse_disable_index_value") or []
        if 0 in no_values[layer.number : layer.number + 1]:
            raise config.error(f"keeps index values in layer {layer.number} (sparse_disable_index_value is 0)")
        dim = config.size("sparse_attention_config.sparse_index_dim", "index_head_dim", default=128)
        yield Cache("indexer_k", (layer.number,), {"dim": dim}, layer.dtype)


@understands(f"{_PLAIN} {_MLA}")
def latent(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """MLA, as serving engines cache it: one latent a token, which every rank holds."""
    if not config.flag("use_mla", default=True):
        yield from grouped_query.read(config, layer)
        return
    rank, rope = config.size("kv_lora_rank"), config.size("qk_rope_head_dim", least=0)
    yield from stored_latent((layer.number,), rank, rope, layer.kv_dtype)


@understands(f"{latent.keys} {_INDEXER}")
def sparse_latent(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """MLA with DeepSeek's sparse attention (DSA), if the config has an indexer."""
    yield from latent.read(config, layer)
    if config.get("index_head_dim", "index_topk") is not None and _owns_indexer(config, layer):
        yield from _indexer(config, layer)


@understands(latent.keys)
def two_latents(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """LongCat has two MLA blocks in a layer, and one in a draft layer."""
    for cache in latent.read(config, layer):
        yield cache
        if not layer.is_draft:
            yield replace(cache, role=f"second_{cache.role}")


@understands(sparse_latent.keys)
def grouped_query_or_latent(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """For a family that is not known: all of MLA's keys, or none of them."""
    if config.get("kv_lora_rank") is not None:
        return sparse_latent.read(config, layer)
    if stray := [key for key in f"{_MLA} {_INDEXER}".split() if config.get(key)]:
        raise config.error(f"has {', '.join(stray)} without kv_lora_rank, which kvferry does not understand")
    return grouped_query.read(config, layer)


def _indexer(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """Serving engines keep indexer keys in FP8 with block scales, whatever the cache's dtype."""
    dim = config.size("index_head_dim")
    yield Cache("indexer_k", (layer.number,), {"dim": dim}, FP8)
    yield Cache("indexer_k_scale", (layer.number,), {"dim": -(-dim // _INDEXER_BLOCK)}, "float32")


def _owns_indexer(config: ModelConfig, layer: Layer) -> bool:
    if layer.is_draft:
        return True
    entries = config.sequence("indexer_types", "index_topk_pattern")
    if entries is None:
        offset = config.size("index_skip_topk_offset", default=2, least=0)
        return max(layer.number - offset + 1, 0) % config.size("index_topk_freq", default=1) == 0
    if layer.number >= len(entries) or entries[layer.number] not in ("full", "F", "shared", "S"):
        raise config.error(f"has no known entry for layer {layer.number} in indexer_types or index_topk_pattern")
    return entries[layer.number] in ("full", "F")


@understands(f"{_INDEXER} index_kpool index_kpool_compress index_kpool_always_select_tail")
def pooled_indexer(config: ModelConfig, layer: Layer) -> Iterator[CacheGroup]:
    """GLM-5-Next keeps one indexer key for each pool of tokens, and the keys and gates of the last pool."""
    if not _owns_indexer(config, layer):
        return
    pool, dim = config.size("index_kpool"), config.size("index_head_dim")
    tail = [Cache(f"indexer_tail_{part}", (layer.number,), {"dim": dim}, "bfloat16") for part in ("k", "score")]
    yield CacheGroup(f"pooled{pool}", tuple(_indexer(config, layer)), tokens_per_entry=pool)
    yield CacheGroup(f"pool_tail{pool}", tuple(tail), window=pool)


def _v4_latent(config: ModelConfig, layer: Layer, role: str) -> tuple[Cache, ...]:
    dim = config.size("head_dim")
    if layer.kv_dtype == "nvfp4_ds_mla":
        raise UsageError("DeepSeek-V4 has no nvfp4_ds_mla cache; its packed dtype is fp8_ds_mla")
    if layer.kv_dtype != "fp8_ds_mla":
        return stored(Cache(role, (layer.number,), {"dim": dim}, layer.kv_dtype))
    # FP8 values, RoPE in bfloat16, and a byte of scale for each block of values, padded.
    rope = min(dim, config.size("qk_rope_head_dim", default=64))
    scales = -(-(dim - rope) // (_V4_SCALE_BLOCK * _V4_ALIGNMENT)) * _V4_ALIGNMENT
    return (Cache(role, (layer.number,), {"dim": dim + rope + scales}, "uint8"),)


@understands("head_dim num_key_value_heads qk_rope_head_dim")
def deepseek_v4(config: ModelConfig, layer: Layer) -> tuple[Cache, ...]:
    """The window that every layer has: one head, which is both key and value."""
    return _v4_latent(config, layer, "latent")


@understands("""compress_ratios compress_rates compress_rate_csa compress_rate_hca index_head_dim index_n_heads
    index_topk o_groups o_lora_rank num_hash_layers""")
def compressed_history(config: ModelConfig, layer: Layer) -> Iterator[CacheGroup]:
    """DeepSeek-V4's history, and the tokens that its compressor has not finished with."""
    if layer.is_draft:
        return
    nominal, rate = _compression(config, layer)
    if rate <= 1:
        return
    widths = {"compressor": config.size("head_dim")}
    history = _v4_latent(config, layer, "compressed")
    span = 1
    if nominal == _OVERLAPPING_RATE:
        span = 2
        widths["indexer_compressor"] = config.size("index_head_dim")
        history += tuple(_indexer(config, layer))
    tails = tuple(
        Cache(f"{name}_{part}", (layer.number,), {"dim": span * width}, "float32")
        for name, width in widths.items()
        for part in ("kv", "score")
    )
    yield CacheGroup(f"compressed{rate}", history, tokens_per_entry=rate)
    yield CacheGroup(f"compressor{rate}", tails, window=span * rate)


def _compression(config: ModelConfig, layer: Layer) -> tuple[int, int]:
    """The usual rate of the layer's type, and the rate that this config gives that type."""
    nominal = _nominal_rate(config, layer)
    if nominal not in _V4_RATE_KEYS:
        return nominal, nominal
    name = next(name for name, rate in _V4_RATES.items() if rate == nominal)
    return nominal, config.size(_V4_RATE_KEYS[nominal], f"compress_rates.{name}", default=nominal)


def _nominal_rate(config: ModelConfig, layer: Layer) -> int:
    rates = set()
    for key in ("layer_types", "compress_ratios"):
        entries = config.sequence(key) or []
        if layer.number < len(entries):
            entry = entries[layer.number]
            rates.add(_V4_RATES.get(entry, entry))
    if len(rates) > 1:
        raise config.error(f"has layer_types and compress_ratios, which disagree about layer {layer.number}")
    rate = next(iter(rates), None)
    if not isinstance(rate, int) or rate < 0:
        raise config.error("needs compress_ratios or layer_types, with a known entry for each layer")
    return rate
