"""One measured figure."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Figure:
    """A target is given only where the run has the backend, the device and the size that it was set for."""

    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    detail: dict[str, float | str] = field(default_factory=dict)

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most

    def __str__(self) -> str:
        target = ""
        if self.met is not None:
            bound = f">= {self.at_least:g}" if self.at_least is not None else f"<= {self.at_most:g}"
            target = f"{'ok' if self.met else 'MISSED'} {bound}"
        detail = " ".join(f"{name}={_short(value)}" for name, value in self.detail.items())
        return f"{self.name:<36} {_short(self.value):>7} {self.unit:<3} {target:<15} {detail}".rstrip()


def _short(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.0f}" if value >= 100 else f"{value:.3g}"
