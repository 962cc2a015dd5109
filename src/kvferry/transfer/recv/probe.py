"""A connection that meets a rank and opens a link to it as a request would, and asks for nothing."""

from concurrent.futures import Future

from kvferry.backends.registry import Backends
from kvferry.errors import KVFerryError
from kvferry.transfer.control.address import Address, HostPort
from kvferry.transfer.control.connection import Connection
from kvferry.transfer.control.messages import Hello, Welcome
from kvferry.transfer.control.network import Network
from kvferry.transfer.control.profile import Identity, Profile
from kvferry.transfer.recv.peer import Link, SenderConnection


class Probe(SenderConnection):
    """`via` is dialled in place of the address's own host and port. Another thread may wait for `met` and `linked`."""

    def __init__(
        self, identity: Identity, backends: Backends, network: Network, address: Address, via: HostPort | None
    ) -> None:
        self._via, outcomes = via, _Outcomes()
        self.met, self.linked = outcomes.met, outcomes.linked
        super().__init__(identity, backends, network, address, False, outcomes)

    def _call(self) -> Connection:
        connection = self._network.dial(self._via or self.address, self)
        connection.tell(Hello(self.address.incarnation, self._identity.profile, is_probe=True))
        return connection

    def _data_address(self) -> tuple[str, int]:
        return self._via or super()._data_address()

    def _register(self, welcome: Welcome) -> None:
        self.welcomed = True

    def _use(self, link: Link, chunks: tuple[int | None, ...]) -> None:
        """No request will."""


class _Outcomes:
    def __init__(self) -> None:
        self.met: Future[Profile] = Future()
        self.linked: Future[tuple[str, str]] = Future()  # backend and transport; the link would keep its ring

    def on_change(self, sender: SenderConnection) -> None:
        if not self.met.done():
            self.met.set_result(sender.profile)
        if sender.link and not self.linked.done():
            self.linked.set_result((sender.link.backend, sender.link.inlet.transport))

    def on_link_failed(self, sender: SenderConnection, error: KVFerryError) -> None:
        for outcome in (self.met, self.linked):
            if not outcome.done():
                outcome.set_exception(error)

    on_lost = on_link_failed
