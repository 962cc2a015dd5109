"""Fills dataclasses from what `load_yaml` returns, and collects every error with its key path.

A field's type is its check: bool, int, float, str, Literal, `T | None`, `tuple[T, ...]`, `dict[str, T]`, another
dataclass, `object` for anything, or `Annotated[int, Range(1)]`. Keys and Literal values match in any letter case; the
keys of a `dict` keep theirs. A null reads as if the key were absent. A dataclass may also define:

- `ALIASES`: other spellings of its keys;
- `INERT`: keys that are known, but have no field;
- `SLIPS`: wrong keys that look like no right one, or like the wrong one, each with the key that is meant;
- `OPEN = True`: unknown keys are inert too, unless they look like a slip for a known one;
- `SLIP_SIMILARITY`: how alike, from 0 to 1, an unknown key and a known one must be for that.
"""

import dataclasses
import difflib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from kvferry.errors import UsageError

T = TypeVar("T")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_INFINITY = (".inf", "+.inf", "inf", "infinity")
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_MOST_ERRORS = 50


@dataclass(frozen=True)
class Range:
    low: float
    high: float = 2**40


Positive = Annotated[int, Range(1)]
Count = Annotated[int, Range(0)]


class Reader:
    """`read` never raises. A bad value leaves its field's default, or None, so call `finish` before using one."""

    def __init__(self) -> None:
        self.errors: dict[str, str] = {}
        """Key path -> what is wrong there."""
        self.given: dict[str, object] = {}
        """Key path -> the value read, for every leaf that has a field."""
        self.inert: dict[str, object] = {}
        """Key path -> the text as written, for every accepted key that has no field."""
        self.unknown: set[str] = set()
        """The paths in `inert` that nothing names: an OPEN dataclass let them in."""

    def error(self, path: str, text: str) -> None:
        self.errors.setdefault(path, text)

    def adopt_errors(self, other: "Reader", prefix: str) -> None:
        """Takes over the errors of a reader whose paths are relative to `prefix`."""
        for path, text in other.errors.items():
            self.error(prefix + path, text)

    def finish(self, source: object) -> None:
        """Raises one UsageError that lists all errors, if there are any."""
        lines = [f"  {path}: {text}" for path, text in self.errors.items()]
        if lines:
            count = "1 problem" if len(lines) == 1 else f"{len(lines)} problems"
            raise UsageError("\n".join([f"{source} has {count}:", *lines[:_MOST_ERRORS]]))

    def read(self, cls: type[T], mapping: Mapping[str, object], path: str = "") -> T:
        hints = _hints(cls)
        values = {}
        written = self.fold(mapping, path, getattr(cls, "ALIASES", {}))
        for key, value in written.items():
            if key not in hints:
                self._without_field(cls, key, value, join(path, key))
            elif value is not None:
                values[key] = self._value(hints[key], value, join(path, key))
        values = {key: value for key, value in values.items() if value is not None}
        for field in dataclasses.fields(cast(Any, cls)):
            required = field.default is field.default_factory is dataclasses.MISSING
            if required and field.name not in values:
                self.error(join(path, field.name), "is missing")
                values[field.name] = None
        return cls(**values)

    def fold(self, mapping: Mapping[str, object], path: str, aliases: Mapping[str, str]) -> dict[str, object]:
        """The mapping with its keys in lower case and today's spelling."""
        folded: dict[str, object] = {}
        for written, value in mapping.items():
            key = aliases.get(written.lower(), written.lower())
            if key in folded and not same(folded[key], value):
                self.error(join(path, key), f"is given twice, the second time as {written!r}")
            folded[key] = value
        return folded

    def _without_field(self, cls: type, key: str, value: object, path: str) -> None:
        if key in getattr(cls, "INERT", ()):
            self.inert[path] = value
            return
        # Looking for a near miss is slow, and no more errors would be shown.
        advice = "unknown key" if len(self.errors) > _MOST_ERRORS else _advice(cls, key)
        if advice:
            self.error(path, advice)
        elif getattr(cls, "OPEN", False):
            self.inert[path] = value
            self.unknown.add(path)
        else:
            self.error(path, f"unknown key; the keys here are {', '.join(_hints(cls))}")

    def _value(self, hint: Any, value: object, path: str) -> object:
        hint = _without_none(hint)
        origin, arguments = get_origin(hint), get_args(hint)
        if dataclasses.is_dataclass(hint) or origin is dict:
            if not isinstance(value, dict):
                return self._wrong(path, "a mapping of keys to values", value)
            if origin is not dict:
                return self.read(cast(Any, hint), value, path)
            items = {key: self._value(arguments[1], item, join(path, key)) for key, item in value.items()}
            return {key: item for key, item in items.items() if item is not None}
        if origin is tuple:
            if not isinstance(value, list):
                return self._wrong(path, "a list", value)
            entries = [self._value(arguments[0], item, f"{path}[{index}]") for index, item in enumerate(value)]
            return tuple(entry for entry in entries if entry is not None)
        read = value if hint is object else self._scalar(hint, value, path)
        if read is not None:
            self.given[path] = read
        return read

    def _scalar(self, hint: Any, value: object, path: str) -> object:
        origin, arguments = get_origin(hint), get_args(hint)
        if origin is Annotated:
            limits = arguments[1]
            if limits.high == math.inf and str(value).lower() in _INFINITY:
                return math.inf
            number = cast(float | None, self._scalar(arguments[0], value, path))
            if number is None or limits.low <= number <= limits.high:
                return number
            bound = f"at least {limits.low}" if number < limits.low else f"at most {limits.high}"
            return self._wrong(path, bound, value)
        if origin is Literal:
            choice = {choice.lower(): choice for choice in arguments}.get(str(value).lower())
            return choice or self._wrong(path, f"one of {', '.join(arguments)}", value)
        if isinstance(value, str):
            try:
                read = _BOOLEANS[value.lower()] if hint is bool else hint(value)
                if hint is not float or math.isfinite(read):
                    return read
            except (KeyError, ValueError):
                return self._wrong(path, _NOUNS[hint], value)
        return self._wrong(path, _NOUNS[hint], value)

    def _wrong(self, path: str, wanted: str, value: object) -> Any:
        found = {dict: "a mapping", list: "a list", type(None): "empty"}.get(type(value)) or repr(str(value)[:60])
        self.error(path, f"must be {wanted}, but is {found}")


def names(text: str) -> frozenset[str]:
    """The words of a text, for a long `INERT`."""
    return frozenset(text.split())


def join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def nearest(word: str, known: Collection[str], cutoff: float = 0.7) -> str | None:
    """The known word that `word` is most likely a slip for."""
    return next(iter(difflib.get_close_matches(word, known, 1, cutoff)), None)


def same(one: object, other: object) -> bool:
    """Whether two loaded values say the same, whatever their letter case and number format."""
    return _canonical(one) == _canonical(other)


def _advice(cls: type, key: str) -> str | None:
    """What was meant, if an unknown key looks like a mistake."""
    hints = _hints(cls)
    meant = getattr(cls, "SLIPS", {}).get(key)
    outer, dot, inner = key.partition(".")
    if dot and outer in hints:
        return f"a dot does not nest keys; write {inner} under {outer}"
    homes = [name for name, hint in hints.items() if key in _hints(_without_none(hint))]
    if homes and not meant:
        return f"belongs under {' or '.join(homes)}"
    known = [*hints, *getattr(cls, "INERT", ()), *getattr(cls, "ALIASES", ())]
    similarity = 0.85 if getattr(cls, "OPEN", False) else 0.7
    meant = meant or nearest(key, known, getattr(cls, "SLIP_SIMILARITY", similarity))
    return f"unknown key; did you mean {meant}?" if meant else None


def _canonical(value: object) -> object:
    if isinstance(value, dict):
        return {key.lower(): _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    try:
        return float(str(value))
    except ValueError:
        return _BOOLEANS.get(str(value).lower(), str(value).lower())


def _hints(cls: Any) -> dict[str, Any]:
    return _field_hints(cast(Any, cls)) if dataclasses.is_dataclass(cls) else {}


@cache
def _field_hints(cls: Any) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def _without_none(hint: Any) -> Any:
    return get_args(hint)[0] if get_origin(hint) in (Union, UnionType) else hint
