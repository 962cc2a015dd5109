"""The copies of one `receive`."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kvferry.backends.link import Link
from kvferry.copy.copier import Cancel
from kvferry.errors import BackendError, KVFerryError, PeerIncompatibleError
from kvferry.planning.plan import TransferPlan
from kvferry.planning.planner import plan_transfer
from kvferry.planning.rank_info import RankInfo
from kvferry.reactor import Done
from kvferry.transfer.local import Local
from kvferry.transfer.messages import Report, Stock, decode_small
from kvferry.transfer.peer import Peer
from kvferry.transfer.receiver import Incoming, Receiver
from kvferry.transfer.source import ReadyRoute
from kvferry.transfer.transfer import Transfer
from kvferry.transfer.wish import Piece, Wish


@dataclass(slots=True)
class _Supply:
    """What one sending rank has given so far."""

    taken: dict[int, int] = field(default_factory=dict)
    nbytes: int = 0
    fragments: int = 0


class Intake:
    def __init__(self, local: Local, receiver: Receiver, inc: Incoming, transfer: Transfer, wish: Wish) -> None:
        self._local, self._receiver, self._inc, self.transfer, self._wish = local, receiver, inc, transfer, wish
        self._supplies: dict[Peer, _Supply] = defaultdict(_Supply)
        self._aux: list[tuple[int, dict[str, object]]] = []
        self._running: dict[object, Cancel] = {}
        self._copying_since = 0.0
        self._error: KVFerryError | None = None

    def read(self, route: ReadyRoute, peer: Peer, stock: Stock) -> int:
        wish, stats, planner = self._wish, self.transfer.stats, route.selection.planner
        if stock.tokens != wish.tokens:
            raise PeerIncompatibleError(f"tokens differs: {wish.tokens} on the receiver, {stock.tokens} on the sender")
        if stock.aux:
            self._aux.append((peer.profile.rank, decode_small(stock.aux)))
        if not stats.planner:
            stats.planner, self.transfer.skipped = planner.planner_id, list(route.selection.skipped)
        if peer not in route.sources or not (link := peer.link):
            return 0
        if stock.exclude:
            withheld = wish.withheld(planner.local.layout, link.layout, stock)
            self.transfer.skipped = sorted({*self.transfer.skipped, *withheld})
        supply, started = self._supplies[peer], 0
        for piece in wish.pieces(link.layout, stock, supply.taken, planner.by_layer):
            plan = self._plan(route, route.sources[peer], stock, piece)
            if plan.nbytes:
                then: Callable[[], None] = partial(self._read_ended, peer)
                if self._local.config.checksums or peer.profile.checksums:
                    check = plan if link.inlet.staged else self._plan(route, route.originals[peer], stock, piece)
                    then = partial(self._start, link.verify, check, then)
                self._start(link.read, plan, then)
                supply.nbytes += plan.nbytes
                supply.fragments += plan.fragment_count
                started += 1
        if started or not stats.backend:
            stats.backend, stats.transport = link.backend, link.inlet.transport
        return started

    def report(self, peer: Peer) -> Report:
        stats, supply = self.transfer.stats, self._supplies.get(peer) or _Supply()
        link: Link | None = peer.link
        way = (link.backend, link.inlet.transport) if link else (stats.backend, stats.transport)
        copy_s = stats.copy_s + (time.perf_counter() - self._copying_since if self._running else 0.0)
        return Report(supply.nbytes, supply.fragments, *way, stats.planner, stats.plan_s, copy_s)

    def finish(self, error: KVFerryError | None) -> bool:
        """False if a read cannot be stopped, which keeps the transfer PENDING until it ends."""
        self._error = error
        self._running = {key: cancel for key, cancel in self._running.items() if not cancel()}
        if not self._running:
            self._end()
        return not self._running

    def _plan(self, route: ReadyRoute, src: RankInfo, stock: Stock, piece: Piece) -> TransferPlan:
        wish, began = self._wish, time.perf_counter()
        try:
            plan = plan_transfer(
                self._local.identity.describer,
                route.selection.planner,
                src,
                piece.tables,
                wish.tables,
                wish.tokens,
                token_range=piece.tokens,
                dst_start_token=wish.start,
                src_excluded=stock.exclude,
                dst_excluded=wish.excluded,
                layers=piece.layers,
            )
        except KVFerryError:
            raise
        except Exception as error:
            raise KVFerryError(f"planner {route.selection.planner.planner_id} failed: {error!r}") from error
        self.transfer.stats.plan_s += time.perf_counter() - began
        return plan

    def _start(
        self,
        run: Callable[[str, TransferPlan, Callable[[], None], Done], Cancel],
        plan: TransferPlan,
        then: Callable[[], None],
    ) -> None:
        if not self._running:
            self._copying_since = time.perf_counter()
        key = object()
        try:
            self._running[key] = run(self.transfer.id, plan, self._progressed, partial(self._ended, key, then))
        except Exception as error:
            raise _copy_failure(error) from error

    def _ended(self, key: object, then: Callable[[], None], error: Exception | None) -> None:
        del self._running[key]
        if not self._running:
            self.transfer.stats.copy_s += time.perf_counter() - self._copying_since
        if self._inc.ended:
            if not self._running:
                self._end()
            return
        try:
            if error:
                raise _copy_failure(error)
            then()
        except KVFerryError as failure:
            self._receiver.fail(self._inc, failure, time.monotonic())

    def _progressed(self) -> None:
        if not self._inc.ended:
            self._receiver.progressed(self._inc, time.monotonic())

    def _read_ended(self, peer: Peer) -> None:
        self._receiver.read_ended(self._inc, peer, time.monotonic())

    def _end(self) -> None:
        transfer, stats = self.transfer, self.transfer.stats
        if not self._error:
            for _, aux in sorted(self._aux, key=lambda entry: entry[0]):
                transfer.aux |= aux
            for peer, supply in self._supplies.items():
                stats.peers[peer.profile.rank] = supply.nbytes
                stats.nbytes += supply.nbytes
                stats.fragments += supply.fragments
        self._local.ledger.end(transfer, self._error)


def _copy_failure(error: Exception) -> KVFerryError:
    return error if isinstance(error, KVFerryError) else BackendError(f"a copy failed: {error!r}")
