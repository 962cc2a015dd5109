"""A section of a serving file, as the transformers engine runs it."""

import sys
from collections.abc import Iterator

from kvferry import Topology
from kvferry.deployment.description import Side
from kvferry.engines.transformers.settings import EngineSettings
from kvferry.host_port import join_host_port
from kvferry.serve.options import Options
from kvferry.serve.planned import Planned

_CHUNK_TOKENS = 512
_VLLM = "or use --engine vllm"


def refused_keys(side: Side) -> Iterator[tuple[str, str]]:
    """The keys that the engine cannot honour, each with the way out."""
    servers = side.servers
    if side.num_dp_groups > 1:
        for key in ("data_parallel_size", "enable_attention_dp"):
            yield key, f"the transformers engine has no data-parallel groups; start more workers, {_VLLM}"
    if servers.pipeline_parallel_size > 1:
        yield "pipeline_parallel_size", f"the transformers engine has no pipeline parallelism; set it to 1, {_VLLM}"
    if (servers.moe_expert_parallel_size or 1) > 1:
        yield "moe_expert_parallel_size", f"the transformers engine has no expert parallelism; set it to 1, {_VLLM}"
    cache = servers.kv_cache_config
    if cache.dtype not in ("auto", servers.dtype):
        yield "kv_cache_config.dtype", f"the transformers engine caches in the model's dtype; set it to auto, {_VLLM}"
    if cache.mamba_ssm_cache_dtype != "auto":
        yield "kv_cache_config.mamba_ssm_cache_dtype", f"transformers chooses this itself; set it to auto, {_VLLM}"


def applied_keys(options: Options, side: Side) -> set[str]:
    """The keys that take effect, or that are refused unless they ask for what happens anyway."""
    servers = side.servers
    keys = {
        "dtype", "tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size", "enable_attention_dp",
        "moe_expert_parallel_size", "max_seq_len", "max_batch_size", "enable_chunked_prefill", "kv_cache_config.dtype",
        "kv_cache_config.mamba_ssm_cache_dtype",
    }  # fmt: skip
    if servers.enable_chunked_prefill:
        keys.add("max_num_tokens")
        if options.deployment.service.schedule_style == "generation_first":
            keys.add("cache_transceiver_config.enable_pipelined_transfer")
    if options.disaggregated:
        keys |= {"kv_cache_config.tokens_per_block", "kv_cache_config.max_tokens"}
    return keys


def settings(options: Options, role: str, host: str) -> EngineSettings:
    side = options.deployment.sides[role]
    servers = side.servers
    transfer = options.transceiver_config(role, host) if options.disaggregated else None
    return EngineSettings(
        options.source(role),
        device=options.device,
        dtype=servers.dtype,
        topology=Topology(tp=servers.tensor_parallel_size, attention_dp=servers.enable_attention_dp),
        transfer=transfer,
        tokens_per_block=servers.tokens_per_block,
        pool_tokens=servers.kv_cache_config.max_tokens or servers.max_seq_len or EngineSettings.pool_tokens,
        max_seq_len=servers.max_seq_len,
        max_batch_size=servers.max_batch_size or EngineSettings.max_batch_size,
        chunk_tokens=(servers.max_num_tokens or _CHUNK_TOKENS) if servers.enable_chunked_prefill else None,
        model_identity=options.model_identity(role),
    )


def plan_worker(options: Options, role: str, host: str, port: int, dry_run: bool) -> Planned:
    variables, arguments = command(options, role, host, port)
    if options.api_key and not dry_run:
        variables["KVFERRY_API_KEY"] = options.api_key
    return Planned(role, join_host_port(host, port), arguments, variables)


def command(options: Options, role: str, host: str, port: int) -> tuple[dict[str, str], list[str]]:
    """The environment variables and the arguments that start one worker."""
    deployment = [*options.deployment_arguments, "--model", options.model, "--engine", "transformers"]
    worker = ["--role", role, "--host", host, "--port", str(port), "--device", options.device]
    worker += ["--drain-timeout", str(options.drain_timeout_s), "--step-timeout", str(options.step_timeout_s)]
    if options.kv_port:
        worker += ["--kv-port", str(options.kv_port)]
    return {}, [sys.executable, "-m", "kvferry", "serve", *deployment, *worker]
