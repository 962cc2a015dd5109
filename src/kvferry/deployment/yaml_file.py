"""Reads a YAML file that may be malformed or huge.

Every scalar stays text, or is None, and `schema` converts it. So `1:00:00`, `on` and `007` reach a text field as
they were written. Tags build nothing.
"""

import codecs
from collections.abc import Iterator
from pathlib import Path

import yaml

from kvferry.errors import UsageError

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 32
MAX_KEYS = 1000
_NULLS = {"", "~", "null"}
_HINTS = {"\t": "indent with spaces, not tabs", "\xa0": "replace the no-break spaces", "```": "remove the ``` lines"}


def load_yaml(path: Path) -> dict[str, object]:
    """The file's top-level mapping. Anything wrong with the file is a UsageError that names it."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise UsageError(f"{path} is over 1 MB, which is too large for a config")
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        documents = list(_Builder(text).documents())
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (byte {error.start})") from None
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line + 1 if error.problem_mark else 1
        near = "".join(text.splitlines()[max(0, number - 2) : number])
        hints = "".join(f"; {hint}" for sign, hint in _HINTS.items() if sign in near)
        raise UsageError(f"{path}, line {number}: {error.problem}{hints}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not YAML: {str(error).splitlines()[0]}") from None
    if not documents:
        raise UsageError(f"{path} is empty")
    if len(documents) > 1 or not isinstance(documents[0], dict):
        raise UsageError(f"{path} must hold one YAML mapping of `key: value` lines")
    return documents[0]


class _Builder:
    """Builds values from parser events, counting each alias at its expanded size and depth."""

    def __init__(self, text: str) -> None:
        self._events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._anchors: dict[str | None, tuple[object, int]] = {}
        self._count = 0

    def documents(self) -> Iterator[object]:
        for event in self._events:
            value = self._value(event, 0) if isinstance(event, yaml.NodeEvent) else None
            if value is not None:
                yield value

    def _value(self, event: yaml.NodeEvent, depth: int) -> object:
        before = self._count
        value: object
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _problem(event, f"the alias *{event.anchor} has no complete anchor before it")
            value, size = self._anchors[event.anchor]
            self._spend(event, size, depth + _depth(value))
            return value
        self._spend(event, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            value = None if not event.style and event.value.lower() in _NULLS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(child, depth + 1) for child in self._children()]
        else:
            value = self._mapping(depth + 1)
        self._anchors[event.anchor] = value, self._count - before
        return value

    def _mapping(self, depth: int) -> dict[str, object]:
        own: dict[str, object] = {}
        merged: dict[str, object] = {}
        children = self._children()
        for event in children:
            key, value = self._value(event, depth), self._value(next(children), depth)
            if not isinstance(key, str):
                raise _problem(event, "a key must be a name")
            if key in own:
                raise _problem(event, f"the key {key!r} is given twice")
            if len(own) + len(merged) >= MAX_KEYS:
                raise _problem(event, f"a mapping has more than {MAX_KEYS} keys")
            if key != "<<":
                own[key] = value
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise _problem(event, "`<<` merges mappings only")
                merged = base | merged
        return merged | own

    def _children(self) -> Iterator[yaml.NodeEvent]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield event

    def _spend(self, event: yaml.NodeEvent, values: int, depth: int) -> None:
        self._count += values
        if self._count > MAX_VALUES:
            raise _problem(event, f"the file holds more than {MAX_VALUES:,} values once its aliases are expanded")
        if depth > MAX_DEPTH:
            raise _problem(event, f"the file is nested more than {MAX_DEPTH} levels deep")


def _depth(value: object) -> int:
    if isinstance(value, dict):
        return _depth(list(value.values()))
    if isinstance(value, list):
        return max((1 + _depth(child) for child in value), default=0)
    return 0


def _problem(event: yaml.NodeEvent, text: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=event.start_mark)  # type: ignore[arg-type]
