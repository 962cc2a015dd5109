"""What two different engines must agree on to hand a request over: its id, its tag and its first token.

A room is SGLang's name for a hand-off: a number that a router gives to both sides.
"""

import hashlib
from collections.abc import Sequence

import msgspec
import numpy as np

MAX_ROOM = (1 << 63) - 1
FIRST_TOKEN = "first_token"
"""The key in an offer's `aux` of a `FirstToken`, as `msgspec.to_builtins` gives it."""


class FirstToken(msgspec.Struct, frozen=True):
    """What prefill has sampled, for a decode engine that never runs the prompt."""

    id: int
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] = []
    """The likeliest tokens' ids and log-probabilities, best first."""


def transfer_id(room: int) -> str:
    """Rooms count from 1 to `MAX_ROOM`."""
    return str(room)


def prompt_tag(prompt: Sequence[int], context: bytes = b"") -> bytes:
    """The `tag` of a prompt's cache. `context` is whatever else decides its contents, such as an adapter's name."""
    return hashlib.sha256(np.asarray(prompt, dtype="<i8").tobytes() + context).digest()
