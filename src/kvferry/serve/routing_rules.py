"""Which settings of the routers and of conditional disaggregation apply, and why the others do not."""

from collections.abc import Iterator

from kvferry.deployment.description import Setting, Side
from kvferry.deployment.schema import Reader
from kvferry.serve.options import Options

_CONDITIONAL = "conditional_disagg_config"
_BY_CACHE = {"type", "use_tokens", "tokens_per_block", "max_sessions", "load_cap", "max_batch_size"}
_APPLIED = {
    "round_robin": {"type", "max_sessions"},
    "load_balancing": {"type", "max_sessions", "use_tokens"},
    "kv_cache_aware": _BY_CACHE | {"load_weight"},
    "conversation": _BY_CACHE | {"match_threshold", "hash_skip_count"},
}
_TOKENIZER_KEYS = ("use_token_ids", "custom_tokenizer", "tokenizer_dir", "model_path", "use_harmony")


def is_routing_key(key: str) -> bool:
    return key.partition(".")[0] in ("router", _CONDITIONAL)


def check_routing(reader: Reader, options: Options) -> Iterator[str]:
    """Yields notices. What is refused goes to `reader`."""
    for side in options.own_sides:
        for key, setting in side.settings.items():
            if key.startswith("router.") and (reason := _why_not_applied(side, key.removeprefix("router."), setting)):
                yield f"{setting.path} is not applied: {reason}"
        obstacle = _cache_obstacle(options, side)
        if obstacle and side.servers.router.routes_by_cache:
            yield f"the {side.role} workers' {side.servers.router.type} router may save no prefill: {obstacle}"
    if options.deployment.service.conditional_disagg_config:
        yield from _check_conditional(reader, options)


def _why_not_applied(side: Side, key: str, setting: Setting) -> str | None:
    router = side.servers.router
    if key in _APPLIED[router.type]:
        return None
    if router.routes_by_cache and key == "track_routed_blocks":
        return None if router.track_routed_blocks else "the router reads no KV events, so it tracks what it has routed"
    if router.routes_by_cache and key in _TOKENIZER_KEYS:
        return "the router compares prompts as clients send them, and does not tokenize"
    if router.type == "conversation" and setting.known and key.startswith(("new_conversation_", "max_content_")):
        return "a new conversation follows a prefix by match_threshold, unless that worker has had its share"
    return f"the {router.type} router has no such setting"


def _check_conditional(reader: Reader, options: Options) -> Iterator[str]:
    generation = options.deployment.sides["generation"]
    if not options.disaggregated:
        yield f"{_CONDITIONAL} is not applied: with no context servers, every request stays on its generation worker"
    elif not generation.servers.router.routes_by_cache:
        reader.error(
            _CONDITIONAL,
            "needs to know what each generation worker has cached; "
            "set generation_servers.router.type to kv_cache_aware or conversation",
        )
    elif _engine_of(options, generation) == "sglang":
        reader.error(_CONDITIONAL, "an SGLang decode server prefills nothing itself; remove it, or use --engine vllm")
    elif obstacle := _cache_obstacle(options, generation):
        yield f"max_local_prefill_length counts the whole prompt: {obstacle}"


def _engine_of(options: Options, side: Side) -> str | None:
    """None where another command starts the side's workers, and the deployment does not say with what."""
    if not options.attach and side in options.own_sides:
        return options.engine
    return side.ENGINE.lower() if side.ENGINE in ("vLLM", "SGLang") else None


def _cache_obstacle(options: Options, side: Side) -> str | None:
    """Why a request cannot count on the prefix that its worker has seen, as far as the deployment tells."""
    engine, servers = _engine_of(options, side), side.servers
    if engine == "transformers":
        return "the transformers engine keeps no prefix cache"
    if not servers.kv_cache_config.enable_block_reuse:
        return "the workers' prefix cache is off"
    is_sglang_decode = engine == "sglang" and side.role == "generation" and options.disaggregated
    if is_sglang_decode and "kv_cache_config.enable_block_reuse" not in side.settings:
        return "an SGLang decode server keeps prefixes only with kv_cache_config.enable_block_reuse"
    if side.num_dp_groups > 1 or (servers.enable_attention_dp and servers.tensor_parallel_size > 1):
        return "each data-parallel group has a cache of its own, and the engine chooses the group"
    return None
