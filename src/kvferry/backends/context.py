"""What a Transceiver lends to its backends."""

import logging
import socket
import threading
from collections.abc import Callable
from typing import Literal, Protocol

from kvferry.backends.copier import Copier
from kvferry.backends.ring import WINDOW, Ring
from kvferry.cache.page_table import PageTable
from kvferry.config import TransceiverConfig
from kvferry.cores import num_cores

log = logging.getLogger("kvferry")

_HOST_CHUNK, _GPU_CHUNK = 4 << 20, 16 << 20
_MIN_SLOTS = 8
_MAX_READ_THREADS = 8
PROBE_BYTES = 64 << 10  # large enough to take the same path as a chunk


class Doorway(Protocol):
    """Opens further authenticated TCP connections to a peer, through its Transceiver's one listening port."""

    def expect(self, arrived: Callable[[socket.socket], None]) -> bytes:
        """Return a ticket that admits one connection. `arrived` gets its socket, under the reactor's lock."""

    def revoke(self, ticket: bytes) -> None:
        """Withdraw `ticket`, if it has not been used."""

    def enter(self, peer: tuple[str, int], ticket: bytes) -> socket.socket:
        """Connect to the (host, port) `peer` with its `ticket`, and block until the peer has the other end."""


class Context:
    """The parts of a Transceiver that its backends may use. kvferry makes it, and passes it to each `Backend`.

    Attributes:
        config: The Transceiver's settings.
        table: Its cache.
        chunk_bytes: The most bytes in one staged chunk.
        reactor: The event loop on which a link's methods run.
        copier: Runs copies between the cache and other memory of this process.
        doorway: Opens further connections to a peer.
    """

    def __init__(self, config: TransceiverConfig, table: PageTable, copier: Copier, doorway: Doorway) -> None:
        self.config, self.table, self.copier, self.doorway = config, table, copier, doorway
        self.reactor = copier.reactor
        self._core, self._events = copier.core, copier._events  # only for the built-in backends
        self._read_threads = min(_MAX_READ_THREADS, num_cores()) if config.direct else 1
        self.chunk_bytes = chunk_bytes(config, table.device is not None)
        self._rings: dict[tuple[str, bool], Ring] = {}
        self._rings_lock = threading.Lock()

    def ring(self, purpose: Literal["send", "receive", "probe"], on_gpu: bool = False) -> Ring:
        """Return a staging ring, which is made on first use and shared by all links. Call it only while making a link.

        Args:
            purpose: `send` or `receive`, or `probe` for 64 KiB that hold no request's data, to try a link with.
            on_gpu: Whether the ring lies on the table's GPU, and not in host memory.
        """
        with self._rings_lock:
            if (purpose, on_gpu) not in self._rings:
                shape = (1, PROBE_BYTES) if purpose == "probe" else (self._num_slots(), self.chunk_bytes)
                shareable = self.table.device is not None or self.config.backend not in ("nixl", "ucx")
                self._rings[purpose, on_gpu] = Ring(self.copier, *shape, on_gpu, shareable)
            return self._rings[purpose, on_gpu]

    def close(self) -> None:
        """Drop the rings. The Transceiver calls it when it closes; a backend must not."""
        self.copier.close()
        self._rings.clear()

    def _num_slots(self) -> int:
        num_slots = (self.config.staging_mb << 20) // self.chunk_bytes
        if num_slots < WINDOW:
            needed_mb = WINDOW * self.chunk_bytes >> 20
            message = "a link has only %d chunks under way, not %d: raise staging_mb to %d, or lower chunk_mb"
            log.warning(message, num_slots, WINDOW, needed_mb)
        return num_slots


def chunk_bytes(config: TransceiverConfig, on_gpu: bool) -> int:
    if config.chunk_mb:
        return config.chunk_mb << 20
    return min(_GPU_CHUNK if on_gpu else _HOST_CHUNK, (config.staging_mb << 20) // _MIN_SLOTS)
