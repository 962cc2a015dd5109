"""What `kvferry serve` adds to a request. Each comparison alternates its two paths over the same running workers.

python benchmarks/serve.py front-end    through the front end, against a client that drives both workers itself
python benchmarks/serve.py hand-off     prefill and decode on two workers, against both on one
"""

import argparse
import asyncio
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from statistics import median

import aiohttp
import transformers

SENTENCE = "The ferry leaves the north pier at {} minutes past noon, and takes whoever waits there. "


@contextlib.contextmanager
def service(model):
    command = [sys.executable, "-m", "kvferry", "serve", "--model", model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1].removesuffix("/v1")
        finally:
            process.terminate()


class Client:
    """Each path is a method that sends one request, and returns the times of its first and second tokens."""

    def __init__(self, session, url, info, tokenizer, num_tokens):
        self.session, self.url = session, url
        self.context = f"http://{info['context_servers'][0]['url']}"
        self.generation = f"http://{info['generation_servers'][0]['url']}"
        long_text = "".join(map(SENTENCE.format, range(num_tokens)))
        self.ids = tokenizer.encode(long_text, verbose=False)[:num_tokens]
        self.text = tokenizer.decode(self.ids)

    async def events(self, url, **fields):
        body = {"prompt": self.ids, "max_tokens": 2, "temperature": 0, "ignore_eos": True, "stream": True} | fields
        async with self.session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise RuntimeError(event["error"])
                    yield event

    async def token_times(self, url, **fields):
        return [time.perf_counter() async for event in self.events(url, **fields) if "choices" in event]

    async def front_end(self):
        times = await self.token_times(self.url, prompt=self.text)
        return times[0], times[-1]

    async def front_end_with_ids(self):
        times = await self.token_times(self.url)
        return times[0], times[-1]

    async def aggregated(self):
        return await self.token_times(self.context)

    async def two_workers(self):
        async for event in self.events(self.context, max_tokens=1, kv_transfer_params={"do_remote_decode": True}):
            if "choices" in event:
                first = time.perf_counter()
            else:
                _, second = await self.token_times(self.generation, **event)
        return first, second


async def measure(url, tokenizer, num_tokens, paths, rounds):
    """Path -> a (first token, second token) pair of milliseconds for each round."""
    async with aiohttp.ClientSession() as session:
        info = await (await session.get(f"{url}/cluster_info")).json()
        warm_up = Client(session, url, info, tokenizer, 64)
        client = Client(session, url, info, tokenizer, num_tokens)
        for path in paths * 3:
            await getattr(warm_up, path)()
        samples = {path: [] for path in paths}
        for number in range(rounds):
            for path in reversed(paths) if number % 2 else paths:
                began = time.perf_counter()
                moments = await getattr(client, path)()
                samples[path].append([(moment - began) * 1e3 for moment in moments])
                await asyncio.sleep(0.005)
        return samples


def front_end(arguments, tokenizer):
    """A model of almost no size, with the real tokenizer, so that the model's own jitter does not hide the result."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        with service(folder) as url:
            for num_tokens in (128, 2048):
                paths = ["two_workers", "front_end_with_ids", "front_end"]
                samples = asyncio.run(measure(url, tokenizer, num_tokens, paths, arguments.rounds or 300))
                direct, ids, text = (median(second for _, second in samples[path]) for path in paths)
                print(
                    f"{num_tokens} prompt tokens: {direct:.2f} ms directly; the front end adds {ids - direct:.2f} ms "
                    f"to a prompt of token ids, and {text - direct:.2f} ms to one of text"
                )


def hand_off(arguments, tokenizer):
    paths = ["aggregated", "two_workers"]
    with service(arguments.model) as url:
        samples = asyncio.run(measure(url, tokenizer, 2048, paths, arguments.rounds or 4))
    totals, gaps = {}, {}
    for path, pairs in samples.items():
        times = [second for _, second in pairs]
        totals[path] = median(times)
        gaps[path] = median(second - first for first, second in pairs)
        print(
            f"{path}: second token after {totals[path]:.0f} ms ({min(times):.0f} to {max(times):.0f}), "
            f"{gaps[path]:.1f} ms after the first"
        )
    whole = totals["two_workers"] - totals["aggregated"]
    gap = gaps["two_workers"] - gaps["aggregated"]
    print(f"the hand-off adds {whole / totals['aggregated']:.1%} end to end")
    print(f"between the two tokens, where all of it happens, it adds {gap:.1f} ms: {gap / totals['aggregated']:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["front-end", "hand-off"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    run = front_end if arguments.what == "front-end" else hand_off
    run(arguments, transformers.AutoTokenizer.from_pretrained(arguments.model))
