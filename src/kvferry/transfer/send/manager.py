"""The receivers that have reached this rank."""

from kvferry.backends.registry import Backends
from kvferry.errors import KVFerryError, ProtocolError
from kvferry.native.faults import to_fault
from kvferry.transfer.control.connection import Connection
from kvferry.transfer.control.messages import Hello, Message, Roster
from kvferry.transfer.control.profile import Identity
from kvferry.transfer.send.peer import ReceiverConnection


class SendManager:
    def __init__(self, identity: Identity, backends: Backends) -> None:
        self._identity, self._backends = identity, backends
        self.receivers: set[ReceiverConnection] = set()

    def greet(self, connection: Connection, message: Message, roster: Roster) -> ReceiverConnection:
        if not isinstance(message, Hello):
            raise ProtocolError(f"a caller began with {type(message).__name__}")
        profile = message.profile
        receiver = ReceiverConnection(self._identity, self._backends, connection, profile, self.receivers.discard)
        if message.is_probe:
            receiver.welcome_probe(roster)
        else:
            receiver.welcome(roster)
        self.receivers.add(receiver)
        return receiver

    def on_roster(self, roster: Roster) -> None:
        for receiver in self.receivers:
            receiver.connection.tell(roster)

    def on_join_refused(self, error: KVFerryError) -> None:
        """No receiver will ever find this rank, so its sends fail."""
        self._backends.context._core.refuse_sends(to_fault(error))
