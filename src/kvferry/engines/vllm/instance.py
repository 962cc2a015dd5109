"""Starts the Transceivers of one vLLM engine's workers as the ranks of one instance."""

from typing import Any

from torch.distributed import all_gather_object
from vllm.distributed.parallel_state import get_pcp_group, get_pp_group, get_tp_group

from kvferry import Transceiver
from kvferry.engines.vllm import identity, settings
from kvferry.engines.vllm.commands import logger
from kvferry.engines.vllm.description import Description


def start_rank(vllm_config: Any, cache: Description, facts: dict[str, Any]) -> tuple[Transceiver, str]:
    """This worker's Transceiver, and the address of rank 0. Every worker calls it, at the same time."""

    def start(leader_address: str | None) -> Transceiver:
        return Transceiver(
            cache.table,
            model=identity.model_name(vllm_config.model_config),
            topology=cache.topology,
            rank=cache.rank,
            leader=leader_address,
            architecture=vllm_config.model_config.architecture,
            facts=facts,
            config=settings.transceiver_config(vllm_config, cache.rank),
        )

    leader = start(None) if cache.rank == 0 else None
    leader_address: str = _from_any_worker(leader.address if leader else None)
    transceiver = leader or start(leader_address)
    logger.info("kvferry rank %d is at %s", cache.rank, transceiver.address)
    return transceiver, leader_address


def on_any_worker(condition: bool) -> bool:
    """Every worker calls it, at the same time."""
    return bool(_from_any_worker(condition))


def _from_any_worker(value: Any) -> Any:
    """The first of the workers' values that is true, if any is."""
    for group in (get_tp_group(), get_pcp_group(), get_pp_group()):
        if group.world_size > 1:
            values = [None] * group.world_size
            all_gather_object(values, value, group=group.cpu_group)
            value = next(filter(None, values), None)
    return value
