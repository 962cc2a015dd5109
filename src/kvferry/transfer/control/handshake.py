"""Both ends prove the key, in pieces of fixed size, before anything is parsed. No I/O here.

    caller: opening(nonce)    listener: opening(nonce)    caller: proof    listener: proof

The listener proves nothing to a caller that has not. A data connection sends an opening with a ticket instead.
"""

import hmac
import secrets
import struct

from kvferry.errors import AuthenticationError, PeerIncompatibleError, ProtocolError

VERSION = 2
"""Of the wire protocol. The opening's format never changes."""

SECRET_BYTES = 32
_MAGIC = b"kvferry\0"
_NOT_KVFERRY = "the other end does not speak kvferry"
_OPENING = struct.Struct(f"!8sH?{SECRET_BYTES}s")


def opening(secret: bytes, is_ticket: bool = False) -> bytes:
    return _OPENING.pack(_MAGIC, VERSION, is_ticket, secret)


class Handshake:
    """Feed it `wanted` bytes at a time, until that is 0. After each feed, even one that raises, send `take()`."""

    def __init__(self, key: str, calling: bool) -> None:
        self._key, self._calling = key.encode(errors="surrogateescape"), calling
        self._ours, self._theirs = secrets.token_bytes(SECRET_BYTES), b""
        self._output = opening(self._ours) if calling else b""
        self.wanted = _OPENING.size
        self.ticket: bytes | None = None

    def take(self) -> bytes:
        output, self._output = self._output, b""
        return output

    def check_start(self, data: bytes) -> None:
        """Of a piece that is not whole yet. Another protocol's greeting may be shorter than an opening."""
        if self._calling and not self._theirs and not _MAGIC.startswith(data[: len(_MAGIC)]):
            raise ProtocolError(_NOT_KVFERRY)

    def feed(self, data: bytes) -> None:
        if not self._theirs:
            self._open(data)
            return
        proven = hmac.compare_digest(data, self._proof(not self._calling))
        if not self._calling:
            self._output = self._proof(False) if proven else bytes(SECRET_BYTES)
        if not proven:
            raise AuthenticationError("key differs: give both sides the same `key` or KVFERRY_KEY")
        self.wanted = 0

    def _open(self, data: bytes) -> None:
        magic, version, is_ticket, self._theirs = _OPENING.unpack(data)
        if magic != _MAGIC or (is_ticket and self._calling):
            raise ProtocolError(_NOT_KVFERRY)
        if is_ticket:
            self.ticket, self.wanted = self._theirs, 0
            return
        if not self._calling:
            self._output = opening(self._ours)
        if version != VERSION:
            raise PeerIncompatibleError(f"protocol version differs: {VERSION} here, {version} on the peer")
        if self._calling:
            self._output = self._proof(True)
        self.wanted = SECRET_BYTES

    def _proof(self, of_caller: bool) -> bytes:
        nonces = self._ours + self._theirs if self._calling else self._theirs + self._ours
        return hmac.digest(self._key, (b"kvferry caller" if of_caller else b"kvferry listener") + nonces, "sha256")
