"""What two different engines must agree on to hand a request over: its id, its tag and its first token.

A room is SGLang's name for a hand-off: a number that a router gives to both sides.
"""

import hashlib
import secrets
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from kvferry.errors import UsageError
from kvferry.transfer.control import address

MAX_ROOM = (1 << 63) - 1
_MAX_NEW_ROOM = (1 << 53) - 1
"""A proxy may read every JSON number as a float."""
ROOM_FIELD = "bootstrap_room"
FIRST_TOKEN = "first_token"
"""The key in an offer's `aux` of prefill's `SampledToken`, for a decode engine that never runs the prompt."""


class SampledToken(msgspec.Struct, frozen=True):
    """A token, with its log-probabilities if the request asks for them."""

    id: int
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] = []
    """The likeliest tokens' ids and log-probabilities, best first."""


def new_room() -> int:
    return 1 + secrets.randbelow(_MAX_NEW_ROOM)


def request_fields(host: str, port: int, room: int) -> dict[str, Any]:
    """What an SGLang request needs to find its hand-off. `host` and `port` are those of prefill's Transceiver."""
    return {"bootstrap_host": host, "bootstrap_port": port, ROOM_FIELD: room}


def offer_fields(id: str, source: str) -> dict[str, Any]:
    """The same for an offer of the Transceiver whose `address` is `source`."""
    sender = address.parse(source)
    return request_fields(sender.host, sender.port, int(id))


def transfer_id(room: int) -> str:
    """Raises UsageError for a room out of range. 0 marks an empty row of SGLang's metadata."""
    if not 0 < (room or 0) <= MAX_ROOM:
        raise UsageError(f"{ROOM_FIELD} must lie between 1 and {MAX_ROOM}, not {room}")
    return str(room)


def prompt_tag(prompt: Sequence[int], context: bytes = b"") -> bytes:
    """The `tag` of a prompt's cache. `context` is whatever else decides its contents, such as an adapter's name."""
    return hashlib.sha256(np.asarray(prompt, dtype="<i8").tobytes() + context).digest()
