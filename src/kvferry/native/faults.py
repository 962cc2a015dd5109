"""Errors as the core and the wire carry them: the name of a class of kvferry.errors, and a text."""

import errno

from kvferry import errors
from kvferry.errors import KVFerryError, UsageError

Fault = tuple[str, str]

KINDS: dict[str, type[KVFerryError]] = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, KVFerryError) and kind is not UsageError
}
"""What a transfer can end with. A UsageError is raised at a call, or not at all."""

_MAX_TEXT = 2000
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


def is_shortage(error: BaseException) -> bool:
    """Whether the process has run out of memory or descriptors."""
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _SHORTAGES)


def to_fault(error: Exception) -> Fault:
    kind = next((base for base in type(error).__mro__ if base in KINDS.values()), KVFerryError)
    return kind.__name__, str(error).encode(errors="replace").decode()[:_MAX_TEXT]


def to_error(fault: Fault) -> KVFerryError:
    name, text = fault
    return KINDS.get(name, KVFerryError)(text)
