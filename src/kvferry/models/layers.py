"""The kinds of a model's own layers and of its draft layers, from its config and its family."""

from typing import Any

from kvferry.models.families import Family
from kvferry.models.model_config import ModelConfig
from kvferry.models.patterns import LAYER_NAMES, MAX_LAYERS, has_window, kinds_named
from kvferry.models.rule import Kind

_COUNT = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_LISTS = ("layer_types", "layers_block_type", "hybrid_override_pattern")
_DRAFT_LISTS = ("mtp_layer_types", "mtp_layers_block_type", "mtp_hybrid_override_pattern")
_MODULES = (
    "num_mtp_modules", "mtp_num_hidden_layers", "num_mtp_layers", "mtp_config.num_nextn_predict_layers",
    "num_nextn_predict_layers",
)  # fmt: skip


def layer_kinds(config: ModelConfig, family: Family) -> list[Kind]:
    """A list in the config decides. Without one, the family's pattern does."""
    listed = _listed(config, family, _LISTS)
    count = config.size(*_COUNT, default=len(listed) if listed else None)
    if count > MAX_LAYERS:
        raise config.error(f"has {count} layers; at most {MAX_LAYERS} are supported")
    if listed is None:
        kinds = family.pattern.read(config, count)
        slides = any(Kind.SLIDING in kind for kind in kinds)
        if has_window(config) and not slides and "sliding_window" not in family.defaults:
            raise config.error("has a sliding_window, but no layer_types to say which layers it applies to")
    elif len(listed) == count or len(listed) == count + mtp_modules(config):
        kinds = listed[:count]
        own_lists = [key for key in family.pattern.keys.split() if isinstance(config.get(key), list)]
        if own_lists and family.pattern.read(config, count) != kinds:
            raise config.error(f"has {own_lists[0]} and layer_types, which disagree")
    else:
        raise config.error(f"lists {len(listed)} layer types for {count} layers")
    if config.get("use_sliding_window") is False and any(Kind.SLIDING in kind for kind in kinds):
        raise config.error("has sliding layers in layer_types, but use_sliding_window is false")
    if family.ends_with_full:
        kinds[-1] = Kind.FULL
    if family.shares_caches:
        shared = config.size("num_kv_shared_layers", default=0, least=0)
        kinds = [kind if layer < count - shared else Kind.NOTHING for layer, kind in enumerate(kinds)]
    return kinds


def mtp_modules(config: ModelConfig) -> int:
    """How many modules for multi-token prediction the checkpoint has."""
    return next((config.size(key, least=0) for key in _MODULES if config.get(key) is not None), 0)


def outer_mtp_keys(config: ModelConfig) -> dict[str, Any]:
    """The keys about MTP modules in the objects around a nested language model."""
    names = {key.partition(".")[0] for key in _MODULES}
    return {name: config.inherited(name) for name in names if config.inherited(name) is not None}


def draft_kinds(config: ModelConfig, family: Family, num_layers: int, num_drafts: int) -> list[Kind]:
    """The config's own list, repeated as needed, or else the family's kind."""
    if not num_drafts:
        return []
    listed = _listed(config, family, _DRAFT_LISTS) or (_listed(config, family, _LISTS) or [])[num_layers:]
    if not listed and family.draft is not None:
        return family.draft.read(config, num_drafts)
    cached = [kind for kind in listed if kind]
    if not cached or len(cached) > max(1, mtp_modules(config)):
        raise config.error(f"does not give one layer type for each MTP module, in {_DRAFT_LISTS[0]} or layer_types")
    return [cached[number % len(cached)] for number in range(num_drafts)]


def _listed(config: ModelConfig, family: Family, keys: tuple[str, ...]) -> list[Kind] | None:
    """The kinds that the keys list. Those that are set must agree."""
    lists = {}
    for key in keys:
        entries = config.sequence(key)
        if entries is not None:
            lists[key] = kinds_named(config, key, entries, {**LAYER_NAMES, **family.layer_names})
    if len({tuple(kinds) for kinds in lists.values()}) > 1:
        raise config.error(f"has {' and '.join(lists)}, which disagree")
    return next(iter(lists.values()), None)
