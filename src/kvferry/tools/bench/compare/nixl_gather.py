"""A torch gather, one NIXL write and a torch scatter for each chunk: what staging in SGLang does.

It gets a ring as deep as kvferry's window, so the two processes overlap, and indexes that are already on the device.
"""

import time
from typing import Any

import numpy as np

from kvferry.backends.ring import WINDOW
from kvferry.tools.bench.compare.course import Course, Result, address_of, race, storages
from kvferry.tools.bench.compare.stock_nixl import Ranges, agent_of, connected
from kvferry.tools.bench.rig import MIB, Rig
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote


class _Side:
    """Pools and ring as rows of one size, the largest that divides every fragment and offset."""

    def __init__(self, station: RankHost, course: Course, chunk_bytes: int, sending: bool) -> None:
        import torch

        rank, source, target, size = course.fragments().T
        row = int(np.gcd.reduce(np.concatenate([source, target, size, [chunk_bytes]])))
        counts, self._torch, self._device = size // row, torch, course.device
        rows = np.repeat((source if sending else target) // row - np.cumsum(counts) + counts, counts)
        rows += np.arange(len(rows))

        def as_rows(storage: Any) -> Any:
            widest = torch.complex128 if row % 16 == 0 else torch.uint8
            return torch.as_tensor(storage)[: len(storage) // row * row].view(-1, row).view(widest)

        self.ring = torch.zeros(WINDOW, chunk_bytes, dtype=torch.uint8, device=course.device)
        slots, pools = [as_rows(slot) for slot in self.ring], [as_rows(pool) for pool in storages(station)]
        self.chunks: list[tuple[Any, Any, Any]] = []
        for number in np.unique(rank):
            for index in torch.tensor(rows[np.repeat(rank, counts) == number]).split(chunk_bytes // row):
                slot = slots[len(self.chunks) % WINDOW][: len(index)]
                self.chunks.append((pools[number if sending else 0], index.to(course.device), slot))
        self.synchronize()

    def synchronize(self) -> None:
        if self._device != "cpu":
            self._torch.cuda.synchronize(self._device)


def nixl_gather(rig: Rig, course: Course, chunk_bytes: int) -> Result:
    sending, receiving = (w.call(_stage, course, chunk_bytes, w is rig.sender) for w in (rig.sender, rig.receiver))

    def run() -> float:
        scattered = rig.receiver.start(_scatter)
        seconds = rig.sender.call(_gather)
        scattered()
        return seconds

    with connected(rig, sending, receiving):
        rig.sender.call(_prepare, receiving[0][0])
        run()
        seconds = race(rig, course, run)
    for worker in (rig.sender, rig.receiver):
        worker.call(_unstage)
    return Result("gather + NIXL + scatter", seconds, f"WRITE,chunk={chunk_bytes / MIB:g}MiB,slots={WINDOW}")


@remote
def _stage(station: RankHost, course: Course, chunk_bytes: int, sending: bool) -> Ranges:
    side = station.scratch["gather"] = _Side(station, course, chunk_bytes, sending)
    return [(address_of(side.ring), side.ring.numel())]


@remote
def _unstage(station: RankHost) -> None:
    del station.scratch["gather"]


@remote
def _prepare(station: RankHost, their_ring: int) -> None:
    agent, side = agent_of(station), station.scratch["gather"]
    mine, sizes = np.array([(address_of(slot), slot.nbytes) for _, _, slot in side.chunks]).T
    theirs = mine - address_of(side.ring) + their_ring
    station.scratch["nixl"]["lists"] = agent.prepare(mine, sizes, False), agent.prepare(theirs, sizes, True)


@remote
def _gather(station: RankHost) -> float:
    """The seconds until the receiver has confirmed its last scatter."""
    import torch

    agent, side, (mine, theirs) = agent_of(station), station.scratch["gather"], station.scratch["nixl"]["lists"]
    began, confirmed = time.perf_counter(), 0
    for number, (pool, index, slot) in enumerate(side.chunks):
        torch.index_select(pool, 0, index, out=slot)
        while number - confirmed >= WINDOW:
            confirmed += sum(map(len, agent.notes()))
        side.synchronize()
        agent.move("WRITE", mine, theirs, np.array([number]), b".")
    while confirmed < len(side.chunks):
        confirmed += sum(map(len, agent.notes()))
    return time.perf_counter() - began


@remote
def _scatter(station: RankHost) -> None:
    agent, side, done = agent_of(station), station.scratch["gather"], 0
    while done < len(side.chunks):
        arrived = len(agent.notes())
        for pool, index, slot in side.chunks[done : done + arrived]:
            pool.index_copy_(0, index, slot)
        side.synchronize()
        agent.nixl.send_notif(agent.peer, b"." * arrived)
        done += arrived
