"""All that runs behind one Transceiver: how it is put together, and taken apart."""

import _thread
import logging
import os
import secrets
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from kvferry.backends.context import Context
from kvferry.backends.copier import Copier, default_threads
from kvferry.backends.python_ends import PythonEnds
from kvferry.backends.registry import Backends
from kvferry.cache.blocks import BlockChecker, is_from_builtin
from kvferry.cache.native_layout import native_layout
from kvferry.cache.page_table import PageTable
from kvferry.config import TransceiverConfig
from kvferry.cores import num_cores
from kvferry.errors import BusyError, PeerLostError, UsageError
from kvferry.native import _native, events
from kvferry.native.faults import to_fault
from kvferry.planning.describer import CacheDescriber
from kvferry.planning.rank_info import RankInfo
from kvferry.planning.registry import load_entry_points
from kvferry.reactor import Reactor, require_room_for_thread
from kvferry.transfer.control.address import Address, parse
from kvferry.transfer.control.connection import Connection, Handler
from kvferry.transfer.control.membership import Membership
from kvferry.transfer.control.messages import Hello, Join, Message
from kvferry.transfer.control.network import Network
from kvferry.transfer.control.profile import Identity
from kvferry.transfer.fences import Fences
from kvferry.transfer.metrics import metric_settings
from kvferry.transfer.recv.manager import RecvManager
from kvferry.transfer.reporting import Reporter
from kvferry.transfer.send.manager import SendManager
from kvferry.transfer.transfer import Shared

if TYPE_CHECKING:
    from kvferry.transfer.tracing import Tracer

_GPU_SPIN_S = 0.05
_CLOSE_LOOK_S = 0.0005


class Runtime:
    """The reactor's thread puts it together and takes it apart, so a signal leaves nothing half done."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._claim = threading.Lock()  # whoever takes it decides whether anything is put together
        self._outcome: SimpleQueue[BaseException | None] = SimpleQueue()
        self._running = self._closing = self._ended = False

    def start(
        self,
        table: PageTable,
        info: RankInfo,
        leader: Address | None,
        describer: CacheDescriber,
        config: TransceiverConfig,
    ) -> None:
        """If it raises, close it all the same."""
        load_entry_points()  # here, since a plug-in may import the module that this thread is importing
        tracer = _tracer(info, config)
        build = partial(self._build, table, info, leader, describer, config, _gpu_kernel(table, config), tracer)
        require_room_for_thread()
        try:
            _thread.start_new_thread(self._launch, (build,))
        except RuntimeError as error:
            if not is_from_builtin(error):
                raise
            raise BusyError(f"cannot start a thread: {error}") from error
        if failure := self._outcome.get():
            raise failure
        self._backends.start_plugin()
        self.reactor.soon(self.membership.join)

    def drain(self) -> bool:
        """A fork may inherit a signal handler that calls this, but none of the transfers."""
        return os.getpid() != self._pid or self.core.drain(self.receiving.num_aborts_sent)

    def begin_close(self) -> None:
        self._closing = True
        if self._claim.acquire(blocking=False):
            self._ended = True
        elif self._running and os.getpid() == self._pid:
            self.core.close(self._close_fault)

    def wait_closed(self) -> bool:
        """False where this thread may hold what the reactor needs. The reactor then finishes by itself."""
        if os.getpid() != self._pid or (self._running and self.reactor.is_current) or _is_logging():
            return self._ended
        while not self._ended:  # with no lock, so a signal handler may call this while it is being called
            time.sleep(_CLOSE_LOOK_S)
        return True

    def _launch(self, build: Callable[[], None]) -> None:
        """On a bare thread, since `Thread.start` does not survive a signal handler's exception."""
        try:
            require_room_for_thread()
            threading.Thread(target=self._run, args=(build,), name="kvferry", daemon=True).start()
        except (RuntimeError, MemoryError, OSError) as error:
            self._outcome.put(BusyError(f"cannot start a thread: {error}"))

    def _run(self, build: Callable[[], None]) -> None:
        if not self._claim.acquire(blocking=False):
            return
        try:
            build()
        except BaseException as error:
            self._ended = True
            self._outcome.put(error)
            return
        self._running = True
        self._outcome.put(None)
        try:
            if self._closing:
                self.begin_close()
            self.reactor.run()
        finally:
            self._take_apart()

    def _build(
        self,
        table: PageTable,
        info: RankInfo,
        leader: Address | None,
        describer: CacheDescriber,
        config: TransceiverConfig,
        gpu_kernel: object,
        tracer: "Tracer | None",
    ) -> None:
        with ExitStack() as undo:
            reactor = self.reactor = Reactor()
            undo.callback(reactor.close)
            core = self.core = _native.Core()
            core.start(_core_settings(table, info, config, gpu_kernel))
            undo.callback(core.stop)
            queue = self._events = events.Events(core)
            undo.callback(queue.close)

            network = self.network = Network(core, queue, reactor, config, self._greet)
            self.address = network.address = _own_address(config, network.port, leader)
            self._close_error = PeerLostError(f"{self.address} has closed")
            self._close_fault = to_fault(self._close_error)
            undo.callback(network.close, self._close_error)
            parse(str(self.address))
            identity = self.identity = Identity(replace(info, name=str(self.address)), describer, config)

            context = Context(config, table, Copier(core, queue, reactor, table.device), network)
            undo.callback(context.close)
            backends = self._backends = Backends(context, PythonEnds(core, queue))
            undo.callback(backends.close)
            self.reporter = Reporter(f"rank_{info.rank}_{self.address.incarnation}", config, tracer, reactor, queue)
            undo.callback(self.reporter.close)

            self.shared = Shared(BlockChecker(table, info.topology), Fences(table, reactor, queue), reactor, {})
            sending = self.sending = SendManager(identity, backends)
            self.receiving = RecvManager(identity, backends, network, queue)
            self.membership = Membership(identity, reactor, network, leader, sending.on_roster, sending.on_join_refused)
            queue.subscribe(events.WakeAwaiters, self._wake_awaiters)
            queue.subscribe(events.Closing, self._on_closing)
            reactor.register(core.event_fd(), lambda _: queue.dispatch())
            self._undo = undo.pop_all()

    def _greet(self, connection: Connection, message: Message) -> Handler:
        if isinstance(message, Hello | Join) and message.target != self.address.incarnation:
            raise PeerLostError(f"the peer has restarted: its port now belongs to {self.address}")
        if isinstance(message, Join):
            return self.membership.admit(connection, message)
        return self.sending.greet(connection, message, self.membership.roster)

    def _wake_awaiters(self, event: events.WakeAwaiters) -> None:
        for wake in self.shared.awaiters.pop(event.transfer, ()):
            wake()

    def _on_closing(self, _: events.Closing) -> None:
        """The reactor goes on until the reads that cannot be stopped have ended."""
        self.network.close(self._close_error)
        self.reactor.watch(lambda: not self.core.in_flight(), lambda _: self.reactor.stop())

    def _take_apart(self) -> None:
        reactor = self.reactor
        try:
            self.core.close(self._close_fault)  # in case the reactor ended of its own accord
            reactor.join_workers()
            with reactor:
                self._events.dispatch()
            self.core.stop()
            with reactor:
                self.network.release_all()
            reactor.join_workers()
            with reactor:
                self._undo.close()
        finally:
            self._ended = True


def _is_logging() -> bool:
    """Whether a signal handler has interrupted this thread while it wrote to a log, whose lock it then holds."""
    return any(frame.f_globals is vars(logging) for frame, _ in traceback.walk_stack(sys._getframe()))


def _core_settings(table: PageTable, info: RankInfo, config: TransceiverConfig, gpu_kernel: object) -> tuple[Any, ...]:
    """The struct of csrc/core.h."""
    topology, rank = info.topology, info.rank
    arbiter = rank == topology.dp_group(topology.dp_rank(rank))[0]
    layout = native_layout(table.layout, topology, rank)
    endpoint = layout, rank, config.timeout_s, config.max_transfers, arbiter, topology.dp == 1
    copy_threads = config.copy_threads or default_threads()
    return endpoint, metric_settings(config), config.heartbeat_s, _spin_s(config, table), copy_threads, gpu_kernel


def _gpu_kernel(table: PageTable, config: TransceiverConfig) -> object:
    if table.device is None:
        return None
    from kvferry.native.cuda import kernel

    return kernel.describe(table.device, config.max_sms)


def _tracer(info: RankInfo, config: TransceiverConfig) -> "Tracer | None":
    if not config.tracing:
        return None
    try:
        from kvferry.transfer.tracing import Tracer
    except ImportError as error:
        raise UsageError(f"tracing=True needs OpenTelemetry: pip install 'kvferry[otel]' ({error})") from error
    return Tracer(info.rank, config.name)


def _spin_s(config: TransceiverConfig, table: PageTable) -> float:
    """Only a GPU copy is so quick that waking a core shows, and only a large machine has a core to spare."""
    if config.spin_ms is not None:
        return config.spin_ms / 1000
    return _GPU_SPIN_S if table.device is not None and num_cores() > 4 else 0.0


def _own_address(config: TransceiverConfig, port: int, leader: Address | None) -> Address:
    incarnation = secrets.token_hex(8)
    host = (config.advertise_host or config.host).strip("[]")
    return Address(host, config.advertise_port or port, leader.instance if leader else incarnation, incarnation)
