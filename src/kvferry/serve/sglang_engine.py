"""A side of a deployment, as SGLang's own flags."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import attrgetter

from kvferry.deployment.description import Side
from kvferry.deployment.engines import sglang
from kvferry.deployment.formats.command_line import section_of_command
from kvferry.deployment.schema import Reader
from kvferry.deployment.serving_keys import Servers
from kvferry.errors import UsageError
from kvferry.host_port import join_host_port
from kvferry.models.dtypes import canonical_dtype
from kvferry.serve.http import bind
from kvferry.serve.options import STEP_TIMEOUT_S, Options
from kvferry.serve.planned import Planned, executable
from kvferry.sglang_settings import BACKEND, VARIABLE, read_variable

_PORT_FLAG = "--disaggregation-bootstrap-port"

_VARIABLES = {
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",  # or each probe runs the model, and takes a second
    "SGLANG_RETURN_ORIGINAL_LOGPROB": "1",  # before the temperature, as in the other engines
}
_VALUES = {
    "dtype": "--dtype",
    "max_seq_len": "--context-length",
    "kv_cache_config.tokens_per_block": "--page-size",
    "kv_cache_config.max_tokens": "--max-total-tokens",
    "kv_cache_config.mamba_ssm_cache_dtype": "--mamba-ssm-dtype",
}
"""Keys of `Servers`, each with the flag that takes its value."""
_AS_WRITTEN = {"revision": "--revision", "stream_interval": "--stream-interval"} | {
    flag: flag
    for flag in (
        "--attention-backend", "--prefill-attention-backend", "--decode-attention-backend", "--device",
        "--max-prefill-tokens", "--max-total-tokens", "--mem-fraction-static",
    )
}  # fmt: skip
"""The same for settings that `Servers` has no field for."""
_SWITCHES_AS_WRITTEN = ("--disable-overlap-schedule", "--disable-radix-cache", "--sleep-on-idle")
_CACHE_DTYPES = {"bfloat16": "bf16", "fp8": "fp8_e4m3", "fp8_e5m2": "fp8_e5m2", "nvfp4": "nvfp4"}
_REUSE = "kv_cache_config.enable_block_reuse"

_Flags = dict[str, list[object]]
"""Each flag with its values."""


def refused_keys(side: Side) -> Iterator[tuple[str, str]]:
    """The keys that SGLang cannot honour, each with the way out."""
    servers = side.servers
    num_ranks = _tp_size(side)
    if num_ranks % _ep_size(side):
        yield "moe_expert_parallel_size", f"SGLang needs it to divide a stage's {num_ranks} ranks"
    if side.role == "context" and _num_replicas(side) > 1:
        yield "data_parallel_size", "a prefill server has one bootstrap port; use --attn-dp-size, or more workers"
    if _cache_dtype(servers) is None:
        yield "kv_cache_config.dtype", "SGLang's cache has the model's dtype, or is bf16, fp8, fp8_e5m2 or nvfp4"
    if isinstance(side, sglang.SglangSide) and side.flags.attn_cp_size > 1:
        yield "--attn-cp-size", "no engine is started with context parallelism; set it to 1"


def applied_keys(options: Options, side: Side) -> set[str]:
    keys = {
        *_VALUES, *_AS_WRITTEN, *_SWITCHES_AS_WRITTEN, _REUSE, "kv_cache_config.dtype", "max_batch_size",
        "max_num_tokens", "enable_chunked_prefill", "disable_overlap_scheduler", "tensor_parallel_size",
        "pipeline_parallel_size", "pp_partition", "context_parallel_size", "enable_attention_dp",
        "moe_expert_parallel_size", "use_cuda_graph", "cuda_graph_config.batch_sizes",
        "cuda_graph_config.max_batch_size", "--enable-dp-attention",
    }  # fmt: skip
    if side.ENGINE in ("vLLM", "SGLang"):
        keys.add("data_parallel_size")
    if options.disaggregated:
        keys.add("--disaggregation-mode")
        if _names_kvferry(side):
            keys.add("--disaggregation-transfer-backend")
    if side.servers.mtp_draft_len:
        keys |= {f"speculative_config.{key}" for key in ("decoding_type", "num_nextn_predict_layers", "max_draft_len")}
    return keys


def plan_worker(options: Options, role: str, host: str, port: int, dry_run: bool) -> Planned:
    variables, arguments = command(options, role, host, port)
    reservations = []
    if role == "context" and not _has_bootstrap_port(options):
        reservations = [] if options.kv_port else [bind("127.0.0.1" if dry_run else host, 0)]
        arguments += [_PORT_FLAG, str(options.kv_port or reservations[0].getsockname()[1])]
    if not dry_run:
        arguments[0] = executable("sglang")
        if options.api_key:
            arguments.append(f"--api-key={options.api_key}")
    return Planned(role, join_host_port(host, port), arguments, variables, reservations)


def command(options: Options, role: str, host: str, port: int) -> tuple[dict[str, str], list[str]]:
    """The environment variables and the arguments that start one worker, but for what `plan_worker` adds."""
    side = options.deployment.sides[role]
    arguments = ["--model-path", options.model, "--host", host, "--port", str(port)]
    arguments += ["--incremental-streaming-output", "--log-level-http", "warning", "--sampling-defaults", "openai"]
    if options.step_timeout_s != STEP_TIMEOUT_S:
        arguments += ["--watchdog-timeout", str(options.step_timeout_s)]
    flags, _ = _fitted_flags(options, side)
    for flag, values in flags.items():
        arguments += [flag, *map(str, values)]
    for flag, given in options.api_flags(side).items():
        if given:
            arguments += [flag, str(given)]
    variables = dict(_VARIABLES)
    if side.servers.pp_partition:
        variables["SGLANG_PP_LAYER_PARTITION"] = ",".join(map(str, side.servers.pp_partition))
    if options.disaggregated:
        arguments += ["--disaggregation-mode", sglang.MODES[role], "--disaggregation-transfer-backend", BACKEND]
        variables[VARIABLE] = json.dumps(_transfer_settings(options, side, host))
    return variables, ["sglang", "serve", *arguments, *options.engine_arguments]


def check_commands(reader: Reader, options: Options) -> list[str]:
    """Reads each side's command back, and applies SGLang's rules. Returns notices; what it refuses goes to `reader`."""
    notices = []
    for side in options.own_sides:
        _, changes = _fitted_flags(options, side)
        notices += [f"{side.role}: {change}" for change in changes]
        variables, arguments = command(options, side.role, "127.0.0.1", 1)
        section = section_of_command(side.role, arguments)
        started = sglang.read(reader, replace(section, path=f"{side.path}, as SGLang's", environment=variables))
        model = options.model_of(started)
        notices += options.check_model(reader, side, model)
        for path, text in started.errors(model) if model else ():
            reader.error(path, text)
    if _has_bootstrap_port(options) and not options.role and options.deployment.context.num_instances > 1:
        reader.error(_PORT_FLAG, "context workers cannot share one: leave it out, or start each with --role")
    if options.api_key:
        notices.append("SGLang takes the API key only as a flag, which other users of a worker's host can read")
    return notices


def _has_bootstrap_port(options: Options) -> bool:
    return any(word.startswith(_PORT_FLAG) for word in options.engine_arguments)


def _names_kvferry(side: Side) -> bool:
    return isinstance(side, sglang.SglangSide) and side.uses_kvferry


def _transfer_settings(options: Options, side: Side, host: str) -> dict[str, object]:
    """Those in this process's variable, then the deployment's, then those in the side's own variable."""
    config = options.transceiver_config(side.role, host)
    settings = _settings_in(os.environ) | options.transfer_settings(side.role, host)
    if "cache_transceiver_config.kv_transfer_timeout_ms" in side.settings:  # SGLang's default is not kvferry's
        settings["timeout_s"] = config.timeout_s
    own = _settings_in(side.environment)
    if "nixl_plugin" in own and _names_kvferry(side):  # --nixl-plugin may have overridden it
        own["nixl_plugin"] = config.nixl_plugin
    return settings | own


def _settings_in(environment: Mapping[str, str]) -> dict[str, object]:
    """Those that a serving file has no key for, such as `checksums`, are given in the variable itself."""
    settings = read_variable(environment)
    if "key" in settings:
        raise UsageError(f"{VARIABLE} would be printed with its key: give that in KVFERRY_KEY")
    return settings


def _fitted_flags(options: Options, side: Side) -> tuple[_Flags, list[str]]:
    """A side's flags, changed where SGLang would refuse a setting that only tunes speed; and what was changed."""
    servers, changes = side.servers, []
    flags = _flags(side) | _parallel_flags(side) | _batch_flags(side) | _graph_flags(servers)
    if _REUSE in side.settings:
        is_decode = options.disaggregated and side.role == "generation"
        reuses = servers.kv_cache_config.enable_block_reuse
        if is_decode and reuses:
            flags["--disaggregation-decode-enable-radix-cache"] = []
        elif not is_decode and not reuses:
            flags["--disable-radix-cache"] = []
    model = options.model_of(side)
    if model and model.max_length and (servers.max_seq_len or 0) > model.max_length:
        flags["--context-length"] = [model.max_length]
        changes.append(f"requests are limited to the model's {model.max_length} tokens, not {servers.max_seq_len}")
    page = servers.tokens_per_block if "--page-size" in flags else 1
    if servers.enable_chunked_prefill and servers.max_num_tokens and servers.max_num_tokens % page:
        chunk = servers.max_num_tokens + -servers.max_num_tokens % page
        flags["--chunked-prefill-size"] = [chunk * _batches_per_flag(side)]
        changes.append(f"a chunk has {chunk} tokens, since SGLang needs whole pages")
    if servers.pipeline_parallel_size > 1 and servers.disable_overlap_scheduler is False:
        changes.append("there is no overlap scheduling, since SGLang has none in a pipeline")
    if model and model.is_dense and flags.pop("--ep-size", None):
        changes.append("there is no expert parallelism, since the model has no experts")
    return flags, changes


def _flags(side: Side) -> _Flags:
    servers = side.servers
    flags: _Flags = {}
    for key, setting in side.settings.items():
        if key in _VALUES and attrgetter(key)(servers) not in (None, "auto"):
            flags[_VALUES[key]] = [attrgetter(key)(servers)]
        elif key in _AS_WRITTEN and setting.value is not None:
            flags[_AS_WRITTEN[key]] = [setting.value]
        elif key in _SWITCHES_AS_WRITTEN and str(setting.value).lower() != "false":
            flags[key] = []
    if (cache_dtype := _cache_dtype(servers)) not in (None, "auto"):
        flags["--kv-cache-dtype"] = [cache_dtype]
    if servers.trust_remote_code:
        flags["--trust-remote-code"] = []
    if servers.disable_overlap_scheduler:
        flags["--disable-overlap-schedule"] = []
    if num_drafts := servers.mtp_draft_len:
        flags["--speculative-algorithm"] = ["NEXTN"]
        flags["--speculative-num-steps"] = [num_drafts]
        flags["--speculative-eagle-topk"] = [1]
        flags["--speculative-num-draft-tokens"] = [num_drafts + 1]
    return flags


def _parallel_flags(side: Side) -> _Flags:
    sizes = {
        "--tp-size": _tp_size(side),
        "--pp-size": side.servers.pipeline_parallel_size,
        "--dp-size": _num_replicas(side),
        "--attn-dp-size": _attention_dp_size(side),
        "--ep-size": _ep_size(side),
    }
    return {flag: [size] for flag, size in sizes.items() if size > 1}


def _batch_flags(side: Side) -> _Flags:
    servers, factor = side.servers, _batches_per_flag(side)
    flags: _Flags = {}
    if servers.max_batch_size:
        flags["--max-running-requests"] = [servers.max_batch_size * factor]
    if servers.max_num_tokens and servers.enable_chunked_prefill:
        flags["--chunked-prefill-size"] = [servers.max_num_tokens * factor]
    elif servers.max_num_tokens:
        flags["--max-prefill-tokens"] = [servers.max_num_tokens]
    if not servers.enable_chunked_prefill and side.settings.keys() & {"enable_chunked_prefill", "max_num_tokens"}:
        flags["--chunked-prefill-size"] = [-1]
    return flags


def _graph_flags(servers: Servers) -> _Flags:
    graphs = servers.cuda_graph_config
    if servers.use_cuda_graph is False:
        return {"--disable-decode-cuda-graph": [], "--disable-prefill-cuda-graph": []}
    if graphs and graphs.batch_sizes:
        return {"--cuda-graph-bs-decode": list(graphs.batch_sizes)}
    if graphs and graphs.max_batch_size:
        return {"--cuda-graph-max-bs-decode": [graphs.max_batch_size]}
    return {}


def _cache_dtype(servers: Servers) -> str | None:
    """SGLang's name, or None if it has no such cache."""
    name = servers.kv_cache_config.dtype
    if name in ("auto", servers.dtype):
        return "auto"
    return _CACHE_DTYPES.get(canonical_dtype(name))


def _num_replicas(side: Side) -> int:
    return side.flags.dp_size if isinstance(side, sglang.SglangSide) else 1


def _tp_size(side: Side) -> int:
    """SGLang counts all of a stage's ranks, those of every attention DP group."""
    return side.servers.tensor_parallel_size * side.num_dp_groups // _num_replicas(side)


def _attention_dp_size(side: Side) -> int:
    return _tp_size(side) if side.servers.enable_attention_dp else side.num_dp_groups // _num_replicas(side)


def _ep_size(side: Side) -> int:
    return max(side.servers.moe_expert_parallel_size or 1, 1)


def _batches_per_flag(side: Side) -> int:
    """SGLang divides its limits on a batch among the attention DP groups. The other engines' are for each group."""
    return 1 if isinstance(side, sglang.SglangSide) else _attention_dp_size(side)
