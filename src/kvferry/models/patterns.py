"""Which layer is of which kind, in the many ways in which config.json files say it without `layer_types`."""

from collections.abc import Mapping
from typing import Any

from kvferry.models.model_config import ModelConfig
from kvferry.models.rule import Kind, PatternRule, Rule, understands

MAX_LAYERS = 1024
HYBRID = Kind.FULL | Kind.RECURRENT
LAYER_NAMES = {
    "full_attention": Kind.FULL, "attention": Kind.FULL, "*": Kind.FULL,
    "sliding_attention": Kind.SLIDING, "chunked_attention": Kind.SLIDING,
    "linear_attention": Kind.RECURRENT, "mamba": Kind.RECURRENT, "conv": Kind.RECURRENT, "M": Kind.RECURRENT,
    "hybrid": HYBRID, "hybrid_sliding": Kind.SLIDING | Kind.RECURRENT,
    "moe": Kind.NOTHING, "mlp": Kind.NOTHING, "E": Kind.NOTHING, "-": Kind.NOTHING,
}  # fmt: skip
"""The entries of `layer_types` that mean the same in every family."""


def kinds_named(config: ModelConfig, key: str, entries: list[Any], names: Mapping[Any, Kind]) -> list[Kind]:
    """The kind of each entry of the list `key`."""
    for entry in entries:
        if entry not in names:
            raise config.error(f"has the layer type {entry!r:.40} in {key}, whose cache kvferry cannot work out")
    return [names[entry] for entry in entries]


def has_window(config: ModelConfig) -> bool:
    return bool(config.get("sliding_window")) and config.flag("use_sliding_window", default=True)


def _local(config: ModelConfig) -> Kind:
    """A layer that slides, if the model has a window at all."""
    return Kind.SLIDING if has_window(config) else Kind.FULL


@understands("")
def uniform(config: ModelConfig, count: int) -> list[Kind]:
    """Attention in every layer, under the window if there is one."""
    return [_local(config)] * count


def always(kind: Kind) -> PatternRule:
    return Rule(lambda config, count: [kind] * count, "")


def full_every(period: int, key: str = "", *, first: bool = False, others: Kind | None = None) -> PatternRule:
    """Full attention in the last, or the `first`, layer of each period. The others slide, unless given.

    `key` overrides the period.
    """

    def read(config: ModelConfig, count: int) -> list[Kind]:
        other = _local(config) if others is None else others
        if other is Kind.FULL:
            return [Kind.FULL] * count
        length = config.size(key, default=period)
        position = 0 if first else length - 1
        return [Kind.FULL if layer % length == position else other for layer in range(count)]

    return Rule(read, key)


def numbered(key: str, kind: Kind, others: Kind, *, unset: Kind | None = None, base: int = 0) -> PatternRule:
    """`key` has the numbers, counted from `base`, of the layers of one kind. Without it all layers are `unset`."""

    def read(config: ModelConfig, count: int) -> list[Kind]:
        numbers = config.sequence(key)
        if numbers is None:
            return _without_key(config, key, unset, count)
        if not all(isinstance(number, int) for number in numbers):
            raise config.error(f"has a {key} that is not a list of layers' numbers")
        return [kind if layer + base in numbers else others for layer in range(count)]

    return Rule(read, key)


def listed(key: str, names: Mapping[int, Kind], *, unset: Kind | None = None) -> PatternRule:
    """`key` has one of `names` for each layer. Without it all layers are `unset`."""

    def read(config: ModelConfig, count: int) -> list[Kind]:
        entries = config.sequence(key)
        if entries is None:
            return _without_key(config, key, unset, count)
        if len(entries) != count:
            raise config.error(f"has {len(entries)} entries in {key} for {count} layers")
        return kinds_named(config, key, entries, names)

    return Rule(read, key)


@understands("")
def only_layer_types(config: ModelConfig, count: int) -> list[Kind]:
    """For a family whose published configs all list their layers."""
    raise config.error("lacks layer_types")


@understands("max_window_layers")
def upper_layers_slide(config: ModelConfig, count: int) -> list[Kind]:
    if not has_window(config):
        return [Kind.FULL] * count
    first = config.size("max_window_layers", least=0)
    return [Kind.FULL if layer < first else Kind.SLIDING for layer in range(count)]


@understands("max_window_layers")
def lower_even_layers_slide(config: ModelConfig, count: int) -> list[Kind]:
    if not has_window(config):
        return [Kind.FULL] * count
    stop = config.size("max_window_layers", least=0)
    return [Kind.SLIDING if layer < stop and layer % 2 == 0 else Kind.FULL for layer in range(count)]


@understands("no_rope_layers no_rope_layer_interval")
def rope_layers_slide(config: ModelConfig, count: int) -> list[Kind]:
    """Llama 4. In spite of its name, `no_rope_layers` has 1 for a layer with RoPE."""
    if config.get("no_rope_layers"):
        return listed("no_rope_layers", {0: Kind.FULL, 1: _local(config)}).read(config, count)
    return full_every(4, "no_rope_layer_interval").read(config, count)


@understands("attn_layer_period attn_layer_offset")
def jamba(config: ModelConfig, count: int) -> list[Kind]:
    period = config.size("attn_layer_period", default=8)
    offset = config.size("attn_layer_offset", default=4, least=0)
    return [Kind.FULL if layer % period == offset else Kind.RECURRENT for layer in range(count)]


@understands("attn_layer_period attn_layer_offset")
def zamba(config: ModelConfig, count: int) -> list[Kind]:
    """The period starts after two Mamba layers and a hybrid one."""
    period = config.size("attn_layer_period", default=6)
    offset = config.size("attn_layer_offset", default=4, least=0)
    rest = [HYBRID if layer % period == offset else Kind.RECURRENT for layer in range(count)]
    return [Kind.RECURRENT, Kind.RECURRENT, HYBRID, *rest][:count]


@understands("block_configs")
def nemotron_nas(config: ModelConfig, count: int) -> list[Kind]:
    blocks = config.get("block_configs")
    if not isinstance(blocks, list) or len(blocks) != count:
        raise config.error(f"needs block_configs with an entry for each of its {count} layers")
    kinds = []
    for block in blocks:
        attention = block.get("attention") if isinstance(block, dict) else None
        if not isinstance(attention, dict):
            raise config.error("has an entry of block_configs without `attention`")
        if attention.get("no_op") or attention.get("replace_with_linear"):
            kinds.append(Kind.NOTHING)
        elif others := [key for key, value in attention.items() if value and key != "n_heads_in_group"]:
            raise config.error(f"has {', '.join(others)} in block_configs, which kvferry does not understand")
        else:
            kinds.append(Kind.FULL)
    return kinds


@understands("sparse_attention_config.use_sparse_attention sparse_attention_config.sparse_attention_freq")
def minimax_m3(config: ModelConfig, count: int) -> list[Kind]:
    if not config.flag("sparse_attention_config.use_sparse_attention", default=True):
        return [Kind.FULL] * count
    names = {0: Kind.FULL, 1: Kind.FULL | Kind.INDEXED}
    return listed("sparse_attention_config.sparse_attention_freq", names, unset=Kind.FULL).read(config, count)


@understands("is_decoder")
def encoder_used_as_decoder(config: ModelConfig, count: int) -> list[Kind]:
    if not config.flag("is_decoder"):
        raise config.error("describes an encoder, which has no cache: is_decoder is not true")
    return [Kind.FULL] * count


@understands("H_cycles L_cycles L_bp_cycles num_layers_per_stack")
def hrm(config: ModelConfig, count: int) -> list[Kind]:
    """Each pass through a stack of layers has its own caches. With `num_layers_per_stack`, `count` has them all."""
    if config.get("num_layers_per_stack") is None:
        count *= config.size("H_cycles") * (config.size("L_cycles") + 1)
    if count > MAX_LAYERS:
        raise config.error(f"has {count} layers in all its H_cycles and L_cycles; at most {MAX_LAYERS} are supported")
    return [Kind.FULL] * count


def _without_key(config: ModelConfig, key: str, unset: Kind | None, count: int) -> list[Kind]:
    """The layers of a config that lacks `key`. Raises UsageError if the family has no default."""
    if unset is None:
        raise config.error(f"lacks layer_types or {key}")
    return [unset] * count
