"""The functions that a worker process may be asked to run. Arguments cross as msgpack, typed by their annotations."""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, get_type_hints

import msgspec

from kvferry.errors import ProtocolError

F = TypeVar("F", bound=Callable[..., Any])
MAX_MESSAGE = 64 << 20
_functions: dict[tuple[str, str], Callable[..., Any]] = {}


class Call(msgspec.Struct):
    module: str
    name: str
    arguments: dict[str, msgspec.Raw]


class Answer(msgspec.Struct):
    value: msgspec.Raw
    error: str | None = None
    usage: bool = False


def remote(function: F) -> F:
    """Marks a function whose first parameter is the worker's RankHost."""
    _functions[function.__module__, function.__qualname__] = function
    return function


def find(call: Call) -> Callable[..., Any]:
    if call.module.startswith("kvferry.tools."):
        importlib.import_module(call.module)
    if (call.module, call.name) not in _functions:
        raise ProtocolError(f"{call.module}.{call.name} is not a remote function; do both ends run one version?")
    return _functions[call.module, call.name]


def pack(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(value))


@cache
def decoder(function: Callable[..., Any], parameter: str) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(get_type_hints(function)[parameter])
