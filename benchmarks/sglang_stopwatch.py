"""Times any transfer backend inside SGLang's scheduler. It is a plug-in, and notes its figures in STOPWATCH_FOLDER."""

import functools
import os
import time
from pathlib import Path

SUCCESS = 4


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.disaggregation.utils.get_kv_class", _time_class, HookType.AFTER)
    HookRegistry.register("sglang.srt.mem_cache.allocator.token.TokenToKVPoolAllocator.clear", _scatter, HookType.AFTER)
    if os.environ.get("STOPWATCH_SKIPS_ATTENTION"):
        target = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend.forward_extend"
        HookRegistry.register(target, lambda backend, q, *args, **kwargs: q, HookType.REPLACE)


def _note(room, *fields):
    with open(Path(os.environ["STOPWATCH_FOLDER"], str(room)), "a") as file:
        print(*fields, file=file)


def _scatter(_, allocator):
    """While the folder has a file named `scatter`, a flushed pool hands out its pages in random order."""
    import torch

    if Path(os.environ["STOPWATCH_FOLDER"], "scatter").exists():
        order = torch.randperm(len(allocator.free_pages), generator=torch.Generator().manual_seed(0))
        allocator.free_pages = allocator.free_pages[order]


def _time_class(cls, backend, kind):
    if backend.value != "fake" and kind.value in ("sender", "receiver"):
        return _timed(cls, kind.value)


@functools.cache
def _timed(cls, kind):
    class Sender(cls):
        def send(self, *args, **kwargs):
            began = time.monotonic()
            super().send(*args, **kwargs)
            _note(self.bootstrap_room, "send", began, time.monotonic())

    class Receiver(cls):
        def poll(self):
            state = super().poll()
            if state == SUCCESS:
                _note(self.bootstrap_room, "arrived", time.monotonic())
            return state

    return Sender if kind == "sender" else Receiver
