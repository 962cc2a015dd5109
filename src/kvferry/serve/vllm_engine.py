"""A side of a deployment, as vLLM's own flags."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter

from kvferry.deployment.description import Side
from kvferry.deployment.engines import vllm, vllm_rules
from kvferry.deployment.engines.flags import spelled
from kvferry.deployment.engines.vllm_flags import CONNECTOR, VllmFlags
from kvferry.deployment.formats.command_line import section_of_command
from kvferry.deployment.model import Model
from kvferry.deployment.schema import Reader
from kvferry.deployment.serving_keys import Servers
from kvferry.host_port import join_host_port
from kvferry.serve.options import STEP_TIMEOUT_S, Options
from kvferry.serve.planned import Planned, executable
from kvferry.vllm_settings import MODULE

_VALUES = {
    "dtype": "--dtype",
    "max_seq_len": "--max-model-len",
    "max_batch_size": "--max-num-seqs",
    "max_num_tokens": "--max-num-batched-tokens",
    "kv_cache_config.tokens_per_block": "--block-size",
    "kv_cache_config.dtype": "--kv-cache-dtype",
    "kv_cache_config.mamba_ssm_cache_dtype": "--mamba-ssm-cache-dtype",
}
"""Keys of `Servers`, each with the flag that takes its value."""
_AS_WRITTEN = {
    "revision": "--revision",
    "stream_interval": "--stream-interval",
    "--gpu-memory-utilization": "--gpu-memory-utilization",
    "--mamba-cache-dtype": "--mamba-cache-dtype",
}
"""The same for settings that `Servers` has no field for."""
_SWITCHES = {
    "kv_cache_config.enable_block_reuse": ("--no-enable-prefix-caching", "--enable-prefix-caching"),
    "enable_chunked_prefill": ("--no-enable-chunked-prefill", "--enable-chunked-prefill"),
    "disable_overlap_scheduler": ("--async-scheduling", "--no-async-scheduling"),
    "trust_remote_code": ("--no-trust-remote-code", "--trust-remote-code"),
}
"""The flags for false and for true."""
_SWITCHES_AS_WRITTEN = ("--language-model-only", "--enable-cumem-allocator")
_LEAST_DEFAULT_BUDGET = 2048
"""vLLM's `--max-num-batched-tokens` where it is not given, on its smallest devices."""

_Flags = dict[str, str | None]
"""Each flag with its value, or with None if it takes none."""


def refused_keys(side: Side) -> Iterator[tuple[str, str]]:
    """The keys that vLLM cannot honour, each with the way out."""
    num_ranks = side.servers.tensor_parallel_size * side.num_dp_groups
    if (side.servers.moe_expert_parallel_size or 1) not in (-1, 1, num_ranks):
        yield (
            "moe_expert_parallel_size",
            f"vLLM spreads experts over all of a stage's ranks; set it to 1 or {num_ranks}",
        )


def applied_keys(options: Options, side: Side) -> set[str]:
    keys = {
        *_VALUES, *_AS_WRITTEN, *_SWITCHES, *_SWITCHES_AS_WRITTEN, "tensor_parallel_size", "pipeline_parallel_size",
        "pp_partition", "context_parallel_size", "data_parallel_size", "enable_attention_dp",
        "moe_expert_parallel_size", "use_cuda_graph", "cuda_graph_config.batch_sizes",
        "cuda_graph_config.max_batch_size", "--enable-dp-attention",
    }  # fmt: skip
    if options.disaggregated:
        keys |= {f"cache_transceiver_config.{key}" for key in ("bidirectional_kv_xfer", *_turn_settings(side))}
    if side.servers.mtp_draft_len:
        keys |= {f"speculative_config.{key}" for key in ("decoding_type", "num_nextn_predict_layers", "max_draft_len")}
    return keys


def plan_worker(options: Options, role: str, host: str, port: int, dry_run: bool) -> Planned:
    variables, arguments = command(options, role, host, port)
    if not dry_run:
        arguments[0] = executable("vllm")
        if options.api_key:
            variables["VLLM_API_KEY"] = options.api_key
    return Planned(role, join_host_port(host, port), arguments, variables)


def command(options: Options, role: str, host: str, port: int) -> tuple[dict[str, str], list[str]]:
    """The environment variables and the arguments that start one worker."""
    side = options.deployment.sides[role]
    servers = side.servers
    arguments = ["--host", host, "--port", str(port), "--generation-config", "vllm", "--disable-uvicorn-access-log"]
    arguments += ["--middleware", f"{MODULE}.KVPathMiddleware", "--shutdown-timeout", str(options.drain_timeout_s)]
    flags, _ = _fitted_flags(options, side)
    for flag, value in flags.items():
        arguments += [flag] if value is None else [flag, value]
    for flag, given in options.api_flags(side).items():
        if given:
            arguments += [flag] if given is True else [flag, str(given)]
    arguments += _cuda_graphs(servers)
    if servers.mtp_draft_len:
        speculative = {"method": "mtp", "num_speculative_tokens": servers.mtp_draft_len}
        arguments += ["--speculative-config", json.dumps(speculative)]
    if options.disaggregated:
        connector = {
            "kv_connector": CONNECTOR,
            "kv_connector_module_path": MODULE,
            "kv_role": "kv_producer" if role == "context" else "kv_consumer",
            "kv_connector_extra_config": options.transfer_settings(role, host) | _turn_settings(side),
        }
        arguments += ["--kv-transfer-config", json.dumps(connector)]
    variables = {"VLLM_PP_LAYER_PARTITION": ",".join(map(str, servers.pp_partition))} if servers.pp_partition else {}
    if options.step_timeout_s != STEP_TIMEOUT_S:
        variables["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"] = str(options.step_timeout_s)
    return variables, ["vllm", "serve", options.model, *arguments, *options.engine_arguments]


def check_commands(reader: Reader, options: Options) -> list[str]:
    """Reads each side's command back, and applies vLLM's rules. Returns notices; what vLLM refuses goes to `reader`."""
    notices = []
    for side in options.own_sides:
        _, changes = _fitted_flags(options, side)
        notices += [f"{side.role}: {change}" for change in changes]
        variables, arguments = command(options, side.role, "127.0.0.1", 1)
        section = section_of_command(side.role, arguments)
        started = vllm.read(reader, replace(section, path=f"{side.path}, as vLLM's", environment=variables))
        model = options.model_of(started)
        notices += options.check_model(reader, side, model)
        problems = list(vllm_rules.startup_problems(started.flags, os.environ, model))
        if model:
            problems += vllm_rules.cache_problems(started.flags, model)
        for name, text in problems:
            reader.error(_path_of(side, name), text)
        if options.disaggregated:
            limits = vllm_rules.connector_problems(started.flags, side.role)
            notices += [f"warning: {text}, and will stop the workers" for _, text in limits]
    return notices


def _turn_settings(side: Side) -> dict[str, object]:
    block = side.servers.cache_transceiver_config
    return block.turn_settings if block.bidirectional_kv_xfer else {}


def _path_of(side: Side, name: str) -> str:
    """Where the user wrote what became one of vLLM's flags."""
    key = VllmFlags.KEYS.get(name)
    return side.path_of(key) if key in side.settings else f"{side.path}, as vLLM's {spelled(name)}"


def _fitted_flags(options: Options, side: Side) -> tuple[_Flags, list[str]]:
    """A side's flags, changed where vLLM would refuse a setting that only tunes speed; and what was changed."""
    flags, model = _flags(side), options.model_of(side)
    servers, changes = side.servers, []
    multiple = vllm_rules.block_multiple(model)
    if "--block-size" in flags and servers.tokens_per_block % multiple:
        del flags["--block-size"]
        changes.append(f"vLLM chooses the block size, since {servers.tokens_per_block} is no multiple of {multiple}")
    limit = model.max_length if model and not vllm_rules.allows_long_requests(os.environ) else None
    if limit and (servers.max_seq_len or 0) > limit:
        flags["--max-model-len"] = str(limit)
        changes.append(f"requests are limited to the model's {limit} tokens, not {servers.max_seq_len}")
    reason = _why_prefill_is_chunked(servers, model, "--no-enable-prefix-caching" not in flags)
    if reason and "--no-enable-chunked-prefill" in flags:
        del flags["--no-enable-chunked-prefill"]
        changes.append(f"chunked prefill stays on, since vLLM needs it {reason}")
    least_budget = (servers.max_batch_size or 1) * (1 + servers.mtp_draft_len)
    if (servers.max_num_tokens or _LEAST_DEFAULT_BUDGET) < (servers.max_batch_size or 1):
        flags["--max-num-batched-tokens"] = str(least_budget)
        changes.append(f"a step may have {least_budget} tokens, since vLLM needs room for a full batch")
    if model and model.is_dense and "--enable-expert-parallel" in flags:
        del flags["--enable-expert-parallel"]
        changes.append("there is no expert parallelism, since the model has no experts")
    return flags, changes


def _why_prefill_is_chunked(servers: Servers, model: Model | None, caches_prefixes: bool) -> str | None:
    """None if vLLM runs without. A TensorRT-LLM generation server's `max_num_tokens` is seldom enough for that."""
    longest = servers.max_seq_len or (model.max_length if model else None)
    if servers.max_num_tokens and (longest is None or servers.max_num_tokens < longest):
        return f"for requests longer than a step's {servers.max_num_tokens} tokens"
    if model and model.has_state and caches_prefixes:
        return "to cache the prefixes of a model with recurrent state"
    return None


def _flags(side: Side) -> _Flags:
    servers = side.servers
    flags: _Flags = {}
    for key, setting in side.settings.items():
        if key == "kv_cache_config.dtype" and setting.value == "bf16":  # SGLang's name, which vLLM lacks
            flags[_VALUES[key]] = "bfloat16"
        elif key in _VALUES and attrgetter(key)(servers) is not None:
            flags[_VALUES[key]] = str(attrgetter(key)(servers))
        elif key in _AS_WRITTEN and setting.value is not None:
            flags[_AS_WRITTEN[key]] = str(setting.value)
        elif key in _SWITCHES:
            if_false, if_true = _SWITCHES[key]
            flags[if_true if attrgetter(key)(servers) else if_false] = None
        elif key in _SWITCHES_AS_WRITTEN and setting.value:
            flags[key] = None
    if servers.enable_attention_dp:
        flags["--data-parallel-size"] = str(servers.tensor_parallel_size)
    else:
        flags["--tensor-parallel-size"] = str(servers.tensor_parallel_size)
    flags["--pipeline-parallel-size"] = str(servers.pipeline_parallel_size)
    if side.num_dp_groups > 1:
        flags["--data-parallel-size"] = str(side.num_dp_groups)
    if (servers.moe_expert_parallel_size or 1) > 1:
        flags["--enable-expert-parallel"] = None
    return flags


def _cuda_graphs(servers: Servers) -> list[str]:
    """TensorRT-LLM counts a graph's size in requests, and vLLM in tokens, of which each draft adds some."""
    graphs, tokens_per_request = servers.cuda_graph_config, 1 + servers.mtp_draft_len
    if servers.use_cuda_graph is False:
        return ["--enforce-eager"]
    if graphs and graphs.batch_sizes:
        sizes = [*graphs.batch_sizes, *(size * tokens_per_request for size in graphs.batch_sizes)]
        return ["--cudagraph-capture-sizes", *map(str, dict.fromkeys(sizes))]
    if graphs and graphs.max_batch_size:
        return ["--max-cudagraph-capture-size", str(graphs.max_batch_size * tokens_per_request)]
    return []
