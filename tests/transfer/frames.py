"""The frames of wire protocol 2, as csrc/protocol/messages.h and codec.h define them.

A Control frame stands for the message of kvferry.transfer.control.messages that it carries.
"""

import io
import struct
from typing import get_args, get_origin

from msgspec import Struct, defstruct, structs

from kvferry.transfer.control import messages

MAX_FRAME, MAX_CONTROL_FRAME = 4 << 20, 64 << 20
_FORMATS = {bool: "<?", int: "<q", float: "<d"}


def _struct(name, /, **fields):
    """Each field defaults to its type's empty value."""
    specs = [(field, kind, kind()) for field, kind in fields.items()]
    return defstruct(name, specs, module=__name__, frozen=True)


Fault = _struct("Fault", kind=str, text=str)
Ready = _struct("Ready", first=int, last=int, num_tokens=int)
Loop = _struct("Loop", count=int, src_stride=int, dst_stride=int)
Report = _struct(
    "Report",
    nbytes=int,
    fragments=int,
    backend=str,
    transport=str,
    planner=str,
    plan_s=float,
    copy_s=float,
    staging_s=float,
)
Words = list[int]
Part = _struct(
    "Part", run=int, loops=list[Loop], src_bases=Words, dst_bases=Words, src_offsets=Words, dst_offsets=Words
)

KINDS = (  # a message's place is its type on the wire
    Beat := _struct("Beat", heartbeat_s=float),
    Bye := _struct("Bye", fault=Fault, idle=bool),
    Control := _struct("Control", body=bytes),
    Ask := _struct("Ask", id=str, serial=int, hold=bool, wants_blocks=bool, tag=bytes),
    Blocks := _struct("Blocks", serial=int, group=int, first=int, slots=Words),
    Offer := _struct(
        "Offer",
        serial=int,
        num_tokens=int,
        complete=bool,
        ready=list[Ready],
        excluded=Words,
        aux=bytes,
        lengths=Words,
        commit_last=bool,
    ),
    Commit := _struct("Commit", id=str, serial=int, confirm=bool, report=Report),
    Held := _struct("Held", serial=int),
    Failed := _struct("Failed", serial=int, fault=Fault),
    Abort := _struct("Abort", id=str, fault=Fault),
    Withdraw := _struct("Withdraw", id=str),
    Renew := _struct("Renew", ids=list[str]),
    Gather := _struct("Gather", id=str, read=int, checksum=bool, parts=list[Part]),
    Packed := _struct("Packed", read=int, tag=int, begin=int, nbytes=int, address=int, revocable=bool),
    Release := _struct("Release", tag=int, again=bool),
    Confirm := _struct("Confirm", tag=int, intact=bool),
    Digest := _struct("Digest", read=int, crc=int),
)
Draining = _struct("Draining", serial=int)
_BY_TYPE = dict(enumerate(KINDS)) | {128: Draining}  # a peer may ignore those from 128 on
_TYPES = {kind: number for number, kind in _BY_TYPE.items()}


def count(number):
    return number.to_bytes(4, "little")


def frame(body):
    """`body` is the type's byte and the fields."""
    return count(len(body)) + body


def encode(message):
    """Bytes are taken for a whole frame. A field is written by its value's type, so a test may give a wrong one."""
    if isinstance(message, bytes):
        return message
    if isinstance(message, messages.Message):
        message = Control(messages.encode(message))
    return frame(bytes([_TYPES[type(message)]]) + _fields(message))


def decode(data):
    message = _take_fields(_BY_TYPE[data[4]], data[5:])
    return messages.decode(message.body) if isinstance(message, Control) else message


def read_frame(read):
    """`read(size)` gives exactly that many bytes, or raises."""
    head = read(4)
    return head + read(int.from_bytes(head, "little"))


def _fields(value):
    return b"".join(map(_put, structs.astuple(value)))


def _put(value):
    match value:
        case None:
            return b""
        case bool() | float():
            return struct.pack(_FORMATS[type(value)], value)
        case int():
            return (value % (1 << 64)).to_bytes(8, "little")
        case str():
            return frame(value.encode(errors="surrogateescape"))
        case bytes():
            return frame(value)
        case Struct():
            return frame(_fields(value))
        case _:
            return count(len(value)) + b"".join(map(_put, value))


def _take_fields(kind, body):
    """A struct may end early."""
    data = io.BytesIO(body)
    return kind(*(_take(field_kind, data) for field_kind in kind.__annotations__.values() if data.tell() < len(body)))


def _take(kind, data):
    if kind in _FORMATS:
        return struct.unpack(_FORMATS[kind], data.read(struct.calcsize(_FORMATS[kind])))[0]
    size = int.from_bytes(data.read(4), "little")
    if get_origin(kind) is list:
        return [_take(get_args(kind)[0], data) for _ in range(size)]
    if kind is bytes:
        return data.read(size)
    if kind is str:
        return data.read(size).decode(errors="surrogateescape")
    return _take_fields(kind, data.read(size))
