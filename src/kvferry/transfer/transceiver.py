"""One rank's end of all its transfers.

Each method checks its arguments and gives the core one command. A signal handler may raise at any line: the caller then
gets no Transfer, and none is left behind.
"""

import atexit
import logging
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Self

from kvferry.cache.blocks import check_count
from kvferry.cache.layout import View
from kvferry.cache.page_table import PageTable
from kvferry.cache.topology import Topology
from kvferry.config import TransceiverConfig
from kvferry.errors import BusyError, UsageError
from kvferry.native.faults import is_shortage
from kvferry.planning.describer import CacheDescriber, DefaultCacheDescriber
from kvferry.planning.rank_info import RankInfo
from kvferry.transfer.control.address import instance_and_entry, parse
from kvferry.transfer.control.profile import check_table
from kvferry.transfer.metrics import Metric, collect, render
from kvferry.transfer.runtime import Runtime
from kvferry.transfer.small import decode_small, encode_small
from kvferry.transfer.transfer import Transfer, explain, merge_aux

log = logging.getLogger("kvferry")

MAX_ID_LENGTH = 512


class Transceiver:
    """One a rank. Thread-safe, and it makes progress without being polled. It does not survive a fork.

    Ranks above 0 pass rank 0's `address` as `leader`; the constructor waits for no other rank. `model` and `facts`
    must equal the peer's. The table's memory must stay allocated until `close`.
    """

    def __init__(
        self,
        table: PageTable,
        *,
        model: str,
        topology: Topology = Topology(),  # noqa: B008 - it is immutable
        rank: int = 0,
        leader: str | None = None,
        architecture: str | None = None,
        facts: dict[str, Any] | None = None,
        describer: CacheDescriber | None = None,
        config: TransceiverConfig | None = None,
    ) -> None:
        config, describer = config or TransceiverConfig(), describer or DefaultCacheDescriber()
        _check_types(table=(table, PageTable), model=(model, str), topology=(topology, Topology))
        _check_types(architecture=(architecture or "", str), config=(config, TransceiverConfig))
        _check_types(describer=(describer, CacheDescriber))
        rank = check_count("rank", rank, topology.size - 1)
        if bool(rank) != (leader is not None):
            raise UsageError("ranks above 0, and only they, pass the address of rank 0 as `leader`")
        leader_address = parse(leader) if rank else None
        facts = decode_small(encode_small("facts", {} if facts is None else facts))
        check_table(table, topology)
        info = RankInfo(table.layout, model=model, topology=topology, rank=rank, architecture=architecture, facts=facts)
        runtime = self._runtime = Runtime()
        try:
            runtime.start(table, info, leader_address, describer, config)
            self._core, self._shared, self._unwritable = runtime.core, runtime.shared, table._unwritable
            self._writes_timings = runtime.reporter.writes_timings
            self.address = str(runtime.address)
            """Names this incarnation. Receivers pass it as `source`."""
            atexit.register(self.close)  # native threads must not outlive the memory that they copy
        except BaseException as error:
            self.close()
            if is_shortage(error):
                raise BusyError(f"this process is out of memory or descriptors: {error!r}") from error
            raise

    def send(
        self,
        id: str,
        *,
        blocks: Mapping[str, Any],
        tokens: int,
        aux: dict[str, Any] | None = None,
        exclude: Iterable[View] = (),
        streaming: bool = False,
        stream: Any = None,
    ) -> Transfer:
        """Offer a request. Call it on every rank that holds it, and leave its blocks alone until the transfer ends.

        `blocks[group][i]` is the slot of this rank's i-th block, or -1. The copy follows the work queued on `stream`,
        by default the current CUDA stream. With `streaming`, nothing is ready until `Transfer.advance`.
        """
        shared = self._shared
        transfer = Transfer()
        transfer.id, transfer.kind, transfer._shared = _valid(id), "send", shared
        num_tokens = check_count("tokens", tokens)
        if streaming:
            transfer._num_tokens, transfer._advancing = num_tokens, threading.RLock()
        excluded = shared.checker.views(exclude) if exclude else b""
        tables: list[list[Any] | None] = []
        logged = self._writes_timings or _logs_debug()
        after = None
        try:
            if blocks is not None:
                tables = shared.checker.tables(blocks)
            if aux is not None:
                transfer._merged_aux = merge_aux({}, aux)
            after = shared.fences.after(stream, transfer)
            self._core.send(
                transfer, id, tables, num_tokens, excluded, transfer._merged_aux[1], streaming, after, logged
            )
            return transfer
        except BaseException as error:
            self._core.abandon(transfer)
            shared.fences.forget(after)
            explain(error, shared.checker, tables)
            raise

    def receive(
        self,
        id: str,
        *,
        source: str,
        blocks: Mapping[str, Any],
        tokens: int,
        start: int = 0,
        stop: int | None = None,
        exclude: Iterable[View] = (),
        source_dp_rank: int | None = None,
        stream: Any = None,
    ) -> Transfer:
        """Fill `blocks` with tokens [start, stop) of a request, and with all its recurrent state.

        `source` is the address of any rank of the sending instance. `exclude` lists (group, role) views to leave alone.
        Nothing is written before the work queued on `stream` has finished.
        """
        self._core.expect_receive()
        shared = self._shared
        name = _valid(id), *instance_and_entry(source)
        if self._unwritable:
            raise UsageError(
                f"cannot receive into {self._unwritable}: it is read-only or broadcast, or overlaps itself"
            )
        num_tokens = check_count("tokens", tokens)
        stop = num_tokens if stop is None else check_count("stop", stop, num_tokens)
        start = check_count("start", start, stop)
        excluded = shared.checker.views(exclude) if exclude else b""
        tables: list[list[Any] | None] = []
        hint = None if source_dp_rank is None else check_count("source_dp_rank", source_dp_rank)
        logged = self._writes_timings or _logs_debug()
        after = None
        transfer = Transfer()
        transfer.id, transfer.kind, transfer._shared = id, "receive", shared
        try:
            tables = shared.checker.tables(blocks)
            after = shared.fences.after(stream, transfer)
            self._core.receive(transfer, name, ((start, stop, num_tokens), excluded, tables), hint, after, logged)
            return transfer
        except BaseException as error:
            self._core.abandon(transfer)
            shared.fences.forget(after)
            explain(error, shared.checker, tables)
            raise

    def hold(self, id: str, source: str) -> None:
        """Claim an offer and keep it alive until `receive` or `decline`. One rank of the DP group is enough."""
        self._core.hold((_valid(id), *instance_and_entry(source)))

    def decline(self, id: str, source: str) -> None:
        """Give an offer up, so that the sender frees its blocks now."""
        self._core.decline((_valid(id), *instance_and_entry(source)))

    def receivers_waiting(self, id: str) -> bool:
        """Whether all the ranks of a receiving DP group have asked this rank for a request."""
        return self._core.receivers_waiting(_valid(id))

    def poll(self) -> list[Transfer]:
        """List the transfers that ended since the last call. It never waits."""
        ended: list[Transfer] = []
        try:
            if num_dropped := self._core.poll(ended):
                log.warning("poll() has fallen behind, and does not list %d transfers that ended", num_dropped)
            return ended
        except BaseException:
            self._core.unpoll(ended)
            raise

    def dump(self) -> dict[str, Any]:
        """What each transfer waits for, and the peers. For people: its keys may change."""
        sends, receives, senders, receivers = self._core.describe()
        return {
            "address": self.address,
            "ranks": dict(self._runtime.membership.roster.addresses),
            "sends": [{"id": request, "waiting_for": reason} for request, reason in sends],
            "receives": [{"id": request, "waiting_for": reason} for request, reason in receives],
            "senders": dict(senders),
            "receivers": sorted(receivers),
        }

    def metrics(self) -> str:
        """This rank's counters, in Prometheus's text format."""
        return render(self._collect_metrics())

    def _collect_metrics(self) -> list[Metric]:
        return collect(self._core, self._runtime.identity.info.rank)

    def close(self) -> None:
        """Cancel what is pending, tell the peers, and let go of all memory. A signal handler may call it."""
        self._runtime.begin_close()
        if self._runtime.wait_closed():
            atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _valid(request: str) -> str:
    if not isinstance(request, str) or not 0 < len(request) <= MAX_ID_LENGTH or not request.isprintable():
        raise UsageError(f"an id is a string of 1 to {MAX_ID_LENGTH} printable characters, not {request!r:.80}")
    return request


def _logs_debug() -> bool:
    """`isEnabledFor` may take logging's lock, which a signal handler's exception would leave taken."""
    return log.getEffectiveLevel() <= logging.DEBUG


def _check_types(**arguments: tuple[object, type]) -> None:
    for name, (value, kind) in arguments.items():
        if not isinstance(value, kind):
            raise UsageError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
