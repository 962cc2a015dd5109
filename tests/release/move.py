"""Moves requests through the release's plug-ins, by the public API alone.

    python -m tests.release.move BACKEND ARCHITECTURE

It is a program because a planner, once registered, stays so for the whole process.
"""

import importlib
import sys
import time

import numpy as np

import kvferry as kf
from tests.release import SITE

LAYERS, SLOTS, BLOCK, DIM = 2, 8, 16, 8192
SENT, RECEIVED = [5, 2, 7, 0], [1, 6, 3, 4]
"""A request is 4 MiB: four times the ring."""
TOKENS = BLOCK * len(SENT)
PATIENCE_S = 30


def open_rank(backend, architecture=None):
    pool = kf.allocate(LAYERS * SLOTS * BLOCK * DIM * 4).view(np.uint32).reshape(LAYERS, SLOTS, BLOCK, DIM)
    buffers = [kf.Buffer(pool[layer], "block token dim", layer=layer, role="latent") for layer in range(LAYERS)]
    table, config = kf.PageTable([kf.LayerGroup("full", buffers)]), kf.TransceiverConfig(backend, staging_mb=1)
    return pool, kf.Transceiver(table, model="mine", architecture=architecture, config=config)


def post(id, sender, receiver, streaming=False):
    outgoing = sender.send(id, blocks={"full": SENT}, tokens=TOKENS, streaming=streaming)
    return outgoing, receiver.receive(id, source=sender.address, blocks={"full": RECEIVED}, tokens=TOKENS)


def require_done(*transfers):
    assert all(transfer.wait(PATIENCE_S) is kf.Status.DONE for transfer in transfers), transfers


def main(backend, architecture):
    sys.path.append(str(SITE))
    importlib.import_module("tests.release.flat_planner")
    (source, sender), (destination, receiver) = open_rank(backend, architecture), open_rank(backend, architecture)
    rng = np.random.default_rng(0)
    # Each step is the part of the pool that prefill writes, and the arguments of the `advance` that follows.
    requests = {
        "whole": [],
        "by-token": [(np.s_[:, SENT[:2]], {"tokens": 2 * BLOCK}), (np.s_[:, SENT[2:]], {"tokens": TOKENS})],
        "by-layer": [(np.s_[0], {"layers": 1}), (np.s_[1], {"layers": 2})],
    }
    with sender, receiver:
        for id, steps in requests.items():
            values = rng.integers(1, 1 << 32, source.shape, np.uint32)
            source[:], destination[:] = 0 if steps else values, 0
            outgoing, incoming = post(id, sender, receiver, streaming=bool(steps))
            for part, ready in steps:
                time.sleep(0.05)  # in which to copy too early
                assert incoming.status is kf.Status.PENDING, incoming
                source[part] = values[part]
                outgoing.advance(**ready)
            require_done(incoming, outgoing)
            expected = np.zeros_like(destination)
            expected[:, RECEIVED] = values[:, SENT]
            assert np.array_equal(destination, expected), f"{id}: wrong bytes"
            print(id, incoming.stats.backend, incoming.stats.planner)


if __name__ == "__main__":
    main(*sys.argv[1:])
