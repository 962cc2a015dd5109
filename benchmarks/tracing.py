"""What tracing adds to a small transfer, in microseconds for each send or receive.

    python benchmarks/tracing.py

Pairs of ranks in this process, on one core, take turns at batches. Each row is the median, over the rounds, of the
difference from a pair with tracing off, and its quartiles. `caller` is the CPU time inside `send` or `receive`,
`latency` the wall time from `receive` to DONE, and `whole` the CPU time of all threads until the spans are exported.
It needs opentelemetry-sdk.
"""

import argparse
import itertools
import os
import random
import statistics
import time
from contextlib import ExitStack

import numpy as np
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

import kvferry as kf

TARGET_US = 20
SAMPLED = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
SETTLE_S = 0.07  # the core gathers ended transfers for 50 ms


class Counter(SpanExporter):
    count = 0

    def export(self, spans):
        self.count += len(spans)
        return SpanExportResult.SUCCESS


class Switch(trace.TracerProvider):
    """A process has one global provider, and each pair needs its own."""

    chosen: trace.TracerProvider

    def get_tracer(self, *arguments, **options):
        return self.chosen.get_tracer(*arguments, **options)


class Pair:
    def __init__(self, stack: ExitStack, tracing: bool, **arguments: str) -> None:
        self.sender, self.receiver = (stack.enter_context(make_rank(tracing)) for _ in range(2))
        self.arguments = {"blocks": {"full": [0, 1]}, "tokens": 32, **arguments}
        self.ids = map(str, itertools.count())

    def run(self, num_requests: int, sdk: TracerProvider) -> tuple[float, float, float]:
        """Seconds of the caller, of latency, and in all."""
        sender, receiver, arguments = self.sender, self.receiver, self.arguments
        calls, latencies = [], []
        began = time.process_time()
        for request in itertools.islice(self.ids, num_requests):
            before = time.thread_time()
            sent = sender.send(request, **arguments)
            asked = time.perf_counter()
            received = receiver.receive(request, source=sender.address, **arguments)
            calls.append((time.thread_time() - before) / 2)
            received.wait()
            latencies.append(time.perf_counter() - asked)
            if not sent.wait() is received.status is kf.Status.DONE:
                raise SystemExit(f"{sent}, {received}")
        sender.poll()
        receiver.poll()
        time.sleep(SETTLE_S)
        sdk.force_flush()
        whole_s = (time.process_time() - began) / (2 * num_requests)
        return statistics.median(calls), statistics.median(latencies), whole_s


def make_rank(tracing: bool) -> kf.Transceiver:
    pool = kf.allocate(8 * 16 * 64 * 4).view(np.float32).reshape(8, 16, 1, 64)
    table = kf.PageTable([kf.LayerGroup("full", [kf.Buffer(pool, "block token head dim", 0, "key")])])
    return kf.Transceiver(table, model="m", config=kf.TransceiverConfig(backend="shm", tracing=tracing))


def spread(differences: list[float]) -> str:
    low, median, high = (1e6 * each for each in statistics.quantiles(differences))
    return f"{median:+.1f} ({low:+.1f}, {high:+.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--requests", type=int, default=500, help="in a batch")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # a wake-up on another core costs more, and varies
    switch, exporter, sdk = Switch(), Counter(), TracerProvider()
    sdk.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=max(2048, 2 * arguments.requests)))
    trace.set_tracer_provider(switch)
    named = {"request_id": "chatcmpl-7f3a", "traceparent": SAMPLED}
    with ExitStack() as stack:
        pairs = {
            "off": Pair(stack, False),
            "off again": Pair(stack, False),
            "off, with ids": Pair(stack, False, **named),
        }
        switch.chosen = trace.NoOpTracerProvider()
        pairs["on, no SDK"] = Pair(stack, True, **named)
        switch.chosen = sdk
        pairs["on, not sampled"] = Pair(stack, True, **named | {"traceparent": SAMPLED[:-1] + "0"})
        pairs["on"] = Pair(stack, True, **named)
        results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in pairs}
        for _ in range(1 + arguments.rounds):
            for name in random.sample(list(pairs), len(pairs)):
                results[name].append(pairs[name].run(arguments.requests, sdk))
    if exporter.count != 2 * arguments.requests * (1 + arguments.rounds):
        raise SystemExit(f"spans were lost: only {exporter.count} came")

    figures = {name: np.array(rounds[1:]) for name, rounds in results.items()}
    rows = {name: each - figures["off"] for name, each in figures.items() if name != "off"}
    rows["the SDK's share"] = figures["on"] - figures["on, no SDK"]
    print(f"{'':<18}{'caller':>24}{'latency':>24}{'whole':>24}")
    print(f"{'off, in all':<18}" + "".join(f"{1e6 * each:>24.1f}" for each in np.median(figures["off"], axis=0)))
    for name, differences in rows.items():
        print(f"{name:<18}" + "".join(f"{spread(list(column)):>24}" for column in differences.T))
    whole_us = 1e6 * np.median(rows["on"][:, 2])
    print(f"On adds {whole_us:.1f} in all: {'within' if whole_us <= TARGET_US else 'above'} the target of {TARGET_US}.")


if __name__ == "__main__":
    main()
