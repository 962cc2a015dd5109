"""How CPU time grows with ranks, with requests on a cold link, and with the tokens of a streamed request.

    python -m benchmarks.scale [ranks] [bursts] [tokens] [--backend tcp] [--shrink 4]

Each part runs at a quarter, a half and the whole of its size. Cost is linear where the figures for one connection, one
request or one token stay level. All sending ranks live in one process and all receiving ranks in another, both new for
each line. Pools are tiny, so that the protocol costs more than the copy. Every byte is verified, outside the timing.
Connections are the sockets that the receiving process opened.
"""

import argparse
import multiprocessing
import os
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import kvferry as kf
from kvferry.models.geometry import Geometry, plain_geometry
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.rank_host import Instance, RankHost, outcome_of, require_done
from kvferry.tools.synthetic.sharding import ShardingSpec

SHARDED = plain_geometry("sharded", layers=8, heads=16, dim=8)
NARROW = plain_geometry("narrow", layers=1, heads=1, dim=8)
BLOCK = 16
WARM_ROUNDS = 10
CHUNK_TOKENS, CHUNK_S = 1024, 0.001
SETTLE_S = 0.3

Post = tuple[str, int, slice]
"""A request's id, a rank that holds it, and its part of that rank's block table."""

host = RankHost()
tables: dict[int, list[int]] = {}
posted: list[tuple[int, kf.Transfer]] = []


def open_ranks(instance: Instance, request: Request, sending: bool) -> str:
    """Returns once the ranks have stopped connecting to each other."""
    address = host.open(instance, list(instance.side.ranks))
    tables.update({number: rank.pool.blocks(request)["full"] for number, rank in host.ranks.items()})
    if sending:
        host.fill(request)
    while True:
        num_sockets = count_sockets()
        time.sleep(SETTLE_S)
        if count_sockets() == num_sockets:
            return address


def close_ranks() -> None:
    host.close()


def count_sockets() -> int:
    count = 0
    for entry in os.scandir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            if os.readlink(entry).startswith("socket:"):
                count += 1
    return count


def send(posts: list[Post], num_tokens: int, streaming: bool) -> None:
    for id, rank, part in posts:
        ferry, blocks = host.ranks[rank].ferry, {"full": tables[rank][part]}
        posted.append((rank, ferry.send(id, blocks=blocks, tokens=num_tokens, streaming=streaming)))


def receive(posts: list[Post], num_tokens: int, source: str) -> None:
    for id, rank, part in posts:
        ferry, blocks = host.ranks[rank].ferry, {"full": tables[rank][part]}
        posted.append((rank, ferry.receive(id, source=source, blocks=blocks, tokens=num_tokens)))


def prefill(num_tokens: int) -> None:
    """Pauses after each chunk, so that the receiver sees them one by one."""
    for begin in range(0, num_tokens, CHUNK_TOKENS):
        for _, transfer in posted:
            transfer.advance(tokens=min(num_tokens, begin + CHUNK_TOKENS))
        time.sleep(CHUNK_S)


def finish() -> None:
    for _, transfer in posted:
        transfer.wait()
    for rank in host.ranks.values():
        rank.ferry.poll()
    require_done([outcome_of(rank, transfer) for rank, transfer in posted])
    posted.clear()


def verify_and_clear(request: Request) -> None:
    if faults := host.faults(request):
        raise kf.KVFerryError(f"wrong bytes arrived: {faults[0]}")
    host.clear()


def call(process: ProcessPoolExecutor, function: Callable[..., Any], *arguments: object) -> Any:
    return process.submit(function, *arguments).result()


@dataclass
class Pair:
    """A sending and a receiving instance that have not met. Their pools hold `whole`."""

    sender: ProcessPoolExecutor
    receiver: ProcessPoolExecutor
    source: str
    whole: Request

    def move(self, sends: list[Post], receives: list[Post], num_tokens: int, streaming: bool = False) -> float:
        """The CPU seconds of both processes, in all threads. The receives must cover `whole` on every rank."""
        began = self._cpu_seconds()
        call(self.sender, send, sends, num_tokens, streaming)
        call(self.receiver, receive, receives, num_tokens, self.source)
        received = self.receiver.submit(finish)
        if streaming:
            call(self.sender, prefill, num_tokens)
        call(self.sender, finish)
        received.result()
        seconds = self._cpu_seconds() - began
        call(self.receiver, verify_and_clear, self.whole)
        return seconds

    def _cpu_seconds(self) -> float:
        return sum(float(call(process, time.process_time)) for process in (self.sender, self.receiver))


@contextmanager
def new_pair(
    geometry: Geometry, sending: ShardingSpec, receiving: ShardingSpec, num_tokens: int, backend: str
) -> Iterator[Pair]:
    config = kf.TransceiverConfig(backend, staging_mb=1, copy_threads=1)
    whole = Request(num_tokens)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as sender, ProcessPoolExecutor(1, spawn) as receiver:
        instance = Instance(geometry, sending, num_tokens, config=config)
        opened = receiver.submit(open_ranks, replace(instance, side=receiving, salt=1), whole, sending=False)
        source = sender.submit(open_ranks, instance, whole, sending=True).result()
        opened.result()
        try:
            yield Pair(sender, receiver, source, whole)
        finally:
            call(receiver, close_ranks)
            call(sender, close_ranks)


def one_round(name: str, sending: ShardingSpec, receiving: ShardingSpec) -> tuple[list[Post], list[Post]]:
    """One request for each receiving DP group. The sending groups take turns, and no receiver is told which it is."""
    sends: list[Post] = []
    receives: list[Post] = []
    for group in range(receiving.topology.dp):
        id = f"{name}-{group}"
        sends += [(id, rank, slice(None)) for rank in sending.holders(group % sending.topology.dp)]
        receives += [(id, rank, slice(None)) for rank in receiving.holders(group)]
    return sends, receives


def measure_ranks(name: str, sending: ShardingSpec, receiving: ShardingSpec, backend: str) -> None:
    num_tokens = 4 * BLOCK
    with new_pair(SHARDED, sending, receiving, num_tokens, backend) as pair:
        sockets_before = call(pair.receiver, count_sockets)
        first = pair.move(*one_round("first", sending, receiving), num_tokens)
        rounds = [pair.move(*one_round(f"warm{n}", sending, receiving), num_tokens) for n in range(WARM_ROUNDS)]
        connections = call(pair.receiver, count_sockets) - sockets_before
    warm = sum(rounds) / len(rounds)
    print(
        f"{name:<18}{connections:>12}{first:>12.3f}{first / connections * 1e6:>16.0f}"
        f"{warm / receiving.topology.dp:>14.5f}{warm:>12.5f}{warm / connections * 1e6:>16.0f}"
    )


def ranks(divisors: list[int], backend: str) -> None:
    print(
        f"{'ranks':<18}{'connections':>12}{'first, s':>12}{'us/connection':>16}"
        f"{'s/warm req':>14}{'s/round':>12}{'us/connection':>16}"
    )
    for tp in (8 // divisor for divisor in divisors if divisor <= 8):
        measure_ranks(f"TP{tp}xPP4 -> TP{2 * tp}", ShardingSpec(tp=tp, pp=4), ShardingSpec(tp=2 * tp), backend)
    for dp in (32 // divisor for divisor in divisors):
        sending, receiving = ShardingSpec(tp=dp, attention_dp=True), ShardingSpec(tp=2 * dp, attention_dp=True)
        measure_ranks(f"DP{dp} -> DP{2 * dp}", sending, receiving, backend)


def bursts(divisors: list[int], backend: str) -> None:
    print(f"{'cold requests':<18}{'s':>12}{'us/request':>12}")
    for count in (400 // divisor for divisor in divisors):
        posts = [(f"burst-{index}", 0, slice(index, index + 1)) for index in range(count)]
        with new_pair(NARROW, ShardingSpec(), ShardingSpec(), count * BLOCK, backend) as pair:
            seconds = pair.move(posts, posts, BLOCK)
        print(f"{count:<18}{seconds:>12.3f}{seconds / count * 1e6:>12.0f}")


def tokens(divisors: list[int], backend: str) -> None:
    print(f"{'streamed tokens':<18}{'s':>12}{'us/token':>12}")
    for count in (512 * 1024 // divisor for divisor in divisors):
        warm, streamed = [("warm", 0, slice(None))], [("streamed", 0, slice(None))]
        with new_pair(NARROW, ShardingSpec(block=1), ShardingSpec(block=1), count, backend) as pair:
            pair.move(warm, warm, count)
            seconds = pair.move(streamed, streamed, count, streaming=True)
        print(f"{count:<18}{seconds:>12.3f}{seconds / count * 1e6:>12.2f}")


PARTS = {"ranks": ranks, "bursts": bursts, "tokens": tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
    parser.add_argument("--backend", default="shm")
    parser.add_argument("--shrink", type=int, choices=(1, 2, 4), default=1, help="divide every size by this")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    print("Times are CPU time, of both processes together.")
    for part in options.parts or PARTS:
        print()
        PARTS[part]([divisor * options.shrink for divisor in (4, 2, 1)], options.backend)


if __name__ == "__main__":
    main()
