"""What lies inside the pages of vLLM's cache tensors, as Buffers.

vLLM gives each layer a [block, head, token, content] view, whose strides carry NHD, HND and the other orders.
What lies inside `content`, and whether the shape can be believed at all, is up to the kernel that writes it.
"""

from kvferry.engines.vllm.layout.backends import is_described
from kvferry.engines.vllm.layout.describer import LayerDescriber
from kvferry.engines.vllm.layout.layer import UnknownLayout

__all__ = ["LayerDescriber", "UnknownLayout", "is_described"]
