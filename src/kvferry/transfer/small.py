"""A caller's small JSON-like dicts, `aux` and `facts`, as bytes."""

from operator import methodcaller
from typing import Any

import msgspec

from kvferry.cache.blocks import is_from_builtin
from kvferry.errors import ProtocolError, UsageError

MAX_SMALL = 1 << 20
"""The most that one may take when encoded."""

_encoder = msgspec.msgpack.Encoder(enc_hook=methodcaller("tolist"))
_decoder = msgspec.msgpack.Decoder(dict[str, Any])


def encode_small(name: str, value: object) -> bytes:
    """Numpy and torch values become plain numbers and lists."""
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise UsageError(f"{name} must be a dict with string keys")
    try:
        data = _encoder.encode(value)
    except (AttributeError, TypeError, ValueError, OverflowError, RecursionError) as error:
        if not is_from_builtin(error):
            raise
        raise UsageError(f"{name} must hold only JSON-like values: {error}") from None
    if len(data) > MAX_SMALL:
        raise UsageError(f"{name} takes {len(data)} bytes, and the limit is {MAX_SMALL}")
    return data


def decode_small(data: bytes) -> dict[str, Any]:
    try:
        return _decoder.decode(data)
    except (msgspec.MsgspecError, UnicodeDecodeError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"malformed aux: {error}") from None
