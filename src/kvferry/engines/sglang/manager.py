"""One rank's Transceiver, and what its requests share."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVManager
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue
from sglang.srt.runtime_context import get_observability, get_parallel, get_serving

from kvferry import Topology, Transceiver
from kvferry.config import is_wildcard
from kvferry.engines.identity import MODEL
from kvferry.engines.multiprocess_metrics import MetricFiles
from kvferry.engines.sglang import settings
from kvferry.engines.sglang.identity import ModelIdentity
from kvferry.engines.sglang.metadata import MetadataRows
from kvferry.engines.sglang.pools import Pools
from kvferry.engines.wrapping import caller, wrap
from kvferry.transfer.control import address

_LAST_DRAIN_S = 5.0  # SGLang kills a scheduler 15 s after telling it to stop


class Manager(BaseKVManager):  # type: ignore[misc]
    deferred_bootstrap = register_to_bootstrap = None
    # Every prefill counts as known, and as one DP group: a receive finds the instance and the group by itself.
    prefill_info_table = SimpleNamespace(get=lambda _: SimpleNamespace(dp_size=1))

    def __init__(self, kv_args: Any, *_: object) -> None:
        """Every rank calls it, at the same time. `kv_args` has only addresses, so the pools come from the queue."""
        parallel, queue = get_parallel(), caller(PrefillBootstrapQueue, DecodePreallocQueue)
        self._is_prefill = isinstance(queue, PrefillBootstrapQueue)
        self.kv_args, self.has_stages = kv_args, parallel.pp_size > 1
        self.rank = parallel.pp_rank * parallel.tp_size + parallel.tp_rank
        settings.check_server(self._is_prefill)
        replica = parallel.dp_rank if parallel.dp_size > 1 else 0
        rank_in_server = replica * parallel.pp_size * parallel.tp_size + self.rank
        config, label = settings.read(self._is_prefill, rank_in_server)
        self.pools = Pools(queue, kv_args)
        self.metadata = MetadataRows(queue.metadata_buffers)
        self.identity = ModelIdentity(queue.scheduler.tp_worker.model_runner, label)
        groups = {"attention_dp": True, "attention_tp": parallel.attn_tp_size} if parallel.attn_dp_size > 1 else {}
        topology = Topology(parallel.tp_size, parallel.pp_size, **groups)
        start = partial(Transceiver, self.pools.table, model=MODEL, topology=topology, rank=self.rank, config=config)
        architecture = queue.scheduler.model_config.hf_config.architectures[0]
        first = start(architecture=architecture) if self.rank == 0 else None
        leader = parallel.world_group.broadcast_object(first and first.address, src=0)
        self.transceiver = first or start(architecture=architecture, leader=leader)
        host = get_serving().host
        self.http_address = address.parse(leader).host if is_wildcard(host) else host, get_serving().port
        wrap(queue, "create_sender" if self._is_prefill else "_create_receiver_and_enqueue", self._note_request)
        wrap(queue.scheduler, "release_host_resources", self._shut_down)
        if get_observability().enable_metrics:
            folder = Path(os.environ["PROMETHEUS_MULTIPROC_DIR"])
            MetricFiles(folder, self.transceiver._collect_metrics, {"rank": str(rank_in_server)})

    def submit_prefill_recompute(self, receiver: Any, payload: dict[str, Any]) -> None:
        if get_parallel().attn_tp_rank == get_parallel().pp_rank == 0:
            receiver.ask_to_recompute(payload)

    def _note_request(self, create: Callable[..., Any], req: Any, *args: Any, **kwargs: Any) -> Any:
        """For the sender or receiver that is made next, to which SGLang does not show it."""
        self.newest_request = req
        if not self._is_prefill and req.bootstrap_host is None:  # which would stop the scheduler
            req.bootstrap_host = ""
        return create(req, *args, **kwargs)

    def _shut_down(self, release: Callable[[], None]) -> None:
        """Unless it was forced, SGLang has waited for its requests. What is offered needs no scheduler to finish."""
        if self._is_prefill:
            self.transceiver.drain(_LAST_DRAIN_S)
        release()
