"""The wire protocol: msgpack arrays that begin with a tag. New fields go last, with defaults.

docs/design.md shows the order in which they pass.
"""

import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvferry import errors
from kvferry.backends.messages import Count, Digest, Gather, Id, Message, Number, Packed, Release
from kvferry.cache.layout import CacheLayout, View
from kvferry.cache.topology import Topology
from kvferry.errors import KVFerryError, UsageError

MAX_FRAME = 64 << 20
MAX_SMALL = 1 << 20
"""The most that `aux` or `facts` may take when encoded."""

_MAX_TEXT = 2000
Text = Annotated[str, Meta(max_length=_MAX_TEXT)]
Seconds = Annotated[float, Meta(gt=0)]


class Fault(Struct, array_like=True, frozen=True, gc=False):
    """An error on its way to another rank."""

    kind: Text
    text: Text

    @classmethod
    def of(cls, error: Exception) -> "Fault":
        return cls(type(error).__name__, str(error).encode(errors="replace").decode()[:_MAX_TEXT])

    def error(self) -> KVFerryError:
        kind = getattr(errors, self.kind, None)
        if isinstance(kind, type) and issubclass(kind, KVFerryError) and kind is not UsageError:
            return kind(self.text)
        return KVFerryError(self.text)


class Profile(Struct):
    """All that a peer needs to know of a rank."""

    address: Text
    model: str
    architecture: str | None
    facts: dict[str, Any]
    topology: Topology
    rank: Number
    layout: CacheLayout
    planners: dict[str, bytes]
    describer_id: str
    backend: str
    bounded_replay_on_generation: bool
    checksums: bool
    timeout_s: Seconds
    heartbeat_s: Seconds

    def __post_init__(self) -> None:
        if self.rank >= self.topology.size:
            raise UsageError(f"rank {self.rank} is outside {self.topology}, which has {self.topology.size} ranks")


class Beat(Message, tag=0):
    pass


class Bye(Message, tag=1):
    fault: Fault


class Roster(Message, tag=2):
    """The ranks that have joined an instance. The leader sends it to its ranks, and each of them to its receivers."""

    version: int
    addresses: dict[int, Text]
    heartbeat_s: Seconds = math.inf  # the leader's


class Join(Message, tag=3):
    """To the leader, from another rank of its instance."""

    target: Text
    profile: Profile


class Hello(Message, tag=4):
    """To a sender, from a receiver. `target` is the incarnation that it means to reach."""

    target: Text
    profile: Profile


class Welcome(Message, tag=5):
    """The profile lists only planners that accept the receiver."""

    profile: Profile
    roster: Roster
    refusal: Fault | None


class Open(Message, tag=6):
    backend: Text
    route: Text
    greeting: bytes
    chunk_bytes: Count


class Opened(Message, tag=7):
    reply: bytes
    refusal: Fault | None


class Ask(Message, tag=8):
    """`serial` names this `receive` in the answers. With `hold`, it claims the request but wants no offer yet."""

    id: Id
    serial: int
    hold: bool


class Stock(Struct, array_like=True, frozen=True, gc=False):
    """All that a sender has ready. `ready` is the number of tokens in each layer, or None once everything is."""

    tokens: Number
    blocks: dict[str, bytes]
    exclude: list[View]
    ready: dict[int, Number] | None
    aux: Annotated[bytes, Meta(max_length=MAX_SMALL)]


class Offer(Message, tag=9):
    serial: int
    stock: Stock


class Report(Struct, array_like=True, frozen=True, gc=False):
    """What a receiver read from one sender, for the sender's statistics."""

    nbytes: Number = 0
    fragments: Number = 0
    backend: Text = ""
    transport: Text = ""
    planner: Text = ""
    plan_s: float = 0.0
    copy_s: float = 0.0


class Commit(Message, tag=10):
    id: Id
    serial: int
    confirm: bool
    report: Report


class Held(Message, tag=11):
    """The sender held the blocks from its first offer until the commit."""

    serial: int


class Failed(Message, tag=12):
    serial: int
    fault: Fault


class Abort(Message, tag=13):
    """The receiver's transfer has failed, so the sender's does too."""

    id: Id
    fault: Fault


class Withdraw(Message, tag=14):
    """The receiver takes its Ask back, and the sender's transfer goes on."""

    id: Id


class Renew(Message, tag=15):
    ids: list[Id]


_Control = Beat | Bye | Roster | Join | Hello | Welcome | Open | Opened
_Request = Ask | Offer | Commit | Held | Failed | Abort | Withdraw | Renew
_decoder = msgspec.msgpack.Decoder(_Control | _Request | Gather | Packed | Release | Digest)


def _plain(value: object) -> str:
    """An id or a name may be of a subclass of str, such as numpy's."""
    if not isinstance(value, str):
        raise TypeError(f"a message cannot hold a {type(value).__name__}")
    return str.__str__(value)


encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode


def decode(frame: bytes | bytearray) -> Message:
    try:
        message: Message = _decoder.decode(frame)
    except (msgspec.MsgspecError, ValueError, OverflowError, RecursionError) as error:
        raise errors.ProtocolError(f"malformed message: {error}") from None
    return message


def encode_small(name: str, value: object) -> bytes:
    """A caller's JSON-like dict. Numpy and torch values become plain numbers and lists."""
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise UsageError(f"{name} must be a dict with string keys")
    try:
        data = msgspec.msgpack.encode(value, enc_hook=lambda other: other.tolist())
    except (AttributeError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"{name} must hold only JSON-like values: {error}") from None
    if len(data) > MAX_SMALL:
        raise UsageError(f"{name} takes {len(data)} bytes, and the limit is {MAX_SMALL}")
    return data


def decode_small(data: bytes) -> dict[str, Any]:
    try:
        return _small.decode(data)
    except (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise errors.ProtocolError(f"malformed aux: {error}") from None


_small = msgspec.msgpack.Decoder(dict[str, Any])
