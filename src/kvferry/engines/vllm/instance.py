"""Starts the Transceivers of one vLLM engine's workers as the ranks of one instance."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.distributed import all_gather_object
from vllm.distributed.parallel_state import get_pcp_group, get_pp_group, get_tp_group

from kvferry import Transceiver
from kvferry.engines.identity import MODEL
from kvferry.engines.vllm import nodes, tracing
from kvferry.engines.vllm.commands import logger
from kvferry.engines.vllm.description import Description
from kvferry.errors import UsageError
from kvferry.keys import Keys


def start_rank(vllm_config: Any, cache: Description) -> tuple[Transceiver, list[str]]:
    """This worker's Transceiver, and the address of each rank. All workers call it together, and all raise or none."""

    def start(leader_address: str | None) -> Transceiver:
        return Transceiver(
            cache.table,
            model=MODEL,
            topology=cache.topology,
            rank=cache.rank,
            leader=leader_address,
            architecture=vllm_config.model_config.architecture,
            facts=cache.facts,
            config=config,
        )

    with ExitStack() as on_failure:
        own_leader = None
        with failing_together():
            config = nodes.worker_config(vllm_config, cache.rank)
            if config.tracing:
                tracing.ensure_provider(vllm_config)
            if cache.rank == 0:
                transceiver = on_failure.enter_context(start(None))
                own_leader = nodes.Leader.at(transceiver.address, Keys(config.key))
        leader: nodes.Leader = _from_any_worker(own_leader)
        with failing_together():
            if cache.rank != 0:
                leader.check_worker(config)
                transceiver = on_failure.enter_context(start(leader.address))
        on_failure.pop_all()
    logger.info("kvferry rank %d is at %s", cache.rank, transceiver.address)
    return transceiver, [address for _, address in sorted(_from_all_workers((cache.rank, transceiver.address)))]


def on_any_worker(condition: bool) -> bool:
    """Every worker calls it, at the same time."""
    return bool(_from_any_worker(condition))


@contextmanager
def failing_together() -> Iterator[None]:
    """Raises on all workers if its body does on one. Else the others would wait for that one in the next collective."""
    try:
        yield
    except Exception as error:
        _from_any_worker(f"{type(error).__name__}: {error}")
        raise
    if reason := _from_any_worker(None):
        raise UsageError(f"another worker of this server cannot start kvferry. {reason}")


def _from_any_worker(value: Any) -> Any:
    """The first of the workers' values that is true, if any is."""
    return next(filter(None, _from_all_workers(value)), None)


def _from_all_workers(value: Any) -> list[Any]:
    values = [value]
    for group in (get_tp_group(), get_pcp_group(), get_pp_group()):
        if group.world_size > 1:
            parts: list[Any] = [None] * group.world_size
            all_gather_object(parts, values, group=group.cpu_group)
            values = [found for part in parts for found in part]
    return values
