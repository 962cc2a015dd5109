"""The simulator finds nothing wrong with the state machines, and does find each fault that is planted in them."""

import pytest

from kvferry.transfer.messages import Held
from kvferry.transfer.receiver import Receiver
from kvferry.transfer.sender import Sender
from tests.transfer.simulate import simulate
from tests.transfer.simulator.ranks import BrokenPromiseError


def test_the_promises_hold_under_every_kind_of_fault():
    counts = simulate(range(6000))
    faults = {"stall", "drops", "duplicates", "cancel", "expire", "cut", "crash"}
    outcomes = {"DONE", "OfferTakenError", "PeerCancelledError", "PeerLostError", "TransferTimeoutError", "BusyError"}
    assert {name for name, count in counts.items() if count > 100} >= faults | outcomes


def test_a_claimant_that_has_given_up_cannot_win_through_its_slower_rank():
    assert simulate([30463, 166567])["PeerCancelledError"]


def test_a_seed_repeats_its_schedule():
    assert simulate(range(100)) == simulate(range(100)) != simulate(range(100, 200))


class SkipsTheCommit(Receiver):
    def _commit(self, inc, sender, leg):
        leg.unconfirmed = False
        super()._commit(inc, sender, leg)


class CommitsBeforeItsReadsEnd(Receiver):
    def _commit(self, inc, sender, leg):
        leg.reads = 0
        super()._commit(inc, sender, leg)


class AsksBeforeItsStreamHasPassed(Receiver):
    def post(self, inc, hint, now):
        super().post(inc, hint, now)
        self.ask(inc)


class FailsInSilence(Receiver):
    def fail(self, inc, error, now):
        inc.legs = {}
        inc.route = inc.route or True
        super().fail(inc, error, now)


class TellsOnlyTheHintedGroup(Receiver):
    def _end(self, inc, error, now):
        inc.hint = None
        super()._end(inc, error, now)


class ConfirmsAfterItHasLetGo(Sender):
    def commit(self, reader, commit, now):
        if commit.id not in self.live:
            reader.tell(Held(commit.serial))
        super().commit(reader, commit, now)


class HasNoArbiter(Sender):
    def _arbitrate(self, out):
        pass

    def _award(self, out, claimant):
        pass


class NeverExpires(Sender):
    def tick(self, now):
        pass


class EndsAtTheFirstCommit(Sender):
    def commit(self, reader, commit, now):
        reader.group_size = 1
        super().commit(reader, commit, now)


class KeepsWithdrawnClaims(Sender):
    def withdraw(self, reader, request, now):
        pass


@pytest.mark.parametrize(
    ("machine", "symptom"),
    [
        (SkipsTheCommit, "wrong byte"),
        (CommitsBeforeItsReadsEnd, "wrong byte"),
        (AsksBeforeItsStreamHasPassed, "while its blocks are the caller's"),
        (FailsInSilence, "does not end|still holds"),
        (TellsOnlyTheHintedGroup, "polite schedule does not end"),
        (ConfirmsAfterItHasLetGo, "wrong byte"),
        (HasNoArbiter, "two claimants|before its readers committed"),
        (NeverExpires, "outlived its timeout"),
        (EndsAtTheFirstCommit, "before its readers committed"),
        (KeepsWithdrawnClaims, "still holds"),
    ],
)
def test_a_planted_fault_is_caught(machine, symptom):
    with pytest.raises(BrokenPromiseError, match=symptom):
        simulate(range(20_000), **{"sender" if issubclass(machine, Sender) else "receiver": machine})
