"""A sending rank, as the receiver sees it: its connection, its profile and the link that bytes take."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial

from kvferry.backends.backend import Inlet
from kvferry.backends.link import Link
from kvferry.backends.messages import Digest, Message, Packed
from kvferry.errors import BackendError, KVFerryError, PeerIncompatibleError, ProtocolError
from kvferry.transfer.address import Address, parse
from kvferry.transfer.identity import rank_info
from kvferry.transfer.local import Local
from kvferry.transfer.messages import Failed, Held, Hello, Offer, Open, Opened, Profile, Roster, Welcome
from kvferry.transfer.receiver import Receiver

log = logging.getLogger("kvferry")

_Attempt = tuple[str, str, Inlet]


class Peer:
    """`changed` is called whenever it is welcomed, linked or lost, or brings a new roster."""

    profile: Profile

    def __init__(self, local: Local, receiver: Receiver, address: Address, changed: Callable[["Peer"], None]) -> None:
        self._local, self._receiver, self._changed = local, receiver, changed
        self.address, self.name = address, str(address)
        self.welcomed = False
        self.roster = Roster(-1, {})
        self.accepted: list[str] = []
        self.refusal: KVFerryError | None = None  # stands as long as the connection
        self.link: Link | None = None
        self.link_error: KVFerryError | None = None  # stands only during one call of `changed`
        self.error: KVFerryError | None = None
        self.lost_at = 0.0
        self._attempts: Iterator[_Attempt] | None = None
        self._offered: _Attempt | None = None  # awaits the sender's reply
        self._passed_over: list[str] = []
        self._channel = local.network.dial(address, self)
        self.tell(Hello(address.incarnation, local.identity.profile))

    def tell(self, message: Message) -> None:
        self._channel.tell(message)

    def open_link(self) -> None:
        if not self.link and not self._attempts and not self.link_error:
            self._passed_over = []
            self._attempts = self._local.backends.inlets(self.profile.backend, self._passed_over)
            self._try_next()

    def tick(self) -> None:
        if self.link:
            self.link.tick()

    def handle(self, message: Message) -> None:
        match message:
            case Offer():
                self._receiver.offered(self, message, time.monotonic())
            case Held():
                self._receiver.held(self, message.serial, time.monotonic())
            case Packed() | Digest() if self.link:
                self.link.handle(message)
            case Failed():
                self._receiver.failed(self, message, time.monotonic())
            case Welcome() if not self.welcomed:
                self._welcome(message)
            case Roster() if self.welcomed:
                self.roster = self._checked(message)
                self._changed(self)
            case Opened() if self._offered:
                attempt, self._offered = self._offered, None
                self._attach(attempt, message)
            case _:
                raise ProtocolError(f"the sender sent {type(message).__name__} out of turn")

    def lost(self, error: KVFerryError) -> None:
        self.error, self.lost_at = error, time.monotonic()
        self._receiver.lose(self, error, self.lost_at)
        link, offered, self.link, self._offered = self.link, self._offered, None, None
        self._changed(self)
        if link:
            link.close()
        if offered:
            offered[2].close()
        if self.welcomed:
            log.info("lost %s: %s", self.name, error)
            self._local.identity.forget(self.info)

    def _welcome(self, welcome: Welcome) -> None:
        self.profile = welcome.profile
        self.roster = self._checked(welcome.roster)
        if self.profile.address != self.name:
            raise ProtocolError(f"{self.name} calls itself {self.profile.address}")
        self.info, self.welcomed = rank_info(self.profile), True
        self._channel.pace(self.profile.heartbeat_s)
        self._receiver.renew_s = min(self._receiver.renew_s, self.profile.timeout_s / 4)
        try:
            if welcome.refusal:
                raise PeerIncompatibleError(welcome.refusal.text)
            self.accepted = self._local.identity.accept(self.profile, self.info)
        except PeerIncompatibleError as error:
            self.refusal = error
        self._changed(self)

    def _checked(self, roster: Roster) -> Roster:
        for rank, address in roster.addresses.items():
            if not 0 <= rank < self.profile.topology.size or parse(address).instance != self.address.instance:
                raise ProtocolError(f"the roster of {self.name} lists {address} as its rank {rank}")
        return roster

    def _try_next(self) -> None:
        attempts = self._attempts or iter(())
        self._local.reactor.chore(lambda: next(attempts, None), self._greet)

    def _greet(self, attempt: _Attempt | Exception | None) -> None:
        if not isinstance(attempt, tuple):
            self._attempts = None
            reasons = "; ".join(dict.fromkeys([*self._passed_over, *([str(attempt)] if attempt else [])]))
            self.link_error = BackendError(f"no backend reaches {self.name}: {reasons}")
            self._changed(self)
            self.link_error = None
        elif self.error:
            attempt[2].close()
        else:
            backend, route, inlet = self._offered = attempt
            self.tell(Open(backend, route, inlet.greeting, self._local.context.chunk_bytes))

    def _attach(self, attempt: _Attempt, opened: Opened) -> None:
        backend, _, inlet = attempt

        def attach() -> Link:
            if opened.refusal:
                raise opened.refusal.error()
            inlet.attach(opened.reply, self.address[:2])
            return Link(self._local.context, backend, inlet, self.profile.layout, self.tell, self._channel.fail)

        self._local.reactor.chore(attach, partial(self._attached, attempt))

    def _attached(self, attempt: _Attempt, link: Link | Exception) -> None:
        backend, _, inlet = attempt
        if self.error or isinstance(link, Exception):
            inlet.close()
            if not self.error:
                self._passed_over.append(f"{backend}: {link}")
                self._try_next()
            return
        self.link, self._attempts = link, None
        slower = f"; passed over {'; '.join(dict.fromkeys(self._passed_over))}" if self._passed_over else ""
        level = logging.WARNING if slower and inlet.staged else logging.INFO
        log.log(level, "reading from %s by %s (%s)%s", self.name, backend, inlet.transport, slower)
        self._changed(self)
