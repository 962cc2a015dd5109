"""Where a checkpoint asks for a quantised cache."""

import re
from collections.abc import Iterator
from typing import Any

from kvferry.errors import UsageError
from kvferry.models.model_config import ModelConfig

QUANT_FILE = "hf_quant_config.json"
_KEYS = ("kv_cache_quant_algo", "kv_cache_scheme")
_CONFIG_SECTIONS = ("quantization_config", "compression_config", "quantization")
_ABOUT_THE_CACHE = re.compile(r"(^|_)kv(_|$)")
_QUARK_KEYS = ("kv_cache_quant_config", "kv_cache_post_rope", "kv_cache_group", "min_kv_scale")
_NAMES = ("fp8", "nvfp4")
_NVFP4_GROUP = 16
_NOT_QUANTISED = ("none", "no_quant", "auto")
_ADVICE = "so the cache's dtype must be set, not auto"


def asked_dtype(config: ModelConfig) -> tuple[str, str] | None:
    """`fp8` or `nvfp4`, and the key and file that ask for it. None if nothing does.

    Raises UsageError if the request is not understood, or two of them disagree.
    """
    asked: dict[str, str] = {}
    for where, section in _sections(config):
        for key, value in section.items():
            if not _ABOUT_THE_CACHE.search(key) or key in _QUARK_KEYS:
                continue
            if not value or str(value).lower() in _NOT_QUANTISED:
                continue
            dtype = _dtype(value) if key in _KEYS else None
            if dtype is None:
                raise UsageError(f"{config.name} has {key} = {value!r:.80} in {where}, which is not known, {_ADVICE}")
            asked.setdefault(dtype, f"{key} in {where}")
    if len(asked) > 1:
        both = " and ".join(f"{dtype} by {source}" for dtype, source in asked.items())
        raise UsageError(f"{config.name} asks for {both}, {_ADVICE}")
    return next(iter(asked.items()), None)


def has_unused_scales(config: ModelConfig) -> bool:
    """Whether this is a Quark checkpoint with FP8 cache scales, which engines use only when told to."""
    exports = [section.get("export") for _, section in _sections(config)]
    return any(isinstance(export, dict) and export.get("kv_cache_group") for export in exports)


def _sections(config: ModelConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    places = [(QUANT_FILE, config.quant_document)]
    for level in config.levels:
        places += [(f"config.json's {key}", level.get(key)) for key in _CONFIG_SECTIONS]
    for where, section in places:
        if section is None:
            continue
        if not isinstance(section, dict) or not isinstance(section.get("quantization", {}), dict):
            raise UsageError(f"{where} of {config.name}, and any `quantization` in it, must be a JSON object")
        yield where, section
        yield where, section.get("quantization", {})


def _dtype(value: Any) -> str | None:
    if not isinstance(value, dict):
        name = str(value).strip().lower()
        return name if name in _NAMES else None
    if value.get("type", "float") != "float":
        return None
    # Other groups of values, such as MXFP4's, have another number of scales.
    if value.get("num_bits") == 8 and value.get("group_size") is None:
        return "fp8"
    if value.get("num_bits") == 4 and value.get("group_size") in (None, _NVFP4_GROUP):
        return "nvfp4"
    return None
