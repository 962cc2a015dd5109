"""One rank's Transceiver, and what its requests share."""

import logging
from collections.abc import Callable
from typing import Any, Self

from sglang.srt.disaggregation.base.conn import BaseKVManager
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue
from sglang.srt.runtime_context import get_parallel, get_serving

from kvferry import Topology, Transceiver, UsageError
from kvferry.engines.identity import MODEL
from kvferry.engines.sglang import settings
from kvferry.engines.sglang.hand_off import HandOff
from kvferry.engines.sglang.identity import ModelIdentity
from kvferry.engines.sglang.metadata import MetadataRows
from kvferry.engines.sglang.pools import Pools
from kvferry.engines.wrapping import caller, wrap
from kvferry.transfer.control.address import parse as parse_address

log = logging.getLogger("kvferry")


class _AnyPrefill:
    """Stands for SGLang's table of prefill servers. A receiver finds the instance and its DP group by itself."""

    dp_size = 1

    def get(self, address: str) -> Self:
        return self


class Manager(BaseKVManager):  # type: ignore[misc]
    deferred_bootstrap = None
    prefill_info_table = _AnyPrefill()

    def __init__(self, args: Any, disaggregation_mode: Any, server_args: Any, is_mla_backend: bool = False) -> None:
        """Every rank calls it, at the same time. `args` has only addresses, so the pools come from the queue."""
        queue = caller(PrefillBootstrapQueue, DecodePreallocQueue)
        if queue is None:
            raise UsageError("kvferry's manager was not built by one of SGLang's queues, so it cannot find the pools")
        is_prefill = isinstance(queue, PrefillBootstrapQueue)
        parallel = get_parallel()
        self.kv_args = args
        self.rank = parallel.pp_rank * parallel.tp_size + parallel.tp_rank
        settings.check_server(is_prefill)
        config, label = settings.read_settings(takes_bootstrap_port=is_prefill and self.rank == 0)
        self.pools = Pools(queue, args)
        self.metadata = MetadataRows(queue.metadata_buffers)
        self.identity = ModelIdentity(queue.scheduler.tp_worker.model_runner, label)
        has_groups = parallel.attn_dp_size > 1
        attention_tp = parallel.attn_tp_size if has_groups else 1
        topology = Topology(parallel.tp_size, parallel.pp_size, attention_dp=has_groups, attention_tp=attention_tp)
        common = {"model": MODEL, "topology": topology, "facts": self.pools.facts, "config": config}
        common["architecture"] = queue.scheduler.model_config.hf_config.architectures[0]

        first = Transceiver(self.pools.table, **common) if self.rank == 0 else None
        leader = parallel.world_group.broadcast_object(first and first.address, src=0)
        self.transceiver = first or Transceiver(self.pools.table, rank=self.rank, leader=leader, **common)
        log.info("kvferry rank %d is at %s", self.rank, self.transceiver.address)
        serving = get_serving()
        http_host = parse_address(leader).host if serving.host in settings.WILDCARDS else serving.host
        self.http_address = http_host, serving.port
        if is_prefill:
            wrap(queue, "create_sender", _create_sender)
        else:
            wrap(queue, "_create_receiver_and_enqueue", _create_receiver)

    def register_to_bootstrap(self) -> None:
        """There is no registry."""

    def submit_prefill_recompute(self, receiver: Any, payload: dict[str, Any]) -> None:
        if get_parallel().attn_tp_rank == get_parallel().pp_rank == 0:
            receiver.ask_to_recompute(payload)


def _create_sender(create: Callable[..., None], req: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang shows the request to neither sender nor receiver. Those of its warm-up are not ours."""
    create(req, *args, **kwargs)
    if isinstance(req.disagg_kv_sender, HandOff):
        req.disagg_kv_sender.begin(req)


def _create_receiver(create: Callable[..., Any], req: Any, *args: Any, **kwargs: Any) -> Any:
    req.bootstrap_host = req.bootstrap_host or ""  # None would stop the scheduler
    decode_req = create(req, *args, **kwargs)
    if isinstance(decode_req.kv_receiver, HandOff):
        decode_req.kv_receiver.begin(req)
    return decode_req
