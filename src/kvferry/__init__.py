"""Move a request's KV cache from the ranks that prefilled it to the ranks that decode it."""

from kvferry.cache.buffer import Buffer
from kvferry.cache.layer_group import LayerGroup
from kvferry.cache.memory import allocate
from kvferry.cache.page_table import PageTable
from kvferry.cache.topology import Topology
from kvferry.config import TransceiverConfig
from kvferry.errors import (
    AuthenticationError,
    BackendError,
    BusyError,
    ChecksumError,
    KVFerryError,
    MissingDataError,
    OfferTakenError,
    PeerCancelledError,
    PeerIncompatibleError,
    PeerLostError,
    ProtocolError,
    TransferTimeoutError,
    UsageError,
)
from kvferry.planning import (
    CacheDescriber,
    DefaultCacheDescriber,
    DefaultTransferPlanner,
    LayerGroupRows,
    TransferPlan,
    TransferPlanner,
    plan_transfer,
    register_planner,
)
from kvferry.transfer.transceiver import Transceiver
from kvferry.transfer.transfer import Status, Transfer
from kvferry.transfer.verdict import verdict

__all__ = [
    "AuthenticationError",
    "BackendError",
    "Buffer",
    "BusyError",
    "CacheDescriber",
    "ChecksumError",
    "DefaultCacheDescriber",
    "DefaultTransferPlanner",
    "KVFerryError",
    "LayerGroup",
    "LayerGroupRows",
    "MissingDataError",
    "OfferTakenError",
    "PageTable",
    "PeerCancelledError",
    "PeerIncompatibleError",
    "PeerLostError",
    "ProtocolError",
    "Status",
    "Topology",
    "Transceiver",
    "TransceiverConfig",
    "Transfer",
    "TransferPlan",
    "TransferPlanner",
    "TransferTimeoutError",
    "UsageError",
    "allocate",
    "plan_transfer",
    "register_planner",
    "verdict",
]
