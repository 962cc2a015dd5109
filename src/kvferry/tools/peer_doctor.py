"""Whether the KV path to a running instance works, found out as a receiver would, with no request."""

import socket
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from msgspec import to_builtins

from kvferry.cache.page_table import PageTable
from kvferry.config import TransceiverConfig
from kvferry.errors import (
    BusyError,
    KVFerryError,
    PeerIncompatibleError,
    PeerLostError,
    TransferTimeoutError,
    UsageError,
)
from kvferry.host_port import as_ip, is_loopback
from kvferry.native.gpus import num_gpus
from kvferry.transfer.control.address import Address, HostPort, parse, port_of
from kvferry.transfer.control.handshake import VERSION
from kvferry.transfer.control.profile import PROBE
from kvferry.transfer.recv.probe import Probe
from kvferry.transfer.transceiver import Transceiver

_STEP_SHARE = 0.8  # of the time left, so that a step which gets no answer can still name the cause
_MIN_HEARTBEAT_S = 0.25


@dataclass
class RankReport:
    rank: int
    address: str | None = None
    name: str | None = None
    backend: str | None = None
    transport: str | None = None
    passed_over: list[str] = field(default_factory=list)
    error: str | None = None


@dataclass
class PeerReport:
    """What had not been learnt when the check ended is None."""

    source: str
    address: str | None = None
    version: str | None = None
    protocol: int | None = None
    name: str | None = None
    model: str | None = None
    architecture: str | None = None
    topology: dict[str, Any] | None = None
    memory: Literal["host", "gpu"] | None = None
    ranks: list[RankReport] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


class PeerCheck(threading.Thread):
    """A thread, since a library that hangs in a call must not hold the verdict up.

    `advertised_here` is the `advertise_host` of the worker whose environment this process has.
    """

    def __init__(self, source: HostPort, backend: str, timeout_s: float, advertised_here: str | None = None) -> None:
        super().__init__(name="kvferry-doctor", daemon=True)
        self._source, self._backend, self._advertised_here = source, backend, advertised_here
        self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s
        self._report = PeerReport(str(source))
        self._step: str | None = "proving the key"  # None once the verdict stands
        self._via: HostPort | None = None  # where the rank at `source` is dialled, if not at its address
        self._crash: Exception | None = None

    def report(self) -> PeerReport:
        """Runs the check, and returns within its time. Raises UsageError for a mistake on this side."""
        self.start()
        self.join(self._deadline - time.monotonic())
        if self._crash:
            raise self._crash
        if step := self._step:
            return replace(self._report, errors=[*self._report.errors, self._ran_out(step)])
        return self._report

    def run(self) -> None:
        try:
            entry = self._meet()
            self._link(entry)
        except Exception as error:
            if isinstance(error, KVFerryError) and not isinstance(error, UsageError):
                self._report.errors.append(str(error))
            else:
                self._crash = error
        self._step = None

    def _meet(self) -> Probe:
        report = self._report
        with self._receiver() as receiver:
            runtime = receiver._runtime
            answer: Future[Address | KVFerryError] = Future()
            with runtime.reactor:
                lookup = runtime.network.look_up(self._source, answer.set_result)
            address = answer.result()
            if isinstance(address, KVFerryError):
                raise address
            report.address, report.protocol = str(address), VERSION
        self._via = self._source if self._is_inside_mapping(lookup.ip, address) else None
        if self._via:
            report.notices.append(f"{port_of(address)} is for other hosts, and was not tried from the rank's own")
        self._step = f"meeting {address}"
        with self._receiver() as receiver:
            with receiver._runtime.reactor:
                entry = receiver._runtime.receiving.probe(address, self._via)
            try:
                profile = entry.met.result()
            except PeerLostError as error:
                raise PeerLostError(f"{self._source} advertises {port_of(address)}, which fails: {error}") from None
        report.version, report.name, report.model = profile.version, profile.name, profile.model
        report.architecture, report.topology = profile.architecture, to_builtins(profile.topology)
        if PROBE not in profile.features:
            raise PeerIncompatibleError(f"{profile.title} opens no link for a probe: upgrade kvferry there")
        report.memory = "gpu" if profile.on_gpu else "host"
        return entry

    def _link(self, entry: Probe) -> None:
        report, addresses = self._report, entry.roster.addresses
        report.ranks = [RankReport(rank, addresses.get(rank)) for rank in range(entry.profile.topology.size)]
        self._step = "starting the backend"
        with self._receiver(entry) as receiver:
            runtime = receiver._runtime
            with runtime.reactor:
                probes = {
                    rank: runtime.receiving.probe(parse(address), self._via if address == entry.name else None)
                    for rank, address in addresses.items()
                }
            for rank in report.ranks:
                self._step = f"opening a link to rank {rank.rank}"
                try:
                    if rank.rank not in probes:
                        raise PeerLostError("it has not joined the instance's leader")
                    _link_rank(receiver, probes[rank.rank], rank)
                except KVFerryError as error:
                    rank.error = str(error)
                    report.errors.append(f"rank {rank.rank}: {error}")
            self._step = None

    def _receiver(self, entry: Probe | None = None) -> Transceiver:
        """With the settings that a receiver of `entry` must share. Its pool is empty, since nothing is received."""
        left_s = self._deadline - time.monotonic()
        if left_s <= 0:
            raise TransferTimeoutError(self._ran_out(self._step))
        config = TransceiverConfig(timeout_s=left_s, heartbeat_s=max(_STEP_SHARE * left_s, _MIN_HEARTBEAT_S), spin_ms=0)
        table = PageTable([])
        if entry:
            peer, config = entry.profile, replace(config, backend=self._backend)
            if "ucx" in (self._backend, peer.backend):  # it connects both ways
                config = replace(config, host=_own_ip_towards(entry.connection.ip))
            if self._backend in ("auto", "nixl"):
                config = replace(config, direct=peer.direct, nixl_plugin=peer.nixl_plugin)
            if peer.on_gpu and num_gpus():
                table.device = 0
            elif peer.on_gpu:
                self._report.notices.append(
                    "the peer's pool is on a GPU, and there is none here: links end in host memory"
                )
        return Transceiver(table, model="kvferry doctor", config=config)

    def _ran_out(self, step: str | None) -> str:
        return f"the time of {self._timeout_s:g} s ran out while {step}"

    def _is_inside_mapping(self, dialled_ip: str, address: Address) -> bool:
        """A mapping need not lead back into its own pod, and a Service leads to none that is not ready yet."""
        if not _is_own(dialled_ip):
            return False
        is_indirect = address.host == self._advertised_here and not _is_own(address.host)
        return is_indirect or address.port != self._source.port


def _link_rank(receiver: Transceiver, probe: Probe, report: RankReport) -> None:
    profile = probe.met.result()
    report.name = profile.name
    if profile.draining:
        raise BusyError(f"{profile.title} is draining, and takes no new request")
    if not profile.layout.groups:  # no request reads from it
        return
    with receiver._runtime.reactor:
        probe.open_link()
    report.backend, report.transport = probe.linked.result()
    report.passed_over = list(dict.fromkeys(probe.passed_over))


def _own_ip_towards(ip: str) -> str:
    """Connecting a datagram socket only chooses a route."""
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM) as trial:
        trial.connect((ip, 1))
        return str(trial.getsockname()[0])


def _is_own(host: str) -> bool:
    """Whether it is an IP address of this network namespace."""
    if ip := as_ip(host):
        family = socket.AF_INET if ip.version == 4 else socket.AF_INET6
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as trial:
            trial.bind((str(ip), 0))
            return True
    return is_loopback(host)
