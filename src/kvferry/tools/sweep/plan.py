"""A checked config: what a sweep needs in order to run. The field names are the keys of the stored sweep.json."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import asdict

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


@dataclass(frozen=True)
class EnvironmentSet:
    name: str
    env: dict[str, str] = field(default_factory=dict)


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
    """The time limit for all cells of one set."""
    proto_info: str | None
    """The value for UCX_PROTO_INFO."""
    cluster: Cluster | None

    def cells(self) -> list[tuple[EnvironmentSet, str, int]]:
        return list(product(self.sets, self.backends, self.lengths))

    def differences(self, other: "Plan") -> list[str]:
        """Why the two plans' results are not comparable. A geometry's notes on where it came from do not count."""
        ours, theirs = (asdict(plan.workload) for plan in (self, other))
        for fields in (ours, theirs):
            fields["geometry"] = attrgetter("name", "layers", "groups")(fields["geometry"])
        found = [f"{name} differs" for name in ours if ours[name] != theirs[name]]
        if (self.cluster is None) != (other.cluster is None):
            found.append("only one of them is --local")
        return found


def swept_variables(sets: Iterable[EnvironmentSet]) -> set[str]:
    """The variables that no set inherits from outside."""
    return {"UCX_TLS"}.union(*(env_set.env for env_set in sets))


def label(backend: str) -> str:
    """A combination's name: backend/runtime."""
    return f"{backend.upper()}/kvferry"
