"""What decides the contents of a vLLM server's cache: its model, and each request's adapter and media."""

import hashlib
import re
from typing import Any

from kvferry.engines.vllm.groups import KVCacheGroup
from kvferry.engines.vllm.layout import PageTableBuilder


def model_name(model_config: Any) -> str:
    """`name@revision`. Offline, vLLM swaps a Hub name for its snapshot folder, which differs from host to host."""
    name = model_config.served_model_name
    if snapshot := re.search(r"/models--([^/]+)/snapshots/[^/]+/?$", name):
        name = snapshot[1].replace("--", "/")
    return f"{name}@{model_config.revision or 'main'}"


def model_facts(vllm_config: Any, groups: list[KVCacheGroup]) -> dict[str, Any]:
    """The same on all ranks. Every worker calls it, at the same time."""
    from vllm.distributed.parallel_state import get_pp_group

    pp = get_pp_group()
    builder = PageTableBuilder(vllm_config.compilation_config.static_forward_context, vllm_config.model_config, 0)
    stages = [pp.broadcast_object(builder.fp8_scales(groups), src=stage) for stage in range(pp.world_size)]
    scales = sorted(item for stage in stages for item in stage.items())
    return {"fp8_scales": hashlib.sha256(repr(scales).encode()).hexdigest()} if scales else {}


class RequestIdentity:
    """Lives in the scheduler."""

    def __init__(self, vllm_config: Any) -> None:
        self._vllm_config = vllm_config

    def context(self, request: Any, num_tokens: int) -> bytes:
        """All but the token ids that decides the cache of the first `num_tokens` tokens."""
        parts = [f"{item.mm_position.offset}:{item.identifier}" for item in request.mm_features]
        if request.lora_request:
            parts.append(f"lora:{request.lora_request.lora_name}")
        if request.prompt_embeds is not None:
            embeddings = request.prompt_embeds[:num_tokens].float().numpy()
            parts.append(hashlib.sha256(embeddings.tobytes()).hexdigest())
        return "\0".join(parts).encode(errors="replace")
