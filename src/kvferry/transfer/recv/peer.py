"""A sending rank, as the receiver sees it: its connection, its profile and the link that bytes take."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

from kvferry.backends.backend import Inlet
from kvferry.backends.fabric import ACCEPTED, FabricInlet, InapplicableError, UnreachableError
from kvferry.backends.mapped import ANOTHER_MACHINE
from kvferry.backends.native_ends import NativeInlet
from kvferry.backends.registry import Backends
from kvferry.cache.layout import CacheLayout
from kvferry.errors import BackendError, KVFerryError, PeerIncompatibleError, ProtocolError
from kvferry.native.faults import to_error
from kvferry.planning.rank_info import RankInfo
from kvferry.transfer.control.address import Address, parse
from kvferry.transfer.control.connection import Connection, Handler
from kvferry.transfer.control.messages import Hello, Message, Open, Opened, Roster, Welcome
from kvferry.transfer.control.network import Network
from kvferry.transfer.control.profile import Identity, Profile

log = logging.getLogger("kvferry")


class _Candidate(NamedTuple):
    backend: str
    route: str
    inlet: Inlet


class Link(NamedTuple):
    backend: str
    inlet: Inlet
    layout: CacheLayout  # the sender's, at the addresses that plans must use


class Observer(Protocol):
    def on_change(self, sender: "SenderConnection") -> None:
        """It was welcomed or linked, or has brought a new roster."""

    def on_link_failed(self, sender: "SenderConnection", error: KVFerryError) -> None: ...

    def on_lost(self, sender: "SenderConnection", error: KVFerryError) -> None: ...


class SenderConnection(Handler):
    profile: Profile  # these two once it is welcomed
    info: RankInfo

    def __init__(
        self,
        identity: Identity,
        backends: Backends,
        network: Network,
        address: Address,
        is_source: bool,
        observer: Observer,
    ) -> None:
        self._identity, self._backends, self._network, self._observer = identity, backends, network, observer
        self._context = backends.context
        self.address, self.name = address, str(address)
        self.welcomed = False
        self._is_known = False  # to `identity`, which must then forget it
        self._is_source = is_source
        self.roster = Roster(-1, {})
        self.accepted: list[str] = []
        self.refusal: KVFerryError | None = None  # stands as long as the connection
        self.error: KVFerryError | None = None  # why it was lost
        self.link: Link | None = None
        self._close_inlet: Callable[[], None] | None = None
        self._candidates: Iterator[_Candidate] | None = None  # while a link is being made
        self._offered: _Candidate | None = None  # awaits the sender's reply
        self.passed_over: list[str] = []
        self._given_up: set[str] = set()
        self.connection = self._call()

    def open_link(self) -> None:
        if not self.link and not self._candidates:
            self.passed_over, self._given_up = [], set()
            inlets = self._backends.inlets(self.profile.backend, self.passed_over, self._given_up)
            self._candidates = map(_Candidate._make, inlets)
            self._try_next(self._candidates)

    def handle(self, message: Message) -> None:
        match message:
            case Welcome() if not self.welcomed:
                self._welcome(message)
            case Roster() if self.welcomed:
                self.roster = self._checked(message)
                self._observer.on_change(self)
            case Opened() if self._offered:
                candidate, self._offered = self._offered, None
                attach = partial(self._attach, candidate, message)
                self._context.reactor.run_in_thread(attach, partial(self._attached, candidate))
            case _:
                raise ProtocolError(f"the sender sent {type(message).__name__} out of turn")

    def lost(self, error: KVFerryError) -> None:
        if not self.welcomed:
            error = self._network.explain_absence(self.address, error)
        elif str(error).startswith(f"{self.connection.name} is frozen"):  # as the core words it
            self._network.went_silent(self.address, self._is_source, error)
        self.error = error
        self._observer.on_lost(self, error)
        if self.link and not isinstance(self.link.inlet, NativeInlet):  # its reads may end only through `close`
            self._end_link()
        if self._offered:
            self._offered.inlet.close()
        if self._is_known:
            self._identity.forget(self.info)
        if self.welcomed:
            self._context.reactor.call_later(0, partial(self._log_loss, error))

    def released(self) -> None:
        self._end_link()
        self.link = self._offered = self._candidates = None

    def _call(self) -> Connection:
        connection = self._network.dial(self.address, self, self._is_source)
        connection.tell(Hello(self.address.incarnation, self._identity.profile))
        return connection

    def _data_address(self) -> tuple[str, int]:
        """A caller's name might by now resolve to a host that allowed_sources forbids."""
        keeps_ip = self._is_source and self._context.config.allowed_sources is not None
        return self.connection.ip if keeps_ip else self.address.host, self.address.port

    def _log_loss(self, error: KVFerryError) -> None:
        if not self._network.closed:
            log.info("lost %s: %s", self.profile.title, error)

    def _end_link(self) -> None:
        close, self._close_inlet = self._close_inlet, None
        if close:
            close()

    def _welcome(self, welcome: Welcome) -> None:
        profile = self.profile = welcome.profile
        self.roster = self._checked(welcome.roster)
        if profile.address != self.name:
            raise ProtocolError(f"{self.name} calls itself {profile.address}")
        self.info = profile.rank_info()
        self.connection.rename(profile.title)
        self._network.found(self.address)
        self._register(welcome)
        self._observer.on_change(self)

    def _register(self, welcome: Welcome) -> None:
        profile = welcome.profile
        info = self.name, profile.rank, profile.timeout_s, profile.label
        self._context._core.add_sender(self.connection.number, info)
        self.welcomed = True
        try:
            if welcome.refusal:
                raise PeerIncompatibleError(welcome.refusal[1])
            self._is_known = True
            self.accepted = self._identity.accept(profile, self.info)
        except PeerIncompatibleError as error:
            self.refusal = error

    def _checked(self, roster: Roster) -> Roster:
        for rank, address in roster.addresses.items():
            if not 0 <= rank < self.profile.topology.size or parse(address).instance != self.address.instance:
                raise ProtocolError(f"the roster of {self.name} lists {address} as its rank {rank}")
        return roster

    def _try_next(self, candidates: Iterator[_Candidate]) -> None:
        self._context.reactor.run_in_thread(lambda: next(candidates, None), self._offer)

    def _offer(self, candidate: _Candidate | Exception | None) -> None:
        if not isinstance(candidate, _Candidate):
            self._candidates = None
            if candidate:
                self.passed_over.append(str(candidate))
            reasons = "; ".join(dict.fromkeys(self.passed_over))
            self._observer.on_link_failed(self, BackendError(f"no backend reaches {self.profile.title}: {reasons}"))
        elif self.error:
            candidate.inlet.close()
        else:
            backend, route, inlet = self._offered = candidate
            chunk_bytes = min(self._context.chunk_bytes, inlet.ring.slot_bytes if inlet.ring else 1 << 40)
            self.connection.tell(Open(backend, route, inlet.greeting, chunk_bytes))

    def _attach(self, candidate: _Candidate, opened: Opened) -> Link | None:
        """None after the first round of a link that takes two."""
        backend, route, inlet = candidate
        if opened.refusal:
            raise to_error(opened.refusal)
        peer = self._data_address()
        if not isinstance(inlet, FabricInlet):
            inlet.attach(opened.reply, peer)
        elif route == ACCEPTED:
            inlet.complete(opened.reply)
        else:
            inlet.attach(opened.reply, peer)
            return None
        layout = self.profile.layout
        return Link(backend, inlet, layout if inlet.staged else layout.moved(inlet.locate))

    def _attached(self, candidate: _Candidate, link: Link | Exception | None) -> None:
        backend, _, inlet = candidate
        if self.error or isinstance(link, Exception):
            inlet.close()
            if isinstance(link, UnreachableError):
                self._given_up.add(backend)
            if not isinstance(link, InapplicableError):
                self.passed_over.append(f"{backend}: {link}")
            if self._candidates and not self.error:
                self._try_next(self._candidates)
            return
        if not link:
            self._offer(candidate._replace(route=ACCEPTED))
            return
        self.link, self._candidates = link, None
        chunks, self._close_inlet = self._backends.bind(inlet, self._context.chunk_bytes, self.connection.close)
        self._use(link, chunks)
        self._observer.on_change(self)

    def _use(self, link: Link, chunks: tuple[int | None, ...]) -> None:
        backend, inlet, _ = link
        windows = inlet.windows if isinstance(inlet, NativeInlet) else None
        self._context._core.open_link(self.connection.number, (backend, inlet.transport, inlet.staged, chunks, windows))
        reasons = [reason for reason in dict.fromkeys(self.passed_over) if not reason.endswith(ANOTHER_MACHINE)]
        slower = f"; passed over {'; '.join(reasons)}" if reasons else ""
        level = logging.WARNING if slower and inlet.staged else logging.INFO
        log.log(level, "reading from %s by %s (%s)%s", self.profile.title, backend, inlet.transport, slower)
