"""What a format hands to an engine: a file's parts, found but not yet read."""

from dataclasses import dataclass, field

from kvferry.deployment.description import Setting
from kvferry.deployment.schema import Reader
from kvferry.deployment.serving_keys import Service


@dataclass(frozen=True)
class Section:
    """One side's settings as `load_yaml` returns them, in its engine's words."""

    role: str
    engine: str
    path: str
    keys: dict[str, object]
    separator: str = "."
    """What joins `path` and a key in a message."""
    inherited: dict[str, object] = field(default_factory=dict)
    """Keys from the top level of a serving file."""
    num_instances: int | None = None
    """None: the keys say, or it is 1."""
    environment: dict[str, str] = field(default_factory=dict)
    model: str | None = None
    in_recipe: bool = False
    notices: tuple[str, ...] = ()

    @property
    def prefix(self) -> str:
        return self.path + self.separator


@dataclass(frozen=True)
class Outline:
    """A whole file."""

    sections: dict[str, Section]
    """By role. A side that the file does not mention is absent."""
    service: Service = field(default_factory=Service)
    settings: dict[str, Setting] = field(default_factory=dict)
    """What the user wrote of `service`."""
    notices: tuple[str, ...] = ()
    benchmark_tokens: int | None = None


def settings_of(reader: Reader, prefix: str) -> dict[str, Setting]:
    """All that a reader accepted, by key. The entries of a list count as one setting."""
    settings = {}
    for path, value in (reader.given | reader.inert).items():
        key = path.partition("[")[0]
        settings[key] = Setting(prefix + key, key, value, known=path not in reader.unknown)
    return settings
