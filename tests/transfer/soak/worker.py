"""One rank of the soak. It takes jobs from its pipe, and reports how each ended."""

import ctypes
import logging
import random
import signal
import time
from functools import partial
from typing import NamedTuple

import kvferry as kf
from tests.transfer.process import start_child
from tests.transfer.rig import BLOCK
from tests.transfer.signals import Timer


class Job(NamedTuple):
    id: str
    blocks: int
    source: str | None  # None on a sender
    streaming: bool = False
    cancel_after_s: float | None = None


class Fault(NamedTuple):
    kind: str  # "gil" or "signals"
    amount: float  # seconds, or calls to aim a signal at


class Worker:
    """Slots are overwritten the moment their transfer ends, and are the first to be used again."""

    def __init__(self, rank):
        self.rank, self.free = rank, list(range(rank.pool.shape[1]))
        self.slots, self.cancels, self.streams = {}, {}, []
        self.timer, self.num_aimed, self.ended = Timer(random.Random(0)), 0, []

    def suffer(self, fault):
        if fault.kind == "gil":
            ctypes.PyDLL(None).usleep(int(fault.amount * 1e6))
        else:
            self.num_aimed += fault.amount

    def interrupted(self, call):
        """Makes the call. Whether a signal handler's exception came out of it."""
        if not self.num_aimed:
            call()
            return False
        self.num_aimed -= 1
        return self.timer.interrupts(call, 0.0001)

    def insist(self, call):
        while self.interrupted(call):
            self.ended.append((None, "interrupt"))

    def begin(self, job):
        slots = [self.free.pop() for _ in range(job.blocks)]
        assert self.rank.clean(slots), "a slot was written after its transfer had ended"
        if job.source:
            post = partial(self.rank.receive, job.id, job.source, slots)
        else:
            post = partial(self.rank.send, job.id, slots, fill=not job.streaming, streaming=job.streaming)
        posted = []
        if self.interrupted(lambda: posted.append(post())):
            self.ended += [(None, "interrupt"), (job.id, "interrupted")]
            self.release(slots)
            return
        (transfer,) = posted
        self.slots[transfer] = slots
        if job.streaming and not job.source:
            self.streams.append((transfer, 1))
        if job.cancel_after_s is not None:
            self.cancels[transfer] = time.monotonic() + job.cancel_after_s

    def step(self):
        """The (id, outcome) of the transfers that have ended, and (None, "interrupt") for each exception caught."""
        for transfer, due in list(self.cancels.items()):
            if due <= time.monotonic():
                del self.cancels[transfer]
                self.insist(transfer.cancel)
        streams, self.streams = self.streams, []
        for transfer, ready in streams:
            if slots := self.slots.get(transfer):
                self.rank.fill(transfer.id, slots[:ready])
                self.insist(partial(transfer.advance, tokens=BLOCK * ready))
                self.streams += [(transfer, min(2 * ready, len(slots)))] * (ready < len(slots))
        polled = []
        self.insist(lambda: polled.extend(self.rank.ferry.poll()))
        ended, self.ended = self.ended, []
        return ended + [(transfer.id, self.end(transfer)) for transfer in polled]

    def end(self, transfer):
        slots = self.slots.pop(transfer)
        if transfer.kind == "receive" and transfer.status is kf.Status.DONE:
            assert self.rank.holds(transfer.id, slots), f"{transfer.id} is DONE with a wrong byte"
        self.release(slots)
        return type(transfer.error).__name__ if transfer.status is kf.Status.FAILED else transfer.status.name

    def release(self, slots):
        self.rank.scribble(slots)
        self.free += slots


def main():
    log, errors = logging.getLogger("kvferry"), []
    log.setLevel(logging.ERROR)
    log.addFilter(lambda record: errors.append(record) or True)
    pipe, rank = start_child()
    worker = Worker(rank)
    signal.signal(signal.SIGALRM, worker.timer)
    while not errors:
        if pipe.poll(0 if worker.streams else 0.001 if worker.slots else 0.1):
            for job in pipe.recv():
                (worker.begin if hasattr(job, "id") else worker.suffer)(job)
        if ended := worker.step():
            pipe.send(ended)
    raise SystemExit("kvferry logged an error")


if __name__ == "__main__":
    main()
