"""A Transceiver's settings, read from vLLM's."""

import dataclasses
import re
from typing import Any

from kvferry.config import TransceiverConfig
from kvferry.errors import UsageError


def transceiver_config(vllm_config: Any, rank: int = 0) -> TransceiverConfig:
    """`kv_connector_extra_config` as worker `rank` uses it. Workers of all data-parallel engines count as ranks."""
    extra = vllm_config.kv_transfer_config.kv_connector_extra_config
    known = [field.name for field in dataclasses.fields(TransceiverConfig)]
    if unknown := sorted(set(extra) - set(known)):
        raise UsageError(f"kv_connector_extra_config has no {', '.join(unknown)}; it takes {', '.join(known)}")
    config = TransceiverConfig(**extra)
    if not config.port:
        return config
    parallel = vllm_config.parallel_config
    num_ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    return dataclasses.replace(config, port=config.port + parallel.data_parallel_index * num_ranks + rank)


def model_name(model_config: Any) -> str:
    """`name@revision`. Offline, vLLM swaps a Hub name for its snapshot folder, which differs from host to host."""
    name = model_config.served_model_name
    if snapshot := re.search(r"/models--([^/]+)/snapshots/[^/]+/?$", name):
        name = snapshot[1].replace("--", "/")
    return f"{name}@{model_config.revision or 'main'}"


def check_supported(vllm_config: Any) -> None:
    """Raise UsageError for a mode of vLLM that the connector cannot work in."""
    parallel = vllm_config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise UsageError("KVFerryConnector does not support vLLM's context parallelism")
    if vllm_config.model_config.enable_sleep_mode:
        raise UsageError("KVFerryConnector does not support sleep mode, which unmaps a cache that peers may be reading")
