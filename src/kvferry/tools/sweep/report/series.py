"""The cells of one backend in one environment set."""

from dataclasses import dataclass

from kvferry.deployment.nixl_plugin import PLUGIN_VARIABLE
from kvferry.tools.sweep.cell import Cell, Status, worst
from kvferry.tools.sweep.plan import EnvironmentSet


@dataclass(frozen=True)
class Point:
    cell: Cell
    transport: str
    flags: list[str]


@dataclass(frozen=True)
class Series:
    """One backend in one environment set, from the shortest length to the longest."""

    set: EnvironmentSet
    points: tuple[Point, ...]

    @property
    def backend(self) -> str:
        return self.longest.cell.backend

    @property
    def status(self) -> Status:
        return worst(point.cell.status for point in self.points)

    @property
    def longest(self) -> Point:
        return self.points[-1]

    @property
    def rate(self) -> float:
        return self.longest.cell.rate or 0.0

    @property
    def over_ucx(self) -> bool:
        return self.longest.cell.over_ucx

    @property
    def relevant_env(self) -> dict[str, str]:
        """The variables that can have made a difference, other than by choosing NIXL's plugin."""
        env = {name: value for name, value in self.set.env.items() if name != PLUGIN_VARIABLE}
        return {name: value for name, value in env.items() if self.over_ucx or not name.startswith("UCX_")}

    @property
    def failures(self) -> list[Cell]:
        return [point.cell for point in self.points if point.cell.status != "PASS"]

    def runs_like(self, other: "Series") -> bool:
        """Whether the two differ in nothing that can change their rate."""
        ours, theirs = self.longest.cell, other.longest.cell
        return (ours.used, ours.nixl_plugin, self.relevant_env) == (theirs.used, theirs.nixl_plugin, other.relevant_env)
