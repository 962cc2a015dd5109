"""A worker's half: runs each step's orders on one Transceiver, and reports each transfer's end once."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvferry import PageTable, Status, Transceiver, Transfer
from kvferry.engines.ticket import Ticket
from kvferry.errors import KVFerryError, PeerCancelledError

logger = logging.getLogger("vllm.kvferry")


@dataclass
class Orders:
    """What the scheduler asks of every worker in one step, by vLLM's request id."""

    transfers: list[tuple[str, str, dict[str, Any]]] = field(default_factory=list)
    """The request, `send` or `receive`, and that call's arguments."""
    refusals: dict[str, str] = field(default_factory=dict)
    """Loads to report as failed without trying: the only way to reach vLLM's failure policy."""
    cancels: list[str] = field(default_factory=list)
    holds: list[Ticket] = field(default_factory=list)
    declines: list[Ticket] = field(default_factory=list)


class Worker:
    def __init__(self, ferry: Transceiver, table: PageTable) -> None:
        self.ferry = ferry
        self.records: list[dict[str, Any]] = []
        self._groups = [group.name for group in table.groups]
        self._requests: dict[Transfer, str] = {}
        self._ended: dict[str, set[str]] = {"send": set(), "receive": set(), "failed": set()}

    def run(self, orders: Orders) -> None:
        """A failure costs its own request and never the engine."""
        for request, kind, arguments in orders.transfers:
            blocks = {name: arguments["blocks"][name] for name in self._groups}  # a pipeline stage may lack a group
            try:
                self._requests[getattr(self.ferry, kind)(**arguments | {"blocks": blocks})] = request
            except KVFerryError as error:
                self._end(request, kind, "failed", error)
                if kind == "receive":  # or an offer that it holds would stay alive for ever
                    self._tell(self.ferry.decline, arguments["id"], arguments["source"])
        for request, reason in orders.refusals.items():
            self._end(request, "receive", "refused", reason)
        for transfer in [transfer for transfer, request in self._requests.items() if request in orders.cancels]:
            transfer.cancel()
        for tell, tickets in ((self.ferry.hold, orders.holds), (self.ferry.decline, orders.declines)):
            for ticket in tickets:
                self._tell(tell, ticket.id, ticket.source)

    def poll(self) -> list[set[str]]:
        """The requests whose sends have ended, those whose loads have, and those of the latter that failed."""
        for transfer in self.ferry.poll():
            request, stats = self._requests.pop(transfer), transfer.stats
            if transfer.skipped and transfer.kind == "receive":
                logger.warning("Prefill has no draft layers, so request %s will accept fewer drafts", request)
            if transfer.status is Status.DONE:
                self._end(request, transfer.kind, "done", via=stats.transport, nbytes=stats.nbytes, s=stats.total_s)
            elif transfer.kind == "send" and isinstance(transfer.error, PeerCancelledError):
                self._end(request, "send", "declined")
            elif transfer.status is Status.CANCELLED:
                self._end(request, transfer.kind, "cancelled")
            else:
                self._end(request, transfer.kind, "failed", transfer.error)
        ended, self._ended = self._ended, {name: set() for name in self._ended}
        return list(ended.values())

    def _tell(self, tell: Callable[[str, str], None], id: str, source: str) -> None:
        try:
            tell(id, source)
        except KVFerryError as error:
            logger.warning("Could not %s offer %s: %s", tell.__name__, id, error)

    def _end(self, request: str, kind: str, outcome: str, error: object = None, **stats: object) -> None:
        if error:
            logger.warning("KV %s of request %s %s: %s", kind, request, outcome, error)
        self.records.append({"kind": kind, "outcome": outcome, **stats})
        self._ended[kind].add(request)
        if kind == "receive" and outcome != "done":
            self._ended["failed"].add(request)
