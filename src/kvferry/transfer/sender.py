"""The sender's state machine. Events and time come in, actions go out; there is no I/O here.

Its one rule of safety: `Held` is said only while the transfer is pending, to a rank that has had offers from it.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvferry.backends.messages import Message
from kvferry.errors import BusyError, KVFerryError, OfferTakenError, TransferTimeoutError, UsageError
from kvferry.transfer.expiring import MAX_OUTCOMES, Expiring
from kvferry.transfer.messages import Abort, Ask, Commit, Failed, Fault, Held, Offer, Report, Stock


class Reader(Protocol):
    """One connection from a receiving rank."""

    claimant: Hashable  # its instance and DP group
    rank: int
    group_size: int  # the ranks of that group

    def tell(self, message: Message) -> None: ...

    def drop(self, request: str) -> None:
        """Stop reading the request's blocks on this reader's behalf."""


class SenderActions(Protocol):
    def finish(self, request: str, error: KVFerryError | None, reports: dict[int, Report]) -> None:
        """A posted transfer has ended. `reports` is by receiving rank."""


@dataclass(eq=False, slots=True)
class Outgoing:
    id: str
    posted: bool = False  # `send` was called; receivers may come first
    stock: Stock | None = None
    asks: dict[Reader, Ask] = field(default_factory=dict)  # of ranks that have yet to commit
    reports: dict[int, Report] = field(default_factory=dict)  # of those that have
    winner: Hashable = None
    faults: dict[Hashable, Fault] | None = None  # of claimants that gave up while a rival was still in the running


class _Outcome(NamedTuple):
    fault: Fault | None
    winner: Hashable
    posted: bool


class Sender:
    """Two claimants may reach a DP group's ranks in different orders, so only its first rank, the `arbiter`, picks one.

    The others offer to both, and learn the winner from the first commit, which needs the arbiter's offer. With
    `sole_group`, the arbiter knows that the request will be its own, and may pick before `send`.
    """

    def __init__(self, actions: SenderActions, timeout_s: float, limit: int, arbiter: bool, sole_group: bool) -> None:
        self._actions, self._timeout_s, self._limit = actions, timeout_s, limit
        self._arbiter, self._sole_group = arbiter, sole_group
        self.live: dict[str, Outgoing] = {}
        self._leases: Expiring[str, Outgoing] = Expiring(timeout_s)
        self._outcomes: Expiring[str, _Outcome] = Expiring(timeout_s, MAX_OUTCOMES)
        self._asked: Counter[Reader] = Counter()

    def check_unused(self, request: str) -> None:
        known = self.live.get(request) or self._outcomes.get(request)
        if known and known.posted:
            raise UsageError(f"id {request!r} was already sent; a retry takes a new id")

    def post(self, request: str, now: float) -> None:
        self.check_unused(request)
        if outcome := self._outcomes.get(request):
            self._outcomes.put(request, outcome._replace(posted=True), now)
            self._actions.finish(request, (outcome.fault or _taken(request)).error(), {})
            return
        out = self._entry(request)
        out.posted = True
        self._leases.put(request, out, now)
        self._arbitrate(out)

    def publish(self, request: str, stock: Stock, now: float) -> None:
        if out := self.live.get(request):
            out.stock = stock
            self._leases.put(request, out, now)
            for reader, ask in out.asks.items():
                if not ask.hold:
                    reader.tell(Offer(ask.serial, stock))

    def fail(self, request: str, error: KVFerryError, now: float) -> None:
        if out := self.live.get(request):
            self._end(out, Fault.of(error), now)

    def ask(self, reader: Reader, ask: Ask, now: float) -> None:
        if outcome := self._outcomes.get(ask.id):
            own = outcome.winner in (None, reader.claimant)
            reader.tell(Failed(ask.serial, outcome.fault if own and outcome.fault else _taken(ask.id)))
            return
        out = self._entry(ask.id)
        if out.winner not in (None, reader.claimant) or reader.rank in out.reports:
            reader.tell(Failed(ask.serial, _taken(ask.id)))
        elif out.faults and reader.claimant in out.faults:
            reader.tell(Failed(ask.serial, out.faults[reader.claimant]))
        elif reader not in out.asks and self._asked[reader] >= self._limit:
            reader.tell(
                Failed(ask.serial, Fault.of(BusyError(f"the sender's max_transfers, {self._limit}, is reached")))
            )
            self._settle(out, now)
        else:
            self._asked[reader] += reader not in out.asks
            out.asks[reader] = ask
            self._arbitrate(out)
            self.renew(reader, ask.id, now)
            if out.stock and not ask.hold:
                reader.tell(Offer(ask.serial, out.stock))

    def renew(self, reader: Reader, request: str, now: float) -> None:
        if self.serves(reader, request):
            self._leases.put(request, self.live[request], now)

    def serves(self, reader: Reader, request: str) -> bool:
        out = self.live.get(request)
        return out is not None and out.posted and reader in out.asks

    def commit(self, reader: Reader, commit: Commit, now: float) -> None:
        out = self.live.get(commit.id)
        ask = out.asks.get(reader) if out else None
        if not out or not ask or ask.serial != commit.serial or not out.stock or out.stock.ready is not None:
            return  # the reader has been told that the transfer failed, or this is a duplicate
        if commit.confirm:
            reader.tell(Held(commit.serial))
        self._award(out, reader.claimant)
        self._remove(out, reader)
        out.reports[reader.rank] = commit.report
        if len(out.reports) >= reader.group_size:
            self._end(out, None, now)
        else:
            self._leases.put(out.id, out, now)

    def abort(self, reader: Reader, abort: Abort, now: float) -> None:
        if self._outcomes.get(abort.id):
            return
        out = self._entry(abort.id)
        if out.winner in (None, reader.claimant):
            out.faults = {reader.claimant: abort.fault} | (out.faults or {})
            for sibling in [other for other in out.asks if other.claimant == reader.claimant]:
                self._refuse(out, sibling, abort.fault)
            self._settle(out, now)

    def withdraw(self, reader: Reader, request: str, now: float) -> None:
        if (out := self.live.get(request)) and reader in out.asks:
            self._remove(out, reader)
            self._settle(out, now)

    def lose(self, reader: Reader, error: KVFerryError, now: float) -> None:
        """Requests that its group has claimed fail too, even if this rank had not asked for them yet.

        Not so a request that another DP group may hold: the rank may have left because it got the request there.
        """
        fault = Fault.of(error)
        for out in list(self.live.values()):
            if not (out.posted or self._sole_group or reader in out.asks):
                continue
            claimed = out.winner == reader.claimant or any(other.claimant == reader.claimant for other in out.asks)
            replaced = any(other.claimant == reader.claimant and other.rank == reader.rank for other in out.asks)
            if reader in out.asks or (claimed and not replaced and reader.rank not in out.reports):
                self.abort(reader, Abort(out.id, fault), now)

    def tick(self, now: float) -> None:
        self._outcomes.lapsed(now)
        for out in self._leases.lapsed(now):
            waited = f"no progress for {self._timeout_s:g} s on the sender, waiting for {self.waiting_for(out)}"
            self._end(out, Fault.of(TransferTimeoutError(f"request {out.id!r}: {waited}")), now)

    def receivers_waiting(self, request: str) -> bool:
        out = self.live.get(request)
        asking = [reader for reader, ask in out.asks.items() if not ask.hold] if out else []
        counts = Counter(reader.claimant for reader in asking)
        return any(counts[reader.claimant] >= reader.group_size for reader in asking)

    @staticmethod
    def waiting_for(out: Outgoing) -> str:
        if not out.posted:
            return "send()"
        if not out.stock:
            return "the work queued on its stream"
        if out.stock.ready is not None:
            return "advance()"
        if not out.asks:
            return f"more receivers than ranks {sorted(out.reports)}" if out.reports else "a receiver"
        if reading := sorted(reader.rank for reader, ask in out.asks.items() if not ask.hold):
            return f"the commit of receiving ranks {reading}"
        return "a receiver that holds the offer"

    def _entry(self, request: str) -> Outgoing:
        return self.live.get(request) or self.live.setdefault(request, Outgoing(request))

    def _arbitrate(self, out: Outgoing) -> None:
        if self._arbiter and out.winner is None and out.asks and (out.posted or self._sole_group):
            self._award(out, next(iter(out.asks)).claimant)

    def _award(self, out: Outgoing, claimant: Hashable) -> None:
        if out.winner is None:
            out.winner, out.faults = claimant, None
            for rival in [reader for reader in out.asks if reader.claimant != claimant]:
                self._refuse(out, rival, _taken(out.id))

    def _settle(self, out: Outgoing, now: float) -> None:
        """After a claimant has left."""
        if out.asks:
            return
        if out.faults:
            self._end(out, next(iter(out.faults.values())), now)
        elif not out.posted:
            del self.live[out.id]
        elif not out.reports:
            out.winner = None

    def _refuse(self, out: Outgoing, reader: Reader, fault: Fault) -> None:
        reader.tell(Failed(out.asks[reader].serial, fault))
        self._remove(out, reader)

    def _remove(self, out: Outgoing, reader: Reader) -> None:
        del out.asks[reader]
        self._asked[reader] -= 1
        if not self._asked[reader]:
            del self._asked[reader]
        reader.drop(out.id)

    def _end(self, out: Outgoing, fault: Fault | None, now: float) -> None:
        for reader in list(out.asks):
            self._refuse(out, reader, fault or _taken(out.id))
        del self.live[out.id]
        self._leases.remove(out.id)
        self._outcomes.put(out.id, _Outcome(fault, out.winner, out.posted), now)
        if out.posted:
            self._actions.finish(out.id, fault.error() if fault else None, out.reports)


def _taken(request: str) -> Fault:
    return Fault.of(OfferTakenError(f"request {request!r} was claimed by another receive"))
