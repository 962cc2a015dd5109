"""Calls of functions in a worker process, and how calls and answers cross a byte stream.

A message is msgpack, typed by the function's annotations. It travels as base64 in short marked lines, because `srun`
splits lines of more than 1024 bytes, and mixes them with other output.
"""

import base64
import importlib
import inspect
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import IO, Any, Generic, TypeVar, cast, get_type_hints

import msgspec

from kvferry.errors import ProtocolError

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
VERSION = 3
"""Raise it when a remote function changes its arguments or its result: the two ends may be different installations."""
_MARK = b"kvferry-message "
_END = b"."
_LINE_BYTES = 800
_functions: dict[tuple[str, str], Callable[..., Any]] = {}


def remote(function: F) -> F:
    """Marks a function that a worker may be asked to run. Its first parameter is the worker's RankHost."""
    _functions[function.__module__, function.__qualname__] = function
    return function


class Call(msgspec.Struct):
    version: int
    module: str
    name: str
    arguments: dict[str, bytes]

    @classmethod
    def of(cls, function: Callable[..., Any], /, *args: object, **kwargs: object) -> "Call":
        _, *bound = inspect.signature(function).bind(None, *args, **kwargs).arguments.items()
        arguments = {name: msgspec.msgpack.encode(value) for name, value in bound}
        return cls(VERSION, function.__module__, function.__qualname__, arguments)

    def run(self, host: object) -> bytes:
        """Calls the function in this process, and returns its encoded result."""
        if self.version == VERSION and self.module.startswith("kvferry.tools."):
            importlib.import_module(self.module)
        function = _functions.get((self.module, self.name))
        if self.version != VERSION or function is None:
            raise ProtocolError(f"cannot run {self.name}: the two ends have different versions of kvferry")
        arguments = {name: _decoder(function, name).decode(value) for name, value in self.arguments.items()}
        return msgspec.msgpack.encode(function(host, **arguments))


class CallResult(msgspec.Struct):
    """A worker answers each call once, in order."""

    value: bytes = b""
    error: str | None = None
    is_usage_error: bool = False

    def decode(self, function: Callable[..., T]) -> T:
        return cast(T, _decoder(function, "return").decode(self.value))


def frame(message: Call | CallResult) -> bytes:
    """The lines that carry the message."""
    text = base64.b64encode(msgspec.msgpack.encode(message)) + _END
    return b"".join(_MARK + text[start : start + _LINE_BYTES] + b"\n" for start in range(0, len(text), _LINE_BYTES))


class Inbox(Generic[T]):
    """Puts one writer's messages together from its lines."""

    def __init__(self, kind: type[T]) -> None:
        self.messages: deque[T] = deque()
        self._kind = kind
        self._text = bytearray()

    def feed(self, line: bytes) -> bool:
        """Returns whether the line is part of a message."""
        _, mark, part = line.rstrip().partition(_MARK)
        self._text += part
        if part.endswith(_END):
            self.messages.append(msgspec.msgpack.decode(base64.b64decode(self._text[:-1]), type=self._kind))
            self._text.clear()
        return bool(mark)

    def read(self, stream: IO[bytes]) -> T:
        """Waits for the next message. Raises EOFError if the stream ends first."""
        for line in stream:
            self.feed(line)
            if self.messages:
                return self.messages.popleft()
        raise EOFError


@cache
def _decoder(function: Callable[..., Any], parameter: str) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(get_type_hints(function)[parameter])
