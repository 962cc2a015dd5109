"""vLLM's V1 connector interface, mapped onto the scheduler's half and the workers'."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvferry import Topology, Transceiver, allocate
from kvferry.config import resolve_key
from kvferry.engines.ticket import TicketOffice
from kvferry.engines.vllm import settings
from kvferry.engines.vllm.groups import read_groups
from kvferry.engines.vllm.layout import Layout
from kvferry.engines.vllm.metrics import PromMetrics, Stats
from kvferry.engines.vllm.scheduler import BlockIds, Scheduler
from kvferry.engines.vllm.worker import Orders, Worker, logger


@dataclass
class Step(base.KVConnectorMetadata):  # type: ignore[misc]
    orders: Orders


@dataclass
class Address(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    address: str


class ShareableCache(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Gives vLLM's one `torch.zeros` of a CPU cache shareable memory, which a decode on this host reads in place."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.zeros and (kwargs or {}).get("dtype") is torch.int8 and isinstance(args[0], int):
            return torch.from_numpy(allocate(args[0])).view(torch.int8).zero_()  # takes the pages now, as vLLM does
        return func(*args, **kwargs or {})


class KVFerryConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    """vLLM makes one in its scheduler and one in each worker."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        settings.check_supported(vllm_config)
        self._config = settings.transceiver_config(vllm_config)
        self._groups = read_groups(kv_cache_config)
        self._on_cpu = vllm_config.device_config.device_type == "cpu"
        if role is base.KVConnectorRole.SCHEDULER:
            office = TicketOffice(resolve_key(self._config.key), self._config.timeout_s)
            self._scheduler = Scheduler(vllm_config, self._groups, office)
            if self._kv_transfer_config.kv_buffer_device == "cpu" and not self._on_cpu:
                logger.warning("kv_buffer_device has no effect: kvferry stages through host memory where it must")

    # The scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Address]) -> None:
        self._scheduler.address = metadata[0, 0].address

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._scheduler.block_pool = gpu_block_pool

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.external_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """None, so that vLLM still zeroes new blocks where it must. A load follows the zeroing, and may fill less."""
        return ()

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks.get_block_ids() if num_external_tokens else (), num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return Step(self._scheduler.take_orders())

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.offers_ended(connector_output.finished_sending or ())

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finish(request, (block_ids,))

    def request_finished_all_groups(self, request: Any, block_ids: BlockIds) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finish(request, block_ids)

    # A worker.

    def get_mem_pool_context(self) -> ShareableCache | None:
        shared = self._on_cpu and self._kv_transfer_config.is_kv_producer and self._config.backend in ("auto", "shm")
        return ShareableCache() if shared else None

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

        config, tp, pp = self._vllm_config, get_tp_group(), get_pp_group()
        modules, blocks = config.compilation_config.static_forward_context, self._kv_cache_config.num_blocks
        dim_first = is_conv_state_dim_first()
        layout = Layout(modules, config.model_config, blocks, tp.rank_in_group, tp.world_size, dim_first)
        table = layout.page_table(self._groups, kv_caches)
        stages = [pp.broadcast_object(layout.scales(self._groups), src=stage) for stage in range(pp.world_size)]
        scales = sorted(item for stage in stages for item in stage.items())
        rank = pp.rank_in_group * tp.world_size + tp.rank_in_group

        def start(leader: str | None) -> Transceiver:
            return Transceiver(
                table,
                model=settings.model_name(config.model_config),
                topology=Topology(tp=tp.world_size, pp=pp.world_size),
                rank=rank,
                leader=leader,
                architecture=config.model_config.architecture,
                facts={"fp8_scales": hashlib.sha256(repr(scales).encode()).hexdigest()} if scales else None,
                config=settings.transceiver_config(config, rank),
            )

        first = None if rank else start(None)
        leader = tp.broadcast_object(pp.broadcast_object(first.address if first else None))
        self._worker = Worker(first or start(leader), table)
        logger.info("kvferry rank %d is at %s", rank, self._worker.ferry.address)

    def get_handshake_metadata(self) -> Address:
        return Address(self._worker.ferry.address)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        """Transfers start here, before the step's forward pass. `start_load_kv` comes after it."""
        super().bind_connector_metadata(connector_metadata)
        self._worker.run(connector_metadata.orders)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return base.KVConnectorTransferResults(*self._worker.poll())

    def get_kv_connector_stats(self) -> Stats | None:
        if not hasattr(self, "_worker") or not self._worker.records:
            return None
        records, self._worker.records = self._worker.records, []
        return Stats({"records": records})

    def shutdown(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.ferry.close()

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        """Nothing happens layer by layer: a request runs after its whole load, and offers after its last step."""

    wait_for_layer_load = save_kv_layer = wait_for_save = start_load_kv

    # The API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {"records": []})

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> PromMetrics:
        return PromMetrics(*args)
