"""The receiver's state machine. Events and time come in, actions go out; there is no I/O here.

Its one rule of safety: DONE needs `Held` from each sender that it read, in answer to a commit that followed every
sender's last offer and the end of its reads from that one.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvferry.backends.messages import Message
from kvferry.errors import KVFerryError, OfferTakenError, TransferTimeoutError
from kvferry.transfer.expiring import MAX_OUTCOMES, Expiring
from kvferry.transfer.messages import Abort, Ask, Commit, Failed, Fault, Offer, Renew, Report, Stock, Withdraw

Key = tuple[str, str]
"""(sending instance, request id)"""

_HINT_PATIENCE_S = 0.25


class Sending(Protocol):
    """One connection to a sending rank."""

    name: str

    def tell(self, message: Message) -> None: ...


@dataclass(eq=False)
class Route:
    """The way to DP group `group` of `groups`. With an `error` it cannot be used, but its senders can be told so."""

    group: int
    groups: int
    senders: Sequence[Sending]
    error: KVFerryError | None = None


@dataclass(eq=False, slots=True)
class Leg:
    """A request's dealings with one sending rank."""

    route: Route
    final: bool = False
    reads: int = 0
    committed: bool = False
    unconfirmed: bool = False  # it was read from, and has not said `Held`


@dataclass(eq=False, slots=True)
class Incoming:
    key: Key
    serial: int
    hint: int | None = None
    posted: bool = False  # `receive` was called; until then it is a hold
    asking: bool = False  # its blocks may be written
    legs: dict[Sending, Leg] = field(default_factory=dict)
    routed: set[int] = field(default_factory=set)
    broken: dict[int, KVFerryError] = field(default_factory=dict)
    route: Route | None = None  # of the group that holds the request, once known
    offering: int = 0  # legs of that route whose last offer has not come
    unsettled: int = 0  # and those that are uncommitted or unconfirmed
    ended: bool = False
    farewell: Abort | None = None  # once it has failed, for the senders that are not among its legs


class ReceiverActions(Protocol):
    def widen(self, inc: Incoming) -> None:
        """The hinted DP group has not answered: route to the others too, or give them the farewell."""

    def read(self, inc: Incoming, sender: Sending, stock: Stock) -> int:
        """Start copying what is new in an offer. Returns the number of `read_ended` to come. May raise KVFerryError."""

    def report(self, inc: Incoming, sender: Sending) -> Report: ...

    def finish(self, inc: Incoming, error: KVFerryError | None) -> None:
        """Stop its reads; no `read_ended` may follow."""


class Receiver:
    def __init__(self, actions: ReceiverActions, timeout_s: float) -> None:
        self._actions, self._timeout_s = actions, timeout_s
        self.renew_s = min(1.0, timeout_s / 4)
        """How often leases are renewed. It must suit the sender with the shortest timeout."""
        self.live: dict[Key, Incoming] = {}
        self._by_serial: dict[int, Incoming] = {}
        self._serials = itertools.count()
        self._deadlines: Expiring[int, Incoming] = Expiring(timeout_s)
        self._hinted: Expiring[int, Incoming] = Expiring(min(_HINT_PATIENCE_S, timeout_s / 4))
        self._outcomes: Expiring[Key, Fault | bool] = Expiring(timeout_s, MAX_OUTCOMES)
        self._to_renew: dict[Incoming, None] = {}  # holds, and transfers that have moved since the last renewal
        self._renewed_at = float("-inf")

    def refusal(self, key: Key) -> KVFerryError | None:
        """Why `receive` of this key must fail at once, if it must."""
        outcome, inc = self._outcomes.get(key), self.live.get(key)
        if isinstance(outcome, Fault):
            return outcome.error()
        return (
            OfferTakenError(f"request {key[1]!r} was already received here")
            if outcome or (inc and inc.posted)
            else None
        )

    def hold(self, key: Key) -> Incoming:
        """For a key that is not live. The caller routes it."""
        inc = self.live[key] = Incoming(key, next(self._serials))
        self._by_serial[inc.serial] = inc
        self._to_renew[inc] = None
        return inc

    def post(self, inc: Incoming, hint: int | None, now: float) -> None:
        inc.posted, inc.hint = True, hint
        self._deadlines.put(inc.serial, inc, now)
        if hint is not None:
            self._hinted.put(inc.serial, inc, now)
            self._check_routes(inc, now)

    def ask(self, inc: Incoming) -> None:
        inc.asking = True
        for sender in inc.legs:
            sender.tell(Ask(inc.key[1], inc.serial, False))

    def routed(self, inc: Incoming, route: Route, now: float) -> None:
        if inc.ended or inc.route or route.group in inc.routed:
            return
        inc.routed.add(route.group)
        for sender in route.senders:
            inc.legs[sender] = Leg(route)
            sender.tell(Ask(inc.key[1], inc.serial, not inc.asking))
        if route.error:
            self._break(inc, route, route.error, now)

    def offered(self, sender: Sending, offer: Offer, now: float) -> None:
        inc = self._by_serial.get(offer.serial)
        leg = inc.legs.get(sender) if inc and inc.asking else None
        if not inc or not leg or leg.final:
            return
        try:
            if not inc.route:
                self._choose(inc, leg.route)
            started = self._actions.read(inc, sender, offer.stock)
        except KVFerryError as error:
            self.fail(inc, error, now)
            return
        leg.final = offer.stock.ready is None
        leg.reads += started
        leg.unconfirmed |= started > 0
        inc.offering -= leg.final
        if not inc.offering:
            for other, other_leg in inc.legs.items():
                self._commit(inc, other, other_leg)
        self._advance(inc, now)

    def read_ended(self, inc: Incoming, sender: Sending, now: float) -> None:
        leg = inc.legs[sender]
        leg.reads -= 1
        if not inc.offering:
            self._commit(inc, sender, leg)
        self._advance(inc, now)

    def progressed(self, inc: Incoming, now: float) -> None:
        self._deadlines.put(inc.serial, inc, now)
        self._to_renew[inc] = None

    def held(self, sender: Sending, serial: int, now: float) -> None:
        if (inc := self._by_serial.get(serial)) and (leg := inc.legs.get(sender)) and leg.committed and leg.unconfirmed:
            leg.unconfirmed = False
            inc.unsettled -= 1
            self._advance(inc, now)

    def failed(self, sender: Sending, failed: Failed, now: float) -> None:
        if (inc := self._by_serial.get(failed.serial)) and self._depends_on(inc, sender):
            self.fail(inc, failed.fault.error(), now)

    def lose(self, sender: Sending, error: KVFerryError, now: float) -> None:
        for inc in [inc for inc in self.live.values() if self._depends_on(inc, sender)]:
            self._break(inc, inc.legs[sender].route, error, now)

    def fail(self, inc: Incoming, error: KVFerryError, now: float) -> None:
        if inc.ended:
            return
        if not isinstance(error, OfferTakenError):
            inc.farewell = Abort(inc.key[1], Fault.of(error))
        for sender in inc.legs:
            sender.tell(inc.farewell or Withdraw(inc.key[1]))
        self._end(inc, error, now)

    def tick(self, now: float) -> None:
        self._outcomes.lapsed(now)
        for inc in self._deadlines.lapsed(now):
            waited = f"no progress for {self._timeout_s:g} s on the receiver, waiting for {self.waiting_for(inc)}"
            self.fail(inc, TransferTimeoutError(f"request {inc.key[1]!r}: {waited}"), now)
        for inc in self._hinted.lapsed(now):
            if not inc.route:
                self._actions.widen(inc)
        if self._to_renew and now - self._renewed_at >= self.renew_s:
            self._renew(now)

    @staticmethod
    def waiting_for(inc: Incoming) -> str:
        if not inc.asking:
            return "the work queued on its stream" if inc.posted else "receive() or decline()"
        if not inc.legs:
            return "all of the sender's ranks to join their leader and answer"
        if silent := [sender.name for sender, leg in inc.legs.items() if not leg.final]:
            lost = "".join(f"; DP group {group} is out: {error}" for group, error in inc.broken.items())
            return f"the last offer of {', '.join(silent[:4])}{lost}"
        reading = any(leg.reads for leg in inc.legs.values())
        return "its copies" if reading else "the senders to confirm that they still held the blocks"

    def _renew(self, now: float) -> None:
        ids: dict[Sending, list[str]] = defaultdict(list)
        for inc in self._to_renew:
            for sender in inc.legs:
                ids[sender].append(inc.key[1])
        for sender, batch in ids.items():
            sender.tell(Renew(batch))
        self._to_renew, self._renewed_at = {inc: None for inc in self._to_renew if not inc.asking}, now

    @staticmethod
    def _depends_on(inc: Incoming, sender: Sending) -> bool:
        leg = inc.legs.get(sender)
        return leg is not None and (leg.unconfirmed or not leg.committed)

    def _break(self, inc: Incoming, route: Route, error: KVFerryError, now: float) -> None:
        inc.broken.setdefault(route.group, error)
        if inc.route or len(inc.broken) >= route.groups:
            self.fail(inc, error, now)
        else:
            self._check_routes(inc, now)

    def _check_routes(self, inc: Incoming, now: float) -> None:
        if inc.hint in inc.broken and inc.hint is not None:
            self.fail(inc, inc.broken[inc.hint], now)

    def _choose(self, inc: Incoming, route: Route) -> None:
        inc.route = route
        if route.groups > 1:
            for sender in [sender for sender, leg in inc.legs.items() if leg.route is not route]:
                del inc.legs[sender]
                sender.tell(Withdraw(inc.key[1]))
        inc.offering = inc.unsettled = len(inc.legs)
        if route.group in inc.broken:
            raise inc.broken[route.group]

    def _commit(self, inc: Incoming, sender: Sending, leg: Leg) -> None:
        """Each leg as soon as its own reads have ended, so that its round trip overlaps the others' copies."""
        if not leg.reads:
            leg.committed = True
            inc.unsettled -= not leg.unconfirmed
            sender.tell(Commit(inc.key[1], inc.serial, leg.unconfirmed, self._actions.report(inc, sender)))

    def _advance(self, inc: Incoming, now: float) -> None:
        if inc.unsettled:
            self.progressed(inc, now)
        else:
            self._end(inc, None, now)

    def _end(self, inc: Incoming, error: KVFerryError | None, now: float) -> None:
        inc.ended = True
        del self.live[inc.key], self._by_serial[inc.serial]
        self._deadlines.remove(inc.serial)
        self._hinted.remove(inc.serial)
        self._to_renew.pop(inc, None)
        self._outcomes.put(inc.key, Fault.of(error) if error and not inc.posted else True, now)
        try:
            if inc.farewell and inc.hint is not None and not inc.route:
                self._actions.widen(inc)
        finally:
            self._actions.finish(inc, error)
