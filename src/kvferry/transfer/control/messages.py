"""The messages that come before any request. The core carries each as one frame, and does not read it.

One is msgpack: its kind's number, and an array of its fields. New fields go last, with defaults, and a kind that is not
known is ignored. csrc/protocol/messages.h has the messages of requests.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvferry.errors import ProtocolError
from kvferry.keys import MAX_KEYS
from kvferry.transfer.control.profile import Profile

Text = Annotated[str, Meta(max_length=2000)]


class Message(Struct, array_like=True, gc=False):
    pass


class Roster(Message):
    """The ranks that have joined an instance. The leader sends it to its ranks, and each of them to its receivers."""

    version: int
    addresses: dict[int, Text]


class Join(Message):
    """To the leader, from another rank of its instance."""

    target: Text
    profile: Profile


class Hello(Message):
    """To a sender, from a receiver. `target` is the incarnation that it means to reach.

    A probe may open a link whatever its profile says, and can ask for no request.
    """

    target: Text
    profile: Profile
    is_probe: bool = False


class Welcome(Message):
    """The profile lists only planners that accept the receiver. No request's message may come before this."""

    profile: Profile
    roster: Roster
    refusal: tuple[Text, Text] | None


class Open(Message):
    backend: Text
    route: Text
    greeting: bytes
    chunk_bytes: Annotated[int, Meta(ge=1, le=1 << 40)]


class Opened(Message):
    reply: bytes
    refusal: tuple[Text, Text] | None


class KeysHeld(Message):
    """Either way, at any time: a proof of each key that this end holds."""

    proofs: Annotated[list[bytes], Meta(max_length=MAX_KEYS)]


_KINDS: tuple[type[Message], ...] = (Roster, Join, Hello, Welcome, Open, Opened, KeysHeld)


def _plain(value: object) -> str:
    """A name may be of a subclass of str, such as numpy's."""
    if not isinstance(value, str):
        raise TypeError(f"a message cannot hold a {type(value).__name__}")
    return str.__str__(value)


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode((_KINDS.index(type(message)), message), enc_hook=_plain)


def decode(body: bytes) -> Message | None:
    """None for a message of a later release."""
    envelope: Any = tuple[int, msgspec.Raw]
    try:
        number, fields = msgspec.msgpack.decode(body, type=envelope)
        return msgspec.msgpack.decode(fields, type=_KINDS[number]) if 0 <= number < len(_KINDS) else None
    except (msgspec.MsgspecError, ValueError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {error}") from None
