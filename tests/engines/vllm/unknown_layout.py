"""A connector for real servers that understands no layout. The CPU has no attention backend that is really unknown."""

from kvferry.engines.vllm import KVFerryConnector, layout

__all__ = ["KVFerryConnector"]


def _refuse(self, name, spec, cache):
    raise layout.UnknownLayout(name, "the test says so")


layout.LayerDescriber.buffers = _refuse
