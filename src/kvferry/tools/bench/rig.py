"""The two processes that a benchmark runs between."""

import itertools
import os
import time
from dataclasses import dataclass, field, replace
from typing import Any

from kvferry import KVFerryError, TransceiverConfig
from kvferry.tools.bench import hosts
from kvferry.tools.bench.cases import CASES, Case
from kvferry.tools.synthetic.pool import Request
from kvferry.tools.synthetic.rank_host import Instance, Outcome, RankHost, outcome_of, require_done
from kvferry.tools.synthetic.remote import remote
from kvferry.tools.synthetic.worker import Worker

MIB = 2**20
LULL_S = 0.02
# glibc bypasses the cache only above a size that a ceiling, once split over threads, can fall below. That would halve
# the ceiling. No case has a fragment this large, so the transfers do not gain.
_FAST_MEMCPY = {"GLIBC_TUNABLES": f"glibc.cpu.x86_non_temporal_threshold={8 * MIB}"}


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    config: TransceiverConfig = field(default_factory=TransceiverConfig)
    cases: tuple[str, ...] = tuple(CASES)
    size_mb: int | None = None
    repeats: int | None = None
    connect: str | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def target_mb(self) -> int:
        """The size that bandwidth targets are set for."""
        return 4096 if self.config.backend == "cuda_ipc" else 256

    @property
    def nbytes(self) -> int:
        return (self.size_mb or self.target_mb) * MIB


class Rig:
    """All sending ranks live in one process, and all receiving ranks in the other. They start on first use."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.source = ""
        """The sender's address, or nothing while its process has held no rank."""
        self._workers: list[Worker] = []
        self._ids = itertools.count()

    @property
    def sender(self) -> Worker:
        return self._started()[0]

    @property
    def receiver(self) -> Worker:
        return self._started()[1]

    def new_id(self) -> str:
        return f"bench-{next(self._ids)}"

    def open(self, case: Case, request: Request, **config: Any) -> None:
        """Builds both sides and fills the sender. `config` overrides fields of the TransceiverConfig."""
        self.receiver.call(RankHost.close)
        sending = Instance(
            case.geometry, case.sender, request.tokens, self.settings.device, replace(self.settings.config, **config)
        )
        receiving = replace(sending, side=case.receiver, salt=1)
        opened = self.receiver.start(RankHost.open, receiving, list(case.receiver.ranks))
        self.source = self.sender.call(RankHost.open, sending, list(case.sender.ranks))
        self.sender.call(RankHost.fill, request)
        opened()

    def warm_up(self, request: Request) -> None:
        """Connects, maps and compiles. It leaves the receiver clear, so that `verify` judges the timed transfers."""
        for _ in range(2):
            self.transfer(request)
        self.receiver.call(RankHost.clear)

    def transfer(self, request: Request, busy: bool = False) -> tuple[float, list[Outcome]]:
        """The seconds from `receive` to DONE, with the send already posted."""
        id = self.new_id()
        self.sender.call(RankHost.send, id, request)
        sent = self.sender.start(RankHost.finish, id, busy)
        seconds, outcomes = self.receiver.call(RankHost.timed_receive, id, self.source, request, busy)
        require_done(outcomes)
        require_done(sent()[1])
        return seconds, outcomes

    def after_lull(self, request: Request) -> float:
        """The same, once both processes have slept for `LULL_S`."""
        id = self.new_id()
        self.sender.call(RankHost.send, id, request)
        # Were the sender to wake together with the receiver, the request would find its core warm.
        sent = self.sender.start(finish_all, [id], 2 * LULL_S)
        (seconds,) = self.receiver.call(_receive_all, [id], self.source, request, LULL_S)
        sent()
        return seconds

    def back_to_back(self, request: Request, count: int) -> list[float]:
        """The same for each of `count` transfers, with no pause between them in which a process could fall asleep."""
        ids = [self.new_id() for _ in range(count)]
        for id in ids:
            self.sender.call(RankHost.send, id, request)
        sent = self.sender.start(finish_all, ids)
        seconds = self.receiver.call(_receive_all, ids, self.source, request)
        sent()
        return seconds

    def verify(self, request: Request) -> None:
        if faults := self.receiver.call(RankHost.faults, request):
            raise KVFerryError(f"wrong bytes arrived: {faults[0]}")

    def close(self) -> None:
        """Ends both processes. The next use starts new ones."""
        while self._workers:
            self._workers.pop().close()

    def kill(self) -> None:
        while self._workers:
            self._workers.pop().kill()

    def _started(self) -> list[Worker]:
        if not self._workers:
            self.source = ""
            connection = hosts.connect(self.settings.connect) if self.settings.connect else None
            self._workers = [Worker("sender", connection=connection), Worker("receiver", _FAST_MEMCPY | os.environ)]
        return self._workers


@remote
def finish_all(station: RankHost, ids: list[str], lull_s: float = 0.0) -> None:
    if lull_s:
        time.sleep(lull_s)
    for id in ids:
        require_done(station.finish(id)[1])


@remote
def _receive_all(station: RankHost, ids: list[str], source: str, request: Request, lull_s: float = 0.0) -> list[float]:
    """Only `receive` and `wait` are timed, and all else is done before the first or after the last."""
    ferry, blocks, tokens = station.only.ferry, station.only.pool.blocks(request), request.tokens
    transfers, seconds, clock = [], [], time.perf_counter
    if lull_s:
        time.sleep(lull_s)
    for id in ids:
        began = clock()
        transfer = ferry.receive(id, source=source, blocks=blocks, tokens=tokens)
        transfer.wait()
        seconds.append(clock() - began)
        transfers.append(transfer)
    ferry.poll()
    require_done([outcome_of(0, transfer) for transfer in transfers])
    return seconds
