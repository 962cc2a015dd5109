"""What a Transceiver lends to its backends."""

import socket
import threading
from collections.abc import Callable
from typing import Literal, Protocol

from kvferry.backends.ring import Ring
from kvferry.cache.page_table import PageTable
from kvferry.config import TransceiverConfig
from kvferry.copy.copier import Copier
from kvferry.copy.host import HostCopier
from kvferry.reactor import Reactor

_HOST_CHUNK, _GPU_CHUNK = 4 << 20, 16 << 20
_MIN_SLOTS = 8
PROBE_BYTES = 64 << 10  # large enough to take the same path as a chunk


class Doorway(Protocol):
    """Further connections through the Transceiver's one listening port."""

    def expect(self, arrived: Callable[[socket.socket], None]) -> bytes:
        """A ticket that is good for one connection. The callback runs under the reactor's lock."""

    def revoke(self, ticket: bytes) -> None: ...

    def enter(self, peer: tuple[str, int], ticket: bytes) -> socket.socket:
        """Connect, and block until the peer's callback has the other end."""


class Context:
    def __init__(self, config: TransceiverConfig, table: PageTable, reactor: Reactor, doorway: Doorway) -> None:
        self.config, self.table, self.reactor, self.doorway = config, table, reactor, doorway
        self.copier = _copier(config, table, reactor)
        self.chunk_bytes = chunk_bytes(config, table.device is not None)
        self._rings: dict[tuple[str, bool], Ring] = {}
        self._making = threading.Lock()

    def ring(self, purpose: Literal["send", "receive", "probe"], on_gpu: bool = False) -> Ring:
        """Made on first use, and shared by all links. Call it only while a link is being made.

        `probe` is `PROBE_BYTES` that hold no request's data, for trying a link out.
        """
        with self._making:
            if (purpose, on_gpu) not in self._rings:
                slots = (self.config.staging_mb << 20) // self.chunk_bytes
                shape = (1, PROBE_BYTES) if purpose == "probe" else (slots, self.chunk_bytes)
                shareable = self.table.device is not None or self.config.backend not in ("nixl", "ucx")
                self._rings[purpose, on_gpu] = Ring(self.copier, *shape, on_gpu, shareable)
            return self._rings[purpose, on_gpu]

    def close(self) -> None:
        self.copier.close()
        self._rings.clear()


def chunk_bytes(config: TransceiverConfig, on_gpu: bool) -> int:
    if config.chunk_mb:
        return config.chunk_mb << 20
    return min(_GPU_CHUNK if on_gpu else _HOST_CHUNK, (config.staging_mb << 20) // _MIN_SLOTS)


def _copier(config: TransceiverConfig, table: PageTable, reactor: Reactor) -> Copier:
    if table.device is None:
        return HostCopier(reactor, config.copy_threads)
    from kvferry.copy.cuda.copier import CudaCopier

    return CudaCopier(reactor, table.device, config.max_sms)
