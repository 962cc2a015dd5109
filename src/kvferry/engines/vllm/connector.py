"""vLLM's V1 connector interface, which forwards to a ConnectorScheduler or a ConnectorWorker."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.parallel_state import get_tp_group

from kvferry import allocate
from kvferry.engines.ticket import TicketIssuer
from kvferry.engines.vllm import nodes, settings, sleep, versions
from kvferry.engines.vllm.chunks import ChunkMarker
from kvferry.engines.vllm.commands import ADDRESSES_CALL, StepCommands, adopt_library_log
from kvferry.engines.vllm.description import describe
from kvferry.engines.vllm.groups import BlockIds, read_groups, replayed_group_ids
from kvferry.engines.vllm.instance import failing_together, on_any_worker, start_rank
from kvferry.engines.vllm.metrics import KVFerryPromMetrics, KVFerryStats
from kvferry.engines.vllm.scheduler import ConnectorScheduler
from kvferry.engines.vllm.step_events import StepEvents
from kvferry.engines.vllm.waker import Waker
from kvferry.engines.vllm.worker import ConnectorWorker
from kvferry.engines.vllm.worker_identity import WorkerIdentity, calling_worker
from kvferry.engines.vllm.worker_report import WorkerReport
from kvferry.engines.wrapping import caller
from kvferry.errors import UsageError


@dataclass
class KVFerryMetadata(base.KVConnectorMetadata):  # type: ignore[misc]
    step: int
    commands: StepCommands | None
    takes_snapshot: bool


@dataclass
class KVFerryHandshakeMetadata(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    leader: nodes.Leader
    addresses: list[str]


class SharedMemoryAllocator(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Puts a CPU cache, which vLLM makes by one `torch.zeros`, in memory that a decode on this host can map."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.zeros and kwargs.get("dtype") is torch.int8 and isinstance(args[0], int):
            return torch.from_numpy(allocate(args[0])).view(torch.int8).zero_()  # takes the pages now, as vLLM does
        return func(*args, **kwargs)


class KVFerryConnector(versions.VersionHooks, base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    """vLLM makes one in its scheduler and one in each worker."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        versions.check_installed()
        adopt_library_log()
        self._config = settings.transceiver_config(vllm_config)
        self._groups = read_groups(kv_cache_config, vllm_config.parallel_config.decode_context_parallel_size)
        self._replayed_group_ids = replayed_group_ids(self._groups)
        self._on_cpu = vllm_config.device_config.device_type == "cpu"
        self._turns = settings.turn_settings(vllm_config)
        self._sends = self._kv_transfer_config.is_kv_producer or self._turns.bidirectional_kv_xfer
        self._owes_snapshot = False
        self._waker: Waker | None = None
        if role is base.KVConnectorRole.SCHEDULER:
            self._keys = nodes.server_keys(vllm_config)
            tickets = TicketIssuer(self._keys, self._config.timeout_s)
            self._scheduler = ConnectorScheduler(
                vllm_config, self._groups, tickets, self._turns, self._config.max_transfers
            )
            settings.log_unused(vllm_config)
            sleep.handshake_before_resuming()
            self._join_engine_core()

    # The scheduler.

    def _join_engine_core(self) -> None:
        from vllm.v1.engine.core import EngineCore

        if core := caller(EngineCore):
            setattr(core, ADDRESSES_CALL, lambda: self._addresses)
            if self._sends and hasattr(core, "input_queue"):  # else its caller steps it
                self._waker = Waker(core, lambda: self._scheduler.side.needs_step)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], KVFerryHandshakeMetadata]) -> None:
        if not isinstance(metadata[0, 0], KVFerryHandshakeMetadata):
            raise UsageError(
                "MultiConnector passes on only its first child's handshake, so KVFerryConnector cannot run beside "
                "another prefill/decode connector, such as vLLM's NixlConnector"
            )
        leader = metadata[0, 0].leader
        leader.check_keys(self._keys)
        self._scheduler.address = leader.address
        self._addresses = metadata[0, 0].addresses
        self._scheduler.side.num_workers = len(self._addresses)

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        from vllm.v1.core.sched.interface import SchedulerInterface

        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler.bind(kv_cache_manager, caller(SchedulerInterface))

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        num_tokens = self._scheduler.num_external_tokens(request, num_computed_tokens)
        return num_tokens, bool(num_tokens)  # every load is asynchronous

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        block_ids = blocks.get_block_ids() if num_external_tokens else ()
        if num_external_tokens:
            self._note_load(block_ids)
        self._scheduler.allocated(request, block_ids, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> KVFerryMetadata:
        self._zero_loaded_blocks(scheduler_output)
        commands = self._scheduler.take_commands(scheduler_output.num_scheduled_tokens)
        takes_snapshot = self._scheduler.takes_snapshot(scheduler_output.num_scheduled_tokens)
        return KVFerryMetadata(self._scheduler.identity.step, commands, takes_snapshot)

    def has_pending_push_work(self) -> bool:
        """While it is true, vLLM steps even with no request."""
        return self._scheduler.needs_step

    def has_pending_block_frees(self) -> bool:
        """While it is true, vLLM waits for blocks rather than preempt."""
        return self._scheduler.turn_offers.is_freeing

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.update(connector_output)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finish(request, (block_ids,))

    def request_finished_all_groups(self, request: Any, block_ids: BlockIds) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finish(request, block_ids)

    # A worker.

    def get_mem_pool_context(self) -> SharedMemoryAllocator | None:
        shared = self._on_cpu and self._sends and self._config.backend in ("auto", "shm")
        return SharedMemoryAllocator() if shared else None

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config = self._vllm_config
        versions.initialize_scales(config.compilation_config.static_forward_context.values())
        worker = calling_worker()
        self._cache = describe(config, worker.get_model(), self._kv_cache_config.num_blocks, self._groups, kv_caches)
        tp_rank = get_tp_group().rank_in_group
        with failing_together():
            identity = WorkerIdentity(worker, self._cache.rank, tp_rank, settings.model_identity(config))
        transceiver, self._addresses = start_rank(config, self._cache)
        events = StepEvents() if self._on_cpu else StepEvents(lambda: torch.cuda.current_stream().record_event())
        marker = ChunkMarker({} if config.parallel_config.use_ubatching else self._cache.layers)
        self._worker = ConnectorWorker(transceiver, self._cache.table, identity, events, marker)
        if config.model_config.enable_sleep_mode and not versions.unregisters_before_sleep():
            sleep.unregister_before_unmapping()

    def unregister_kv_caches(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.close()

    def get_handshake_metadata(self) -> KVFerryHandshakeMetadata:
        """Not all workers may have closed, and only here are all of them called together: so here they start anew."""
        if on_any_worker(self._worker.closed):
            self._worker.close()
            transceiver, self._addresses = start_rank(self._vllm_config, self._cache)
            self._worker.reopen(transceiver)
        leader = nodes.Leader.at(self._addresses[0], nodes.server_keys(self._vllm_config))  # the keys may have changed
        return KVFerryHandshakeMetadata(leader, self._addresses)

    def bind_connector_metadata(self, connector_metadata: KVFerryMetadata) -> None:
        """Transfers start here, before the step's forward pass. `start_load_kv` comes after it."""
        super().bind_connector_metadata(connector_metadata)
        self._worker.marker.begin_step()
        self._worker.identity.begin_step(connector_metadata.step)
        if connector_metadata.commands is not None:
            self._worker.run(connector_metadata.commands)
        self._owes_snapshot |= connector_metadata.takes_snapshot

    def wait_for_layer_load(self, layer_name: str) -> None:
        """vLLM calls it before each attention layer, unless it replays a whole step as one CUDA graph."""
        self._worker.marker.begin_layer(layer_name)

    def wait_for_save(self) -> None:
        """vLLM calls it once a step's writes to the cache are queued, the drafter's too, and if the step raises."""
        self._worker.marker.end_step(has_failed=sys.exception() is not None)
        self._worker.events.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended = self._worker.poll() or (set(), set(), set())
        return base.KVConnectorTransferResults(*ended)

    def build_connector_worker_meta(self) -> WorkerReport | None:
        self._worker.marker.end_forward(has_failed=sys.exception() is not None)
        misses, side_ends = self._worker.missed.take(), self._worker.side.take_ends()
        return WorkerReport(misses, side_ends) if misses or side_ends else None

    def get_kv_connector_stats(self) -> KVFerryStats | None:
        records = (self._worker if hasattr(self, "_worker") else self._scheduler).take_records()
        snapshots = {str(self._cache.rank): self._worker.snapshot()} if self._owes_snapshot else {}
        self._owes_snapshot = False
        return KVFerryStats({"records": records, "snapshots": snapshots}) if records or snapshots else None

    def shutdown(self) -> None:
        """vLLM steps until every offer has ended. One is left only if this worker was itself told to stop."""
        if self._waker:
            self._waker.stop()
        if hasattr(self, "_worker") and self._kv_transfer_config.is_kv_producer:
            self._worker.side.cancel_turns()
            self._worker.drain(self._vllm_config.shutdown_timeout)
        self.unregister_kv_caches()

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        """A load starts with its step's metadata, and its request runs once it has ended."""

    save_kv_layer = start_load_kv

    # The API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> KVFerryStats:
        return KVFerryStats(data or {"records": [], "snapshots": {}})

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> KVFerryPromMetrics:
        return KVFerryPromMetrics(*args)
