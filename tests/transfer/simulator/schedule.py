"""One seeded deployment, and one order of everything that can happen in it."""

import random

from kvferry.errors import OfferTakenError
from kvferry.transfer.receiver import Receiver
from kvferry.transfer.sender import Sender
from tests.transfer.simulator.ranks import TIMEOUT_S, BrokenPromiseError, ReceivingRank, SendingRank

_MAX_STEPS = 5000
_HINT_S = 0.25


class Schedule:
    """It is calm (delays only), polite (cancels too) or hostile (every fault).

    The ranks check the promises that hold at every step. Those that hold at the end are checked here: a calm schedule
    serves exactly one claimant, a polite one needs no timeout, and no schedule leaves anything behind.
    """

    def __init__(self, seed, counts, sender=Sender, receiver=Receiver):
        self.counts, self.random = counts, random.Random(seed).random
        pick = self.pick
        self.mood = pick(("calm", "polite", "polite", "hostile", "hostile", "hostile", "hostile"))
        hostile = self.mood == "hostile"
        self.noise = pick((0, 0, 0.02, 0.1)) if hostile else 0
        self.limit = pick((1, 9, 9, 9)) if hostile else 9
        self.groups, self.size, self.staged = pick((1, 1, 2)), pick((1, 1, 2, 2, 2, 3)), pick((False, True))
        self.events, self.parked, self.connections, self.winners = [], [], [], {}
        self.senders = [[SendingRank(self, g, r, sender) for r in range(self.size)] for g in range(self.groups)]
        self.claimants = [
            [ReceivingRank(self, claimant, rank, size, receiver) for rank in range(size)]
            for claimant, size in enumerate(pick(((1,), (1,), (2,), (2,), (2,), (3,), (1, 1), (1, 2), (2, 2))))
        ]
        self.ranks = [rank for ranks in self.senders + self.claimants for rank in ranks]
        self.holders = {request: pick(range(self.groups)) for request in pick(("a", "a", "a", "a", "a", "ab"))}
        for request, group in self.holders.items():
            for rank in self.senders[group]:
                rank.later(rank.send, request)
            for ranks in self.claimants:
                for rank in ranks:
                    rank.later(rank.hold if self.random() < 0.2 else rank.receive, request)
        self.faults = {
            "calm": (self.stall,),
            "polite": (self.stall, self.cancel, self.cancel),
            "hostile": (self.stall, self.stall, self.cancel, self.cancel, self.expire, self.cut, self.crash),
        }[self.mood]
        self.rate = pick((0.5, 1, 2)) / (len(self.events) * self.size + 4) / 2
        self.stalls, self.steps = [], 0

    def pick(self, choices):
        return choices[int(self.random() * len(choices))]

    def run(self):
        self.drain()
        self.rate = 0
        for seconds in (_HINT_S, _HINT_S, *(TIMEOUT_S,) * 4 * (self.mood == "hostile")):
            if not self.waiting():
                break
            self.pass_time(seconds)
            self.drain()
        if self.waiting():
            raise BrokenPromiseError(f"promise 4: a transfer of a {self.mood} schedule does not end")
        if self.mood == "calm":
            self.check_one_winner()
        if self.noise:  # a lost Withdraw leaves a claim for as long as its connection
            for end in self.connections:
                end.sever()
            self.drain()
        self.check_nothing_is_left()
        self.counts["steps"] += self.steps

    def drain(self):
        events, chance = self.events, self.random
        while events or self.stalls:
            if not events:
                self.resume()
                continue
            if chance() < self.rate:
                fault = self.pick(self.faults)
                self.counts[fault.__name__] += 1
                fault()
            index = int(chance() * len(events))
            event = where, action = events[index]
            events[index] = events[-1]
            events.pop()
            if where.stalled or where.owner.stalled:
                self.parked.append(event)
            elif not where.owner.dead:
                action()
                self.steps += 1
                if self.steps > _MAX_STEPS:
                    raise BrokenPromiseError("promise 4: the ranks never stop talking")

    def waiting(self):
        return any(rank.pending and not rank.dead for rank in self.ranks)

    def pass_time(self, seconds):
        for rank in self.ranks:
            rank.tick(seconds)

    def stall(self):
        """Freeze a rank, or one direction of a connection, until all else has run."""
        end = self.pick(self.connections) if self.connections and self.random() < 0.6 else None
        victim = self.pick((end, end.far) if end else self.ranks)
        victim.stalled = True
        self.stalls.append(victim)

    def resume(self):
        if self.mood == "hostile" and self.random() < 0.3:
            self.counts["expire"] += 1
            self.expire()
        else:
            self.stalls.pop(int(self.random() * len(self.stalls))).stalled = False
            self.events += self.parked
            self.parked.clear()

    def cancel(self):
        if not (rank := self.pick(self.ranks)).dead and not rank.stalled:
            rank.cancel(self.pick(list(self.holders)))

    def expire(self):
        self.pass_time(self.pick((_HINT_S, 1.0, TIMEOUT_S - 1, TIMEOUT_S)))

    def cut(self):
        if self.connections:
            self.pick(self.connections).sever()

    def crash(self):
        rank = self.pick(self.ranks)
        rank.dead = True
        for end in self.connections:
            if rank in (end.owner, end.far.owner):
                end.sever()

    def check_one_winner(self):
        for request, group in self.holders.items():
            errors = [rank.ended[request] for rank in self.senders[group]]
            for claimant, ranks in enumerate(self.claimants):
                if claimant == self.winners.get(request):
                    errors += [rank.ended[request] for rank in ranks]
                elif not all(isinstance(rank.ended[request], OfferTakenError) for rank in ranks):
                    raise BrokenPromiseError(f"the loser of {request} did not get OfferTakenError")
            if any(errors) or request not in self.winners:
                raise BrokenPromiseError(f"{request} failed with no fault: {errors}")

    def check_nothing_is_left(self):
        for rank in self.ranks:
            if rank.machine.live and not rank.dead:
                raise BrokenPromiseError(f"a state machine still holds {list(rank.machine.live)}")
            for error in rank.ended.values():
                self.counts[type(error).__name__ if error else "DONE"] += 1
