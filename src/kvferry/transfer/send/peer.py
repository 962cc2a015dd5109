"""A receiving rank, as the sender sees it: its connection, and this end of its link."""

import logging
from collections.abc import Callable
from functools import partial

from msgspec import structs

from kvferry.backends.backend import Outlet
from kvferry.backends.fabric import ACCEPTED, FabricOutlet
from kvferry.backends.registry import Backends
from kvferry.backends.ring import Ring
from kvferry.errors import KVFerryError, PeerIncompatibleError, ProtocolError
from kvferry.native.faults import Fault, to_fault
from kvferry.transfer.control.address import parse
from kvferry.transfer.control.connection import Connection, Handler
from kvferry.transfer.control.messages import Message, Open, Opened, Roster, Welcome
from kvferry.transfer.control.profile import Identity, Profile

log = logging.getLogger("kvferry")


class ReceiverConnection(Handler):
    def __init__(
        self,
        identity: Identity,
        backends: Backends,
        connection: Connection,
        profile: Profile,
        left: Callable[["ReceiverConnection"], None],
    ) -> None:
        self._identity, self._backends, self._left = identity, backends, left
        self._core, self._reactor = backends.context._core, backends.context.reactor
        self.connection, self._profile, self._info = connection, profile, profile.rank_info()
        self._refusal: Fault | None = None
        self._rings: set[Ring | None] = set()  # kept until `released`, since jobs may still write them
        self._close_outlet: Callable[[], None] | None = None
        self._probed: FabricOutlet | None = None  # between the two rounds of its link
        self._opening = False
        self._is_known = False  # to `identity`, which must then forget it

    def welcome(self, roster: Roster) -> None:
        profile, topology = self._profile, self._profile.topology
        claimant = f"{parse(profile.address).instance}/{topology.dp_rank(profile.rank)}"
        accepted = []
        self._is_known = True
        try:
            accepted = self._identity.accept(profile, self._info)
        except PeerIncompatibleError as error:
            log.warning("refused %s: %s", profile.title, error)
            self._refusal = to_fault(error)
        info = profile.address, claimant, profile.rank, topology.size // topology.dp, self._refusal, profile.label
        self.connection.rename(profile.title)
        self._core.add_receiver(self.connection.number, info)
        self.connection.tell(Welcome(self._identity.offering(accepted), roster, self._refusal))

    def welcome_probe(self, roster: Roster) -> None:
        """Neither the core nor the planners hear of it, so it counts as no receiver."""
        on_gpu = self._backends.context.table.device is not None
        *_, draining = self._core.metrics()
        profile = structs.replace(self._identity.offering([]), on_gpu=on_gpu, draining=bool(draining))
        self.connection.tell(Welcome(profile, roster, None))

    def handle(self, message: Message) -> None:
        if not isinstance(message, Open) or self._opening or self._refusal:
            raise ProtocolError(f"the receiver sent {type(message).__name__} out of turn")
        self._opening = True
        if self._probed and message.route == ACCEPTED:
            outlet, self._probed = self._probed, None
            self._reactor.run_in_thread(outlet.complete, partial(self._completed, message, outlet))
            return
        self._core.set_outlet(self.connection.number, None)
        self._end_link()
        make = partial(self._backends.outlet, message.backend, message.route, message.greeting)
        self._reactor.run_in_thread(make, partial(self._opened, message))

    def lost(self, error: KVFerryError) -> None:
        self._left(self)
        self._end_link()
        if self._is_known:
            self._identity.forget(self._info)

    def released(self) -> None:
        self._rings.clear()

    def _completed(self, request: Open, outlet: Outlet, error: Exception | None) -> None:
        if error:
            outlet.close()
        self._opened(request, error or outlet, second_round=True)

    def _opened(self, request: Open, outlet: Outlet | Exception, second_round: bool = False) -> None:
        self._opening = False
        if isinstance(outlet, Exception):
            self.connection.tell(Opened(b"", to_fault(outlet)))
            return
        if self.connection.closed:
            outlet.close()
            return
        if isinstance(outlet, FabricOutlet) and not second_round:
            self._probed = outlet
        else:
            self._rings.add(outlet.ring)
            chunks, self._close_outlet = self._backends.bind(outlet, request.chunk_bytes, self.connection.close)
            self._core.set_outlet(self.connection.number, chunks)
        self.connection.tell(Opened(outlet.reply, None))

    def _end_link(self) -> None:
        probed, self._probed = self._probed, None
        if probed:
            probed.close()
        close, self._close_outlet = self._close_outlet, None
        if close:
            close()
