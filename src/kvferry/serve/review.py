"""Sorts a serving file's settings into those that are applied, those that only tune speed, and errors."""

from collections.abc import Iterator

from kvferry.deployment.schema import Reader
from kvferry.deployment.serving_keys import Servers
from kvferry.serve import transformers_engine, vllm_engine
from kvferry.serve.options import ROLES, Options

_FRONT_END = {
    "model", "hostname", "port", "max_retries", "schedule_style", "num_instances", "urls", "router.type",
    "router.use_tokens", "revision", "trust_remote_code", "served_model_name",
}  # fmt: skip
_TRANSFER = {
    "cache_transceiver_config.backend", "cache_transceiver_config.transceiver_runtime",
    "cache_transceiver_config.kv_transfer_timeout_ms", "cache_transceiver_config.kv_cache_bounce_size_mb",
}  # fmt: skip
_REFUSED = {
    "bounded_replay_on_generation": "neither engine replays a tail; remove it",
    "disagg_cluster": "workers are not discovered; list them under urls, and use --attach",
    "disagg_coordinator_url": "there is no coordinator; remove it",
    "allow_request_chat_template": "the model's own chat template is always used; remove it",
    "chat_template": "the model's own chat template is always used; put the one you want in the model's folder",
    "internal_request_auth_key": "workers are guarded by --api-key and transfers by KVFERRY_KEY; use those",
    "tokenizer": "the model's own tokenizer is always used; put the one you want in the model's folder",
}
_REFUSED_IN_WORKERS = {
    "kv_cache_config.max_attention_window": "it changes results, and neither engine has it; remove it",
    "kv_cache_config.sink_token_length": "it changes results, and neither engine has it; remove it",
    "sparse_attention_config": "it changes results, and neither engine has it; remove it",
    "model_kwargs": "the checkpoint's config.json is loaded as it is; change it there",
    "quant_config": "the checkpoint is loaded as it is; name a quantized one",
    "load_format": "the checkpoint's weights are always loaded; remove it",
    "enable_lora": "the front end serves no adapters; merge the adapter into the model",
    "lora_config": "the front end serves no adapters; merge the adapter into the model",
    "guided_decoding_backend": "the front end has no guided decoding; remove it",
    "reasoning_parser": "the front end does not separate reasoning from the answer; remove it",
    "env_overrides": "set these in the environment of kvferry serve, which the workers inherit",
}
_ALIKE = ("dtype", "kv_cache_config.dtype", "kv_cache_config.mamba_ssm_cache_dtype", "revision")
_OFF = ("{}", "none", "", "0", "false", "no", "off", "auto")


def review(options: Options) -> list[str]:
    """The notices to print at start-up. Raises one UsageError that lists all that cannot be honoured."""
    engine = vllm_engine if options.engine == "vllm" else transformers_engine
    problems, idle = Reader(), set()
    service = options.deployment.service
    if service.conditional_disagg_config:
        problems.error("conditional_disagg_config", "conditional disaggregation is not supported; remove it")
    for role, servers in options.sections.items():
        refused = _REFUSED | dict(_section_problems(options, role, servers))
        applied = _FRONT_END
        if not options.attach:
            refused |= _REFUSED_IN_WORKERS | dict(engine.problems(servers))
            applied = applied | engine.applied(options, servers) | (_TRANSFER if options.disaggregated else set())
        for key, (path, value) in options.written(role).items():
            if key in refused and str(value).lower() not in _OFF:
                problems.error(path, refused[key])
            elif key not in applied:
                idle.add(path.removeprefix(f"{role}_servers."))
        if options.attach and not servers.urls:
            problems.error(f"{role}_servers.urls", "is missing, and --attach needs the address of every worker")
    doubts = []
    for key in _ALIKE if options.disaggregated and not options.attach else ():
        context, generation = (str(options.value(role, key) or "auto") for role in ROLES)
        if context != generation:
            differs = f"is {context} on context and {generation} on generation"
            if "auto" in (context, generation):
                doubts.append(f"{key} {differs}: no cache can move unless these come to the same")
            else:
                problems.error(key, f"{differs}, so no cache could move; give both the same")
    problems.finish(options.config or "the configuration")

    notices = list(
        options.deployment.notices if options.config and options.disaggregated and not options.attach else ()
    )
    if service.schedule_style == "generation_first" and (options.engine == "vllm" or not options.disaggregated):
        idle.add("schedule_style")
    if idle and options.attach:
        notices.append(f"left to the attached workers: {', '.join(sorted(idle))}")
    elif idle:
        notices.append(f"not applied by the {options.engine} engine: {', '.join(sorted(idle))}")
    return doubts + notices


def _section_problems(options: Options, role: str, servers: Servers) -> Iterator[tuple[str, str]]:
    if servers.router.type not in ("round_robin", "load_balancing"):
        yield "router.type", f"the {servers.router.type} router is not supported; use round_robin or load_balancing"
    if role == "generation" and (both := set(servers.urls) & set(options.deployment.context.urls)):
        yield "urls", f"{min(both)} is also a context server; give each worker a port of its own"
    if str(options.value(role, "max_beam_width")) != "1":
        yield "max_beam_width", "the front end has no beam search; set it to 1"
    if not isinstance(options.value(role, "served_model_name"), str | None):
        yield "served_model_name", "must be one name"
    if servers.context_parallel_size > 1 and not options.attach:
        yield "context_parallel_size", "neither engine is started with it; set it to 1, and raise tensor_parallel_size"
