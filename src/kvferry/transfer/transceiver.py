"""One rank's end of all its transfers."""

import atexit
import os
import secrets
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Literal, Self

from kvferry.backends.context import Context
from kvferry.backends.messages import MAX_ID_LENGTH, Message
from kvferry.backends.registry import Backends
from kvferry.cache.blocks import BlockChecker
from kvferry.cache.layout import View
from kvferry.cache.page_table import PageTable
from kvferry.cache.topology import Topology
from kvferry.config import TransceiverConfig
from kvferry.copy.fence import fence
from kvferry.errors import BusyError, PeerLostError, ProtocolError, UsageError
from kvferry.planning.describer import CacheDescriber, DefaultCacheDescriber
from kvferry.planning.rank_info import RankInfo
from kvferry.reactor import Reactor
from kvferry.transfer.address import Address, parse
from kvferry.transfer.channel import Channel, Handler
from kvferry.transfer.identity import Identity, check_table
from kvferry.transfer.ledger import Ledger
from kvferry.transfer.local import Local
from kvferry.transfer.membership import Membership
from kvferry.transfer.messages import Hello, Join, decode_small, encode_small
from kvferry.transfer.network import Network
from kvferry.transfer.readiness import count
from kvferry.transfer.receiving import Receiving
from kvferry.transfer.sending import Sending
from kvferry.transfer.transfer import Transfer
from kvferry.transfer.wish import Wish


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
        rank = count("rank", rank, topology.size - 1)
        if bool(rank) != (leader is not None):
            raise UsageError("ranks above 0, and only they, pass the address of rank 0 as `leader`")
        leader_address = parse(leader) if rank else None
        facts = decode_small(encode_small("facts", {} if facts is None else facts))
        check_table(table, topology)
        self._spin_s = _spin_s(config, table)

        with ExitStack() as undo:
            reactor = self._reactor = Reactor()
            undo.callback(reactor.close)
            network = Network(reactor, config, self._greet)
            self._address = _own_address(config, network.port, leader_address)
            self.address = str(self._address)
            """Names this incarnation. Receivers pass it as `source`."""
            self._farewell = PeerLostError(f"{self.address} has closed")
            undo.callback(lambda: None if network.closed else network.close(self._farewell))
            parse(self.address)
            info = RankInfo(
                table.layout,
                model=model,
                topology=topology,
                rank=rank,
                architecture=architecture,
                facts=facts,
                name=self.address,
            )
            identity = Identity(info, describer, config)
            context = Context(config, table, reactor, network)
            undo.callback(context.close)
            backends = Backends(context)
            undo.callback(backends.close)
            ledger = Ledger(f"rank_{rank}_{self._address.incarnation}", 2 * config.max_transfers)
            undo.callback(ledger.close)
            checker = BlockChecker(table, topology, rank)
            local = self._local = Local(config, reactor, network, identity, context, backends, checker, ledger)
            sending = self._sending = Sending(local)
            self._receiving = Receiving(local)
            self._membership = Membership(identity, network, leader_address, sending.introduce, sending.cast_out)
            with reactor:
                self._membership.tick(time.monotonic())
            reactor.start(self._tick)
            self._undo, self._pid, self._closing = undo.pop_all(), os.getpid(), threading.RLock()
        atexit.register(self.close)  # native threads must not outlive the memory that they copy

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
        with self._reactor:
            transfer = self._transfer(id, "send")
            self._sending.send(transfer, blocks, tokens, aux, exclude, streaming, stream)
        return transfer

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
        address, table = parse(source), self._local.context.table
        if table._unwritable:
            raise UsageError(
                f"cannot receive into {table._unwritable}: it is read-only or broadcast, or overlaps itself"
            )
        wish = Wish(self._local.checker, blocks, tokens, start, stop, exclude)
        hint = None if source_dp_rank is None else count("source_dp_rank", source_dp_rank)
        with self._reactor:
            transfer = self._transfer(id, "receive")
            self._receiving.receive(transfer, address, wish, hint, fence(stream, table))
        return transfer

    def hold(self, id: str, source: str) -> None:
        """Claim an offer and keep it alive until `receive` or `decline`. One rank of the DP group is enough."""
        with self._reactor:
            self._receiving.hold(self._checked(id), parse(source))

    def decline(self, id: str, source: str) -> None:
        """Give an offer up, so that the sender frees its blocks now."""
        with self._reactor:
            self._receiving.decline(self._checked(id), parse(source))

    def receivers_waiting(self, id: str) -> bool:
        """Whether all the ranks of a receiving DP group have asked this rank for a request."""
        self._reactor.step()
        with self._reactor:
            return self._sending.machine.receivers_waiting(_valid(id))

    def poll(self) -> list[Transfer]:
        """Make what progress can be made without waiting, and list the transfers that ended since the last call."""
        with self._reactor:
            self._reactor.step()
            return self._local.ledger.drain()

    def dump(self) -> dict[str, Any]:
        """What each transfer waits for, and the peers. For people: its keys may change."""
        with self._reactor:
            sender, receiver = self._sending.machine, self._receiving.machine
            peers = [peer for source in self._receiving.sources.values() for peer in source.peers.values()]
            return {
                "address": self.address,
                "ranks": dict(self._membership.roster.addresses),
                "sends": [{"id": out.id, "waiting_for": sender.waiting_for(out)} for out in sender.live.values()],
                "receives": [
                    {"id": key[1], "waiting_for": receiver.waiting_for(i)} for key, i in receiver.live.items()
                ],
                "senders": {peer.name: peer.link and peer.link.backend for peer in peers},
                "receivers": sorted(guest.name for guest in self._sending.guests),
            }

    def metrics(self) -> str:
        """This rank's counters, in Prometheus's text format."""
        with self._reactor:
            return self._local.ledger.metrics(f'rank="{self._local.identity.info.rank}"')

    def close(self) -> None:
        """Cancel what is pending, tell the peers, and let go of all memory.

        From a signal handler that interrupted another call of this Transceiver, it finishes just after that call.
        """
        if os.getpid() != self._pid:
            return
        if self._reactor.entered:
            threading.Thread(target=self.close, name="kvferry-close", daemon=False).start()
            return
        with self._closing:
            if self._local.network.closed:
                return
            try:
                with self._reactor:
                    self._local.network.closed = True
                    self._membership.close()
                    self._sending.close()
                    self._receiving.close()
            finally:
                self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _shut_down(self) -> None:
        with self._reactor:
            self._local.network.close(self._farewell)
        self._reactor.run_until(self._receiving.drained, None)
        self._reactor.stop()
        with self._reactor:
            self._undo.close()
        atexit.unregister(self.close)

    def _checked(self, request: str) -> str:
        if self._local.network.closed:
            raise UsageError("this Transceiver is closed")
        return _valid(request)

    def _transfer(self, request: str, kind: Literal["send", "receive"]) -> Transfer:
        if self._local.ledger.in_flight[kind] >= (limit := self._local.config.max_transfers):
            raise BusyError(f"this rank already has max_transfers ({limit}) {kind}s in flight")
        self._reactor.spin_s = self._spin_s
        return Transfer(self._reactor, self._checked(request), kind)

    def _greet(self, channel: Channel, message: Message) -> Handler:
        if not isinstance(message, Hello | Join):
            raise ProtocolError(f"a caller began with {type(message).__name__}")
        if message.target != self._address.incarnation:
            raise PeerLostError(f"the peer has restarted: its port now belongs to {self.address}")
        if isinstance(message, Join):
            return self._membership.admit(channel, message)
        return self._sending.greet(channel, message.profile, self._membership.roster)

    def _tick(self, now: float) -> None:
        if not self._local.network.closed:
            self._local.network.tick(now)
            self._membership.tick(now)
            self._sending.machine.tick(now)
            self._receiving.tick(now)
            if not self._local.ledger.in_flight.total():
                self._reactor.spin_s = 0.0


def _valid(request: str) -> str:
    if not isinstance(request, str) or not 0 < len(request) <= MAX_ID_LENGTH or not request.isprintable():
        raise UsageError(f"an id is a string of 1 to {MAX_ID_LENGTH} printable characters, not {request!r:.80}")
    return request


def _own_address(config: TransceiverConfig, port: int, leader: Address | None) -> Address:
    incarnation = secrets.token_hex(8)
    host = (config.advertise_host or config.host).strip("[]")
    return Address(host, port, leader.instance if leader else incarnation, incarnation)


def _spin_s(config: TransceiverConfig, table: PageTable) -> float:
    """Only a GPU copy is so quick that waking a core shows, and only a large machine has a core to spare."""
    if config.spin_ms is not None:
        return config.spin_ms / 1000
    return 0.005 if table.device is not None and len(os.sched_getaffinity(0)) > 4 else 0.0


def _check_types(**arguments: tuple[object, type]) -> None:
    for name, (value, kind) in arguments.items():
        if not isinstance(value, kind):
            raise UsageError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
