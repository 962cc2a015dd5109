"""The receiving half of a Transceiver: joins callers, streams and sources to the state machine."""

import time
from functools import partial
from typing import cast

from kvferry.copy.fence import Fence
from kvferry.errors import BackendError, BusyError, KVFerryError, PeerCancelledError, UsageError
from kvferry.transfer.address import Address
from kvferry.transfer.intake import Intake
from kvferry.transfer.local import Local
from kvferry.transfer.messages import Report, Stock
from kvferry.transfer.peer import Peer
from kvferry.transfer.receiver import Incoming, Receiver, Sending
from kvferry.transfer.source import ReadyRoute, Source
from kvferry.transfer.transfer import Status, Transfer
from kvferry.transfer.wish import Wish


class Receiving:
    def __init__(self, local: Local) -> None:
        self._local = local
        self.machine = Receiver(self, local.config.timeout_s)
        self.sources: dict[str, Source] = {}
        self._intakes: dict[Incoming, Intake] = {}
        self._addresses: dict[Incoming, Address] = {}
        self._fences: dict[Incoming, Fence] = {}
        self._draining: list[Transfer] = []

    def receive(self, transfer: Transfer, source: Address, wish: Wish, hint: int | None, ready: Fence | None) -> None:
        local, machine, key = self._local, self.machine, (source.instance, transfer.id)
        local.ledger.begin(transfer)
        if refusal := machine.refusal(key):
            local.ledger.end(transfer, refusal)
            return
        held = machine.live.get(key)
        inc = held or machine.hold(key)
        self._intakes[inc], self._addresses[inc] = Intake(local, machine, inc, transfer, wish), source
        transfer._cancel = partial(self._give_up, inc, "cancelled")
        machine.post(inc, hint, time.monotonic())
        if inc.ended:
            return
        if ready:
            self._fences[inc] = ready
            local.reactor.watch(ready, partial(self._passed, inc))
        else:
            machine.ask(inc)
        if not held:
            self._find(inc, source, hint)

    def hold(self, request: str, source: Address) -> None:
        key = (source.instance, request)
        if key not in self.machine.live and not self.machine.refusal(key):
            limit = self._local.config.max_transfers
            if len(self.machine.live) - len(self._intakes) >= limit:
                raise BusyError(f"this rank already holds max_transfers ({limit}) offers")
            self._find(self.machine.hold(key), source, None)

    def decline(self, request: str, source: Address) -> None:
        key = (source.instance, request)
        if inc := self.machine.live.get(key):
            if inc.posted:
                raise UsageError(f"request {request!r} is being received: cancel its Transfer instead")
            self._give_up(inc, "declined")
        elif not self.machine.refusal(key):
            self._give_up(inc := self.machine.hold(key), "declined")
            self._find(inc, source, None)

    def tick(self, now: float) -> None:
        self.machine.tick(now)
        for instance, source in list(self.sources.items()):
            source.tick(now)
            if source.idle:
                del self.sources[instance]

    def close(self) -> None:
        for inc in list(self.machine.live.values()):
            if intake := self._intakes.get(inc):
                intake.transfer.cancel()
            else:
                self._give_up(inc, "declined")

    def widen(self, inc: Incoming) -> None:
        self._find(inc, self._addresses[inc], None)

    def read(self, inc: Incoming, sender: Sending, stock: Stock) -> int:
        return self._intakes[inc].read(cast(ReadyRoute, inc.route), cast(Peer, sender), stock)

    def report(self, inc: Incoming, sender: Sending) -> Report:
        return self._intakes[inc].report(cast(Peer, sender))

    def finish(self, inc: Incoming, error: KVFerryError | None) -> None:
        if ready := self._fences.pop(inc, None):
            self._local.reactor.unwatch(ready)
        if intake := self._intakes.pop(inc, None):
            del self._addresses[inc]
            intake.transfer._cancel = None
            if not intake.finish(error):
                self._draining = [other for other in self._draining if other.status is Status.PENDING]
                self._draining.append(intake.transfer)

    def drained(self) -> bool:
        """Whether every read that could not be cancelled has ended."""
        return all(transfer.status is not Status.PENDING for transfer in self._draining)

    def _find(self, inc: Incoming, address: Address, hint: int | None) -> None:
        if address.instance not in self.sources:
            self.sources[address.instance] = Source(self._local, self.machine)
        self.sources[address.instance].find(inc, address, hint)

    def _give_up(self, inc: Incoming, how: str) -> None:
        error = PeerCancelledError(
            f"request {inc.key[1]!r} was {how} by receiving rank {self._local.identity.info.rank}"
        )
        self.machine.fail(inc, error, time.monotonic())

    def _passed(self, inc: Incoming, error: Exception | None) -> None:
        del self._fences[inc]
        if error:
            self.machine.fail(inc, BackendError(f"the receiver's stream failed: {error}"), time.monotonic())
        else:
            self.machine.ask(inc)
