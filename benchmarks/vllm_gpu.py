"""KVFerryConnector against NixlConnector at its best layout, in real vLLM servers that share one GPU.

    python -m benchmarks.vllm_gpu

The model has Llama-3.1-8B's cache and dummy weights. It is thin, so that a step hides no cost of a connector, except
where prefill is to be kept busy. All pairs take turns in one run, after their free blocks have been shuffled by use.
"""

import argparse
import itertools
import random
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.engines.vllm.gpu.gpu_servers import in_worker, on_gpu
from tests.engines.vllm.gpu.models import prompt_of, write_config
from tests.engines.vllm.servers import NO_VLLM, VLLM, completion, each, ferry, running, wait_for

STOPWATCH = Path(__file__).with_name("vllm_stopwatch.py"), "Stopwatch"
THIN = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
HEAVY = THIN | {"hidden_size": 4096, "intermediate_size": 8192}
FLAGS = f"--load-format=dummy --kv-cache-memory-bytes={6 << 30} --max-num-batched-tokens=8192"
PEER = "NixlConnector"
# The connector and the environment.
CONNECTORS = {
    "kvferry auto": (ferry(), {}),
    "kvferry nixl": (ferry(backend="nixl"), {}),
    PEER: ({"kv_connector": "NixlConnector"}, {"VLLM_KV_CACHE_LAYOUT": "BHLNC"}),
}
MAX_WAIT_MS = 2
MAX_STEP_MS = 0.05

_seeds = itertools.count()


class Pair:
    def __init__(self, name, prefill, decode):
        self.name, self.prefill, self.decode = name, prefill, decode
        self._metric = "nixl_xfer_time_seconds" if name == PEER else "kvferry_receive_seconds"

    def first_token_s(self, prompt, max_tokens):
        """From the request to prefill until decode streams a token. It returns when the answer has ended."""
        began = time.perf_counter()
        params = self.prefill.prefill(prompt, logprobs=None, return_token_ids=False)
        body = completion(prompt, params, max_tokens=max_tokens, stream=True, logprobs=None, return_token_ids=False)
        connection = self.decode.begin("/v1/completions", body)
        response = connection.getresponse()
        first = response.readline()
        seconds = time.perf_counter() - began
        if b'"choices"' not in first or b"[DONE]" not in response.read():
            raise RuntimeError(f"{self.name} answered {first}")
        connection.close()
        return seconds

    def serve(self, lengths, max_tokens, concurrency):
        """New prompts. Returns their times to the first token, the requests a second and the mean transfer time."""
        prompts = [prompt_of(length, next(_seeds)) for length in lengths]
        count, total_s = self.decode.metric(f"{self._metric}_count"), self.decode.metric(f"{self._metric}_sum")
        began = time.perf_counter()
        times_s = each(lambda prompt: self.first_token_s(prompt, max_tokens), prompts, concurrency)
        rate = len(prompts) / (time.perf_counter() - began)
        loaded = count + len(prompts)
        wait_for(lambda: self.decode.metric(f"{self._metric}_count") == loaded, 10, f"{self.name} to load them all")
        return times_s, rate, (self.decode.metric(f"{self._metric}_sum") - total_s) / len(prompts)


@contextmanager
def started(folder, thin_names, heavy_names):
    """The thin pairs and the heavy ones, all started side by side."""
    servers, models = {}, {}
    for size, changes, names in (("thin", THIN, thin_names), ("heavy", HEAVY, heavy_names)):
        write_config("llama", folder / size, **changes)
        for name, role in itertools.product(names, ("kv_producer", "kv_consumer")):
            connector, environment = CONNECTORS[name]
            key = f"{size} {name} {role}".replace(" ", "-")
            servers[key] = connector | {"kv_role": role}, FLAGS, on_gpu(STOPWATCH, **environment)
            models[key] = folder / size
    with running(folder, models, **servers) as processes:
        names = [*thin_names, *heavy_names]
        pairs = [Pair(*pair) for pair in zip(names, processes[::2], processes[1::2], strict=True)]
        yield pairs[: len(thin_names)], pairs[len(thin_names) :]


def in_turns(pairs, rounds, measure):
    """Each pair's results by its name. The pair that goes first changes with each round."""
    results = {pair.name: [] for pair in pairs}
    for number in range(rounds):
        first = number % len(pairs)
        for pair in pairs[first:] + pairs[:first]:
            results[pair.name].append(measure(pair))
    return results


def quartiles(values, scale=1e3, digits=1):
    low, median, high = (scale * value for value in statistics.quantiles(values))
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def judged(met):
    return "met" if met else "MISSED"


def under_load(pairs, rounds):
    print("Under load: 64 requests of 2,049 tokens in and 64 out, 16 at a time")
    results = in_turns(pairs, rounds, lambda pair: pair.serve([2049] * 64, 64, 16))
    times_s = {name: [time_s for row in rows for time_s in row[0]] for name, rows in results.items()}
    rates = {name: [row[1] for row in rows] for name, rows in results.items()}
    met = []
    for name in results:
        line = f"  {name}: first token {quartiles(times_s[name])} ms, {quartiles(rates[name], 1)} requests/s"
        if name != PEER:
            time_ratio = statistics.median(times_s[name]) / statistics.median(times_s[PEER])
            rate_ratio = statistics.median(rates[name]) / statistics.median(rates[PEER])
            met += [time_ratio <= 1, rate_ratio >= 1]
            line += f"; ratios {time_ratio:.2f} ({judged(met[-2])}) and {rate_ratio:.2f} ({judged(met[-1])})"
        print(line)
    return all(met)


def one_at_a_time(pairs, rounds):
    for length in (2049, 8193):
        print(f"One request of {length:,} tokens at a time")
        for name, rows in in_turns(pairs, rounds, lambda pair, length=length: pair.serve([length], 1, 1)).items():
            transfer, first_token = quartiles([row[2] for row in rows]), quartiles([row[0][0] for row in rows])
            print(f"  {name}: transfer {transfer} ms, first token {first_token} ms")


def busy_prefill(pairs, rounds):
    print("A heavy prefill kept busy: 24 requests of 8,000 tokens, 4 at a time")
    for pair in pairs:
        pair.serve([8000] * 8, 1, 4)
        in_worker(pair.decode, "take_waits")
    results = in_turns(pairs, rounds, lambda pair: pair.serve([8000] * 24, 1, 4))
    met = []
    for pair in pairs:
        rows = results[pair.name]
        first_token = quartiles([time_s for row in rows for time_s in row[0]])
        line = f"  {pair.name}: first token {first_token} ms, mean transfer {quartiles([row[2] for row in rows])} ms"
        if pair.name != PEER:
            waits_s = in_worker(pair.decode, "take_waits")
            met.append(1e3 * statistics.median(waits_s) <= MAX_WAIT_MS)
            line += f", wait {quartiles(waits_s, digits=2)} ms (at most {MAX_WAIT_MS}: {judged(met[-1])})"
        print(line)
    return all(met)


def step_without_transfer(pairs):
    """Last, since the hooks stay timed. The requests are loaded, and then nearly all steps only decode."""
    print("In the connector's hooks, in a step of 32 requests without a transfer")
    met = []
    for pair in pairs:
        in_worker(pair.decode, "time_hooks")
        pair.serve([129] * 32, 600, 32)
        steps_s = in_worker(pair.decode, "take_steps")
        line = f"  {pair.name}: {quartiles(steps_s, digits=3)} ms"
        if pair.name != PEER:
            met.append(1e3 * statistics.median(steps_s) <= MAX_STEP_MS)
            line += f" (at most {MAX_STEP_MS}: {judged(met[-1])})"
        print(line)
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9, help="under load; a third as many with a busy prefill")
    parser.add_argument("--logs", type=Path, help="keep the servers' logs in this folder")
    args = parser.parse_args()
    if not VLLM:
        sys.exit(NO_VLLM)
    with (
        tempfile.TemporaryDirectory() as scratch,
        started(args.logs or Path(scratch), CONNECTORS, ["kvferry auto", PEER]) as (thin, heavy),
    ):
        lengths = random.Random(0).choices(range(100, 2500), k=96)
        each(lambda pair: pair.serve(lengths, 24, 24), thin + heavy)
        print("Medians, with quartiles")
        met = [under_load(thin, args.rounds), busy_prefill(heavy, max(2, args.rounds // 3))]
        one_at_a_time(thin, 12)
        met.append(step_without_transfer(thin))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
