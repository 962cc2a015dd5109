"""The parts of a Transceiver that its sending and receiving halves share."""

from dataclasses import dataclass

from kvferry.backends.context import Context
from kvferry.backends.registry import Backends
from kvferry.cache.blocks import BlockChecker
from kvferry.config import TransceiverConfig
from kvferry.reactor import Reactor
from kvferry.transfer.identity import Identity
from kvferry.transfer.ledger import Ledger
from kvferry.transfer.network import Network


@dataclass(frozen=True, slots=True)
class Local:
    config: TransceiverConfig
    reactor: Reactor
    network: Network
    identity: Identity
    context: Context
    backends: Backends
    checker: BlockChecker
    ledger: Ledger
