"""A receiving engine's hold on offers, from a ticket's first request until one loads it or the last is gone."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvferry.engines.ticket import Ticket, TicketError, TicketIssuer
from kvferry.engines.vllm.commands import SideEnd, SideStart, StepCommands
from kvferry.engines.vllm.notices import notice_id, stream_id
from kvferry.engines.vllm.side_transfers import SideTransfers


class Recompute(NamedTuple):
    cause: str  # a label of the metric
    reason: str


NO_OFFER = Recompute("no_offer", "prefill offered nothing")


@dataclass
class Claim:
    """An offer, and the requests here that came with its ticket: n samples, or a call and its repeats."""

    given: Ticket
    ticket: Ticket
    """In place of an open one, that of prefill's notice once it has come."""
    recompute: Recompute | None = None
    refusal: str | None = None
    request_ids: set[str] = field(default_factory=set)
    loader: str | None = None
    """The request that loads it, from when it has blocks until they are in the prefix cache."""
    spent: bool = False
    attempt: int = 0
    notice: int | None = None


class Claims:
    """`on_notice` is called when a claim's notice has come or failed."""

    def __init__(
        self, tickets: TicketIssuer, side: SideTransfers, commands: StepCommands, on_notice: Callable[[Claim], None]
    ) -> None:
        self._tickets = tickets
        self._side = side
        self._commands = commands
        self._on_notice = on_notice
        self._claims: dict[tuple[str, str], Claim] = {}
        self._new: list[Claim] = []

    def join(self, ticket: Ticket, request_id: str) -> Claim | None:
        """None if requests that are gone have used the ticket."""
        if ticket.offer not in self._claims and self._tickets.use(ticket):
            # Only the first request can be too late. From then on, the claim keeps the offer alive.
            self._claims[ticket.offer] = Claim(ticket, ticket, self._expiry(ticket))
            self._new.append(self._claims[ticket.offer])
        if claim := self._claims.get(ticket.offer):
            claim.request_ids.add(request_id)
        return claim

    def leave(self, claim: Claim, request_id: str) -> None:
        """The last to leave an offer that nobody has loaded declines it."""
        claim.request_ids.remove(request_id)
        if claim.loader == request_id:
            claim.loader = None
        if claim.request_ids:
            return
        del self._claims[claim.given.offer]
        if not claim.spent:
            claim.spent = True
            self._side.cancel(claim.notice)
            self._commands.declines += [(id, claim.given.source) for id in _ids_to_decline(claim)]

    def abandon(self, claim: Claim) -> None:
        """For a claim whose load is cancelled here. Prefill may have cancelled first, and begun a new attempt."""
        if claim.given.is_open:
            self._commands.declines.append((notice_id(claim.given, claim.attempt + 1), claim.given.source))

    def await_next_attempt(self, claim: Claim) -> None:
        """For a claim whose stream prefill has cancelled."""
        claim.ticket, claim.loader, claim.spent = claim.given, None, False
        claim.attempt += 1
        self._new.append(claim)

    def step(self) -> None:
        """A claim that no request has spent in the step of its arrival holds its offer, or asks for its notice."""
        for claim in self._new:
            ticket = claim.ticket
            if claim.spent:
                continue
            if not ticket.is_open:
                self._commands.holds.append((ticket.id, ticket.source))
            elif not claim.recompute:
                arguments = {"id": notice_id(ticket, claim.attempt), "source": ticket.source}
                start = SideStart("notice", min(claim.request_ids), arguments)
                claim.notice = self._side.start(start, functools.partial(self._noticed, claim))
        self._new = []

    def _noticed(self, claim: Claim, end: SideEnd) -> None:
        if claim.spent:
            return
        if end.outcome == "failed":
            claim.refusal = end.reason
        elif end.aux is None:
            claim.recompute = Recompute("offer_gone", end.reason)
        elif not end.aux.get("do_remote_prefill"):
            claim.recompute = NO_OFFER
        else:
            try:
                claim.ticket = self._tickets.read(end.aux)
                self._new.append(claim)
            except TicketError as error:
                claim.refusal = str(error)
        self._on_notice(claim)

    def _expiry(self, ticket: Ticket) -> Recompute | None:
        try:
            self._tickets.check_fresh(ticket)
        except TicketError as error:
            return Recompute("expired", str(error))
        return None


def _ids_to_decline(claim: Claim) -> list[str]:
    """Prefill may be further than this side has heard."""
    ticket, attempt = claim.given, claim.attempt
    if not ticket.is_open:
        return [ticket.id]
    return [notice_id(ticket, attempt), stream_id(ticket, attempt), notice_id(ticket, attempt + 1)]
