"""Sorts a deployment's settings into those that are applied, those that only tune speed, and errors."""

from collections.abc import Iterator
from typing import cast, get_args

from kvferry import sglang_settings
from kvferry.deployment.description import ROLES, Side
from kvferry.deployment.engines.flags import ModelDtype, float_dtype
from kvferry.deployment.engines.trtllm import repeats_sparse_attention
from kvferry.deployment.nixl_plugin import PLUGIN_VARIABLE
from kvferry.deployment.schema import Reader
from kvferry.models.dtypes import KvDtype, canonical_dtype
from kvferry.models.geometry import Geometry
from kvferry.models.resolve import CacheOptions, geometry_of
from kvferry.serve.options import Options
from kvferry.serve.plan import ENGINES
from kvferry.serve.routing_rules import check_routing, is_routing_key

_FRONT_END = {
    "model", "hostname", "port", "max_retries", "schedule_style", "num_instances", "urls", "revision",
    "trust_remote_code", "served_model_name",
}  # fmt: skip
_TRANSFER = {
    "cache_transceiver_config.backend", "cache_transceiver_config.transceiver_runtime",
    "cache_transceiver_config.kv_transfer_timeout_ms", "cache_transceiver_config.kv_cache_bounce_size_mb",
    "cache_transceiver_config.nixl_plugin", "cache_transceiver_config.model_identity",
    "cache_transceiver_config.allowed_sources",
}  # fmt: skip
_REFUSED = {
    "bounded_replay_on_generation": "no engine replays a tail; remove it",
    "disagg_cluster": "workers are not discovered; list them under urls, and use --attach",
    "disagg_coordinator_url": "there is no coordinator; remove it",
    "allow_request_chat_template": "the model's own chat template is always used; remove it",
    "chat_template": "put the template in the model's folder, or give vLLM or SGLang --chat-template after --",
    "internal_request_auth_key": "workers are guarded by --api-key and transfers by KVFERRY_KEY; use those",
    "tokenizer": "the model's own tokenizer is always used; put the one you want in the model's folder",
}
_WINDOWS = "kv_cache_config.max_attention_window"
_SPARSE = "sparse_attention_config"
_NOT_THE_MODELS_OWN = "no engine has it, and it does not just repeat the model's config.json; remove it"
_REFUSED_IN_WORKERS = {
    _WINDOWS: _NOT_THE_MODELS_OWN,
    _SPARSE: _NOT_THE_MODELS_OWN,
    "kv_cache_config.sink_token_length": "it changes results, and no engine has it; remove it",
    "model_kwargs": "the checkpoint's config.json is loaded as it is; change it there",
    "quant_config": "the checkpoint is loaded as it is; name a quantized one",
    "load_format": "the checkpoint's weights are always loaded; remove it",
    "enable_lora": "the front end serves no adapters; merge the adapter into the model",
    "lora_config": "the front end serves no adapters; merge the adapter into the model",
    "guided_decoding_backend": "vLLM and SGLang choose their own, and the transformers engine has none; remove it",
    "reasoning_parser": "each engine has names of its own: give vLLM or SGLang --reasoning-parser after --",
    "env_overrides": "set these in the environment of kvferry serve, which the workers inherit",
}
_REFUSED_FLAGS = {
    "--api-key": "internal_request_auth_key",
    "--chat-template": "chat_template",
    "--tokenizer": "tokenizer",
    "--tokenizer-path": "tokenizer",
    "--hf-overrides": "model_kwargs",
    "--json-model-override-args": "model_kwargs",
    "--quantization": "quant_config",
    "--enable-lora": "enable_lora",
    "--lora-modules": "lora_config",
    "--lora-paths": "lora_config",
    "--reasoning-parser": "reasoning_parser",
}
"""A flag of vLLM or SGLang, and the key above that is refused for the same reason."""
_EQUAL_ON_BOTH_SIDES = ("dtype", "kv_cache_config.dtype", "kv_cache_config.mamba_ssm_cache_dtype")
_OFF = ("{}", "none", "", "0", "false", "no", "off", "auto")
_VARIABLES_READ = ("VLLM_PP_LAYER_PARTITION", "SGLANG_PP_LAYER_PARTITION", "TRTLLM_USE_", PLUGIN_VARIABLE)


def validate(options: Options) -> list[str]:
    """The notices to print at start-up. Raises one UsageError that lists all that cannot be honoured."""
    deployment, reader = options.deployment, Reader()
    not_applied: set[str] = set()
    for side in options.own_sides:
        not_applied |= _sort_settings(reader, options, side)
        if options.attach and not side.servers.urls:
            reader.error(f"{side.role}_servers.urls", "is missing, and --attach needs the address of every worker")
    notices = list(check_routing(reader, options))
    if options.disaggregated and not options.attach:
        notices += _compare_sides(reader, options)
        if options.deployment_arguments:
            notices += deployment.backend_notices
        notices += deployment.plugin_notices
    if options.engine != "transformers" and not options.attach:
        notices += ENGINES[options.engine].check_commands(reader, options)
    reader.finish(deployment.source)

    notices += deployment.notices
    if deployment.missing_settings and not options.attach:
        notices.append(deployment.missing_settings)
    variables = {name for side in options.own_sides for name in side.environment if name != side.plugin_variable}
    if options.engine == "sglang" and options.disaggregated:
        variables.discard(sglang_settings.VARIABLE)
    not_set = sorted(name for name in variables if not name.startswith(_VARIABLES_READ))
    if not_set and not options.attach:
        notices.append(f"the workers inherit the environment of kvferry serve, and do not get: {', '.join(not_set)}")
    is_generation_first = deployment.service.schedule_style == "generation_first"
    if is_generation_first and (options.engine == "sglang" or not options.disaggregated):
        not_applied.add("schedule_style")
    if not_applied:
        whose = "left to the attached workers" if options.attach else f"not applied by the {options.engine} engine"
        notices.append(f"{whose}: {', '.join(sorted(not_applied))}")
    return list(dict.fromkeys(notices))


def _sort_settings(reader: Reader, options: Options, side: Side) -> set[str]:
    """The names of a side's settings that are not applied. Those that are refused go to `reader`."""
    engine = ENGINES[options.engine]
    refused = _REFUSED | dict(_refused_values(options, side))
    applied, exempt = set(_FRONT_END), set()
    if not options.attach:
        refused |= _REFUSED_IN_WORKERS | dict(engine.refused_keys(side))
        applied |= engine.applied_keys(options, side)
        if options.disaggregated:
            applied |= _TRANSFER
        exempt = set(_keys_that_repeat_the_model(options, side))
    exempt |= options.api_flags(side).keys()
    not_applied = set()
    for key, setting in options.settings(side.role).items():
        if key in exempt or is_routing_key(key):
            continue
        reason = refused.get(_REFUSED_FLAGS.get(key, key))
        if reason and str(setting.value).lower() not in _OFF:
            reader.error(setting.path, reason)
        elif key not in applied or not setting.known:
            not_applied.add(setting.name)
    return not_applied


def _refused_values(options: Options, side: Side) -> Iterator[tuple[str, str]]:
    """Keys that are refused only for the value that they have, whatever the engine."""
    servers, role = side.servers, side.role
    shared_urls = set(servers.urls) & set(options.deployment.context.urls)
    if role == "generation" and shared_urls:
        yield "urls", f"{min(shared_urls)} is also a context server; give each worker a port of its own"
    if str(options.value(role, "max_beam_width")) != "1":
        yield "max_beam_width", "the front end has no beam search; set it to 1"
    if not isinstance(options.value(role, "served_model_name"), str | None):
        yield "served_model_name", "must be one name"
    if servers.context_parallel_size > 1 and not options.attach:
        yield "context_parallel_size", "no engine is started with it; set it to 1, and raise tensor_parallel_size"
    if options.value(role, "--load-format") == "dummy" and not options.attach:
        yield "--load-format", _REFUSED_IN_WORKERS["load_format"]


def _keys_that_repeat_the_model(options: Options, side: Side) -> Iterator[str]:
    """Those that would change results, but here only say what the model does anyway."""
    if _WINDOWS in side.settings and _repeats_windows(options, side):
        yield _WINDOWS
    sparse = side.settings.get(_SPARSE)
    if sparse and options.model_config and repeats_sparse_attention(sparse.value, options.model_config):
        yield _SPARSE


def _repeats_windows(options: Options, side: Side) -> bool:
    """A window that holds the longest request is no window."""
    longest = side.servers.max_seq_len
    if longest and min(side.servers.kv_cache_config.max_attention_window) >= longest:
        return True
    model = options.model_of(side)
    if model is None:
        return False
    longest = min(filter(None, (longest, model.max_length)), default=None)
    capped = geometry_of(model.config, CacheOptions(windows=side.servers.kv_cache_config.max_attention_window))
    return _windows(capped, longest) == _windows(geometry_of(model.config), longest)


def _windows(geometry: Geometry, longest: int | None) -> set[tuple[int, int]]:
    """Each layer whose window is shorter than the longest request, with that window."""
    windows: set[tuple[int, int]] = set()
    for group in geometry.groups:
        if group.window and (longest is None or group.window + 1 < longest):
            windows |= {(layer, group.window) for cache in group.caches for layer in cache.layers}
    return windows


def _compare_sides(reader: Reader, options: Options) -> Iterator[str]:
    """Refuses settings that differ between the sides, or gives a notice where `auto` may come to the same."""
    stated = [options.model_identity(role) for role in ROLES]
    revisions = [options.value(role, "revision") or "main" for role in ROLES]
    if stated[0] != stated[1]:
        reader.error("cache_transceiver_config.model_identity", "differs between the sides; give both the same")
    elif stated[0] is None and revisions[0] != revisions[1]:
        yield (
            f"revision is {revisions[0]} on context and {revisions[1]} on generation: no cache can move unless they "
            "have the same config and weights, or both sides state one model_identity"
        )
    for key in _EQUAL_ON_BOTH_SIDES:
        context, generation = (_comparable(options.value(role, key)) for role in ROLES)
        if context == generation:
            continue
        differs = f"is {context} on context and {generation} on generation"
        if "auto" in (context, generation):
            yield f"{key} {differs}: no cache can move unless these come to the same"
        else:
            reader.error(key, f"{differs}, so no cache could move; give both the same")


def _comparable(value: object) -> str:
    name = str(value or "auto")
    if name in get_args(ModelDtype):
        return float_dtype(cast(ModelDtype, name))
    return canonical_dtype(name) if name in get_args(KvDtype) else name
