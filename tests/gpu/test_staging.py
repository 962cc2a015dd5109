"""Many requests through GPU rings at once, where chunks are joined and slots change hands."""

import random
from contextlib import ExitStack

import pytest

import kvferry as kf
from tests.backends.support import needs_nixl
from tests.gpu.test_transfers import open_rank, torch

pytestmark = pytest.mark.gpu

NUM_BLOCKS, BLOCK_TOKENS, ROW_BYTES = 8192, 16, 4096
LINKS = [
    pytest.param({"backend": "nixl"}, id="nixl", marks=needs_nixl),
    pytest.param({"backend": "nixl", "direct": True}, id="nixl-direct", marks=needs_nixl),
    pytest.param({"backend": "shm"}, id="shm"),
    pytest.param({"backend": "tcp"}, id="tcp"),
]


def random_pool():
    pool = torch.randint(256, (NUM_BLOCKS, BLOCK_TOKENS, ROW_BYTES), dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    return pool


def request_of(blocks):
    return {"blocks": {"g": blocks}, "tokens": BLOCK_TOKENS * len(blocks)}


@pytest.mark.parametrize("link", LINKS)
def test_requests_of_several_peers_arrive_whole_while_others_are_cancelled(link):
    rng, config = random.Random(0), link | {"staging_mb": 16, "chunk_mb": 1}
    sources, targets = [random_pool() for _ in range(2)], [random_pool() for _ in range(2)]
    with ExitStack() as stack:
        senders = [stack.enter_context(open_rank(pool, **config)) for pool in sources]
        receivers = [stack.enter_context(open_rank(pool, **config)) for pool in targets]
        for turn in range(3):  # the first makes the links
            free, started = rng.sample(range(NUM_BLOCKS), NUM_BLOCKS), []
            for number in range(32):
                name, num_blocks = f"{turn}-{number}", rng.choice([1, 17, 100, 256])
                sender, receiver = rng.randrange(2), rng.randrange(2)
                read, written = rng.sample(range(NUM_BLOCKS), num_blocks), [free.pop() for _ in range(num_blocks)]
                senders[sender].send(name, **request_of(read))
                transfer = receivers[receiver].receive(name, source=senders[sender].address, **request_of(written))
                started.append((transfer, sources[sender], read, targets[receiver], written))
            rng.shuffle(started)
            for transfer, *_ in started[:8]:
                transfer.cancel()
            for transfer, source, read, target, written in started[8:]:
                assert transfer.wait(30) is kf.Status.DONE
                assert torch.equal(target[written], source[read])
            for transfer, *_ in started[:8]:
                assert transfer.wait(30) is not kf.Status.PENDING


@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.parametrize("chunk_mb", [5, 70])
def test_a_launch_larger_than_the_bounce_buffer_arrives_whole(backend, chunk_mb):
    """Small chunks are joined, and a large one is cut. The rows' odd size puts each cut inside one."""
    shape, config = (2048, BLOCK_TOKENS, 4099), {"backend": backend, "chunk_mb": chunk_mb, "staging_mb": 280}
    source, target = (torch.randint(256, shape, dtype=torch.uint8, device="cuda") for _ in range(2))
    read, written = (random.Random(seed).sample(range(2048), 1900) for seed in range(2))
    expected = target.clone()
    expected[written] = source[read]
    with open_rank(source, **config) as sender, open_rank(target, **config) as receiver:
        sender.send("r", **request_of(read))
        assert receiver.receive("r", source=sender.address, **request_of(written)).wait(30) is kf.Status.DONE
    assert torch.equal(target, expected)
