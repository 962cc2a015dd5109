"""A worker's side of the numbered transfers. See `side_transfers`."""

import time
from collections.abc import Callable
from typing import Any

from kvferry import PageTable, Status, Transceiver, Transfer
from kvferry.engines.vllm.chunks import ChunkMarker
from kvferry.engines.vllm.commands import SideEnd, SideStart, StepCommands, logger
from kvferry.engines.vllm.misses import is_miss
from kvferry.engines.vllm.page_table import layer_tables
from kvferry.engines.vllm.worker_identity import WorkerIdentity
from kvferry.errors import KVFerryError, PeerCancelledError

_RENEW_S = 0.5


class SideWorker:
    """`record` takes a transfer's kind and outcome for the metrics."""

    def __init__(
        self, table: PageTable, identity: WorkerIdentity, marker: ChunkMarker, record: Callable[[str, str], None]
    ) -> None:
        self._table = table
        self._identity = identity
        self._marker = marker
        self._record = record
        self._transfers: dict[int, Transfer] = {}
        self._starts: dict[Transfer, tuple[int, SideStart]] = {}
        self._ends: list[SideEnd] = []
        self._renewed_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._transfers)

    def run(self, commands: StepCommands, transceiver: Transceiver) -> None:
        for number, start in commands.side_starts.items():
            self._start(number, start, transceiver)
        for number, aux in commands.notices.items():
            if notice := self._transfers.get(number):
                notice.advance(tokens=1, aux=aux)
        for number, chunk in commands.chunks.items():
            if stream := self._transfers.get(number):
                start = self._starts[stream][1]
                blocks = layer_tables(self._table, chunk.blocks, start.arguments["tokens"])
                stamp = self._identity.stamp(start.origin) if chunk.is_last else None
                self._marker.add(stream, chunk, blocks, stamp)
        for number in commands.side_cancels:
            if transfer := self._transfers.get(number):
                transfer.cancel()

    def renew(self) -> None:
        """A prefill that waits its turn makes no progress, and must not time out for that."""
        if time.monotonic() - self._renewed_at < _RENEW_S:
            return
        self._renewed_at = time.monotonic()
        for transfer, (_, start) in self._starts.items():
            if start.arguments.get("streaming"):
                transfer.advance(tokens=0)

    def cancel_turns(self) -> None:
        for transfer, (_, start) in self._starts.items():
            if start.purpose == "turn":
                transfer.cancel()

    def collect(self, transfer: Transfer) -> None:
        """Take in one of its transfers that has ended."""
        number, start = self._starts.pop(transfer)
        del self._transfers[number]
        if transfer.status is Status.DONE:
            self._end(start, SideEnd(number, "done", aux=transfer.aux if transfer.kind == "receive" else None))
        else:
            self._end(start, SideEnd(number, outcome_of_failure(transfer), str(transfer.error)))

    def take_ends(self) -> list[SideEnd]:
        ends = self._ends
        self._ends = []
        return ends

    def _start(self, number: int, start: SideStart, transceiver: Transceiver) -> None:
        call: Callable[..., Transfer] = transceiver.receive if "source" in start.arguments else transceiver.send
        try:
            transfer = call(**start.arguments | self._own_arguments(start), request_id=start.request_id)
        except KVFerryError as error:
            logger.warning("KV %s of request %s failed: %s", start.purpose, start.request_id, error)
            self._end(start, SideEnd(number, "failed", str(error)))
        else:
            self._transfers[number] = transfer
            self._starts[transfer] = number, start

    def _own_arguments(self, start: SideStart) -> dict[str, Any]:
        if start.purpose == "notice":
            return {"blocks": {}, "tokens": 1, "exclude": list(self._table.layout.view_numbers)}
        if start.purpose == "stream":
            return {"blocks": {}}
        blocks = layer_tables(self._table, start.arguments["blocks"], start.arguments["tokens"])
        return {"blocks": blocks, "aux": self._identity.stamp(start.origin)}

    def _end(self, start: SideStart, end: SideEnd) -> None:
        self._ends.append(end)
        if start.purpose != "notice":
            self._record("send" if start.purpose == "stream" else "turn_send", end.outcome)


def outcome_of_failure(transfer: Transfer) -> str:
    """Of any transfer that has ended, but not as DONE."""
    if transfer.status is Status.CANCELLED:
        return "cancelled"
    if transfer.kind == "send":
        return "declined" if isinstance(transfer.error, PeerCancelledError) else "failed"
    return "missed" if is_miss(transfer.error) else "failed"
