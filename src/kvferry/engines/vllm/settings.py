"""A Transceiver's settings, read from vLLM's."""

import dataclasses
from typing import Any

from kvferry.config import TransceiverConfig, resolve_key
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


def ticket_key(vllm_config: Any) -> str:
    """The key that the scheduler signs tickets with."""
    return resolve_key(transceiver_config(vllm_config).key)


def check_supported(vllm_config: Any) -> None:
    """Raise UsageError for a mode of vLLM that the connector cannot work in."""
    parallel = vllm_config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise UsageError("KVFerryConnector does not support vLLM's context parallelism")
    if vllm_config.model_config.enable_sleep_mode:
        raise UsageError("KVFerryConnector does not support sleep mode, which unmaps a cache that peers may be reading")
