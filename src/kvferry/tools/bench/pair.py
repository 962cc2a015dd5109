"""The two processes that a benchmark runs between, and the calls that its rows share."""

import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from kvferry import KVFerryError, TransceiverConfig, Transfer
from kvferry.tools.bench import listener
from kvferry.tools.bench.cases import CASES, Case
from kvferry.tools.synthetic.memory import memory_on
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.rank_host import Instance, Outcome, RankHost, require_done
from kvferry.tools.synthetic.remote import remote
from kvferry.tools.synthetic.worker import Worker

MIB = 2**20
LULL_S = 0.02
"""A pause that lets threads fall asleep and CPU caches go cold."""
# glibc bypasses the cache only above a size that a ceiling, once split over threads, can fall below. That would halve
# the ceiling. No case has a fragment this large, so the transfers do not gain.
_FAST_MEMCPY = {"GLIBC_TUNABLES": f"glibc.cpu.x86_non_temporal_threshold={8 * MIB}"}


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    config: TransceiverConfig = field(default_factory=TransceiverConfig)
    cases: dict[str, Case] = field(default_factory=CASES.copy)
    size_mb: int | None = None
    repeats: int | None = None
    connect: str | None = None
    model: str | None = None
    """The name of the model that `cases` have in place of their own."""

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def default_backends(self) -> list[str]:
        if self.config.direct:
            return ["nixl"]
        if self.connect:
            return ["tcp"]
        return ["cuda_ipc"] if self.on_gpu else ["shm", "tcp"]

    @property
    def default_mb(self) -> int:
        return 4096 if self.config.backend == "cuda_ipc" else 256

    @property
    def nbytes(self) -> int:
        return (self.size_mb or self.default_mb) * MIB


class ProcessPair:
    """One process with all sending ranks, and one with the receiving rank. Both start on first use.

    Every transfer moves `request`, as given to the last `open`. `source` is the sender's address, and is empty while
    the processes have held no rank. A call raises KVFerryError if a transfer fails or a process does not answer.
    """

    request: Request
    outcome: Outcome

    def __init__(self, settings: Settings, timeout_s: float = 180.0) -> None:
        self.settings = settings
        self.source = ""
        self._timeout_s = timeout_s
        self._workers: list[Worker] = []
        self.ids = (f"bench-{number}" for number in itertools.count())

    @property
    def workers(self) -> list[Worker]:
        if not self._workers:
            self.source = ""
            connection = listener.connect(self.settings.connect) if self.settings.connect else None
            self._workers.append(Worker("sender", connection=connection, timeout_s=self._timeout_s))
            self._workers.append(Worker("receiver", _FAST_MEMCPY | os.environ, timeout_s=self._timeout_s))
        return self._workers

    @property
    def sender(self) -> Worker:
        return self.workers[0]

    @property
    def receiver(self) -> Worker:
        return self.workers[1]

    def call_both(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        """Runs a remote function in both processes at once. The sender's result comes first."""
        answers = [worker.start(function, *arguments) for worker in self.workers]
        return [answer() for answer in answers]

    def open(self, case: Case, request: Request, receiver_device: str | None = None, **overrides: Any) -> None:
        """Builds both sides and fills the sender's pools. `overrides` are fields of the TransceiverConfig."""
        self.receiver.call(RankHost.close)
        config = replace(self.settings.config, **overrides)
        sending = Instance(case.geometry, case.sender, request.tokens, self.settings.device, config)
        receiving = replace(sending, side=case.receiver, device=receiver_device or sending.device, salt=1)
        opened = self.receiver.start(RankHost.open, receiving, list(case.receiver.ranks))
        self.source = self.sender.call(RankHost.open, sending, list(case.sender.ranks))
        self.sender.call(RankHost.fill, request)
        opened()
        self.request = request
        self.sender.call(_remember, request, None)
        self.receiver.call(_remember, request, self.source)

    def warm_up(self) -> None:
        """Connects, maps and compiles. Then clears the receiver, so that `verify` sees only later transfers."""
        for _ in range(2):
            self.transfer()
        self.receiver.call(RankHost.clear)

    def post_send(self, streaming: bool = False) -> str:
        id = next(self.ids)
        self.sender.call(RankHost.send, id, self.request, streaming=streaming)
        return id

    def call_during(self, id: str, worker: Worker, action: Callable[..., float], *args: object) -> tuple[float, float]:
        """Calls `action(id, *args)` in `worker`, once the other process has posted its side and waits for DONE.

        Returns the result, and the moment of that DONE by `time.monotonic`.
        """
        other = self.receiver if worker is self.sender else self.sender
        other.call(post, id)
        ended = other.start(finish, [id])
        return worker.call(action, id, *args), ended()

    def transfer(self, busy: bool = False) -> float:
        """The seconds from `receive` to DONE, with the send already posted. It sets `outcome`."""
        id = self.post_send()
        sent = self.sender.start(finish, [id], busy)
        seconds, (self.outcome,) = self.receiver.call(RankHost.timed_receive, id, self.source, self.request, busy)
        require_done([self.outcome])
        sent()
        return seconds

    def transfers(self, count: int, lull_s: float = 0.0) -> list[float]:
        """The seconds of each of `count` transfers. Both processes first sleep for `lull_s`, and then never pause."""
        ids = [self.post_send() for _ in range(count)]
        # The sender sleeps longer: if it woke together with the receiver, the request would find its core warm.
        sent = self.sender.start(finish, ids, lull_s=2 * lull_s)
        seconds = self.receiver.call(_receive_all, ids, lull_s)
        sent()
        return seconds

    def verify(self) -> None:
        if faults := self.receiver.call(RankHost.faults, self.request):
            raise KVFerryError(f"wrong bytes arrived: {faults[0]}")

    def close(self) -> None:
        """Ends both processes. The next use starts new ones."""
        while self._workers:
            self._workers.pop().close()

    def kill(self) -> None:
        while self._workers:
            self._workers.pop().kill()


@remote
def _remember(host: RankHost, request: Request, source: str | None) -> None:
    host.scratch.update(request=request, source=source)


def is_sender(host: RankHost) -> bool:
    return host.scratch["source"] is None


def prepare_post(host: RankHost) -> Callable[[str], Transfer]:
    """This process's `send` or `receive` as a function of the id alone, so that timing it times nothing else."""
    request, source = host.scratch["request"], host.scratch["source"]
    ferry, blocks = host.only.ferry, host.only.pool.blocks(request)
    if is_sender(host):
        return lambda id: ferry.send(id, blocks=blocks, tokens=request.tokens)
    return lambda id: ferry.receive(id, source=source, blocks=blocks, tokens=request.tokens)


@remote
def post(host: RankHost, id: str, lull_s: float = 0.0) -> float:
    """Posts this process's side of a transfer, and returns the seconds spent inside that call."""
    send_or_receive = prepare_post(host)
    if lull_s:
        time.sleep(lull_s)
    began = time.perf_counter()
    transfer = send_or_receive(id)
    seconds = time.perf_counter() - began
    host.transfers[id] = {0: transfer}
    return seconds


@remote
def finish(host: RankHost, ids: list[str], busy: bool = False, lull_s: float = 0.0) -> float:
    """Waits until the transfers are DONE, and returns that moment by `time.monotonic`."""
    if lull_s:
        time.sleep(lull_s)
    for id in ids:
        ended, outcomes = host.finish(id, busy)
        require_done(outcomes)
    return ended


@remote
def _receive_all(host: RankHost, ids: list[str], lull_s: float) -> list[float]:
    """Only `receive` and `wait` are timed. All else is done before the first transfer or after the last."""
    receive = prepare_post(host)
    seconds = []
    if lull_s:
        time.sleep(lull_s)
    for id in ids:
        began = time.perf_counter()
        transfer = receive(id)
        transfer.wait()
        seconds.append(time.perf_counter() - began)
        host.transfers[id] = {0: transfer}
    finish(host, ids)
    return seconds


@remote
def device_name(host: RankHost, device: str) -> str:
    return memory_on(device).name
