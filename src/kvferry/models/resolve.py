"""From a preset's name, a folder or a hub id to a Geometry."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvferry.models.checkpoint import PRESETS, load_config
from kvferry.models.dtypes import canonical_dtype
from kvferry.models.families import UNKNOWN, Family, family_of
from kvferry.models.geometry import Cache, CacheGroup, Geometry
from kvferry.models.layers import draft_kinds, layer_kinds, mtp_modules, outer_mtp_keys
from kvferry.models.model_config import ModelConfig
from kvferry.models.quantization import asked_dtype, has_unused_scales
from kvferry.models.rule import Kind, Layer
from kvferry.models.unknown_keys import refuse_unknown_draft_keys, refuse_unknown_keys

__all__ = ["PRESETS", "CacheOptions", "geometry_of", "load_config", "load_geometry"]


@dataclass(frozen=True)
class CacheOptions:
    """An engine's settings that change what is cached. `auto` takes the checkpoint's choice."""

    dtype: str = "auto"
    kv_dtype: str = "auto"
    """One of `dtypes.KvDtype`. Another name raises UsageError."""
    ssm_dtype: str = "auto"
    draft_layers: int = 0
    """Exactly so many draft layers, whatever the checkpoint has, as under TensorRT-LLM's `use_mtp_vanilla`."""
    windows: tuple[int, ...] = ()
    """A cap on each attention layer's window. The list repeats to cover all layers."""
    draft_tokens: int = 0
    """The draft length under multi-token prediction, or 0 without it. An engine runs the checkpoint's MTP modules in
    turn, so there is a draft layer for each module, up to this many. `Geometry.draft_layers` has the result."""


def load_geometry(model: str, options: CacheOptions | None = None) -> Geometry:
    return geometry_of(load_config(model), options)


def geometry_of(config: ModelConfig, options: CacheOptions | None = None) -> Geometry:
    """Raises UsageError, naming the keys, for a config whose cache is not understood."""
    options = options or CacheOptions()
    family = family_of(config)
    config = _as_family_reads(config, family)
    refuse_unknown_keys(config, family)

    dtype = config.dtype if options.dtype == "auto" else options.dtype
    ssm_dtype = options.ssm_dtype
    if ssm_dtype == "auto":
        ssm_dtype = config.float_dtype("mamba_ssm_cache_dtype", "mamba_ssm_dtype") or "float32"
    kv_dtype, source = _kv_dtype(config, options, dtype)

    kinds = layer_kinds(config, family)
    num_drafts = options.draft_layers
    if options.draft_tokens and not num_drafts:
        num_drafts = min(options.draft_tokens, mtp_modules(config))
    if num_drafts:
        refuse_unknown_draft_keys(config, family)
    groups: list[CacheGroup] = []
    for number, kind in enumerate(kinds + draft_kinds(config, family, len(kinds), num_drafts)):
        layer = Layer(number, kind, number >= len(kinds), dtype, kv_dtype, ssm_dtype)
        groups += _groups_of_layer(config, family, layer, options.windows)
    if not groups:
        raise config.error("has no layer with a cache")
    return Geometry(
        config.name,
        len(kinds),
        _merged(groups),
        config.architecture,
        bool(config.get("stand_in")),
        kv_dtype,
        source,
        (*config.notices, *_notices(config, family, options, num_drafts)),
        mtp_modules(config),
    )


def _as_family_reads(config: ModelConfig, family: Family) -> ModelConfig:
    """The config with the family's defaults and spellings, and without the keys that it ignores."""
    keys = {key: value for key, value in config.keys.items() if key not in family.ignores.split()}
    given = config.with_keys(keys)
    for usual, own in family.spellings.items():
        if given.get(usual) and given.get(own) and given.get(usual) != given.get(own):
            raise config.error(f"has {usual} = {given.get(usual)} and {own} = {given.get(own)}, which disagree")
    return config.with_keys({**family.defaults, **keys, **outer_mtp_keys(config)}, family.spellings)


def _kv_dtype(config: ModelConfig, options: CacheOptions, dtype: str) -> tuple[str, str]:
    """The attention caches' dtype, and what chose it."""
    if options.kv_dtype != "auto":
        return canonical_dtype(options.kv_dtype), "the settings"
    return asked_dtype(config) or (dtype, "the model's dtype")


def _groups_of_layer(
    config: ModelConfig, family: Family, layer: Layer, windows: tuple[int, ...]
) -> Iterator[CacheGroup]:
    if layer.kind & (Kind.FULL | Kind.SLIDING):
        if family.paged is None:
            raise config.error(f"has attention in layer {layer.number}, which {config.model_type} cannot have")
        caches = tuple(family.paged.read(config, layer))
        limits = [windows[layer.number % len(windows)]] if windows else []
        if Kind.SLIDING in layer.kind:
            limits.append(config.size("sliding_window"))
        if limits:
            window = max(1, min(limits) - 1)  # The next token is the last of its own window, so one fewer is cached.
            yield CacheGroup(f"window{window + 1}", caches, window)
        else:
            yield CacheGroup("full", caches)
        if family.history:
            yield from family.history.read(config, layer)
    if Kind.RECURRENT in layer.kind:
        if family.state is None:
            raise config.error(
                f"has recurrent layers in layer_types, whose state is not known for model_type {config.model_type}"
            )
        if caches := tuple(family.state.read(config, layer)):
            yield CacheGroup("state", caches, state=True)


def _merged(groups: list[CacheGroup]) -> tuple[CacheGroup, ...]:
    """One group for each name, the state last, with one cache for all the layers in which a role has one shape."""
    merged = []
    for name, first in {group.name: group for group in groups}.items():
        alike: dict[str, Cache] = {}
        for cache in (cache for group in groups if group.name == name for cache in group.caches):
            shape = repr(replace(cache, layers=()))
            earlier = alike[shape].layers if shape in alike else ()
            alike[shape] = replace(cache, layers=earlier + cache.layers)
        merged.append(replace(first, caches=tuple(alike.values())))
    return tuple(sorted(merged, key=lambda group: group.state))


def _notices(config: ModelConfig, family: Family, options: CacheOptions, num_drafts: int) -> Iterator[str]:
    if family.notice:
        yield f"warning: {family.notice}"
    if family is UNKNOWN:
        yield (
            f"the model_type of {config.name} ({config.model_type or 'none is given'}) is not known, "
            "so its cache follows from the usual meaning of its keys"
        )
    if options.draft_tokens and not num_drafts:
        yield f"warning: MTP is on, but {config.name} names no MTP module, so no draft cache is checked"
    if options.kv_dtype == "auto" and has_unused_scales(config):
        yield f"{config.name} has Quark's scales for an FP8 cache, which engines use only if the dtype is set to fp8"
