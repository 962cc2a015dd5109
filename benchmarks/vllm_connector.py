"""KVFerryConnector against vLLM's NixlConnector: two pairs of real CPU servers, taking turns on the same prompts.

    python -m benchmarks.vllm_connector

Prefill's prefix cache is filled first. Computing a 2k-token prompt on a CPU takes seconds, is the same work for both,
and varies by more than a whole transfer, so it would only hide the difference. Decode has no prefix cache.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from typing import NamedTuple

from huggingface_hub import snapshot_download

from tests.engines.vllm.servers import NO_VLLM, SMOL, VLLM, each, ferry, running, wait_for

NUM_TOKENS = 2049  # whole blocks and one more token, which is all that a warm prefill computes
TRANSFER_TIME = {"kvferry": "kvferry_receive_seconds", "nixl": "nixl_xfer_time_seconds"}
MAX_RATIOS = {"transfer_s": 0.5, "first_token_s": 1.0}  # of kvferry's time to NixlConnector's


class Sample(NamedTuple):
    transfer_s: float
    """By the connector's own metric."""
    first_token_s: float
    token_ids: list[int]


def nixl(role):
    return {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}


@contextmanager
def warm_pairs(prompts):
    model = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    servers = {}
    for name, connector in (("kvferry", ferry), ("nixl", nixl)):
        servers[f"{name}-prefill"] = (connector("kv_producer"), "--dtype=float32")
        servers[f"{name}-decode"] = (connector("kv_consumer"), "--dtype=float32 --no-enable-prefix-caching")
    with tempfile.TemporaryDirectory() as folder, running(folder, model, **servers) as started:
        pairs = {"kvferry": started[:2], "nixl": started[2:]}
        each(lambda name: [request(name, *pairs[name], prompt) for prompt in prompts], pairs)
        yield pairs


def request(name, prefill, decode, prompt):
    metric = TRANSFER_TIME[name]
    count = decode.metric(f"{metric}_count")
    total = decode.metric(f"{metric}_sum")
    hits = decode.external_hits()
    began = time.perf_counter()
    answer = decode.complete(prompt, prefill.prefill(prompt), max_tokens=1)
    first_token_s = time.perf_counter() - began
    wait_for(lambda: decode.metric(f"{metric}_count") > count, 30, "the transfer's metrics")
    if decode.external_hits() - hits != len(prompt):
        raise RuntimeError(f"{name} did not load the whole prompt")
    return Sample(decode.metric(f"{metric}_sum") - total, first_token_s, answer["choices"][0]["token_ids"])


def measure(pairs, prompts, rounds):
    """Each connector's samples. The connector that goes first changes with each round."""
    samples = {name: [] for name in pairs}
    for number in range(rounds):
        for prompt in prompts:
            for name in sorted(pairs, reverse=number % 2 == 1):
                samples[name].append(request(name, *pairs[name], prompt))
            if samples["kvferry"][-1].token_ids != samples["nixl"][-1].token_ids:
                raise RuntimeError("the two connectors gave different tokens")
    return samples


def report(samples, field):
    """Prints both connectors' quartiles of one field, and returns whether their ratio is within its bound."""
    medians, cells = {}, []
    for name, rows in samples.items():
        low, medians[name], high = statistics.quantiles([1e3 * getattr(row, field) for row in rows])
        cells.append(f"{name} {medians[name]:.1f} ms ({low:.1f} to {high:.1f})")
    ratio = medians["kvferry"] / medians["nixl"]
    print(f"{field.removesuffix('_s')}: {', '.join(cells)}, ratio {ratio:.2f} (at most {MAX_RATIOS[field]})")
    return ratio <= MAX_RATIOS[field]


def make_prompts(count):
    return [random.Random(seed).choices(range(100, 40000), k=NUM_TOKENS) for seed in range(count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompts", type=int, choices=range(1, 5), default=2)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    if not VLLM:
        sys.exit(NO_VLLM)
    prompts = make_prompts(args.prompts)
    with warm_pairs(prompts) as pairs:
        samples = measure(pairs, prompts, args.rounds)
    print(f"{len(prompts) * args.rounds} requests of {NUM_TOKENS} tokens: median (quartiles)")
    met = [report(samples, field) for field in MAX_RATIOS]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
