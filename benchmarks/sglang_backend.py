"""kvferry against SGLang's NIXL backend: two pairs of real servers with pages of one token, taking turns.

    python -m benchmarks.sglang_backend transfer
    python -m benchmarks.sglang_backend scheduler --gpu

`transfer` runs from prefill's one call of `send` until decode's scheduler sees the cache. The model is random, and has
the cache of SmolLM2-135M. Prefill's prefix cache is filled first, since computing the prompt on a CPU takes seconds.

`scheduler` is the time in `send` for each chunk of a long prompt. Its model is tiny, and on a CPU skips attention.

kvferry takes its settings from KVFERRY_SGLANG_CONFIG.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from tests.engines.sglang.models import tiny_model
from tests.engines.sglang.servers import (
    CPU,
    GPU,
    NO_SGLANG,
    SGLANG,
    Server,
    generation,
    hand_over,
    loopback_only,
    started,
    wait_until_up,
)
from tests.engines.vllm.servers import each

BACKENDS = ("kvferry", "nixl")
NUM_TOKENS = 2048
CHUNK, NUM_CHUNKS = 8192, 16
MAX_RATIO = 1 / 3
MAX_CHUNK_MS = 0.2


class Pair:
    def __init__(self, stack, folder, model, backend, flags, setup):
        self._folder = folder
        settings = json.loads(os.environ.get("KVFERRY_SGLANG_CONFIG", "{}"))
        self.servers = []
        for role in ("prefill", "decode"):
            server = Server(folder / f"{backend}-{role}.log", model, role, flags, setup, transfer=backend, **settings)
            self.servers.append(started(stack, server))

    def request(self, prompt):
        """The answer's tokens, the start and end of each `send`, and when the cache had arrived."""
        room = self.servers[0].room()
        _, (status, text) = hand_over(*self.servers, generation(prompt, max_tokens=2, **room))
        if status != 200:
            raise RuntimeError(f"HTTP {status}: {text}")
        notes = [line.split() for line in (self._folder / str(room["bootstrap_room"])).read_text().splitlines()]
        sends = [(float(note[1]), float(note[2])) for note in notes if note[0] == "send"]
        return json.loads(text)["output_ids"], sends, min(float(note[1]) for note in notes if note[0] == "arrived")

    def flush(self):
        for server in self.servers:
            server.wait_for_every_page()


@contextmanager
def running(folder, model, base, flags, **environment):
    environment |= base.environment | {"STOPWATCH_FOLDER": str(folder)}
    setup = replace(base, environment=environment, plugins=(Path(__file__).with_name("sglang_stopwatch.py"),))
    flags += " --page-size=1 --skip-tokenizer-init"
    with loopback_only(), ExitStack() as stack:
        pairs = {name: Pair(stack, folder, model, name, flags, setup) for name in BACKENDS}
        wait_until_up(*(server for pair in pairs.values() for server in pair.servers))
        yield pairs


def take_turns(pairs, prompt, rounds):
    """Each backend's transfer times, in ms. The one that goes first changes with each round."""
    times = {name: [] for name in pairs}
    for number in range(rounds):
        answers = set()
        for name in sorted(pairs, reverse=number % 2 == 1):
            tokens, [(began, _)], arrived = pairs[name].request(prompt)
            times[name].append(1e3 * (arrived - began))
            answers.add(tuple(tokens))
        if len(answers) > 1:
            raise RuntimeError("the two backends gave different tokens")
    return times


def quartiles(values, digits):
    low, median, high = statistics.quantiles(values)
    return f"{median:.{digits}f} ms ({low:.{digits}f} to {high:.{digits}f})"


def transfer(folder, base, rounds):
    model = tiny_model(folder, "smollm-cache")
    prompt = random.Random(0).choices(range(3, 512), k=NUM_TOKENS)
    ratios = []
    with running(
        folder, model, base, "--chunked-prefill-size=4096", SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX="0"
    ) as pairs:
        print(f"{rounds} requests of {NUM_TOKENS} tokens: median (quartiles)")
        for pages in ("in order", "scattered"):
            if pages == "scattered":
                (folder / "scatter").touch()
            for pair in pairs.values():
                pair.flush()
            each(lambda pair: [pair.request(prompt) for _ in range(3)], pairs.values())
            times = take_turns(pairs, prompt, rounds)
            ratios.append(statistics.median(times["kvferry"]) / statistics.median(times["nixl"]))
            cells = ", ".join(f"{name} {quartiles(values, 1)}" for name, values in times.items())
            print(f"pages {pages}: {cells}, ratio {ratios[-1]:.2f} (at most {MAX_RATIO:.2f})", flush=True)
    return max(ratios) <= MAX_RATIO


def scheduler(folder, base, rounds):
    length = CHUNK * NUM_CHUNKS
    flags = f"--chunked-prefill-size={CHUNK} --context-length={length + 64}"
    flags += f" --max-total-tokens={length + CHUNK} --max-running-requests=2"
    model = tiny_model(folder, "long")
    times = {name: [] for name in BACKENDS}
    with running(folder, model, base, flags, STOPWATCH_SKIPS_ATTENTION="1") as pairs:
        for number in range(rounds + 1):
            prompt = random.Random(number).choices(range(3, 512), k=length)
            for name, pair in pairs.items():
                _, sends, _ = pair.request(prompt)
                times[name].append([1e3 * (ended - began) for began, ended in sends])
                pair.flush()
    by_chunk = {name: list(zip(*rows[1:], strict=True)) for name, rows in times.items()}
    print(f"{rounds} prompts of {length} tokens, in chunks of {CHUNK}: median (quartiles)")
    for chunk in range(len(by_chunk["kvferry"])):
        print(f"chunk {chunk + 1}:", ", ".join(f"{name} {quartiles(by_chunk[name][chunk], 3)}" for name in BACKENDS))
    slowest = max(map(statistics.median, by_chunk["kvferry"]))
    print(f"kvferry's slowest chunk: {slowest:.3f} ms (at most {MAX_CHUNK_MS})")
    return slowest <= MAX_CHUNK_MS


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figure", choices=["transfer", "scheduler"])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--gpu", action="store_true", help="all four servers on one GPU, and not on the CPU")
    args = parser.parse_args()
    if not SGLANG:
        sys.exit(NO_SGLANG)
    with tempfile.TemporaryDirectory() as folder:
        is_met = {"transfer": transfer, "scheduler": scheduler}[args.figure](
            Path(folder), GPU if args.gpu else CPU, args.rounds
        )
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
