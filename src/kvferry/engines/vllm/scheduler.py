"""The connector's half in vLLM's scheduler: turns the life of each request into commands for the workers."""

from collections.abc import Mapping
from typing import Any

from kvferry.config import TransceiverConfig
from kvferry.engines.ticket import FIELD, TURN_FIELD, TicketIssuer
from kvferry.engines.vllm.commands import StepCommands, logger
from kvferry.engines.vllm.groups import BlockIds, KVCacheGroup
from kvferry.engines.vllm.identity import RequestIdentity
from kvferry.engines.vllm.loads import Loads
from kvferry.engines.vllm.offers import Offers
from kvferry.engines.vllm.side_transfers import SideTransfers
from kvferry.engines.vllm.snapshots import SnapshotTimer
from kvferry.engines.vllm.streams import Streams
from kvferry.engines.vllm.turn_offers import TurnOffers
from kvferry.vllm_settings import TurnSettings


class ConnectorScheduler:
    address: str  # rank 0's, known once the workers have started

    def __init__(
        self,
        vllm_config: Any,
        groups: list[KVCacheGroup],
        tickets: TicketIssuer,
        turns: TurnSettings = TurnSettings(),  # noqa: B008 - it is immutable
        max_transfers: int = TransceiverConfig.max_transfers,
    ) -> None:
        identity = self.identity = RequestIdentity()
        self.snapshots = SnapshotTimer()
        # An engine that elastic EP adds runs before the API server knows it, which its stats would then bring down.
        self.snapshots.is_stale = not vllm_config.parallel_config.enable_elastic_ep
        commands = self._commands = StepCommands()
        side = self.side = SideTransfers(commands)
        self.turn_offers = TurnOffers(vllm_config, turns, max(max_transfers // 2, 1), groups, tickets, identity, side)
        self._streams = Streams(vllm_config, groups, tickets, identity, side, commands)
        self._offers = Offers(vllm_config, groups, tickets, identity, self._streams, commands)
        self._loads = Loads(vllm_config, groups, tickets, turns.kv_recompute_threshold, side, commands)
        self._turns = turns
        self._warned_of_turns = False

    def bind(self, cache_manager: Any, vllm_scheduler: Any) -> None:
        """Take vLLM's KVCacheManager, which its scheduler makes after the connector."""
        self.identity.bind(cache_manager)
        self.side.bind(cache_manager)
        self.turn_offers.bind(cache_manager)
        self._loads.cache_manager = cache_manager
        self._loads.vllm_scheduler = vllm_scheduler
        self._streams.cache_manager = cache_manager
        self._offers.cache_manager = cache_manager
        self._offers.pins.cache_manager = cache_manager

    @property
    def needs_step(self) -> bool:
        """Whether vLLM must step even with no request."""
        return self.snapshots.is_stale or self.side.needs_step or bool(self._commands)

    def add(self, request: Any) -> None:
        params = request.kv_transfer_params
        if not params or not isinstance(params, dict):
            return
        if params.get("do_remote_decode") and not params.get("do_remote_prefill"):
            self._offers.add(request, params, self.address)
            if params.get(TURN_FIELD):
                self._add_turn(request, params)
            return
        if params.get("do_remote_prefill") or FIELD in params:
            self._loads.add(request, params)
        self.turn_offers.add(request)

    def num_external_tokens(self, request: Any, num_computed: int) -> int | None:
        """How many tokens a load would add to `num_computed`, or None to be asked again later."""
        return self._loads.num_external_tokens(request, num_computed)

    def allocated(self, request: Any, block_ids: BlockIds, num_external: int) -> None:
        """The request has its blocks: start its load, or decline an offer that it does not need."""
        self._loads.allocated(request, block_ids, num_external)

    def finish(self, request: Any, block_ids: BlockIds) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must keep the request's blocks until its offer ends, and the answer's kv_transfer_params."""
        self._loads.finish(request)
        has_answer = request.status.name in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")
        if params := self.turn_offers.finish(request, block_ids, self.address, has_answer=has_answer):
            return False, params
        return self._offers.finish(request, block_ids, self.address, has_answer=has_answer)

    def update(self, connector_output: Any) -> None:
        """Take in what the workers have reported of a step, before vLLM acts on it."""
        if report := connector_output.kv_connector_worker_meta:
            self._loads.missed(report.misses)
            self.side.ended(report.side_ends)
            self.snapshots.is_stale |= bool(report.side_ends)
        if connector_output.finished_recving or connector_output.finished_sending:
            self.snapshots.is_stale = True
        if connector_output.finished_recving:
            self._loads.ended(connector_output.finished_recving)
        if connector_output.finished_sending:
            self._offers.ended(connector_output.finished_sending)

    def take_commands(self, scheduled: Mapping[str, int]) -> StepCommands | None:
        """The commands since the last call, if any, for a step that computes so many tokens of each request."""
        self.identity.begin_step(computes=bool(scheduled))
        self._offers.step(scheduled)
        self._streams.step(scheduled)
        self._loads.step()
        self.turn_offers.step()
        self.side.step()
        if not self._commands:
            return None
        self.snapshots.is_stale = True
        return self._commands.take()

    def takes_snapshot(self, scheduled: Mapping[str, int]) -> bool:
        """Whether the workers report their metrics after this step. Call it after `take_commands`."""
        return self.snapshots.is_due(is_idle=not (scheduled or self._offers.num_open or self._loads.num_open))

    def take_records(self) -> list[dict[str, Any]]:
        """For vLLM's metrics: one for each request that has begun to recompute, or came with a turn's ticket."""
        records = self._loads.records
        self._loads.records = []
        return records

    def _add_turn(self, request: Any, params: Mapping[str, Any]) -> None:
        if self._turns.bidirectional_kv_xfer:
            self._loads.add_turn(request, params)
        elif not self._warned_of_turns:
            self._warned_of_turns = True
            logger.warning("Decode offers earlier turns, but this server lacks bidirectional_kv_xfer to load them")
