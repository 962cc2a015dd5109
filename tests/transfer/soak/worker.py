"""One rank of the soak. It takes jobs from its pipe, and reports how each ended."""

import logging
import time
from typing import NamedTuple

import kvferry as kf
from tests.transfer.process import start_child
from tests.transfer.rig import BLOCK


class Job(NamedTuple):
    id: str
    blocks: int
    source: str | None  # None on a sender
    streaming: bool = False
    cancel_after_s: float | None = None


class Worker:
    """Slots are overwritten the moment their transfer ends, and are the first to be used again."""

    def __init__(self, rank):
        self.rank, self.free = rank, list(range(rank.pool.shape[1]))
        self.slots, self.cancels, self.streams = {}, {}, []

    def begin(self, job):
        slots = [self.free.pop() for _ in range(job.blocks)]
        assert self.rank.clean(slots), "a slot was written after its transfer had ended"
        if job.source:
            transfer = self.rank.receive(job.id, job.source, slots)
        else:
            transfer = self.rank.send(job.id, slots, fill=not job.streaming, streaming=job.streaming)
        self.slots[transfer] = slots
        if job.streaming and not job.source:
            self.streams.append((transfer, 1))
        if job.cancel_after_s is not None:
            self.cancels[transfer] = time.monotonic() + job.cancel_after_s

    def step(self):
        """The (id, outcome) of the transfers that have ended."""
        for transfer, due in list(self.cancels.items()):
            if due <= time.monotonic():
                del self.cancels[transfer]
                transfer.cancel()
        streams, self.streams = self.streams, []
        for transfer, ready in streams:
            if slots := self.slots.get(transfer):
                self.rank.fill(transfer.id, slots[:ready])
                transfer.advance(tokens=BLOCK * ready)
                self.streams += [(transfer, min(2 * ready, len(slots)))] * (ready < len(slots))
        return [(transfer.id, self.end(transfer)) for transfer in self.rank.ferry.poll()]

    def end(self, transfer):
        slots = self.slots.pop(transfer)
        if transfer.kind == "receive" and transfer.status is kf.Status.DONE:
            assert self.rank.holds(transfer.id, slots), f"{transfer.id} is DONE with a wrong byte"
        self.rank.scribble(slots)
        self.free += slots
        return type(transfer.error).__name__ if transfer.status is kf.Status.FAILED else transfer.status.name


def main():
    log, errors = logging.getLogger("kvferry"), []
    log.setLevel(logging.ERROR)
    log.addFilter(lambda record: errors.append(record) or True)
    pipe, rank = start_child()
    worker = Worker(rank)
    while not errors:
        if pipe.poll(0 if worker.streams else 0.001 if worker.slots else 0.1):
            for job in pipe.recv():
                worker.begin(job)
        if ended := worker.step():
            pipe.send(ended)
    raise SystemExit("kvferry logged an error")


if __name__ == "__main__":
    main()
