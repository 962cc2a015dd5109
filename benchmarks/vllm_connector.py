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

from huggingface_hub import snapshot_download

from tests.engines.vllm.servers import NO_VLLM, SMOL, VLLM, each, ferry, running, wait_for

TOKENS = 2049  # whole blocks and one more token, which is all that a warm prefill computes
TRANSFER_TIME = {"kvferry": "kvferry_receive_seconds", "nixl": "nixl_xfer_time_seconds"}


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
    """The connector's own transfer time, the time to the first token, and that token."""
    metric = TRANSFER_TIME[name]
    count, total, hits = decode.metric(f"{metric}_count"), decode.metric(f"{metric}_sum"), decode.external_hits()
    began = time.perf_counter()
    answer = decode.complete(prompt, prefill.prefill(prompt), max_tokens=1)
    first_token_s = time.perf_counter() - began
    wait_for(lambda: decode.metric(f"{metric}_count") > count, 30, "the transfer's metrics")
    if decode.external_hits() - hits != len(prompt):
        raise RuntimeError(f"{name} did not load the whole prompt")
    return decode.metric(f"{metric}_sum") - total, first_token_s, answer["choices"][0]["token_ids"]


def measure(pairs, prompts, rounds):
    """Print the medians, and say whether both targets were met."""
    times = {name: [] for name in pairs}
    for turn, prompt in enumerate(prompts * rounds):
        for name in sorted(pairs, reverse=bool(turn // len(prompts) % 2)):
            times[name].append(request(name, *pairs[name], prompt))
        if times["kvferry"][-1][2] != times["nixl"][-1][2]:
            raise RuntimeError("the two connectors gave different tokens")
    print(f"{len(prompts) * rounds} requests of {TOKENS} tokens; median (quartiles) in ms")
    met = True
    for column, (title, target) in enumerate((("transfer", 0.5), ("first token", 1.0))):
        ours, theirs = (statistics.quantiles([1e3 * row[column] for row in times[name]]) for name in pairs)
        ratio = ours[1] / theirs[1]
        met &= ratio <= target
        cells = [f"{middle:.1f} ({low:.1f}-{high:.1f})" for low, middle, high in (ours, theirs)]
        print(f"{title:12} kvferry {cells[0]:22} nixl {cells[1]:22} ratio {ratio:.2f} (target <= {target})")
    return met


def make_prompts(count):
    return [random.Random(seed).choices(range(100, 40000), k=TOKENS) for seed in range(count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompts", type=int, choices=range(1, 5), default=2)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    if not VLLM:
        sys.exit(NO_VLLM)
    prompts = make_prompts(args.prompts)
    with warm_pairs(prompts) as pairs:
        sys.exit(not measure(pairs, prompts, args.rounds))


if __name__ == "__main__":
    main()
