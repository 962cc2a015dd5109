"""The search for buffers that share a byte, against a list of every byte."""

import itertools
import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import kvferry as kf
from kvferry.cache.overlap import find_overlap


def test_it_finds_an_overlap_just_where_two_buffers_share_a_byte():
    pool, outcomes = np.arange(256, dtype=np.uint8), []
    for seed in range(300):
        rng = random.Random(seed)
        views = []
        for _ in range(rng.randint(2, 3)):
            strides = rng.choice([32, 32, 32, 48]), rng.choice([8, 8, 4, 0]), 1
            views.append(as_strided(pool[rng.randrange(40) :], (3, rng.randint(1, 3), 2), strides))
        buffers = [kf.Buffer(view, "block token dim", n, "key")._layout for n, view in enumerate(views)]
        outcomes.append(any(set(a.flat) & set(b.flat) for a, b in itertools.combinations(views, 2)))
        assert (find_overlap(buffers) is not None) is outcomes[-1], seed
    assert 50 < sum(outcomes) < 250


@pytest.mark.parametrize("order", ["block layer head token", "block head layer token", "head block token layer"])
def test_interleaved_layers_are_not_compared_in_pairs(monkeypatch, order):
    monkeypatch.setattr(np, "shares_memory", lambda *_: pytest.fail("two buffers were compared"))
    names = order.split()
    pool = np.zeros([50 if name == "layer" else 4 for name in names], np.float16)
    layers = np.moveaxis(pool, names.index("layer"), 0)
    names.remove("layer")
    assert len(kf.LayerGroup("full", [kf.Buffer(data, names, n, "key") for n, data in enumerate(layers)]).buffers) == 50
