"""Picks single values out of a file whose other keys are another program's."""

from dataclasses import dataclass

from kvferry.deployment.schema import Reader, join, nearest

_MOST_WORKERS = 1024
_SLIP_SIMILARITY = 0.85


@dataclass(frozen=True)
class Node:
    """A place in a document. Keys match in any letter case, and a missing one gives a node whose value is None."""

    reader: Reader
    value: object
    path: str = ""

    def __getitem__(self, key: str) -> "Node":
        values = {name.lower(): value for name, value in self.mapping().items()}
        return Node(self.reader, values.get(key), join(self.path, key))

    def mapping(self) -> dict[str, object]:
        if isinstance(self.value, dict):
            return self.value
        if self.value is not None:
            self.reader.error(self.path, "must be a mapping of keys to values")
        return {}

    def text(self) -> str | None:
        """None also for a `<placeholder>`."""
        if isinstance(self.value, str) and not self.value.startswith("<"):
            return self.value
        return None

    def number(self) -> int | None:
        """None unless it is a whole number."""
        text = self.text() or ""
        return int(text) if text.isdecimal() and len(text) < 10 else None

    def num_workers(self) -> int | None:
        number = self.number()
        if self.value is not None and (number is None or number > _MOST_WORKERS):
            self.reader.error(self.path, f"must be a whole number up to {_MOST_WORKERS}, but is {self.value!r:.60}")
            return None
        return number

    def refuse_other_keys(self, *known: str) -> None:
        for key in self.mapping():
            if key.lower() not in known:
                meant = nearest(key.lower(), known)
                advice = f"did you mean {meant}?" if meant else f"the keys here are {', '.join(known)}"
                self.reader.error(join(self.path, key), f"unknown key; {advice}")

    def refuse_slips(self, *known: str) -> None:
        """Other keys are welcome, unless they look like a slip for one of these."""
        for key in self.mapping():
            meant = nearest(key.lower(), known, _SLIP_SIMILARITY)
            if meant and key.lower() not in known:
                self.reader.error(join(self.path, key), f"unknown key; did you mean {meant}?")

    def other_keys(self, *read: str) -> list[str]:
        """The paths of the keys other than `read`. A slip for one of those is an error."""
        self.refuse_slips(*read)
        return [join(self.path, key) for key in self.mapping() if key.lower() not in read]


def left_out(paths: list[str]) -> tuple[str, ...]:
    """A notice that names the keys that are not read, if there are any."""
    return (f"only the model and the workers are read, and not: {', '.join(sorted(paths))}",) if paths else ()
