"""From a preset's name, a folder or a hub id to a Geometry."""

import difflib
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from kvferry.errors import UsageError
from kvferry.models.attention import attention_caches, compressed_groups
from kvferry.models.dtypes import canonical_dtype
from kvferry.models.geometry import CacheGroup, Geometry
from kvferry.models.layer_kinds import Kind, layer_kinds
from kvferry.models.model_config import ModelConfig
from kvferry.models.recurrent import recurrent_caches

PRESETS: dict[str, dict[str, Any]] = json.loads(files(__package__).joinpath("presets.json").read_text())
_MAX_BYTES = 10_000_000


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


def load_config(model: str) -> ModelConfig:
    path = Path(model).expanduser() if model.startswith("~/") else Path(model)
    try:
        if (path / "config.json").is_file():
            path /= "config.json"
        elif model.lower() in PRESETS:
            return ModelConfig(model.lower(), PRESETS[model.lower()])
        elif path.is_dir():
            raise UsageError(f"the folder {model} has no config.json")
        elif not path.is_file():
            path = _download(model)
        if path.stat().st_size > _MAX_BYTES:
            raise UsageError(f"{path} is too large to be a config.json")
        document = json.loads(path.read_bytes())
    except UsageError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read the config.json of {model[:200]}: {error}") from None
    return ModelConfig(model, document)


def geometry_of(config: ModelConfig, options: CacheOptions | None = None) -> Geometry:
    options = options or CacheOptions()
    dtype = config.dtype if options.dtype == "auto" else options.dtype
    if options.kv_dtype != "auto":
        kv_dtype, source = canonical_dtype(options.kv_dtype), "the settings"
    elif config.cache_quantisation:
        kv_dtype, source = config.cache_quantisation, "quantization_config in config.json"
    else:
        kv_dtype, source = dtype, "the model's dtype"
    modules = config.get("num_nextn_predict_layers", "mtp_num_hidden_layers") or 1
    num_drafts = options.draft_layers or min(options.draft_tokens, modules)
    kinds = layer_kinds(config)
    compressed = config.model_type == "deepseek_v4"
    drafts = [Kind.SLIDING if compressed else Kind.FULL] * num_drafts
    by_window: dict[int | None, list[int]] = defaultdict(list)
    for layer, kind in enumerate(kinds + drafts):
        limits = [options.windows[layer % len(options.windows)]] if options.windows else []
        if Kind.SLIDING in kind:
            limits.append(config.size("sliding_window", "attention_chunk_size"))
        if kind & (Kind.FULL | Kind.SLIDING):
            # The next token is the last of its own window, so one token fewer is cached.
            by_window[max(1, min(limits) - 1) if limits else None].append(layer)
    groups = [
        CacheGroup(f"window{window + 1}" if window else "full", attention_caches(config, tuple(held), kv_dtype), window)
        for window, held in by_window.items()
    ]
    if compressed:
        groups += compressed_groups(config, len(kinds), kv_dtype)
    if recurrent := tuple(layer for layer, kind in enumerate(kinds) if Kind.RECURRENT in kind):
        ssm_dtype = "float32" if options.ssm_dtype == "auto" else options.ssm_dtype
        groups.append(CacheGroup("state", recurrent_caches(config, recurrent, dtype, ssm_dtype), state=True))
    if not groups:
        raise config.error("has no layer with a cache")
    stand_in = bool(config.get("stand_in"))
    return Geometry(config.name, len(kinds), tuple(groups), config.architecture, stand_in, kv_dtype, source)


def _download(model: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        raise _not_found(model, "it is not a preset, a folder or a hub id (owner/name)")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise _not_found(model, "it is not a folder, and hub ids need `pip install huggingface_hub`") from None
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # The hub client raises its HTTP library's errors as well as its own.
        raise _not_found(model, f"it is not a folder, and the hub gave no config ({type(error).__name__})") from None


def _not_found(model: str, why: str) -> UsageError:
    letters = re.sub(r"[\W_]", "", model.lower())
    inside = [name for name in PRESETS if re.sub(r"\W", "", name) in letters]
    near = sorted(inside, key=len, reverse=True) or difflib.get_close_matches(model.lower().split("/")[-1], PRESETS, 1)
    hint = f" Did you mean the preset {near[0]}?" if near else ""
    return UsageError(f"cannot find the model {model!r}: {why}.{hint} The presets are {', '.join(PRESETS)}.")
