"""One rank's end of all its transfers.

Each method checks its arguments and gives the core one command. A signal handler may raise at any line: the caller then
gets no Transfer, and none is left behind.
"""

import atexit
import logging
import math
import threading
import time
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, Self

from kvferry.cache.blocks import GivenTables, check_count
from kvferry.cache.layout import View
from kvferry.cache.page_table import PageTable
from kvferry.cache.topology import Topology
from kvferry.config import TransceiverConfig
from kvferry.errors import BusyError, UsageError
from kvferry.native.faults import is_shortage
from kvferry.planning.describer import CacheDescriber, DefaultCacheDescriber
from kvferry.planning.rank_info import RankInfo
from kvferry.transfer.control.address import instance_and_entry, parse
from kvferry.transfer.control.node_address import with_node_address
from kvferry.transfer.control.profile import check_table
from kvferry.transfer.metrics import Metric, collect, render
from kvferry.transfer.runtime import Runtime
from kvferry.transfer.small import decode_small, encode_small
from kvferry.transfer.transfer import Transfer, explain, merge_aux

log = logging.getLogger("kvferry")

MAX_ID_LENGTH = 512
MAX_TAG_BYTES = 256
_DRAIN_LOOK_S = 0.005


class Transceiver:
    """One rank's endpoint for sending and receiving KV caches.

    It is thread-safe, makes progress without being polled, and does not survive a fork. The constructor starts to
    listen, and waits for no other rank. As a context manager it closes on exit.

    Args:
        table: The rank's cache. Its memory must stay allocated until `close`.
        model: A name for the model and its weights. Peers with another name are refused.
        topology: How this instance spreads the model over its ranks.
        rank: This rank's number in `topology`.
        leader: The `address` of rank 0. Every other rank must pass it.
        architecture: The model's class name, such as `DeepseekV3ForCausalLM`, by which planners are selected.
        facts: Further JSON-like values that must equal the peer's, such as FP8 scales.
        describer: By default `DefaultCacheDescriber`.
        config: The backend, port, timeouts and other settings. By default `TransceiverConfig()`.

    Raises:
        UsageError: An argument is wrong, or `config` asks for tracing and OpenTelemetry is not installed.
        BackendError: The backend that `config` names cannot run here.
        BusyError: The process is out of memory, threads or descriptors.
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
        config = config or TransceiverConfig()
        describer = describer or DefaultCacheDescriber()
        _check_type("table", table, PageTable)
        _check_type("model", model, str)
        _check_type("topology", topology, Topology)
        _check_type("architecture", architecture or "", str)
        _check_type("config", config, TransceiverConfig)
        _check_type("describer", describer, CacheDescriber)
        rank = check_count("rank", rank, topology.size - 1)
        if bool(rank) != (leader is not None):
            raise UsageError("ranks above 0, and only they, pass the address of rank 0 as `leader`")
        leader_address = parse(leader) if rank else None
        facts = decode_small(encode_small("facts", {} if facts is None else facts))
        check_table(table, topology)
        info = RankInfo(table.layout, model=model, topology=topology, rank=rank, architecture=architecture, facts=facts)
        runtime = self._runtime = Runtime()
        try:
            runtime.start(table, info, leader_address, describer, with_node_address(config))
            self._core, self._shared, self._unwritable = runtime.core, runtime.shared, table._unwritable
            self._send_checks = table._send_checks
            self._is_first = rank == topology.dp_group(topology.dp_rank(rank))[0]
            self._reporter, self._name = runtime.reporter, config.name
            self.address: str = str(runtime.address)
            """What peers pass as `source` or `leader`. It changes when the rank restarts, even on the same port."""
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
        lengths: Mapping[str, int] | None = None,
        tag: bytes = b"",
        aux: dict[str, Any] | None = None,
        exclude: Iterable[View] = (),
        streaming: bool = False,
        track_group: bool = False,
        keep_s: float = 0,
        stream: Any = None,
        request_id: str | None = None,
        traceparent: str | None = None,
    ) -> Transfer:
        """Offer a request's cache to its receivers, and return at once.

        Call it on every rank that holds the request, and leave its blocks alone until the transfer has ended.

        Args:
            id: The request's name on both sides: 1 to 512 printable characters. A retry takes a new one.
            blocks: `blocks[group][i]` is the slot of this rank's i-th block, or -1 where it has none. A state group has
                one slot. Spare blocks may follow. Give a long table as an integer array, of numpy or torch.
            tokens: The request's length. It must equal the receiver's.
            lengths: The number of tokens in each group with `own_length`. Each must equal the receiver's.
            tag: Up to 256 bytes that must equal the receiver's, such as a hash of the prompt. If they differ, both
                sides fail as soon as both have called, and nothing is offered.
            aux: A JSON-like dict of up to 1 MiB for the receivers, such as the first sampled token.
            exclude: The (group, role) views that are not offered. A receiver that wants one fails.
            streaming: If true, nothing is ready until `Transfer.advance` says so.
            track_group: If true, the send of the DP group's first rank is DONE only once it is DONE on all the group's
                ranks. It costs each receive one more round trip. Other ranks may pass it too, to no effect.
            keep_s: For this many seconds, the offer does not time out while no receiver has asked for it. It then
                ends within `timeout_s`.
            stream: The copy follows the work that is queued on it. A CUDA stream, its handle, or any event with
                `query()`. By default the current CUDA stream.
            request_id: The engine's own id for the request, for the log and the span. It is cut to 256 characters and
                escaped, and never refused.
            traceparent: The W3C header that names the parent of the span, with `tracing`. If it is missing or
                malformed, the parent is the caller's current span.

        Raises:
            UsageError: An argument is wrong, the id was already sent, the Transceiver is closed, or a GPU pool was
                unmapped while receivers had it mapped.
            BusyError: `max_transfers` sends are in flight, or the rank is draining.
        """
        for check in self._send_checks.copy():
            check()
        shared = self._shared
        transfer = Transfer()
        transfer.id, transfer.kind, transfer._shared = _valid(id), "send", shared
        num_tokens = check_count("tokens", tokens)
        if streaming:
            transfer._num_tokens, transfer._advancing = num_tokens, threading.RLock()
        own_lengths = b"" if lengths is None else shared.checker.lengths(lengths)
        excluded = shared.checker.views(exclude) if exclude else b""
        kept_s = _valid_keep_s(keep_s) if keep_s != 0 else 0.0
        terms = num_tokens, own_lengths, excluded, _valid_tag(tag), track_group and self._is_first, kept_s
        tables: GivenTables = []
        after = notes = None
        try:
            if blocks is not None:
                tables = shared.checker.tables(blocks)
            if aux is not None:
                transfer._merged_aux = merge_aux({}, aux)
            after = shared.fences.after(stream, transfer)
            notes = self._reporter.notes(request_id, traceparent)
            self._core.send(transfer, id, terms, tables, transfer._merged_aux[1], streaming, after, notes)
            return transfer
        except BaseException as error:
            self._core.abandon(transfer)
            self._reporter.forget(notes)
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
        lengths: Mapping[str, int] | None = None,
        tag: bytes = b"",
        start: int = 0,
        stop: int | None = None,
        exclude: Iterable[View] = (),
        source_dp_rank: int | None = None,
        stream: Any = None,
        request_id: str | None = None,
        traceparent: str | None = None,
    ) -> Transfer:
        """Start to fill `blocks` with a request's cache, and return at once.

        Call it on every rank that will hold the request, before or after the senders call `send`. Leave the blocks
        alone until the transfer has ended. Trouble with a peer is not raised: it ends the transfer as FAILED.

        Args:
            id: The id that the senders use.
            source: The `address` of any rank of the sending instance, or the `host:port` of one, which means whichever
                instance listens there now.
            blocks: `blocks[group][i]` is the slot for this rank's i-th block, or -1 for one that is not wanted. A state
                group has one slot. Spare blocks may follow.
            tokens: The request's whole length. It must equal the sender's.
            lengths: The number of tokens in each group with `own_length`. Such a group always comes whole.
            tag: Up to 256 bytes that must equal the sender's.
            start: The first wanted token, as after a prefix-cache hit. Recurrent state always comes whole.
            stop: The end of the wanted tokens. By default `tokens`.
            exclude: The (group, role) views to leave alone.
            source_dp_rank: The sending DP group that holds the request, if known. It saves asking the others.
            stream: Nothing is written before the work that is queued on it has finished. As for `send`.
            request_id: As for `send`.
            traceparent: As for `send`.

        Raises:
            UsageError: An argument is wrong, the pool is read-only, or the Transceiver is closed.
            BusyError: `max_transfers` receives are in flight, or the rank is draining and does not hold the request.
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
        own_lengths = b"" if lengths is None else shared.checker.lengths(lengths)
        excluded = shared.checker.views(exclude) if exclude else b""
        tables: GivenTables = []
        hint = None if source_dp_rank is None else check_count("source_dp_rank", source_dp_rank)
        after = notes = None
        transfer = Transfer()
        transfer.id, transfer.kind, transfer._shared = id, "receive", shared
        try:
            tables = shared.checker.tables(blocks)
            after = shared.fences.after(stream, transfer)
            wanted = (start, stop, num_tokens), excluded, tables, own_lengths, _valid_tag(tag)
            notes = self._reporter.notes(request_id, traceparent)
            self._core.receive(transfer, name, wanted, hint, after, notes)
            return transfer
        except BaseException as error:
            self._core.abandon(transfer)
            self._reporter.forget(notes)
            shared.fences.forget(after)
            explain(error, shared.checker, tables)
            raise

    def hold(self, id: str, source: str) -> None:
        """Claim a request for which there are no blocks yet, so that its send does not time out.

        The hold lasts until `receive` or `decline`. One rank of the receiving DP group is enough.

        Args:
            id: The id that the senders use.
            source: As for `receive`.

        Raises:
            BusyError: `max_transfers` requests are held, or the rank is draining.
        """
        self._core.hold((_valid(id), *instance_and_entry(source)))

    def decline(self, id: str, source: str) -> None:
        """Give up a request without receiving it, held or not. Its sends fail with `PeerCancelledError`.

        Args:
            id: The id that the senders use.
            source: As for `receive`.
        """
        self._core.decline((_valid(id), *instance_and_entry(source)))

    def receivers_waiting(self, id: str) -> bool:
        """Whether all the ranks of a receiving DP group have asked this rank for request `id`."""
        return self._core.receivers_waiting(_valid(id))

    def poll(self) -> list[Transfer]:
        """Return the transfers that have ended since the last call, each once. It never waits."""
        ended: list[Transfer] = []
        try:
            if num_dropped := self._core.poll(ended):
                log.warning("poll() has fallen behind, and does not list %d transfers that ended", num_dropped)
            return ended
        except BaseException:
            self._core.unpoll(ended)
            raise

    def dump(self) -> dict[str, Any]:
        """Return the peers, and what each transfer waits for. It is for debugging, and its keys may change."""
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
        """Return this rank's counters in Prometheus's text format."""
        return render(self._collect_metrics())

    def _collect_metrics(self) -> list[Metric]:
        return collect(self._core, self._runtime.identity.info.rank, self._name)

    def drain(self, timeout: float | None = None) -> bool:
        """Take no new requests from now on, and wait for those in flight, unclaimed offers and holds included.

        `send`, `receive` and `hold` of a new request then raise `BusyError`, and a receiver that asks for a request
        which was not sent fails at once. `advance`, `decline` and the `receive` of a held request go on working.
        It may be called again, from any thread and from a signal handler, and cannot be undone.

        Args:
            timeout: The most seconds to wait. With 0 it only begins to drain, or looks. By default no limit.

        Returns:
            Whether nothing is in flight and the last messages have arrived, so that `close` or an exit fails no peer.

        Raises:
            UsageError: `timeout` is not a number.
        """
        if timeout is not None and (not isinstance(timeout, Real) or math.isnan(timeout)):
            raise UsageError(f"timeout must be a number of seconds or None, not {timeout!r:.80}")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self._runtime.drain():  # with no lock, so a signal handler may call this while it is being called
            if (left_s := deadline - time.monotonic()) <= 0:
                return False
            time.sleep(min(left_s, _DRAIN_LOOK_S))
        return True

    def close(self) -> None:
        """Cancel all pending transfers, tell the peers, and stop using the table's memory.

        It may be called more than once, and from a signal handler. It also runs when the interpreter exits.
        """
        self._runtime.begin_close()
        if self._runtime.wait_closed():
            atexit.unregister(self.close)

    def __enter__(self) -> Self:
        """Return the Transceiver itself."""
        return self

    def __exit__(self, *_: object) -> None:
        """Call `close`."""
        self.close()


def _valid(request: str) -> str:
    if not isinstance(request, str) or not 0 < len(request) <= MAX_ID_LENGTH or not request.isprintable():
        raise UsageError(f"an id is a string of 1 to {MAX_ID_LENGTH} printable characters, not {request!r:.80}")
    return request


def _valid_tag(tag: bytes) -> bytes:
    _check_type("tag", tag, bytes)
    if len(tag) > MAX_TAG_BYTES:
        raise UsageError(f"a tag has at most {MAX_TAG_BYTES} bytes, not {len(tag)}: give a hash of it")
    return tag


def _valid_keep_s(keep_s: float) -> float:
    if not isinstance(keep_s, Real) or not 0 <= keep_s < math.inf:
        raise UsageError(f"keep_s must be a finite number of seconds, not {keep_s!r:.80}")
    return float(keep_s)


def _check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise UsageError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
