"""A receiving rank, as the sender sees it."""

import logging
import time
from collections.abc import Callable, Hashable
from functools import partial

from kvferry.backends.backend import Outlet
from kvferry.backends.messages import Gather, Message, Release
from kvferry.backends.packer import Packer
from kvferry.errors import KVFerryError, PeerIncompatibleError, ProtocolError
from kvferry.transfer.address import parse
from kvferry.transfer.channel import Channel
from kvferry.transfer.identity import rank_info
from kvferry.transfer.local import Local
from kvferry.transfer.messages import (
    Abort,
    Ask,
    Commit,
    Failed,
    Fault,
    Held,
    Open,
    Opened,
    Profile,
    Renew,
    Roster,
    Welcome,
    Withdraw,
)
from kvferry.transfer.sender import Sender

log = logging.getLogger("kvferry")


class Guest:
    def __init__(
        self, local: Local, sender: Sender, channel: Channel, profile: Profile, left: Callable[["Guest"], None]
    ) -> None:
        self._local, self._sender, self._channel, self._left = local, sender, channel, left
        self._profile, self._info = profile, rank_info(profile)
        topology, self.rank = profile.topology, profile.rank
        self.claimant: Hashable = (parse(profile.address).instance, topology.dp_rank(self.rank))
        self.group_size = topology.size // topology.dp
        self.name = channel.name = profile.address
        self._refusal: Fault | None = None
        self._packer: Packer | None = None
        self._opening = self._announced = False
        channel.pace(profile.heartbeat_s)

    def welcome(self, roster: Roster) -> None:
        identity, accepted = self._local.identity, []
        try:
            accepted = identity.accept(self._profile, self._info)
        except PeerIncompatibleError as error:
            log.warning("refused %s: %s", self.name, error)
            self._refusal = Fault.of(error)
        self.tell(Welcome(identity.offering(accepted), roster, self._refusal))

    def tell(self, message: Message) -> None:
        self._channel.tell(message)
        if type(message) is Held:  # the receiver waits for nothing else
            self._channel.hurry()

    def drop(self, request: str) -> None:
        if self._packer:
            self._packer.drop(request)

    def handle(self, message: Message) -> None:
        sender, now = self._sender, time.monotonic()
        match message:
            case Ask() if self._refusal:
                self.tell(Failed(message.serial, self._refusal))
                sender.abort(self, Abort(message.id, self._refusal), now)
            case Ask():
                sender.ask(self, message, now)
            case Commit():
                self._announce(message)
                sender.commit(self, message, now)
            case Gather() if self._packer:
                if sender.serves(self, message.id):
                    self._packer.gather(message)
            case Release() if self._packer:
                self._packer.release(message)
            case Abort():
                sender.abort(self, message, now)
            case Withdraw():
                sender.withdraw(self, message.id, now)
            case Renew():
                for request in message.ids:
                    sender.renew(self, request, now)
            case Open() if not self._opening and not self._refusal:
                self._close_link()
                self._opening = True
                make = partial(self._local.backends.outlet, message.backend, message.route, message.greeting)
                self._local.reactor.chore(make, partial(self._opened, message))
            case _:
                raise ProtocolError(f"the receiver sent {type(message).__name__} out of turn")

    def lost(self, error: KVFerryError) -> None:
        self._close_link()
        self._sender.lose(self, error, time.monotonic())
        self._left(self)
        self._local.identity.forget(self._info)

    def _announce(self, commit: Commit) -> None:
        if commit.confirm and not self._announced:
            self._announced, report = True, commit.report
            log.info("%s reads by %s (%s), planner %s", self.name, report.backend, report.transport, report.planner)

    def _opened(self, request: Open, outlet: Outlet | Exception) -> None:
        self._opening = False
        if isinstance(outlet, Exception):
            self.tell(Opened(b"", Fault.of(outlet)))
        elif self._channel.closed:
            outlet.close()
        else:
            context, fail = self._local.context, self._channel.fail
            self._packer = Packer(context, outlet, request.chunk_bytes, self.tell, self._progress, fail)
            self.tell(Opened(outlet.reply, None))

    def _progress(self, request: str) -> None:
        self._sender.renew(self, request, time.monotonic())

    def _close_link(self) -> None:
        packer, self._packer = self._packer, None
        if packer:
            packer.close()
