"""The connector's half in each vLLM worker: runs a step's commands on one Transceiver, and reports each end once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from kvferry import PageTable, Status, Transceiver, Transfer
from kvferry.engines.identity import Mismatch
from kvferry.engines.vllm.chunks import ChunkMarker
from kvferry.engines.vllm.commands import StepCommands, logger
from kvferry.engines.vllm.identity import Origin
from kvferry.engines.vllm.misses import Miss, MissedOffers
from kvferry.engines.vllm.page_table import layer_tables
from kvferry.engines.vllm.side_worker import SideWorker, outcome_of_failure
from kvferry.engines.vllm.step_events import StepEvents
from kvferry.engines.vllm.worker_identity import WorkerIdentity
from kvferry.errors import KVFerryError, PeerCancelledError


class EndedRequests(NamedTuple):
    """Request ids, in the order that vLLM's KVConnectorTransferResults takes them. A failed load is in two sets."""

    sends: set[str]
    loads: set[str]
    failed_loads: set[str]


class ConnectorWorker:
    def __init__(
        self,
        transceiver: Transceiver,
        table: PageTable,
        identity: WorkerIdentity,
        events: StepEvents | None = None,
        marker: ChunkMarker | None = None,
    ) -> None:
        self.transceiver = transceiver
        self.identity = identity
        self.closed = False
        self.events = events or StepEvents()
        self.marker = marker or ChunkMarker({})
        self.side = SideWorker(table, identity, self.marker, self._record)
        self.missed = MissedOffers()
        self.records: list[dict[str, Any]] = []
        """One for each transfer that has ended, until the connector takes them for vLLM's metrics."""
        self._table = table
        self._warned_of_drafts = False
        self._request_ids: dict[Transfer, str] = {}
        self._origins: dict[Transfer, Origin] = {}
        self._optional: set[str] = set()
        self._ended = EndedRequests(set(), set(), set())

    def run(self, commands: StepCommands) -> None:
        """Carry out one step's commands. An error fails its own request, and is not raised."""
        for request_id in commands.forget:
            self.events.take(request_id)
        self._optional.update(commands.optional)
        self.side.run(commands, self.transceiver)
        for request_id, kind, arguments in commands.transfers:
            self._start(request_id, kind, arguments, commands.origins[request_id])
        for request_id, reason in commands.refusals.items():
            self._end(request_id, "receive", "refused", reason)
        if commands.cancels:
            self._cancel(set(commands.cancels))
        self._ended.loads.update(self.missed.release(commands.releases))
        for id, source in commands.holds:
            _call_or_warn(self.transceiver.hold, id, source)
        for id, source in commands.declines:
            _call_or_warn(self.transceiver.decline, id, source)
        self.events.begin_step(commands.computing)

    def poll(self) -> EndedRequests | None:
        """The requests whose transfers have ended since the last call, if any."""
        if self._request_ids or self.side:
            self._collect()
            self.side.renew()
        ended = self._ended
        if not any(ended):
            return None
        self._ended = EndedRequests(set(), set(), set())
        return ended

    def take_records(self) -> list[dict[str, Any]]:
        records = self.records
        self.records = []
        return records

    def snapshot(self) -> bytes:
        return msgspec.msgpack.encode(self.transceiver._collect_metrics())

    def drain(self, timeout_s: float) -> None:
        if timeout_s and not self.closed and not self.transceiver.drain(timeout_s):
            logger.warning("--shutdown-timeout has passed, so the offers that are left are cancelled")

    def close(self) -> None:
        """Let go of the cache's memory. Pending transfers end as cancelled, and new ones fail until `reopen`."""
        self.transceiver.close()
        self.closed = True

    def reopen(self, transceiver: Transceiver) -> None:
        self._collect()
        self.transceiver = transceiver
        self.closed = False

    def _collect(self) -> None:
        for transfer in self.transceiver.poll():
            if transfer not in self._request_ids:
                self.side.collect(transfer)
                continue
            request_id = self._request_ids.pop(transfer)
            origin = self._origins.pop(transfer)
            if transfer.kind == "receive" and transfer.skipped and not self._warned_of_drafts:
                self._warned_of_drafts = True
                logger.warning("Prefill lacks this server's draft layers, so loaded requests will accept fewer drafts")
            is_loaded = transfer.kind == "receive" and transfer.status is Status.DONE
            if is_loaded and (mismatch := self.identity.mismatch(origin, transfer.aux)):
                self._reject(request_id, mismatch)
            elif transfer.status is Status.DONE:
                stats = transfer.stats
                figures = {"transport": stats.transport, "nbytes": stats.nbytes, "seconds": stats.total_s}
                figures["wait_seconds"] = stats.queue_s
                self._end(request_id, transfer.kind, "done", **figures)
            elif (outcome := outcome_of_failure(transfer)) == "missed":
                self._miss(request_id, Miss(str(transfer.error), isinstance(transfer.error, PeerCancelledError)))
            else:
                self._end(request_id, transfer.kind, outcome)  # the Transceiver has logged why one failed

    def _reject(self, request_id: str, mismatch: Mismatch) -> None:
        if mismatch.is_stale:
            logger.warning("KV receive of request %s missed: %s", request_id, mismatch.reason)
            self._miss(request_id, Miss(mismatch.reason))
        else:
            self._end(request_id, "receive", "refused", mismatch.reason)

    def _start(self, request_id: str, kind: str, arguments: dict[str, Any], origin: Origin) -> None:
        blocks = layer_tables(self._table, arguments["blocks"], arguments["tokens"])
        start: Callable[..., Transfer] = self.transceiver.send if kind == "send" else self.transceiver.receive
        stream = self.events.take(request_id) if kind == "send" else None
        if kind == "send":
            arguments = arguments | {"aux": arguments["aux"] | self.identity.stamp(origin)}
        try:
            transfer = start(**arguments | {"blocks": blocks}, stream=stream, request_id=request_id)
        except KVFerryError as error:
            self._end(request_id, kind, "failed", error)
            if kind == "receive":  # or an offer that it holds would stay alive for ever
                _call_or_warn(self.transceiver.decline, arguments["id"], arguments["source"])
        else:
            self._request_ids[transfer] = request_id
            self._origins[transfer] = origin

    def _cancel(self, request_ids: set[str]) -> None:
        for transfer, request_id in self._request_ids.items():
            if request_id in request_ids:
                transfer.cancel()

    def _end(self, request_id: str, kind: str, outcome: str, error: object = None, **figures: object) -> None:
        if error:
            logger.warning("KV %s of request %s %s: %s", kind, request_id, outcome, error)
        if request_id in self._optional and outcome != "done":
            self._miss(request_id, Miss(f"its load ended as {outcome}"))
            return
        self._optional.discard(request_id)
        self._record(kind, outcome, **figures)
        if kind == "send":
            self._ended.sends.add(request_id)
        else:
            self._ended.loads.add(request_id)
            if outcome != "done":
                self._ended.failed_loads.add(request_id)

    def _miss(self, request_id: str, miss: Miss) -> None:
        self._optional.discard(request_id)
        self.missed.add(request_id, miss)
        self._record("receive", "missed")

    def _record(self, kind: str, outcome: str, **figures: object) -> None:
        self.records.append({"kind": kind, "outcome": outcome, **figures})


def _call_or_warn(method: Callable[[str, str], None], id: str, source: str) -> None:
    try:
        method(id, source)
    except KVFerryError as error:
        logger.warning("Could not %s offer %s: %s", method.__name__, id, error)
