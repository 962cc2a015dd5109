"""The layout that each of vLLM's attention backends writes.

Backends match by their exact class name. A subclass may write another layout, and `get_name()` is not unique: ROCm's
AITER calls itself FLASH_ATTN. Before adding one, read the kernel that writes its cache.
"""

import re
from collections.abc import Callable

from kvferry.engines.names import View
from kvferry.engines.vllm.layout import key_value, latent
from kvferry.engines.vllm.layout.layer import Layer

Layout = Callable[[Layer], list[View]]

_BACKENDS: dict[Layout, tuple[str, ...]] = {
    key_value.key_then_value: (
        "FlashAttentionBackend",
        "FlashAttentionDiffKVBackend",
        "FlashInferTSBackend",
        "FlexAttentionBackend",
        "TritonAttentionDiffKVBackend",
        # Gemma with images: Triton writes the cache, and either of the two reads it.
        "TritonFlashAttentionBackend",
        "TritonFlashInferBackend",
        "MiniMaxM3SparseBackend",
        "MiniMaxM3SparseCutlassBackend",
        "MiniMaxM3SparseFlashInferBackend",
        "MiniMaxM3SparseMSABackend",
        "MiniMaxM3SparseTritonBackend",
    ),
    key_value.triton: ("TritonAttentionBackend",),
    key_value.flashinfer: ("CakeBackend", "FlashInferBackend"),
    key_value.minimax_nvfp4: ("MiniMaxM3SparseMSANvfp4Backend",),
    key_value.cpu: ("CPUAttentionBackend",),
    latent.mla: (
        "AMXMLABackend",
        "CPUMLABackend",
        "CutlassMLABackend",
        "FlashAttnMLABackend",
        "FlashAttnMLASparseBackend",
        "FlashAttnMLASparseFA4Backend",
        "FlashInferMLABackend",
        "FlashInferMLASparseSM120Backend",
        "FlashInferMLASparseSM90Backend",
        "FlashInferMLASparseTRTLLMBackend",
        "FlashMLABackend",
        "FlashMLASparseBackend",
        "KimiK3KvBalancedMLABackend",
        "TokenspeedMLABackend",
        "TritonMLABackend",
    ),
    latent.deepseek_v4: (
        "DeepseekSparseSWABackend",
        "DeepseekSparseSWAFlashInferBackend",
        "DeepseekSparseSWAFlashMLABackend",
        "DeepseekV4FlashInferMLASparseBackend",
        "DeepseekV4FlashMLABackend",
    ),
    latent.deepseek_indexer: ("DeepseekV32IndexerBackend", "DeepseekV4IndexerBackend"),
    latent.minimax_indexer: (
        "MiniMaxM3IndexerBackend",
        "MiniMaxM3IndexerFlashInferBackend",
        "MiniMaxM3IndexerMSABackend",
    ),
    latent.minimax_nvfp4_indexer: ("MiniMaxM3IndexerNvfp4Backend",),
    latent.compressor: ("CompressorBackend",),
}
_LAYOUTS = {name: layout for layout, names in _BACKENDS.items() for name in names}
# vLLM derives classes with these prefixes to change which tokens are attended to. The pages stay as they are.
_WRAPPER = re.compile(r"^(ChunkedLocalAttention_\d+|StaticSink)_")
# DeepSeek-V4.1's classes have the names of V4's, and other records.
_NAMESAKES = "vllm.models.deepseek_v41."


def layout_of(backend: type) -> Layout | None:
    if backend.__module__.startswith(_NAMESAKES):
        return None
    return _LAYOUTS.get(_WRAPPER.sub("", backend.__name__))


def is_described(backend: type) -> bool:
    """Whether an attention backend's layout is known, for some cache dtype."""
    return layout_of(backend) is not None
