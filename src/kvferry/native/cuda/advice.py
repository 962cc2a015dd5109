"""The setting that makes this process's engine allocate a pool that can be shared.

CUDA tells how memory was allocated, but not by whom, so these go by what the process has imported and set.
"""

import os
import sys


def for_virtual_memory() -> str:
    if "vllm" in sys.modules:
        return "start vLLM without --enable-cumem-allocator and, from 0.34, with --no-enable-extensible-kv-cache"
    if "tensorrt_llm" in sys.modules:
        return "set kv_cache_config.use_kv_cache_manager_v2 to false"
    if os.environ.get("TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC") == "0":
        return "set TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1"
    return "put CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR in its requestedHandleTypes"


def for_memory_pool() -> str:
    for variable in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if "cudaMallocAsync" in os.environ.get(variable, ""):
            return f"take backend:cudaMallocAsync out of {variable}"
    return "use cudaMalloc, or a memory pool with CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR in its handleTypes"


def for_fabric_handles() -> str:
    if "vllm" in sys.modules:
        return "start vLLM with --enable-cumem-allocator"
    if "tensorrt_llm" in sys.modules:
        return "set TRTLLM_KVCACHE_POOL_USE_FABRIC_MEMORY=1"
    return "use torch's expandable_segments:True, or cuMemCreate with CU_MEM_HANDLE_TYPE_FABRIC"
