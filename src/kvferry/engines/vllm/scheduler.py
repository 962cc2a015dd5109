"""The connector's half in vLLM's scheduler: turns the life of each request into commands for the workers."""

from collections.abc import Iterable
from typing import Any

from kvferry.engines.ticket import FIELD, TicketIssuer
from kvferry.engines.vllm.commands import StepCommands
from kvferry.engines.vllm.groups import BlockIds, KVCacheGroup
from kvferry.engines.vllm.identity import RequestIdentity
from kvferry.engines.vllm.loads import Loads
from kvferry.engines.vllm.offers import Offers
from kvferry.engines.vllm.snapshots import SnapshotTimer


class ConnectorScheduler:
    address: str  # rank 0's, known once the workers have started

    def __init__(self, vllm_config: Any, groups: list[KVCacheGroup], tickets: TicketIssuer) -> None:
        self.identity = RequestIdentity()
        self.snapshots = SnapshotTimer()
        # An engine that elastic EP adds runs before the API server knows it, which its stats would then bring down.
        self.snapshots.is_stale = not vllm_config.parallel_config.enable_elastic_ep
        self._offers = Offers(vllm_config, groups, tickets, self.identity)
        self._loads = Loads(vllm_config, groups, tickets)
        self._commands = StepCommands()

    def bind(self, cache_manager: Any) -> None:
        """Take vLLM's KVCacheManager, which it makes after the connector."""
        self.identity.bind(cache_manager)
        self._loads.cache_manager = cache_manager
        self._offers.cache_manager = cache_manager
        self._offers.pins.cache_manager = cache_manager

    def add(self, request: Any) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            return
        if params.get("do_remote_decode") and not params.get("do_remote_prefill"):
            self._offers.add(request)
        elif params.get("do_remote_prefill") or FIELD in params:
            self._loads.add(request, params)

    def num_external_tokens(self, request: Any, num_computed: int) -> int | None:
        """How many tokens a load would add to `num_computed`, or None to be asked again later."""
        return self._loads.num_external_tokens(request, num_computed)

    def allocated(self, request: Any, block_ids: BlockIds, num_external: int) -> None:
        """The request has its blocks: start its load, or decline an offer that it does not need."""
        self._loads.allocated(request, block_ids, num_external, self._commands)

    def finish(self, request: Any, block_ids: BlockIds) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must keep the request's blocks until its offer ends, and the answer's kv_transfer_params."""
        self._loads.finish(request, self._commands)
        return self._offers.finish(request, block_ids, self.address, self._commands)

    def update(self, connector_output: Any) -> None:
        """Take in what the workers have reported of a step, before vLLM acts on it."""
        if report := connector_output.kv_connector_worker_meta:
            self._loads.missed(report.misses, self._commands)
        if connector_output.finished_recving or connector_output.finished_sending:
            self.snapshots.is_stale = True
        if connector_output.finished_recving:
            self._loads.ended(connector_output.finished_recving)
        if connector_output.finished_sending:
            self._offers.ended(connector_output.finished_sending)

    def take_commands(self, scheduled: Iterable[str] = ()) -> StepCommands | None:
        """The commands since the last call, if any, for a step that computes the requests in `scheduled`."""
        commands = self._commands
        self.identity.begin_step(computes=bool(scheduled))
        self._offers.step(scheduled, commands)
        self._loads.step(commands)
        if not commands:
            return None
        self._commands = StepCommands()
        self.snapshots.is_stale = True
        return commands

    def takes_snapshot(self, scheduled: Iterable[str] = ()) -> bool:
        """Whether the workers report their metrics after this step. Call it after `take_commands`."""
        return self.snapshots.is_due(is_idle=not (scheduled or self._offers.num_open or self._loads.num_open))

    def take_records(self) -> list[dict[str, Any]]:
        """For vLLM's metrics: one for each request that has begun to recompute since the last call."""
        if not self._loads.recomputes:
            return []
        records = [{"kind": "recompute", "outcome": cause} for cause in self._loads.recomputes]
        self._loads.recomputes.clear()
        return records
