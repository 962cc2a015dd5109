"""A checked config: all that a sweep needs in order to run, and all that its report needs to know of it."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from kvferry.models.geometry import Geometry
from kvferry.tools.synthetic.sharding import ShardingSpec

ROLES = ("context", "generation")


class Workload(Struct, frozen=True):
    """What every cell moves. Results are comparable only within one workload."""

    geometry: Geometry
    context: ShardingSpec
    generation: ShardingSpec
    memory: str
    staging_mb: int | None
    requests: int
    warmups: int

    def side(self, role: str) -> ShardingSpec:
        return self.context if role == "context" else self.generation

    @property
    def ranks(self) -> list[tuple[str, int]]:
        """Each role with each of its ranks, the context side first."""
        return [(role, rank) for role in ROLES for rank in self.side(role).ranks]


class EnvironmentSet(Struct, frozen=True):
    name: str
    env: dict[str, str]


class Cluster(Struct, frozen=True):
    """How to run under Slurm. An empty string is a setting that is not in use."""

    options: tuple[tuple[str, ...], ...]
    """The words of each #SBATCH line."""
    python: str
    """An interpreter with kvferry that the nodes can run outside the container."""
    image: str = ""
    mounts: str = ""
    repo: str = ""
    wheel: str = ""


class Plan(Struct, frozen=True):
    workload: Workload
    backends: tuple[str, ...]
    lengths: tuple[int, ...]
    sets: tuple[EnvironmentSet, ...]
    cell_s: float
    sweep_s: float
    proto_info: str | None
    cluster: Cluster | None

    def cells(self) -> Iterator[tuple[EnvironmentSet, str, int]]:
        return ((chosen, backend, n) for chosen in self.sets for backend in self.backends for n in self.lengths)

    def unset(self, chosen: EnvironmentSet) -> list[str]:
        """The variables that must not reach `chosen`'s processes from outside."""
        return sorted(swept_variables(self.sets) - chosen.env.keys())

    def conflicts(self, earlier: "Plan") -> list[str]:
        """Why the results of `earlier` cannot be carried on. A plan may add backends, lengths and sets."""
        found = [
            f"{name} differs"
            for name in Workload.__struct_fields__
            if getattr(self.workload, name) != getattr(earlier.workload, name)
        ]
        if (self.cluster is None) != (earlier.cluster is None):
            found.append("only one of them is --local")
        found += [f"set {old.name!r} is changed or gone" for old in earlier.sets if old not in self.sets]
        found += [f"backend {old} is gone" for old in earlier.backends if old not in self.backends]
        return found + [f"length {old} is gone" for old in earlier.lengths if old not in self.lengths]


def swept_variables(sets: Iterable[EnvironmentSet]) -> set[str]:
    return {"UCX_TLS"}.union(*(chosen.env for chosen in sets))


def label(backend: str) -> str:
    """A combination's name: backend/runtime."""
    return f"{backend.upper()}/kvferry"
