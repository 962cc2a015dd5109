"""The ranks that live in one process: each a Pool with its Transceiver."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import kvferry as kf
from kvferry.backends.registry import names
from kvferry.errors import UsageError
from kvferry.models.geometry import Geometry
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.pool import Pool
from kvferry.tools.synthetic.remote import remote
from kvferry.tools.synthetic.sharding import ShardingSpec
from kvferry.transfer.transfer import Stats

POLL_S = 0.0005


@dataclass(frozen=True)
class Instance:
    """All that a process needs to build some ranks of one side. `tokens` is the longest request."""

    geometry: Geometry
    side: ShardingSpec
    tokens: int
    device: str = "cpu"
    config: kf.TransceiverConfig = field(default_factory=kf.TransceiverConfig)
    salt: int = 0

    def pool(self, rank: int) -> Pool:
        return Pool(self.geometry, self.side, rank, self.tokens, self.device, self.salt)


@dataclass(kw_only=True)
class Outcome(Stats):
    """How one rank's transfer ended, with its figures. `error` is None if it is DONE."""

    rank: int
    error: str | None
    aux: dict[str, Any]


class Rank:
    def __init__(self, instance: Instance, rank: int, leader: str | None) -> None:
        self.pool = instance.pool(rank)
        self.ferry = kf.Transceiver(
            self.pool.table,
            model=instance.geometry.name,
            architecture=instance.geometry.architecture,
            topology=instance.side.topology,
            rank=rank,
            leader=leader,
            config=instance.config,
        )


class RankHost:
    """Calls act on the `active` ranks: all of them, until `choose` names some."""

    def __init__(self, host: str | None = None) -> None:
        self.host = host
        """The address by which another machine reached this one. The ranks listen there."""
        self.ranks: dict[int, Rank] = {}
        self.active: dict[int, Rank] = {}
        self.transfers: dict[str, dict[int, kf.Transfer]] = {}
        self.scratch: dict[str, Any] = {}
        """What remote functions keep between calls. It outlives `close`."""

    @property
    def only(self) -> Rank:
        (rank,) = self.ranks.values()
        return rank

    @remote
    def open(self, instance: Instance, ranks: list[int], leader: str | None = None) -> str:
        """Replaces this process's ranks, and returns rank 0's address. Pass that as `leader` to other processes."""
        self.close()
        if self.host:
            instance = replace(instance, config=replace(instance.config, host=self.host))
        for number in sorted(ranks):
            self.ranks[number] = Rank(instance, number, leader)
            leader = leader or self.ranks[number].ferry.address
        self.active = dict(self.ranks)
        return leader or ""

    @remote
    def close(self) -> None:
        self.active, self.transfers = {}, {}
        while self.ranks:
            self.ranks.popitem()[1].ferry.close()

    @remote
    def choose(self, ranks: list[int]) -> None:
        self.active = {number: rank for number, rank in self.ranks.items() if number in ranks}

    @remote
    def fill(self, request: Request) -> None:
        for rank in self.active.values():
            rank.pool.fill(request)

    @remote
    def clear(self) -> None:
        for rank in self.active.values():
            rank.pool.clear()

    @remote
    def faults(self, request: Request) -> list[str]:
        """Wrong bytes and stray writes, on receivers that got only this request since `clear`."""
        found = [rank.pool.verify(request) or rank.pool.strays(request) for rank in self.active.values()]
        return [fault for fault in found if fault]

    @remote
    def send(self, id: str, request: Request, aux: dict[str, Any] | None = None, streaming: bool = False) -> None:
        self.transfers[id] = {
            number: rank.ferry.send(
                id, blocks=rank.pool.blocks(request), tokens=request.tokens, aux=aux, streaming=streaming
            )
            for number, rank in self.active.items()
        }

    @remote
    def advance(self, id: str, tokens: int, aux: dict[str, Any] | None = None) -> None:
        for transfer in self.transfers[id].values():
            transfer.advance(tokens=tokens, aux=aux)

    @remote
    def receive(self, id: str, source: str, request: Request) -> float:
        """Returns the `time.monotonic` of just before the first `receive` call."""
        tables = {number: rank.pool.blocks(request) for number, rank in self.active.items()}
        began = time.monotonic()
        self.transfers[id] = {
            number: self.active[number].ferry.receive(
                id,
                source=source,
                blocks=blocks,
                tokens=request.tokens,
                start=request.start,
                stop=request.stop,
                exclude=request.exclude,
            )
            for number, blocks in tables.items()
        }
        return began

    @remote
    def finish(self, id: str, busy: bool = False) -> tuple[float, list[Outcome]]:
        """Waits for the transfers to end, and returns that time too. If `busy`, it spins and polls meanwhile."""
        transfers = self.transfers.pop(id)
        for transfer in transfers.values():
            while busy and transfer.status is kf.Status.PENDING:
                spin(POLL_S)
                self._poll()
            transfer.wait()
        ended = time.monotonic()
        self._poll()
        return ended, [outcome_of(number, transfer) for number, transfer in transfers.items()]

    @remote
    def timed_receive(self, id: str, source: str, request: Request, busy: bool = False) -> tuple[float, list[Outcome]]:
        """The seconds from the first `receive` until all of this process's ranks have ended."""
        began = self.receive(id, source, request)
        ended, outcomes = self.finish(id, busy)
        return ended - began, outcomes

    def _poll(self) -> None:
        for rank in self.active.values():
            rank.ferry.poll()


def check_backend(name: str) -> str:
    """The backend's name in lower case. Whether it works here shows when a rank opens it."""
    known = ["auto", *names()]
    if name.lower() not in known:
        raise UsageError(f"there is no backend {name!r}; choose from {', '.join(known)}")
    return name.lower()


def outcome_of(rank: int, transfer: kf.Transfer) -> Outcome:
    error = None
    if transfer.status is not kf.Status.DONE:
        error = f"{type(transfer.error).__name__}: {transfer.error}" if transfer.error else transfer.status.name
    return Outcome(**asdict(transfer.stats), rank=rank, error=error, aux=dict(transfer.aux or {}))


def require_done(outcomes: Sequence[Outcome]) -> None:
    for outcome in outcomes:
        if outcome.error:
            raise kf.KVFerryError(f"the transfer failed on rank {outcome.rank}: {outcome.error}")


def spin(seconds: float) -> None:
    """Runs Python, and so holds the GIL, as an engine's scheduler does."""
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass
