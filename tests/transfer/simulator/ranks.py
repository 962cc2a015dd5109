"""The real state machines, with a model of all that surrounds them: callers, connections and memory.

A sending rank's blocks hold a request's pieces only from when they are ready until its transfer ends. At any other
time they hold None, as if another request had them, so a read at the wrong time shows in the receiver's blocks.
"""

from collections import deque
from functools import partial

from kvferry.errors import PeerCancelledError, PeerLostError
from kvferry.transfer.messages import Abort, Ask, Commit, Held, Offer, Renew, Report, Stock, Withdraw
from kvferry.transfer.receiver import Route

TIMEOUT_S = 4.0
PIECES = 2
_STOCKS = [Stock(PIECES, {}, [], {0: ready} if ready < PIECES else None, b"") for ready in range(PIECES + 1)]
_REPORT = Report()


class BrokenPromiseError(AssertionError):
    pass


class End:
    """One end of a connection. `inbox` holds what is on its way here; None stands for the news that it is lost."""

    def __init__(self, owner, receiving):
        self.owner, self.world, self.inbox = owner, owner.world, deque()
        self.claimant, self.rank, self.group_size = receiving.claimant, receiving.rank, receiving.group_size
        self.name, self.far, self.severed, self.lost, self.stalled = "a sender", None, False, False, False
        self.dropped = set()

    def tell(self, message):
        if not self.severed:
            far = self.far
            far.inbox.append(message)
            self.world.events.append((far, far.deliver))

    def drop(self, request):
        self.dropped.add(request)

    def deliver(self):
        if not self.inbox or self.lost:
            return
        message, world = self.inbox.popleft(), self.world
        if message is None:
            self.lost = True
            self.owner.machine.lose(self, PeerLostError("cut"), self.owner.now)
            return
        if world.noise and (chance := world.random()) < 2 * world.noise:
            if chance < world.noise:
                world.counts["drops"] += 1
                return
            world.counts["duplicates"] += 1
            self.inbox.insert(int(world.random() * (len(self.inbox) + 1)), message)
            world.events.append((self, self.deliver))
        self.owner.handle(self, message)

    def sever(self):
        """Each end gets some of what was on its way, and finds out in its own time."""
        if not self.severed:
            for end in (self, self.far):
                end.severed = True
                for _ in range(int(self.world.random() * (len(end.inbox) + 1))):
                    end.inbox.pop()
                end.inbox.append(None)
                self.world.events.append((end, end.deliver))


class Rank:
    def __init__(self, world, rank):
        self.world, self.rank, self.owner = world, rank, self
        self.now = 86400.0 * int(world.random() * 3)  # no two clocks need agree
        self.dead = self.stalled = False
        self.pending = {}  # request -> when anything last happened to it
        self.ended = {}  # request -> its error, or None

    def later(self, action, *arguments):
        self.world.events.append((self, partial(action, *arguments)))

    def touch(self, request):
        if request in self.pending:
            self.pending[request] = self.now

    def end(self, request, error):
        if self.pending.pop(request, None) is None:
            raise BrokenPromiseError(f"promise 4: {request} ended twice")
        self.ended[request] = error

    def tick(self, seconds):
        self.now += seconds
        if not self.dead and not self.stalled:
            self.machine.tick(self.now)
            for request, since in self.pending.items():
                if self.now - since >= TIMEOUT_S:
                    raise BrokenPromiseError(f"promise 4: {request} outlived its timeout")


class SendingRank(Rank):
    def __init__(self, world, group, rank, machine):
        super().__init__(world, rank)
        self.group, self.blocks = group, {}
        self.machine = machine(self, TIMEOUT_S, world.limit, rank == 0, world.groups == 1)

    def send(self, request):
        self.pending[request], self.blocks[request] = self.now, [None] * PIECES
        self.machine.post(request, self.now)
        self.later(self.advance, request, PIECES if self.world.random() < 0.7 else int(self.world.random() * PIECES))

    def advance(self, request, ready):
        if request in self.pending:
            self.pending[request] = self.now
            self.blocks[request][:ready] = [(request, self, piece) for piece in range(ready)]
            self.machine.publish(request, _STOCKS[ready], self.now)
            if ready < PIECES:
                self.later(self.advance, request, ready + 1)

    def cancel(self, request):
        if request in self.pending:
            self.machine.fail(request, PeerCancelledError("cancelled"), self.now)
            if request in self.pending:
                raise BrokenPromiseError(f"promise 4: the cancel of {request} waited for a peer")

    def handle(self, end, message):
        kind, machine = type(message), self.machine
        if kind is Ask:
            self.touch(message.id)
            machine.ask(end, message, self.now)
        elif kind is Commit:
            self.touch(message.id)
            machine.commit(end, message, self.now)
        elif kind is Abort:
            machine.abort(end, message, self.now)
        elif kind is Withdraw:
            machine.withdraw(end, message.id, self.now)
        elif kind is Renew:
            for request in message.ids:
                self.touch(request)
                machine.renew(end, request, self.now)

    def finish(self, request, error, reports):
        self.end(request, error)
        self.blocks[request] = [None] * PIECES
        if not error and not any(
            all((request, self) in rank.committed for rank in ranks) for ranks in self.world.claimants
        ):
            raise BrokenPromiseError(f"promise 1: the send of {request} is DONE before its readers committed")


class ReceivingRank(Rank):
    def __init__(self, world, claimant, rank, group_size, machine):
        super().__init__(world, rank)
        self.claimant, self.group_size = claimant, group_size
        self.machine = machine(self, TIMEOUT_S)
        self.targets = 1 + int(world.random() * (2**world.size - 1))  # a bit for each sending rank that it reads
        self.ends, self.blocks, self.taken = {}, {}, {}
        self.writable, self.committed, self.declined = set(), set(), set()

    def hold(self, request):
        if request not in self.declined:
            self.find(self.machine.hold(("source", request)), None)
            self.later(self.receive, request)

    def receive(self, request):
        if request in self.declined:
            return
        world, machine, key = self.world, self.machine, ("source", request)
        self.pending[request], self.blocks[request] = self.now, {}
        if refusal := machine.refusal(key):
            self.end(request, refusal)
            return
        hint = None if world.random() < 0.6 else int(world.random() * world.groups)
        held = machine.live.get(key)
        inc = held or machine.hold(key)
        machine.post(inc, hint, self.now)
        if world.random() < 0.2:
            self.later(self.stream_passed, inc)
        else:
            self.stream_passed(inc)
        if not held:
            self.find(inc, hint)

    def stream_passed(self, inc):
        if not inc.ended:
            self.writable.add(inc.key[1])
            self.machine.ask(inc)

    def cancel(self, request):
        """Or decline, before `receive`."""
        machine, key = self.machine, ("source", request)
        if request not in self.blocks:
            self.declined.add(request)
        if inc := machine.live.get(key):
            machine.fail(inc, PeerCancelledError("cancelled"), self.now)
        elif request in self.declined and not machine.refusal(key):
            machine.fail(inc := machine.hold(key), PeerCancelledError("declined"), self.now)
            self.find(inc, None)
        if request in self.pending:
            raise BrokenPromiseError(f"promise 4: the cancel of {request} waited for a peer")

    def find(self, inc, hint):
        for group in range(self.world.groups) if hint is None else (hint,):
            self.later(self.route, inc, group)

    def widen(self, inc):
        self.find(inc, None)

    def route(self, inc, group):
        world = self.world
        ends = [self.dial(sender) for sender in world.senders[group] if not sender.dead]
        if not inc.ended:
            error = PeerLostError("unreachable") if len(ends) < world.size else None
            self.machine.routed(inc, Route(group, world.groups, ends, error), self.now)
        elif inc.farewell and not inc.route:
            for end in ends:
                if end not in inc.legs:
                    end.tell(inc.farewell)

    def dial(self, sender):
        end = self.ends.get(sender)
        if not end or end.lost:
            end = self.ends[sender] = End(self, self)
            end.far = End(sender, self)
            end.far.far = end
            self.world.connections.append(end)
        return end

    def handle(self, end, message):
        kind = type(message)
        if kind is Offer:
            self.machine.offered(end, message, self.now)
        elif kind is Held:
            for request in self.pending:
                self.pending[request] = self.now
            self.machine.held(end, message.serial, self.now)
        else:
            self.machine.failed(end, message, self.now)

    def read(self, inc, end, stock):
        request, sender = inc.key[1], end.far.owner
        if request not in self.writable:
            raise BrokenPromiseError(f"promises 2 and 3: {request} is written while its blocks are the caller's")
        self.pending[request] = self.now
        ready, taken = PIECES if stock.ready is None else stock.ready[0], self.taken.get((request, sender), 0)
        self.taken[request, sender] = max(ready, taken)
        if not self.targets >> sender.rank & 1:
            return 0
        for piece in range(taken, ready):
            self.later(self.copy, inc, end, piece)
        return max(0, ready - taken)

    def copy(self, inc, end, piece):
        """A sender that packs stops as soon as it drops a reader. A mapped pool can be read until the very end."""
        request, sender = inc.key[1], end.far.owner
        if request in self.writable:
            stopped = self.world.staged and (sender.dead or request in end.far.dropped)
            self.blocks[request][sender, piece] = None if stopped else sender.blocks[request][piece]
            self.pending[request] = self.now
            self.machine.read_ended(inc, end, self.now)

    def report(self, inc, end):
        self.committed.add((inc.key[1], end.far.owner))
        return _REPORT

    def finish(self, inc, error):
        request, world = inc.key[1], self.world
        if not inc.posted:
            return
        self.end(request, error)
        self.writable.discard(request)
        if error:
            return
        for sender in world.senders[world.holders[request]]:
            if self.taken.get((request, sender)) != PIECES:
                raise BrokenPromiseError(f"promise 1: {request} is DONE without the last offer, and its aux")
            for piece in range(PIECES) if self.targets >> sender.rank & 1 else ():
                if self.blocks[request].get((sender, piece)) != (request, sender, piece):
                    raise BrokenPromiseError(f"promise 1: {request} is DONE with a wrong byte")
        if world.winners.setdefault(request, self.claimant) != self.claimant:
            raise BrokenPromiseError(f"{request} is DONE for two claimants")
