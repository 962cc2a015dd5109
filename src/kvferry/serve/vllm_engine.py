"""A section of a serving file, as vLLM's own flags."""

import json
from collections.abc import Iterator
from dataclasses import replace

from kvferry import TransceiverConfig
from kvferry.deployment.serving_keys import Servers
from kvferry.serve.options import Options

_VALUES = {
    "dtype": "--dtype",
    "revision": "--revision",
    "max_seq_len": "--max-model-len",
    "max_batch_size": "--max-num-seqs",
    "max_num_tokens": "--max-num-batched-tokens",
    "stream_interval": "--stream-interval",
    "kv_cache_config.tokens_per_block": "--block-size",
    "kv_cache_config.dtype": "--kv-cache-dtype",
    "kv_cache_config.mamba_ssm_cache_dtype": "--mamba-ssm-cache-dtype",
}
_SWITCHES = {
    "kv_cache_config.enable_block_reuse": ("--no-enable-prefix-caching", "--enable-prefix-caching"),
    "enable_chunked_prefill": ("--no-enable-chunked-prefill", "--enable-chunked-prefill"),
    "disable_overlap_scheduler": ("--async-scheduling", "--no-async-scheduling"),
    "trust_remote_code": ("--no-trust-remote-code", "--trust-remote-code"),
}
"""The flags for false and for true."""


def problems(servers: Servers) -> Iterator[tuple[str, str]]:
    if (experts := servers.moe_expert_parallel_size or 1) > 1 and experts != servers.tensor_parallel_size:
        ranks = servers.tensor_parallel_size
        yield "moe_expert_parallel_size", f"vLLM spreads experts over all of a stage's ranks; set it to 1 or {ranks}"


def applied(options: Options, servers: Servers) -> set[str]:
    keys = {
        *_VALUES, *_SWITCHES, "tensor_parallel_size", "pipeline_parallel_size", "pp_partition", "context_parallel_size",
        "enable_attention_dp", "moe_expert_parallel_size", "use_cuda_graph", "cuda_graph_config.batch_sizes",
        "cuda_graph_config.max_batch_size",
    }  # fmt: skip
    if servers.mtp_layers:
        keys |= {f"speculative_config.{key}" for key in ("decoding_type", "num_nextn_predict_layers", "max_draft_len")}
    return keys


def command(options: Options, role: str, host: str, port: int) -> tuple[dict[str, str], list[str]]:
    """The environment variables and the arguments that start one worker."""
    servers = options.sections[role]
    flags = ["--host", host, "--port", str(port), "--generation-config", "vllm", "--disable-uvicorn-access-log"]
    for key, (_, value) in options.written(role).items():
        if key in _VALUES and value is not None:
            flags += [_VALUES[key], str(value)]
        elif key in _SWITCHES:
            flags.append(_SWITCHES[key][bool(value)])
    flags += [*_parallelism(servers), *_cuda_graphs(servers)]
    if servers.mtp_layers:
        flags += ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": servers.mtp_layers})]
    if options.disaggregated:
        config = replace(options.deployment.transceiver_config(servers), host=host)
        changed = {name: value for name, value in vars(config).items() if value != getattr(TransceiverConfig, name)}
        connector = {
            "kv_connector": "KVFerryConnector",
            "kv_connector_module_path": "kvferry.engines.vllm",
            "kv_role": "kv_producer" if role == "context" else "kv_consumer",
            "kv_connector_extra_config": changed,
        }
        flags += ["--kv-transfer-config", json.dumps(connector)]
    variables = {"VLLM_PP_LAYER_PARTITION": ",".join(map(str, servers.pp_partition))} if servers.pp_partition else {}
    return variables, ["vllm", "serve", options.model, *flags, *options.vllm_arguments]


def _parallelism(servers: Servers) -> Iterator[str]:
    across = "--data-parallel-size" if servers.enable_attention_dp else "--tensor-parallel-size"
    yield from (across, str(servers.tensor_parallel_size))
    yield from ("--pipeline-parallel-size", str(servers.pipeline_parallel_size))
    if (servers.moe_expert_parallel_size or 1) > 1:
        yield "--enable-expert-parallel"


def _cuda_graphs(servers: Servers) -> Iterator[str]:
    graphs = servers.cuda_graph_config
    if servers.use_cuda_graph is False:
        yield "--enforce-eager"
    elif graphs and graphs.batch_sizes:
        yield from ("--cudagraph-capture-sizes", *map(str, graphs.batch_sizes))
    elif graphs and graphs.max_batch_size:
        yield from ("--max-cudagraph-capture-size", str(graphs.max_batch_size))
