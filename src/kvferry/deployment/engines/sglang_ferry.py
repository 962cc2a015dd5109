"""The rules and settings of an SGLang server with `--disaggregation-transfer-backend kvferry`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from kvferry.config import TransceiverConfig, read_model_identity
from kvferry.deployment.description import Problems, Setting
from kvferry.deployment.engines.flags import spelled
from kvferry.deployment.engines.sglang_flags import SglangFlags
from kvferry.deployment.model import Model
from kvferry.deployment.schema import Reader, same
from kvferry.deployment.section import Section
from kvferry.deployment.serving_keys import CacheTransceiver
from kvferry.errors import UsageError
from kvferry.sglang_settings import VARIABLE, read_variable

_STAGING_VARIABLE = "SGLANG_DISAGG_STAGING_BUFFER"
_KEYS_FOLLOWED = ("backend", "nixl_plugin", "timeout_s", "staging_mb", "allowed_sources")
_REFUSED_FLAGS = {
    "max_ep_size": "the ranks of an instance are fixed",
    "enable_memory_saver": "peers map the pool",
    "enable_pd_role_switch": "a rank keeps its role",
    "enable_unified_memory": "it cannot move those pages",
    "disaggregation_enable_kv_checksum": f"set checksums in {VARIABLE}",
}


def startup_problems(flags: SglangFlags, settings: Mapping[str, Setting], role: str, model: Model) -> Problems:
    """By flag. These are the refusals of `engines/sglang`, which cannot be imported without SGLang."""
    if role == "context" and flags.dp_size > 1:
        yield "dp_size", "kvferry does not support it on prefill: use --attn-dp-size, or a server for each replica"
    for name, size in (("attn_cp_size", flags.attn_cp_size), ("dcp_size", flags.dcp_size)):
        if size > 1:
            yield name, "kvferry does not support context parallelism in SGLang"
    for name, reason in _REFUSED_FLAGS.items():
        setting = settings.get(spelled(name))
        if setting and setting.value is not None and not same(setting.value, False):
            yield name, f"kvferry does not support it: {reason}"
    if model.is_compressed or (model.has_indexer and not model.has_mla):
        yield "disaggregation_transfer_backend", "kvferry cannot move SGLang's pool of this model"
    if model.geometry.kv_dtype == "nvfp4":
        yield "kv_cache_dtype", "kvferry cannot move SGLang's FP4 pools"


def transceiver(reader: Reader, section: Section) -> CacheTransceiver:
    """From the variables that are written for the side. What the server would refuse of them goes to `reader`."""
    if section.environment.get(_STAGING_VARIABLE, "").lower() in ("true", "1", "yes", "y", "on"):
        reader.error(f"{section.path} {_STAGING_VARIABLE}", "kvferry does not support it: it stages by itself")
    block = CacheTransceiver(backend="auto")
    try:
        given = read_variable(section.environment)
    except UsageError as error:
        reader.error(section.path, str(error))
        return block
    try:
        config = TransceiverConfig(**{key: given[key] for key in _KEYS_FOLLOWED if key in given})
        model_identity = read_model_identity(given)
    except UsageError as error:
        reader.error(f"{section.path} {VARIABLE}", str(error))
        return block
    return replace(
        block,
        backend=cast(Any, config.backend),  # it may be another package's
        nixl_plugin=given.get("nixl_plugin"),
        model_identity=model_identity,
        allowed_sources=None if config.allowed_sources is None else tuple(config.allowed_sources),
        kv_transfer_timeout_ms=max(1, round(config.timeout_s * 1000)),
        kv_cache_bounce_size_mb=given.get("staging_mb", 0),
    )


def mixing_obstacle(model: Model) -> str | None:
    """Why the model's cache cannot cross between SGLang and another engine."""
    kinds = {
        "recurrent state": model.has_state,
        "a sliding window": any(group.window for group in model.geometry.groups),
        "a sparse or compressed cache": model.has_indexer or model.is_compressed,
    }
    found = " and ".join(kind for kind, is_there in kinds.items() if is_there)
    if not found:
        return None
    return f"the model has {found}, and only full attention and MLA cross between SGLang and another engine"
