"""What the benchmarks of streaming and of turns share: their options, their servers and vLLM's counts."""

import argparse
import json
import multiprocessing
import os
import re
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.vllm_gpu import CONNECTORS, PEER, STOPWATCH
from tests.engines.vllm.gpu.gpu_servers import on_gpu
from tests.engines.vllm.gpu.models import write_config
from tests.engines.vllm.servers import CPU, NO_VLLM, SMOL, VLLM, running

# Qwen2.5-3B's layers. With its two KV heads, the link would need twice the rate, which a relay may not reach.
GPU_MODEL = {
    "num_hidden_layers": 36,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_attention_heads": 16,
    "num_key_value_heads": 1,
    "max_position_embeddings": 131072,
}
MIDDLEWARE = "--middleware=kvferry.engines.vllm.KVPathMiddleware"


def make_parser(docstring):
    parser = argparse.ArgumentParser(description=docstring.splitlines()[0])
    parser.add_argument("--gpu", action="store_true", help="a 3B model with dummy weights, in place of SmolLM2 on CPUs")
    parser.add_argument("--no-nixl", action="store_true", help=f"leave {PEER} out")
    parser.add_argument("--flags", default="", help="further flags for every server")
    parser.add_argument("--out", type=Path, help="keep the samples, as JSON, and the servers' logs in this folder")
    return parser


@contextmanager
def started(args, connectors):
    """A server for each name in `connectors`, by that name. On CPUs, each decode has one core and the rest another."""
    if not VLLM:
        sys.exit(NO_VLLM)
    with tempfile.TemporaryDirectory() as scratch:
        logs = args.out or Path(scratch)
        logs.mkdir(parents=True, exist_ok=True)
        model, setup = _gpu_model(Path(scratch) / "model") if args.gpu else _cpu_model()
        arguments = {name: _arguments(connector, args, setup) for name, connector in connectors.items()}
        with running(logs, model, **arguments) as processes:
            servers = dict(zip(connectors, processes, strict=True))
            if not args.gpu:
                _pin_to_cores(servers)
            yield servers


def _cpu_model():
    model = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    return model, replace(CPU, flags=f"{CPU.flags} --dtype=float32 --max-model-len=8192")


def _gpu_model(folder):
    write_config("llama", folder, **GPU_MODEL)
    flags = (
        f"--load-format=dummy --skip-tokenizer-init --max-model-len={GPU_MODEL['max_position_embeddings']}"
        f" --max-num-seqs=4 --gpu-memory-utilization=0.02 --kv-cache-memory-bytes={3 << 30}"
    )
    return folder, replace(on_gpu(STOPWATCH), flags=flags)


def _arguments(connector, args, setup):
    flags = f"--disable-uvicorn-access-log {args.flags}"
    if connector and connector["kv_connector"] != PEER:
        flags += f" {MIDDLEWARE}"
    elif connector and args.gpu:
        setup = replace(setup, environment=setup.environment | CONNECTORS[PEER][1])
    elif connector:
        connector = connector | {"kv_buffer_device": "cpu"}
    return connector, flags, setup


def _pin_to_cores(servers):
    """Every other process that the benchmark has started, such as a relay, shares decode's core, as it does itself."""
    cores = sorted(os.sched_getaffinity(0))
    core_of_group = {server.process.pid: cores[-1 if "decode" in name else 0] for name, server in servers.items()}
    own = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    for thread in Path("/proc").glob("[0-9]*/task/[0-9]*"):
        pid = int(thread.parent.parent.name)
        with suppress(ProcessLookupError):
            core = cores[-1] if pid in own else core_of_group.get(os.getpgid(pid))
            if core is not None:
                os.sched_setaffinity(int(thread.name), {core})


def block_size(server):
    return int(re.search(r'^vllm:cache_config_info\{.*\bblock_size="(\d+)"', server.call("/metrics")[1], re.M)[1])


@contextmanager
def counting(server):
    """Gives a dict, which afterwards has what vLLM counted and timed for the one request inside."""
    before, change = _counts(server), {}
    yield change
    change |= {key: value - before[key] for key, value in _counts(server).items()}


def _counts(server):
    return {
        "computed": int(server.metric("prompt_tokens_by_source_total", source="local_compute")),
        "loaded": int(server.metric("prompt_tokens_by_source_total", source="external_kv_transfer")),
        "prefill_s": server.metric("request_prefill_time_seconds_sum"),
        "first_token_s": server.metric("time_to_first_token_seconds_sum"),
    }


def check_loaded(counts, prompt, mode):
    """`counts` are decode's, which may compute only the last token."""
    if counts["computed"] > 1 or not counts["loaded"]:
        raise RuntimeError(f"{mode}: of {len(prompt)} tokens, decode computed {counts['computed']}")


def save(args, name, results):
    if args.out:
        (args.out / f"{name}.json").write_text(json.dumps(results, indent=1))
