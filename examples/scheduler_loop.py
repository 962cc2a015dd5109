"""A prefill engine and a decode engine in two processes, each with a scheduler loop.

Neither has blocks for all requests at once. A pipe stands in for the router, and arithmetic for the model.
"""

import logging
import math
import multiprocessing
import sys
import time
from collections import deque
from typing import NamedTuple

import numpy as np

import kvferry as kf

LAYERS, HEADS, DIM = 2, 4, 16
PROMPT_LENGTHS = [70, 33, 120, 5, 64, 97, 16, 128]
ABORTED = "req-4"  # its client goes away before it is decoded
STEP_S = 0.001

logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(name)s: %(message)s")


class Request(NamedTuple):
    id: str
    prompt: list[int]


class Cache:
    """A paged KV cache with a free list."""

    def __init__(self, num_blocks, block_size):
        shape = (LAYERS, 2, num_blocks, block_size, HEADS, DIM)
        self.pool = kf.allocate(math.prod(shape) * 4).view(np.float32).reshape(shape)
        self.block_size = block_size
        self.free_slots = list(range(num_blocks))
        self.slots = {}  # by request id

    def page_table(self):
        buffers = [
            kf.Buffer(self.pool[layer, index], "block token head dim", layer, role)
            for layer in range(LAYERS)
            for index, role in enumerate(["key", "value"])
        ]
        return kf.PageTable([kf.LayerGroup("full", buffers)])

    def blocks_for(self, request):
        return math.ceil(len(request.prompt) / self.block_size)

    def can_allocate(self, request):
        return self.blocks_for(request) <= len(self.free_slots)

    def allocate(self, request):
        self.slots[request.id] = [self.free_slots.pop() for _ in range(self.blocks_for(request))]
        return {"full": self.slots[request.id]}

    def free(self, request_id):
        self.free_slots += self.slots.pop(request_id)

    def index(self, request):
        """Where each of the request's tokens lies in the pool."""
        blocks, offsets = np.divmod(np.arange(len(request.prompt)), self.block_size)
        return np.s_[:, :, np.array(self.slots[request.id])[blocks], offsets]


def compute_kv(request):
    """[layer, K or V, token, head, dim]"""
    weights = np.arange(LAYERS * 2 * HEADS * DIM).reshape(LAYERS, 2, 1, HEADS, DIM)
    return weights + 1000 * np.reshape(request.prompt, (-1, 1, 1))


def prefill_loop(requests, router):
    log = logging.getLogger("prefill")
    cache = Cache(num_blocks=12, block_size=16)
    waiting = deque(requests)
    with kf.Transceiver(cache.page_table(), model="demo") as ferry:
        while waiting or cache.slots:
            # Admit what fits, prefill it and offer it. The blocks stay allocated.
            while waiting and cache.can_allocate(waiting[0]):
                request = waiting.popleft()
                blocks = cache.allocate(request)
                cache.pool[cache.index(request)] = compute_kv(request)
                first_token = request.prompt[-1] + 1
                ferry.send(request.id, blocks=blocks, tokens=len(request.prompt), aux={"first_token": first_token})
                router.send((request, ferry.address))

            # However a send has ended, its blocks are now free.
            for transfer in ferry.poll():
                cache.free(transfer.id)
                log.info(f"{transfer.id} {transfer.status.name}")
            time.sleep(STEP_S)
    log.info(f"{len(cache.free_slots)} of 12 blocks are free")


def decode_loop(num_requests, router):
    log = logging.getLogger("decode")
    cache = Cache(num_blocks=4, block_size=32)
    waiting, receiving = deque(), {}
    with kf.Transceiver(cache.page_table(), model="demo") as ferry:
        while num_requests or waiting or receiving:
            # Hold each new request, so that its send does not time out while it waits for blocks here.
            while num_requests and router.poll():
                request, source = router.recv()
                num_requests -= 1
                if request.id == ABORTED:
                    ferry.decline(request.id, source)
                else:
                    ferry.hold(request.id, source)
                    waiting.append((request, source))

            # Admit what fits.
            while waiting and cache.can_allocate(waiting[0][0]):
                request, source = waiting.popleft()
                ferry.receive(request.id, source=source, blocks=cache.allocate(request), tokens=len(request.prompt))
                receiving[request.id] = request

            # Decode only after DONE. After any other end the blocks may hold anything, so prefill here instead.
            for transfer in ferry.poll():
                request = receiving.pop(transfer.id)
                if transfer.status is kf.Status.DONE:
                    np.testing.assert_array_equal(cache.pool[cache.index(request)], compute_kv(request))
                    outcome = f"has first token {transfer.aux['first_token']}"
                else:
                    cache.pool[cache.index(request)] = compute_kv(request)
                    outcome = f"is recomputed, because {transfer.error}"
                log.info(f"{request.id} {outcome}")
                cache.free(request.id)  # a real engine decodes first
            time.sleep(STEP_S)


def main():
    requests = [Request(f"req-{n}", list(range(200 * n, 200 * n + size))) for n, size in enumerate(PROMPT_LENGTHS)]
    context = multiprocessing.get_context("spawn")  # a Transceiver does not survive a fork
    from_router, to_router = context.Pipe(duplex=False)
    decode = context.Process(target=decode_loop, args=(len(requests), from_router), daemon=True)
    decode.start()
    prefill_loop(requests, to_router)
    decode.join()
    raise SystemExit(decode.exitcode)


if __name__ == "__main__":
    main()
