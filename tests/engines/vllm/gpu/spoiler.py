"""Spoils a part of an offered cache, inside a vLLM worker. It is loaded by `--worker-extension-cls`."""

import importlib
import os

import torch

from kvferry import Transceiver

if module := os.environ.get("ALSO_IMPORT"):
    importlib.import_module(module)

_start, _send = Transceiver.__init__, Transceiver.send
_parts = {}
_armed = []


def _start_and_list_parts(self, table, **arguments):
    """A part is a role in a group, such as the keys of the window layers. Its first layer stands for it."""
    _start(self, table, **arguments)
    for group in table.groups:
        for buffer in group.buffers:
            if not buffer.optional:  # a draft layer cannot change the answer
                _parts.setdefault(f"{group.name} {buffer.role}", (group.name, buffer))


def _spoil_and_send(self, id, *, blocks, **arguments):
    if _armed:
        group, buffer = _parts[_armed.pop()]
        for block in blocks[group]:
            if block >= 0:
                buffer.data.select(buffer.axes.split().index("block"), block).zero_()
        if buffer.data.is_cuda:
            torch.cuda.synchronize()
    return _send(self, id, blocks=blocks, **arguments)


Transceiver.__init__, Transceiver.send = _start_and_list_parts, _spoil_and_send


class Spoiler:
    """Its methods are called through /collective_rpc."""

    def cache_parts(self):
        return list(_parts)

    def spoil_next_offer(self, part):
        _armed.append(part)

    def attention_block_size(self):
        return self.vllm_config.cache_config.block_size
