"""Both ends prove the key, in pieces of fixed size, before anything is parsed. No I/O here.

    caller: opening(nonce)    listener: opening(nonce)    caller: proof    listener: proof

A caller proves the first of its keys. The listener accepts any of its own, and answers under that one.
It proves nothing to a caller that has not. A data connection sends an opening with a ticket instead.

A lookup has proofs of its own, which open no connection. The listener's covers its address, and is followed by it.
Only the caller's proof tells the two kinds apart, since version 1 takes any other opening for a ticket and drops it.
"""

import hmac
import secrets
import struct
from collections.abc import Sequence

from kvferry.errors import AuthenticationError, PeerIncompatibleError, ProtocolError

VERSION = 2
"""Of the wire protocol. The opening's format never changes."""

SECRET_BYTES = 32
ADDRESS_BYTES = 320  # with padding; the longest address has 303
_MAGIC = b"kvferry\0"
_NOT_KVFERRY = "the other end does not speak kvferry"
_KEY_DIFFERS = "key differs: give both sides the same `key`, KVFERRY_KEY or KVFERRY_KEY_FILE"
_REFUSAL = bytes(SECRET_BYTES)
_CALLER, _LISTENER = b"kvferry caller", b"kvferry listener"
_LOOKUP, _ADDRESS = b"kvferry lookup", b"kvferry address"
_CALLER_HOLDS, _LISTENER_HOLDS = b"kvferry held by caller", b"kvferry held by listener"
_OPENING = struct.Struct(f"!8sH?{SECRET_BYTES}s")


def opening(secret: bytes, is_ticket: bool = False) -> bytes:
    return _OPENING.pack(_MAGIC, VERSION, is_ticket, secret)


class Handshake:
    """Feed it `wanted` bytes at a time, until that is 0. After each feed, even one that raises, send `take()`.

    `address` is the listener's. A listener is given it, and a caller with `is_lookup` learns it.
    `key` is the one that was proved.
    """

    def __init__(self, keys: str | Sequence[str], calling: bool, is_lookup: bool = False, address: str = "") -> None:
        self._keys = [keys] if isinstance(keys, str) else keys
        self.key, self._calling = self._keys[0], calling
        self.is_lookup, self.address = is_lookup, address
        self._address_proof = b""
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
        elif not self._calling:
            self._check_caller(data)
        elif not self.is_lookup:
            self._check_listener(data, self._proof(_LISTENER))
        elif self._address_proof:
            self._check_listener(self._address_proof, self._proof(_ADDRESS, data))
            self.address = data.rstrip(b"\0").decode(errors="replace")
        elif data == _REFUSAL:
            raise AuthenticationError(_KEY_DIFFERS)
        else:
            self._address_proof, self.wanted = data, ADDRESS_BYTES

    def prove_holding(self, keys: Sequence[str]) -> list[bytes]:
        """For the peer's `peer_holds_any`, on this connection alone."""
        return [self._digest(key, _CALLER_HOLDS if self._calling else _LISTENER_HOLDS) for key in keys]

    def peer_holds_any(self, keys: Sequence[str], proofs: Sequence[bytes]) -> bool:
        purpose = _LISTENER_HOLDS if self._calling else _CALLER_HOLDS
        expected = (self._digest(key, purpose) for key in keys)
        return self.key in keys or any(hmac.compare_digest(each, proof) for each in expected for proof in proofs)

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
            self._output = self._proof(_LOOKUP if self.is_lookup else _CALLER)
        self.wanted = SECRET_BYTES

    def _check_caller(self, proof: bytes) -> None:
        for key in self._keys:
            self.key = key
            if hmac.compare_digest(proof, self._proof(_CALLER)):
                self._output, self.wanted = self._proof(_LISTENER), 0
                return
            if hmac.compare_digest(proof, self._proof(_LOOKUP)):
                address = self.address.encode().ljust(ADDRESS_BYTES, b"\0")
                self._output, self.is_lookup, self.wanted = self._proof(_ADDRESS, address) + address, True, 0
                return
        self._output = _REFUSAL
        raise AuthenticationError(_KEY_DIFFERS)

    def _check_listener(self, proof: bytes, expected: bytes) -> None:
        if not hmac.compare_digest(proof, expected):
            raise AuthenticationError(_KEY_DIFFERS)
        self.wanted = 0

    def _proof(self, purpose: bytes, subject: bytes = b"") -> bytes:
        return self._digest(self.key, purpose, subject)

    def _digest(self, key: str, purpose: bytes, subject: bytes = b"") -> bytes:
        nonces = self._ours + self._theirs if self._calling else self._theirs + self._ours
        return hmac.digest(key.encode(errors="surrogateescape"), purpose + nonces + subject, "sha256")
