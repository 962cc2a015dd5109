"""What each layer of a model caches, from the many ways in which config.json files say it."""

from enum import Flag, auto

from kvferry.models.model_config import ModelConfig

MAX_LAYERS = 1024


class Kind(Flag):
    NOTHING = 0
    FULL = auto()
    SLIDING = auto()
    RECURRENT = auto()


_NAMES = {
    Kind.FULL: ("full_attention", "attention", "deepseek_sparse_attention", "*"),
    Kind.SLIDING: ("sliding_attention", "chunked_attention"),
    Kind.RECURRENT: ("linear_attention", "mamba", "M"),
    Kind.FULL | Kind.RECURRENT: ("hybrid",),
    Kind.NOTHING: ("moe", "mlp", "E", "-"),
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names}
_EVERY_LAYER = {"falcon_h1": Kind.FULL | Kind.RECURRENT, "mamba2": Kind.RECURRENT, "deepseek_v4": Kind.SLIDING}
# Each of these keys marks a cache that is not described here, and that would otherwise pass for plain attention.
_NOT_UNDERSTOOD = (
    "is_encoder_decoder", "cross_attention_layers", "num_kv_shared_layers", "global_head_dim", "per_layer_config",
    "block_configs", "block_types", "mamba_dt_rank", "hybrid_layer_ids", "swa_head_dim", "full_attn_idxs",
    "attn_type_list", "attention_layers", "num_kv_heads", "attn_config",
)  # fmt: skip
_UNUSUAL_TYPES = ("cpmant", "hrm_text", "longcat_flash", "mimo_v2_flash", "reformer")


def layer_kinds(config: ModelConfig) -> list[Kind]:
    if config.model_type in _UNUSUAL_TYPES or any(config.get(key) for key in _NOT_UNDERSTOOD):
        raise config.error(f"describes a cache that kvferry cannot work out (model_type {config.model_type})")
    names = config.sequence("layer_types", "layers_block_type", "hybrid_override_pattern")
    count = config.size("num_hidden_layers", "n_layer", "num_layers", default=len(names) if names else None)
    if count > MAX_LAYERS:
        raise config.error(f"has {count} layers; at most {MAX_LAYERS} are supported")
    if config.model_type in _EVERY_LAYER:
        return [_EVERY_LAYER[config.model_type]] * count
    if names is None:
        return [_kind_by_rule(config, layer) for layer in range(count)]
    if len(names) != count:
        raise config.error(f"lists {len(names)} layer types for {count} layers")
    for name in names:
        if name not in _KINDS:
            raise config.error(f"has the layer type {name!r}, whose cache kvferry cannot work out")
    return [_KINDS[name] for name in names]


def _kind_by_rule(config: ModelConfig, layer: int) -> Kind:
    if (recurrent := config.sequence("linear_attn_config.kda_layers")) is not None:
        return Kind.RECURRENT if layer + 1 in recurrent else Kind.FULL
    if config.get("full_attention_interval"):
        return Kind.RECURRENT if (layer + 1) % config.size("full_attention_interval") else Kind.FULL
    if config.get("mamba_d_state"):
        return Kind.FULL if layer in (config.sequence("attn_layer_indices") or ()) else Kind.RECURRENT
    if config.get("attention_chunk_size"):
        local = config.sequence("no_rope_layers") or [(n + 1) % 4 for n in range(layer + 1)]
        return Kind.SLIDING if any(local[layer : layer + 1]) else Kind.FULL
    if not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return Kind.FULL
    if config.get("sliding_window_pattern"):
        return Kind.SLIDING if (layer + 1) % config.size("sliding_window_pattern") else Kind.FULL
    if config.get("max_window_layers") and layer < config.size("max_window_layers"):
        return Kind.FULL
    return Kind.SLIDING
