"""A connector for real servers that does not understand the caches whose spec has $UNKNOWN_SPEC in its name.

In float32 the CPU has no layout that is really unknown.
"""

import os

from kvferry.engines.vllm import KVFerryConnector, layout

__all__ = ["KVFerryConnector"]

_buffers = layout.LayerDescriber.buffers


def _refuse(self, name, spec, cache):
    if os.environ["UNKNOWN_SPEC"] in type(spec).__name__:
        raise layout.UnknownLayout(name, "the test says so")
    return _buffers(self, name, spec, cache)


layout.LayerDescriber.buffers = _refuse
