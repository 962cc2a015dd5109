"""For `--worker-extension-cls=gate.Gate`: holds a forward pass at one layer, and shows what reaches the cache."""

import itertools
import time
from pathlib import Path

import torch


class Gate:
    """Its methods are called through /collective_rpc, so their arguments are strings."""

    def attention_block_size(self):
        return self.vllm_config.cache_config.block_size

    def count_layers(self):
        return len(_layers(self))

    def close_gate(self, path, num_passed):
        """Lets so many calls of attention pass. The next makes the file `path`, and waits until it is removed."""
        calls = itertools.count()

        def wait():
            if next(calls) == int(num_passed):
                Path(path).touch()
                while Path(path).exists():
                    time.sleep(0.02)

        _before_attention(self, wait)

    def slow_down(self, seconds_a_layer):
        _before_attention(self, lambda: time.sleep(float(seconds_a_layer)))

    def mark_cache(self):
        self._marked_cache = [_bits(layer).clone() for layer in _layers(self)]

    def tokens_written(self):
        """For each layer, how many tokens' worth of its cache differs from the mark."""
        return [
            int((_bits(layer) != marked).sum()) / (2 * layer.num_kv_heads * layer.head_size)
            for layer, marked in zip(_layers(self), self._marked_cache, strict=True)
        ]


def _layers(worker):
    context = worker.vllm_config.compilation_config.static_forward_context
    return [layer for layer in context.values() if hasattr(layer, "impl")]


def _bits(layer):
    return layer.kv_cache.view({2: torch.int16, 4: torch.int32}[layer.kv_cache.element_size()])


def _before_attention(worker, action):
    """Attention's backend runs as Python between piecewise graphs too, where a module's hooks do not."""
    for layer in _layers(worker):

        def forward(*args, impl=layer.impl, **kwargs):
            action()
            return type(impl).forward(impl, *args, **kwargs)

        layer.impl.forward = forward
