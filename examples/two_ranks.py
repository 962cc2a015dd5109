"""Two prefill ranks, each with half of the heads, feed one decode rank with another layout and block size."""

import numpy as np

import kvferry as kf

LAYERS, HEADS, DIM, TOKENS = 4, 8, 64, 70


def open_rank(shape, axes, first_head=0, **placement):
    pool = kf.allocate(LAYERS * 2 * int(np.prod(shape)) * 2).view(np.float16).reshape(LAYERS, 2, *shape)
    buffers = [
        kf.Buffer(pool[layer, n], axes, layer, role, shards={"head": (first_head, HEADS)})
        for layer in range(LAYERS)
        for n, role in enumerate(["key", "value"])
    ]
    return pool, kf.Transceiver(kf.PageTable([kf.LayerGroup("full", buffers)]), model="demo", **placement)


half, tp2 = (16, HEADS // 2, 16, DIM), kf.Topology(tp=2)
pool0, prefill0 = open_rank(half, "block head token dim", topology=tp2)
pool1, prefill1 = open_rank(half, "block head token dim", 4, topology=tp2, rank=1, leader=prefill0.address)
cache, decode = open_rank((8, 32, HEADS, DIM), "block token head dim")
with prefill0, prefill1, decode:
    pool0[:], pool1[:] = 1, 2  # prefill
    for rank in (prefill0, prefill1):
        rank.send("req-7", blocks={"full": [5, 2, 9, 0, 7]}, tokens=TOKENS, aux={"first_token": 13})
    incoming = decode.receive("req-7", source=prefill0.address, blocks={"full": [1, 6, 3]}, tokens=TOKENS)
    print(incoming.wait(), incoming.aux, incoming.stats.backend, cache[0, 0, 1, 0, :, 0])
