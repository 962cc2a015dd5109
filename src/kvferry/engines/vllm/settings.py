"""A Transceiver's settings, read from vLLM's."""

import os
from typing import Any

from kvferry.config import TransceiverConfig
from kvferry.engines.rank_config import config_of_rank
from kvferry.engines.vllm.commands import logger
from kvferry.vllm_settings import TurnSettings, is_kvferry, read_extra_config


def transceiver_config(vllm_config: Any) -> TransceiverConfig:
    """What all of a server's processes share."""
    return TransceiverConfig(**read_extra_config(vllm_config.kv_transfer_config.kv_connector_extra_config).transceiver)


def rank_config(vllm_config: Any, rank: int = 0) -> TransceiverConfig:
    """`kv_connector_extra_config` as worker `rank` uses it. Workers of all data-parallel engines count as ranks."""
    extra = read_extra_config(vllm_config.kv_transfer_config.kv_connector_extra_config)
    defaults: dict[str, Any] = {"tracing": vllm_config.observability_config.otlp_traces_endpoint is not None}
    config = TransceiverConfig(**defaults | extra.transceiver)
    parallel = vllm_config.parallel_config
    num_ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size * parallel.prefill_context_parallel_size
    num_engines = max(parallel.data_parallel_size, parallel.data_parallel_index + 1)  # a dense model's is told 1
    return config_of_rank(config, parallel.data_parallel_index * num_ranks + rank, num_engines * num_ranks)


def find_extra_config(vllm_config: Any) -> dict[str, Any] | None:
    """The connector's in a whole server's config, where it may be a child of MultiConnector. None if it has none."""
    entries = [vars(vllm_config.kv_transfer_config)] if vllm_config.kv_transfer_config else []
    for entry in entries:
        extra: dict[str, Any] = entry.get("kv_connector_extra_config", {})
        if is_kvferry(entry.get("kv_connector"), entry.get("kv_connector_module_path")):
            return extra
        if entry.get("kv_connector") == "MultiConnector":
            entries += extra["connectors"]
    return None


def model_identity(vllm_config: Any) -> str | None:
    return read_extra_config(vllm_config.kv_transfer_config.kv_connector_extra_config).model_identity


def turn_settings(vllm_config: Any) -> TurnSettings:
    return read_extra_config(vllm_config.kv_transfer_config.kv_connector_extra_config).turns


def log_unused(vllm_config: Any) -> None:
    """One line for all that was set for NixlConnector and means nothing here."""
    transfer = vllm_config.kv_transfer_config
    names = read_extra_config(transfer.kv_connector_extra_config).no_effect
    if transfer.kv_buffer_device != vllm_config.device_config.device_type:
        names.append("kv_buffer_device")
    if transfer.enable_permute_local_kv:
        names.append("enable_permute_local_kv")
    if "VLLM_NIXL_SIDE_CHANNEL_PORT" in os.environ:
        names.append("VLLM_NIXL_SIDE_CHANNEL_PORT")
    if names:
        logger.warning("These settings of NixlConnector have no effect on kvferry: %s", ", ".join(names))
